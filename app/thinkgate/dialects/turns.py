"""Puts turns together from the pieces that clients send."""

import base64
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Annotated

import msgspec
from pydantic import AfterValidator, BaseModel
from pydantic_core import from_json

from thinkgate_parsers import ToolCall

from ..core.errors import bad_request, unsupported
from ..core.json import Json
from ..core.request import MediaPart, Part, TextPart, Tool, ToolChoice, Turn
from .base import refused, validated

# Ends the arguments of a streamed call that will never be complete, so that no client can run it.
#
# A fragment cannot be taken back, and open JSON is not enough: LangChain closes it, and runs the tool with half a
# value.
# So such a call ends with the mark `\u"{]`, written inside a string. It suits each way that clients read arguments:
#
# - A JSON parser finds an escape that is not valid.
# - A reader that closes open brackets leaves the string at the quote, and then finds a bracket that matches nothing.
# - jiter, with which the OpenAI and Anthropic SDKs read arguments as they arrive, waits for the escape's fourth digit.
#   It shows no unfinished value and raises nothing, so its caller still learns why the reply ended.

_MARK = r'\u"{]'
_ESCAPE = re.compile(r"\\.", re.DOTALL)
# What may have to come before the mark.
_ENDS_OF_AN_ESCAPE = ("", "0", "00", "000", "0000")
_STARTS_OF_A_STRING = (',"', ':"', '"', '{"')  # the comma is first, since some releases of jiter overlook a missing one


def last_fragment(arguments: str) -> str:
    """What to send after these unfinished arguments."""
    leads = _leads(arguments)
    for lead in leads:
        with suppress(ValueError):
            from_json(arguments + lead + _MARK, allow_partial=True)  # this is jiter
            return lead + _MARK
    return leads[0] + _MARK  # the SDKs raise on this, which is safe too


def without_mark(arguments: str) -> str:
    """A past call's arguments as the model is shown them. They stay unfinished, and it has no mark to imitate."""
    return arguments.removesuffix(_MARK)


def _leads(arguments: str) -> tuple[str, ...]:
    """The texts after which the arguments are inside a string, and not just after a backslash."""
    plain = _ESCAPE.sub("", arguments)
    is_in_string = plain.count('"') % 2 == 1
    if not is_in_string:
        return _STARTS_OF_A_STRING
    if plain.endswith("\\"):
        return ("\\",)
    return _ENDS_OF_AN_ESCAPE


# Packs text into a value that clients treat as opaque and send back. It needs no store and no key, and is not secret.
#
# A value is a prefix that names its kind and version, then the UTF-8 text in URL-safe base64. Clients keep these, so
# every prefix that was ever released must still open.

ENCRYPTED_CONTENT = "tg1."  # of a reasoning item
SIGNATURE = "tgs1."  # of a thinking block
COMPACTION = "tgc1."  # of the summary in a compaction item


def pack(prefix: str, text: str) -> str:
    return prefix + base64.urlsafe_b64encode(text.encode()).decode()


def unpack(prefix: str, value: object) -> str:
    """The text in a value, or nothing if another server made it."""
    if not isinstance(value, str) or not value.startswith(prefix):
        return ""
    try:
        return base64.b64decode(value.removeprefix(prefix), altchars=b"-_", validate=True).decode()
    except ValueError:
        return ""


# OpenAI's custom tools, whose input is raw text. A model is shown each as a function with one string.

INPUT = "input"  # the one parameter of a custom tool


def as_function(tool: Json) -> Json:
    description = "The tool's whole input, as raw text."
    match tool.get("format"):
        case {"definition": str(definition), **rest} | {"grammar": {"definition": str(definition), **rest}}:
            description += f" It must fit this {rest.get('syntax', '')} grammar:\n{definition}"
    parameters = {
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": description}},
        "required": [INPUT],
    }
    return {"name": tool.get("name"), "description": tool.get("description"), "parameters": parameters}


def custom_input(arguments: str) -> str:
    """A custom tool's input: its call's one string, under whatever name the model gave it.

    Any other arguments are passed on as they were written, since to pick one of them would drop the rest.
    """
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text


# Function tools and the choice among them, which every dialect decodes to.

_NAME = re.compile(r'[^\s<>"]{1,256}')


def _usable_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError('give the tool a name of 1 to 256 characters with no spaces, <, > or ", such as get_weather')
    return name


class FunctionDefinition(BaseModel):
    """A function in a body's `tools`."""

    name: Annotated[str, AfterValidator(_usable_name)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    input_schema: Annotated[None, refused("use 'parameters'")] = None


_FUNCTION_FIELDS = frozenset(FunctionDefinition.model_fields) - {"input_schema"}


def function_tool(fields: object, place: str) -> Tool:
    validated(FunctionDefinition, fields, place)
    assert isinstance(fields, dict)
    return Tool({key: value for key, value in fields.items() if key in _FUNCTION_FIELDS and value is not None})


def offer_tools(
    tools: list[Tool], mode: object, names: Iterable[object] | None, *, parallel: bool
) -> tuple[tuple[Tool, ...], ToolChoice]:
    """The tools to show the model, and the choice among them. `names` are those that `allowed_tools` lists."""
    if mode not in ("none", "auto", "required"):
        raise bad_request("The mode of 'tool_choice' must be none, auto or required.", "tool_choice")
    allowed = _offered(tools, [tool.name for tool in tools] if names is None else names)
    if mode == "required" and not allowed:
        raise bad_request("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    shown = () if mode == "none" else tuple(tool for tool in tools if tool.name in allowed)
    return shown, ToolChoice(mode == "required", None if names is None and mode != "required" else allowed, parallel)


def force_tool(tools: list[Tool], name: object) -> tuple[tuple[Tool, ...], ToolChoice]:
    """As `offer_tools`, for a named function. The gateway writes its name, so all tools can stay in the prompt."""
    return tuple(tools), ToolChoice(required=True, allowed=_offered(tools, [name]), parallel=False)


def _offered(tools: list[Tool], names: Iterable[object]) -> frozenset[str]:
    offered, found = {tool.name for tool in tools}, set()
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise bad_request(f"'tool_choice' names {str(name)[:200]!r}, which is not among 'tools'.", "tool_choice")
        found.add(name)
    return frozenset(found)


def merge_replies(pieces: list[Turn]) -> list[Turn]:
    """The pieces, with each run of the assistant's made into one turn."""
    turns: list[Turn] = []
    for role, group in groupby(pieces, attrgetter("role")):
        run = [*group]
        turns += (_merged(run),) if role == "assistant" else run
    return turns


def _merged(pieces: Iterable[Turn]) -> Turn:
    """The one assistant turn that a run of reasoning, text and calls makes up."""
    texts, thoughts = [], []
    calls: list[ToolCall] = []
    for piece in pieces:
        if piece.content and (text := text_of(piece.content)):
            texts.append(text)
        if piece.reasoning:
            thoughts.append(piece.reasoning)
        calls += piece.calls
    return Turn("assistant", (TextPart("\n\n".join(texts)),), "\n\n".join(thoughts), tuple(calls))


def text_of(parts: Iterable[Part]) -> str:
    """The text of parts in a place where media has no meaning, such as an assistant's message."""
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            raise unsupported(part.param, f"it holds {part.medium} data, and only text can stand there")
        texts += [part.text] if isinstance(part, TextPart) else []
    return "\n".join(texts)


def json_text(value: object) -> str:
    """A call's arguments or result as text. A string is taken to be that already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def call_turn(call_id: str, name: str, arguments: object) -> Turn:
    return Turn("assistant", calls=(ToolCall(call_id, name, without_mark(json_text(arguments))),))
