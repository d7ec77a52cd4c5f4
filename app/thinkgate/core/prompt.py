"""A prompt, which is what an engine is asked to continue, and the chat template that one is rendered from.

A prompt is made of segments that say who wrote each part. Those of the template come first, and the reply so far
follows them. A prompt is never changed: a later phase gets a new one.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from msgspec import Struct, structs

from .request import Image, Sampling

_MOST_TOKENS_OF_AN_IMAGE = 2**15
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?|\w[\w.-]*)(@\S+)?")
_TEMPLATE_SUFFIXES = (".jinja", ".json", ".gguf")


class Rendered(Struct, frozen=True):
    """Text that the chat template printed."""

    text: str


class Prefilled(Struct, frozen=True):
    """Text of the reply that was written for the model, by the client or by the gateway."""

    text: str


class Generated(Struct, frozen=True):
    """Text of the reply that the model wrote, in an earlier engine request."""

    text: str


Segment = Rendered | Prefilled | Generated


class Prompt(Struct, frozen=True):
    """The conversation as the template rendered it, and then the reply so far."""

    segments: tuple[Segment, ...]
    bos: str = ""  # how the template spells its BOS token, where that is known
    lacks_bos: bool = False  # the template prints a BOS but could not spell it, so the engine has to add it
    escaped: bool = False  # it holds a marker that the gateway has escaped, which the model may copy
    images: tuple[Image, ...] = ()  # in the order of their placeholders in the text
    question_start: int = 0  # where the text of a user's message begins, if one ends the conversation

    @property
    def text(self) -> str:
        return "".join([segment.text for segment in self.segments])

    @property
    def conversation(self) -> str:
        """The text before the reply. Its end gives the thinking mode."""
        return "".join([segment.text for segment in self.segments if isinstance(segment, Rendered)])

    @property
    def reply(self) -> str:
        """What the prompt has of the reply."""
        return "".join([segment.text for segment in self.segments if not isinstance(segment, Rendered)])

    @property
    def size(self) -> int:
        """About how many bytes it takes to send."""
        size = 0
        for segment in self.segments:
            size += len(segment.text)
        for image in self.images:
            size += len(image.base64)
        return size

    @property
    def most_tokens(self) -> int:
        """A bound on its length that needs no tokenizer: no text has more tokens than bytes."""
        return len(self.text.encode()) + _MOST_TOKENS_OF_AN_IMAGE * len(self.images)

    def extended(self, segment: Segment) -> "Prompt":
        if not segment.text:
            return self
        return structs.replace(self, segments=(*self.segments, segment))

    def first(self, length: int) -> "Prompt":
        """The first `length` characters of the conversation, as a prompt with no images."""
        return Prompt((Rendered(self.conversation[:length]),), self.bos, self.lacks_bos)

    def without_tail(self, length: int) -> "Prompt":
        """The prompt without its last `length` characters."""
        segments = list(self.segments)
        while length and segments:
            last = segments.pop()
            if len(last.text) > length:
                segments.append(type(last)(last.text[:-length]))
            length = max(length - len(last.text), 0)
        return structs.replace(self, segments=tuple(segments))


@dataclass(frozen=True, slots=True)
class Joining:
    """How texts are joined before a template sees them. Only a publisher's encoder has ways of its own."""

    between_parts: str = "\n"  # of one message
    keeps_system_apart: bool = False  # the system messages at a conversation's start are not made one


@dataclass(frozen=True, slots=True)
class TemplateSource:
    """A template's text, and the facts about its model that came with it.

    A file, the Hugging Face hub and some engines can each supply one.
    """

    origin: str
    text: str
    tool_text: str = ""  # a second template, for requests with tools
    tokens: Mapping[str, str] = field(default_factory=dict, hash=False)  # bos_token and the like
    special_tokens: tuple[str, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    context_size: int | None = None
    control_ids: Mapping[str, int] = field(default_factory=dict, hash=False)  # of Mistral's own tokenizer, by text
    is_port: bool = False  # the gateway has made it from the publisher's encoder
    joining: Joining = Joining()

    def with_control_ids(self, control_ids: Mapping[str, int]) -> "TemplateSource":
        """The same source with these control tokens, which are special tokens too."""
        special_tokens = tuple(dict.fromkeys((*self.special_tokens, *control_ids)))
        return replace(self, special_tokens=special_tokens, control_ids=control_ids)


def is_hub_id(reference: str) -> bool:
    """Whether a reference that is no file or folder can name a repository, as `owner/name:quantization@revision`."""
    if reference.lower().endswith(_TEMPLATE_SUFFIXES):
        return False
    return _HUB_ID.fullmatch(reference) is not None
