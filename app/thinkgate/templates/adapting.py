"""Adapts a conversation to a template, so that the template prints all of it.

Each repair looks only at a turn and its neighbours, so a longer conversation begins with the same bytes as a shorter
one, and the engine's prefix cache holds. The exception is reasoning that is written into an assistant's text: it goes
at the next user message, as it does in templates that print reasoning themselves.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers.integration import native_id, write_calls

from ..core.deadline import check_time
from ..core.json import MAX_NESTING, Json, count_values
from ..core.request import Image, Role, TextPart, Turn, numbered_mark
from . import instructions

# What a template can print, which decides the repairs that a conversation needs.


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """What probing found out about one template. Each default means that it takes a conversation as OpenAI sends it."""

    content: Literal["text", "parts"] = "text"
    no_tools: Literal["none", "empty"] = "none"
    needs_reasoning_key: bool = False
    system: Literal["native", "user"] = "native"
    tools: Literal["native", "explained", "described"] = "native"
    schemas: Literal["whole", "repeated"] = "whole"
    calls: Literal["object", "string", "written"] = "object"
    results: Literal["native", "user"] = "native"
    parallel: Literal["native", "split"] = "native"
    alternates: bool = False
    bridges_results: bool = False
    needs_user: bool = False
    late_system: Literal["native", "user"] = "native"
    call_text: Literal["beside", "preamble", "before"] = "beside"
    empty_reply: Literal["native", "dropped"] = "native"
    reasoning: Literal["field", "part", "written", "dropped"] = "field"

    def without_tools(self) -> list[Json] | None:
        return [] if self.no_tools == "empty" else None

    def repairs(self) -> list[str]:
        changed = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [_REPAIRS[capability] for capability in changed if capability in _REPAIRS]


_REPAIRS: dict[tuple[str, object], str] = {
    ("content", "parts"): "text is passed as a list of content parts",
    ("no_tools", "empty"): "it needs an empty list when there are no tools",
    ("needs_reasoning_key", True): "every assistant message gets a reasoning field",
    ("system", "user"): "system text goes at the start of the first user message",
    ("tools", "explained"): "it lists tools but no call syntax, so the gateway explains that",
    ("tools", "described"): "it prints no tools, so the gateway describes them",
    ("schemas", "repeated"): "it drops parts of some schemas, so such a tool's description repeats its schema in full",
    ("calls", "string"): "past arguments are passed as a JSON string",
    (
        "calls",
        "written",
    ): "it prints past calls wrongly or not at all, so the gateway writes them into the assistant's text",
    ("results", "user"): "tool results are sent as user text",
    ("parallel", "split"): "parallel calls become one call and its result at a time",
    ("alternates", True): "roles must alternate, so neighbours are joined and gaps are filled",
    ("bridges_results", True): "a short assistant message goes between a tool result and a user message",
    ("needs_user", True): "a conversation with no user message gets one",
    ("late_system", "user"): "a system message in mid-conversation is sent in place, as user text",
    ("call_text", "preamble"): "text beside a call is written before it, under the format's header for that",
    ("call_text", "before"): "text beside a call becomes a message of its own",
    ("empty_reply", "dropped"): "it refuses an empty past reply or leaves it open, so that is left out",
    ("reasoning", "part"): "past reasoning is passed as a content part",
    ("reasoning", "written"): "the open tool loop's reasoning is written into the assistant's text",
    ("reasoning", "dropped"): "it has no place for past reasoning, so the model does not see it",
}


# Turns a message's parts into the one string that a template prints.


class TextTurn(Struct, frozen=True):
    """A turn whose content is one string."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""


def as_text(turn: Turn, images: list[Image]) -> TextTurn:
    """Each image is added to `images`, and leaves its mark in the text. A newline parts two texts, and nothing else."""
    if len(turn.content) == 1 and type(only := turn.content[0]) is TextPart:
        return TextTurn(turn.role, only.text, turn.reasoning, turn.calls, turn.call_id, turn.name)
    pieces, follows_text = [], False
    for part in turn.content:
        if isinstance(part, Image):
            pieces.append(numbered_mark(len(images)))
            images.append(part)
        else:
            assert isinstance(part, TextPart), "pipeline/media.py has replaced all other media"
            pieces += ("\n", part.text) if follows_text else (part.text,)
        follows_text = isinstance(part, TextPart)
    return TextTurn(turn.role, "".join(pieces), turn.reasoning, turn.calls, turn.call_id, turn.name)


# Gives the text before a past call its own message, for a template with channels that has no place for it.
#
# Such a template would print the text as reasoning, or as the final answer, and then drop the reasoning of the whole
# tool
# loop. So the text passes through the template inside the call's name, between two marks, and is then moved to its
# place.

_MARK = secrets.token_hex(16)


def with_text_in_call(turn: TextTurn) -> TextTurn:
    first, *others = turn.calls
    marked = ToolCall(first.id, first.name + _MARK + turn.content + _MARK, first.arguments)
    return replace(turn, content="", calls=(marked, *others))


def place_preambles(rendered: str, format: Format) -> str:
    """Moves each text to a message before its call. A result's header may repeat the name, and there it is dropped."""
    if not (channels := format.channels):
        return rendered
    pieces = rendered.split(_MARK)
    for at in range(1, len(pieces), 2):
        before, start, header = pieces[at - 1].rpartition(channels.start)
        message = start and start + channels.preamble_header + pieces[at] + channels.close[0]
        pieces[at - 1 : at + 1] = before + message + start + header, ""
    return "".join(pieces)


def adapt_messages(
    turns: list[TextTurn], capabilities: TemplateCapabilities, format: Format, notes: list[str]
) -> list[Json]:
    """The messages to give the template. `notes` are the gateway's own additions to the system text."""
    if capabilities.empty_reply == "dropped":
        turns = [turn for turn in turns if not _is_empty_reply(turn, capabilities)]
    turns = _place_system_text(turns, capabilities, notes)
    turns = _pair_results(turns, capabilities, format)
    if capabilities.reasoning == "written":
        turns = _write_reasoning(turns, format)
    if capabilities.needs_user and not any(turn.role == "user" for turn in turns):
        turns = [*turns[:1], TextTurn("user", instructions.USER_FILLER), *turns[1:]]
        turns[:2] = sorted(turns[:2], key=lambda turn: ("system", "user", "assistant", "tool").index(turn.role))
    if capabilities.alternates or capabilities.bridges_results:
        turns = _alternate(turns, capabilities)
    return [_message(turn, capabilities) for turn in turns]


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def parsed_arguments(call: ToolCall) -> Json:
    """A past call's arguments as an object. Broken ones are shown as written, so that the model can do better."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        arguments = None
    if isinstance(arguments, dict) and (len(call.arguments) < 2 * MAX_NESTING or count_values(arguments) is not None):
        return arguments
    return {"invalid_arguments": call.arguments}


def completed_definition(definition: Json) -> Json:
    """A tool's definition, with the optional fields that templates take for granted."""
    parameters = {"type": "object", "properties": {}, "required": []} | (definition.get("parameters") or {})
    if isinstance(parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": ""} | schema if isinstance(schema, dict) else schema
            for key, schema in parameters["properties"].items()
        }
    return definition | {"description": definition.get("description", ""), "parameters": parameters}


def _is_empty_reply(turn: TextTurn, capabilities: TemplateCapabilities) -> bool:
    has_thought_part = turn.reasoning and capabilities.reasoning == "part"
    return turn.role == "assistant" and not (turn.content.strip() or turn.calls or has_thought_part)


def _place_system_text(turns: list[TextTurn], capabilities: TemplateCapabilities, notes: list[str]) -> list[TextTurn]:
    leading = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
    text, rest = joined(*(turn.content for turn in turns[:leading]), *notes), turns[leading:]
    if capabilities.late_system == "user":
        rest = [TextTurn("user", instructions.late_system(t.content)) if t.role == "system" else t for t in rest]
    if capabilities.system == "native":
        return [TextTurn("system", text), *rest] if text or leading else rest
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=joined(text, rest[0].content)), *rest[1:]]
    return [TextTurn("user", text), *rest] if text or not rest else rest


def _pair_results(turns: list[TextTurn], capabilities: TemplateCapabilities, format: Format) -> list[TextTurn]:
    """Puts each result after its call and in the calls' order, since many templates pair them by position."""
    paired: list[TextTurn] = []
    index = 0  # of the next call
    for turn, results in _with_results(turns):
        if not turn.calls:
            paired.append(turn)
            continue
        check_time()
        calls, answers = [], {}
        for at, call in enumerate(turn.calls):
            own_id = native_id(format, call.id, call.name, index + at)
            calls.append(call if own_id == call.id else ToolCall(own_id, call.name, call.arguments))
            if at in results:
                answers[at] = TextTurn("tool", results[at].content, call_id=own_id, name=call.name)
        paired += _call_and_results(replace(turn, calls=tuple(calls)), answers, capabilities, format, index)
        index += len(calls)
    return paired


def _with_results(turns: list[TextTurn]) -> list[tuple[TextTurn, dict[int, TextTurn]]]:
    """Each turn that is no result, with the results of its calls by position. One with no call becomes user text."""
    groups: list[tuple[TextTurn, dict[int, TextTurn]]] = []
    waiting: dict[str, tuple[dict[int, TextTurn], list[int]]] = {}  # by a call's id; the last position comes first
    for turn in turns:
        if turn.role != "tool":
            results: dict[int, TextTurn] = {}
            groups.append((turn, results))
            for position in reversed(range(len(turn.calls))):
                call_id = turn.calls[position].id
                if call_id not in waiting or waiting[call_id][0] is not results:
                    waiting[call_id] = results, []
                waiting[call_id][1].append(position)
        elif turn.call_id in waiting and waiting[turn.call_id][1]:
            results, positions = waiting[turn.call_id]
            results[positions.pop()] = turn
        else:
            groups.append((TextTurn("user", instructions.tool_result(turn.name, turn.content)), {}))
    return groups


def _call_and_results(
    turn: TextTurn, results: dict[int, TextTurn], capabilities: TemplateCapabilities, format: Format, index: int
) -> Iterator[TextTurn]:
    if capabilities.results == "user":
        results = {at: TextTurn("user", instructions.tool_result(r.name, r.content)) for at, r in results.items()}
    if capabilities.calls == "written":
        text = write_calls(format, [(call.name, parsed_arguments(call)) for call in turn.calls], index)
        yield replace(turn, content=f"{turn.content}\n{text}" if turn.content else text, calls=())
        yield from results.values()
        return
    if turn.content and capabilities.call_text == "before":
        yield TextTurn("assistant", turn.content)
        turn = replace(turn, content="")
    elif turn.content and capabilities.call_text == "preamble":
        turn = with_text_in_call(turn)
    if capabilities.parallel == "native":
        yield from (turn, *results.values())
        return
    for position, call in enumerate(turn.calls):
        yield replace(turn if position == 0 else TextTurn("assistant"), calls=(call,))
        if position in results:
            yield results[position]


def _write_reasoning(turns: list[TextTurn], format: Format) -> list[TextTurn]:
    """Writes reasoning into the assistant's text, for the turns since the user last spoke."""
    if not (markers := format.reasoning):
        return turns
    start = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return turns[:start] + [
        replace(turn, content=f"{markers.open[0].strip()}\n{turn.reasoning}\n{markers.close[0]}\n{turn.content}")
        if turn.reasoning
        else turn
        for turn in turns[start:]
    ]


def _alternate(turns: list[TextTurn], capabilities: TemplateCapabilities) -> list[TextTurn]:
    result: list[TextTurn] = []
    for (role, plain), group in groupby(turns, lambda turn: (turn.role, turn.role != "tool" and not turn.calls)):
        run = list(group)
        if plain and capabilities.alternates:
            run = [TextTurn(role, joined(*(turn.content for turn in run)), joined(*(turn.reasoning for turn in run)))]
        previous = result[-1] if result else TextTurn("system")
        if (
            role == "assistant"
            and capabilities.alternates
            and previous.role in ("system", "assistant")
            and not previous.calls
        ):
            result.append(TextTurn("user", instructions.USER_FILLER))
        elif role == "user" and capabilities.bridges_results and (previous.role == "tool" or previous.calls):
            result.append(TextTurn("assistant", instructions.ASSISTANT_FILLER))
        elif role == "assistant" and not plain and capabilities.bridges_results and previous.role == "assistant":
            result.append(TextTurn("user", instructions.USER_FILLER))
        result += run
    return result


def _message(turn: TextTurn, capabilities: TemplateCapabilities) -> Json:
    message: Json = {"role": turn.role, "content": turn.content}
    if capabilities.content == "parts":
        message["content"] = [{"type": "text", "text": turn.content}]
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    if turn.reasoning and capabilities.reasoning == "part":
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif (turn.reasoning and capabilities.reasoning == "field") or (
        turn.role == "assistant" and capabilities.needs_reasoning_key
    ):
        message["reasoning_content"] = message["reasoning"] = message["thinking"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [_call(call, capabilities) for call in turn.calls]
    return message


def _call(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = (call.arguments.strip() or "{}") if capabilities.calls == "string" else parsed_arguments(call)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
