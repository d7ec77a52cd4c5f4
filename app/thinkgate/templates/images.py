"""Gets each image's placeholder into the prompt. The engine then expands it into the image's tokens.

Until here, an image is a numbered mark in its turn's text. Most templates print the placeholder when they are given an
image part, so the text is split at the marks. Where the placeholder is known beforehand, the marks pass through the
template as text, and are replaced afterwards.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from thinkgate_parsers import ToolCall
from thinkgate_parsers.integration import MARKER, sample_id

from ..core.errors import bad_request
from ..core.json import Json
from ..core.request import NUMBERED_MARK, numbered_mark
from . import instructions
from .adapting import TextTurn

_READ_BY_ENGINES = ("<image>", "<IMAGE_TOKEN>")  # SGLang and LMDeploy take these for placeholders, in any model
_LLAMA_SERVERS = "<__media__>"  # in builds that do not choose one at random


@dataclass(frozen=True, slots=True)
class ImageStyle:
    """How one template shows an image."""

    placeholder: str = ""  # empty if it shows none
    as_parts: bool = True  # the template prints the placeholder, as opposed to the gateway
    in_results: bool = True  # it also does so in a tool's result
    for_engine: str = ""  # what the engine needs in its place, if that is something else

    def markers(self) -> set[str]:
        """What would be read as an image's place, and so must not come from a client's text."""
        own = re.findall(MARKER, self.placeholder) or [self.placeholder]
        return {_LLAMA_SERVERS, *((*own, *_READ_BY_ENGINES) if self.placeholder else ())}


def probe_images(render: Callable[[list[TextTurn]], str]) -> ImageStyle:
    """`render` gives the prompt for some turns, with their marks as image parts, or nothing if they are refused."""

    def between(*turns: TextTurn) -> str:
        found = re.search("ZQbefore(.*)ZQafter", render([*turns]), re.DOTALL)
        # A template that cannot show an image may print the parts as Python does, or a sentence that says so.
        return found[1].strip() if found and re.search(MARKER, found[1]) and found[1].strip().count(" ") < 3 else ""

    text, call = f"ZQbefore{numbered_mark(0)}ZQafter", ToolCall(sample_id(0), "zq_tool", "{}")
    placeholder = between(TextTurn("user", text))
    loop = TextTurn("user", "ZQask"), TextTurn("assistant", calls=(call,)), TextTurn("tool", text, call_id=call.id)
    return ImageStyle(placeholder, in_results=between(*loop) == placeholder)


def with_images_out_of_results(turns: list[TextTurn]) -> list[TextTurn]:
    """Moves the images in each run of tool results to a user message after it."""
    moved: list[TextTurn] = []
    for is_result, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = [*group]
        marks = [found[0] for turn in run for found in NUMBERED_MARK.finditer(turn.content)] if is_result else []
        if marks:
            run = [replace(turn, content=NUMBERED_MARK.sub(instructions.IMAGE_FOLLOWS, turn.content)) for turn in run]
            run.append(TextTurn("user", instructions.IMAGES_FROM_TOOLS + "".join(marks)))
        moved += run
    return moved


def split_at_images(messages: list[Json]) -> list[int]:
    """Turns each mark in the messages into an image part, and gives the images' numbers in order."""
    numbers: list[int] = []
    for message in messages:
        content = message["content"]
        pieces = NUMBERED_MARK.split(content if isinstance(content, str) else content[-1]["text"])
        if len(pieces) > 1:
            numbers += map(int, pieces[1::2])
            parts = ({"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces))
            message["content"] = [part for part in parts if part.get("text") != ""]
    return numbers


def with_placeholders(text: str, style: ImageStyle, numbers: list[int]) -> tuple[str, list[int]]:
    """The finished text, and the numbers of its images in order. `numbers` are those that `split_at_images` gave."""
    if not style.as_parts:
        return NUMBERED_MARK.sub(lambda _: style.placeholder, text), [*map(int, NUMBERED_MARK.findall(text))]
    marker = max(re.findall(MARKER, style.placeholder), key=len)
    if text.count(marker) < len(numbers) * style.placeholder.count(marker):
        raise bad_request("The model's chat template does not print all of this request's images.", "messages")
    if style.for_engine:
        text = text.replace(style.placeholder, style.for_engine)
    return text, numbers
