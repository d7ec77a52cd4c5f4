"""Gets each image's placeholder into the prompt. The engine then expands it into the image's tokens.

Until here, an image is a numbered mark in its turn's text. There are two ways on:

- Most templates print the placeholder when they are given an image part, so the text is split into parts at the marks.
- Where the placeholder is known beforehand, the marks pass through the template as text, and are replaced afterwards.

A template that leaves an image part out is an error, since the engine would pair the other images with the wrong
placeholders.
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
_READ_BY_LLAMA_SERVER = "<__media__>"  # in builds that do not choose one at random
_AROUND_THE_IMAGE = re.compile("ZQbefore(.*)ZQafter", re.DOTALL)
_MOST_SPACES = 2  # in a placeholder


@dataclass(frozen=True, slots=True)
class ImageStyle:
    """How one template shows an image."""

    placeholder: str = ""  # empty if it shows none
    as_parts: bool = True  # the template prints the placeholder, as opposed to the gateway
    in_results: bool = True  # it also does so in a tool's result
    for_engine: str = ""  # what the engine needs in its place, if that is something else

    def markers(self) -> set[str]:
        """What would be read as an image's place, and so must not come from a client's text."""
        if not self.placeholder:
            return {_READ_BY_LLAMA_SERVER}
        own = re.findall(MARKER, self.placeholder) or [self.placeholder]
        return {*own, *_READ_BY_ENGINES, _READ_BY_LLAMA_SERVER}


def probe_images(render: Callable[[list[TextTurn]], str]) -> ImageStyle:
    """`render` gives the prompt for some turns, with their marks as image parts, or "" if they are refused."""
    text = f"ZQbefore{numbered_mark(0)}ZQafter"
    call = ToolCall(sample_id(0), "zq_tool", "{}")
    loop = [TextTurn("user", "ZQask"), TextTurn("assistant", calls=(call,)), TextTurn("tool", text, call_id=call.id)]
    from_user = _placeholder_in(render([TextTurn("user", text)]))
    from_tool = _placeholder_in(render(loop))
    return ImageStyle(from_user, in_results=from_tool == from_user)


def _placeholder_in(prompt: str) -> str:
    found = _AROUND_THE_IMAGE.search(prompt)
    if not found:
        return ""
    printed = found[1].strip()
    # A template that cannot show an image may print the parts as Python does, or a sentence that says so.
    if not re.search(MARKER, printed) or printed.count(" ") > _MOST_SPACES:
        return ""
    return printed


def with_images_out_of_results(turns: list[TextTurn]) -> list[TextTurn]:
    """Moves the images in each run of tool results to a user message after it."""
    moved: list[TextTurn] = []
    for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
        if not is_result:
            moved += run
            continue
        marks: list[str] = []
        for result in run:
            marks += (found[0] for found in NUMBERED_MARK.finditer(result.content))
            moved.append(replace(result, content=NUMBERED_MARK.sub(instructions.IMAGE_FOLLOWS, result.content)))
        if marks:
            moved.append(TextTurn("user", instructions.IMAGES_FROM_TOOLS + "".join(marks)))
    return moved


def split_at_images(messages: list[Json], placeholder_in_results: str = "") -> list[int]:
    """Turns each mark in the messages into an image part, and gives the images' numbers in order.

    With `placeholder_in_results`, a mark in a tool's result becomes that text instead.
    """
    numbers: list[int] = []
    for message in messages:
        text = message["content"] or ""
        if not isinstance(text, str):
            text = text[-1]["text"]
        pieces = NUMBERED_MARK.split(text)  # every second one is an image's number
        if len(pieces) == 1:
            continue
        if placeholder_in_results and message["role"] == "tool":
            numbers += map(int, pieces[1::2])
            _set_text(message, placeholder_in_results.join(pieces[::2]))
            continue
        parts = []
        for at, piece in enumerate(pieces):
            if at % 2 == 1:
                numbers.append(int(piece))
                parts.append({"type": "image"})
            elif piece:
                parts.append({"type": "text", "text": piece})
        message["content"] = parts
    return numbers


def _set_text(message: Json, text: str) -> None:
    if isinstance(message["content"], str):
        message["content"] = text
    else:
        message["content"][-1]["text"] = text


def with_placeholders(text: str, style: ImageStyle, numbers: list[int]) -> tuple[str, list[int]]:
    """The finished text, and the numbers of its images in order. `numbers` are those that `split_at_images` gave."""
    if not style.as_parts:
        numbers = [int(number) for number in NUMBERED_MARK.findall(text)]
        return NUMBERED_MARK.sub(lambda _: style.placeholder, text), numbers
    marker = max(re.findall(MARKER, style.placeholder), key=len)
    expected = len(numbers) * style.placeholder.count(marker)
    if text.count(marker) < expected:
        raise bad_request("The model's chat template does not print all of this request's images.", "messages")
    if style.for_engine:
        text = text.replace(style.placeholder, style.for_engine)
    return text, numbers
