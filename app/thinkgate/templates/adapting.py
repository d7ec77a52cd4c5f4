"""Reshapes a conversation until a template prints all of it.

Each repair looks only at a turn and its neighbours, so a longer conversation begins with the same bytes as a shorter
one, and the engine's prefix cache holds.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, groupby

import msgspec

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers._format.ids import native_id
from thinkgate_parsers._format.writer import write_calls

from ..core.json import is_too_deep
from ..core.request import Json, Turn
from . import instructions
from .capabilities import TemplateCapabilities


def adapt_messages(
    turns: list[Turn], capabilities: TemplateCapabilities, format: Format, notes: list[str]
) -> list[Json]:
    """`notes` are the gateway's own additions to the system text."""
    turns = _place_system_text(turns, capabilities, notes)
    turns = list(_pair_results(turns, capabilities, format))
    if capabilities.reasoning == "written":
        turns = _write_reasoning(turns, format)
    if capabilities.needs_user and not any(turn.role == "user" for turn in turns):
        turns = [*turns[:1], Turn("user", instructions.USER_FILLER), *turns[1:]]
        turns[:2] = sorted(turns[:2], key=lambda turn: ("system", "user", "assistant", "tool").index(turn.role))
    if capabilities.alternates or capabilities.bridges_results:
        turns = _alternate(turns, capabilities)
    return [_message(turn, capabilities) for turn in turns]


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def parsed_arguments(call: ToolCall) -> Json:
    """A past call may be the model's own mistake. It is shown what it wrote, so that it can do better."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        arguments = None
    if isinstance(arguments, dict) and not is_too_deep(arguments):
        return arguments
    return {"invalid_arguments": call.arguments}


def _place_system_text(turns: list[Turn], capabilities: TemplateCapabilities, notes: list[str]) -> list[Turn]:
    leading = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
    text, rest = joined(*(turn.content for turn in turns[:leading]), *notes), turns[leading:]
    if capabilities.late_system == "user":
        rest = [Turn("user", instructions.late_system(t.content)) if t.role == "system" else t for t in rest]
    if capabilities.system == "native":
        return [Turn("system", text), *rest] if text or leading else rest
    if rest and rest[0].role == "user":
        return [replace(rest[0], content=joined(text, rest[0].content)), *rest[1:]]
    return [Turn("user", text), *rest] if text or not rest else rest


def _pair_results(turns: list[Turn], capabilities: TemplateCapabilities, format: Format) -> Iterator[Turn]:
    """Puts each result after its call and in the calls' order, since many templates pair them by position."""
    exchanges: list[tuple[Turn, dict[int, Turn]]] = []
    waiting: dict[str, list[tuple[dict[int, Turn], int]]] = {}
    for turn in turns:
        if turn.role != "tool":
            exchanges.append((turn, {}))
            waiting |= {call.id: [] for call in turn.calls}
            for position, call in enumerate(turn.calls):
                waiting[call.id].append((exchanges[-1][1], position))
        elif waiting.get(turn.call_id):
            results, position = waiting[turn.call_id].pop(0)
            results[position] = turn
        else:
            exchanges.append((Turn("user", instructions.tool_result(turn.name, turn.content)), {}))
    indexes = count()
    for turn, results in exchanges:
        if turn.calls:
            numbered = [(next(indexes), call) for call in turn.calls]
            calls = tuple(replace(call, id=native_id(format, call.id, call.name, at)) for at, call in numbered)
            answers = {at: replace(results[at], call_id=calls[at].id, name=calls[at].name) for at in sorted(results)}
            yield from _exchange(replace(turn, calls=calls), answers, capabilities, format, numbered[0][0])
        else:
            yield turn


def _exchange(
    turn: Turn, results: dict[int, Turn], capabilities: TemplateCapabilities, format: Format, index: int
) -> Iterator[Turn]:
    if capabilities.results == "user":
        results = {at: Turn("user", instructions.tool_result(r.name, r.content)) for at, r in results.items()}
    if capabilities.calls == "written":
        text = write_calls(format, [(call.name, parsed_arguments(call)) for call in turn.calls], index)
        yield replace(turn, content=f"{turn.content}\n{text}" if turn.content else text, calls=())
        yield from results.values()
        return
    if turn.content and capabilities.call_text == "before":
        yield Turn("assistant", turn.content)
        turn = replace(turn, content="")
    if capabilities.parallel == "native":
        yield from (turn, *results.values())
        return
    for position, call in enumerate(turn.calls):
        yield replace(turn if position == 0 else Turn("assistant"), calls=(call,))
        if position in results:
            yield results[position]


def _write_reasoning(turns: list[Turn], format: Format) -> list[Turn]:
    """Like the templates that print reasoning themselves, this keeps it only since the user last spoke."""
    if not (markers := format.reasoning):
        return turns
    start = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return turns[:start] + [
        replace(turn, content=f"{markers.open[0].strip()}\n{turn.reasoning}\n{markers.close[0]}\n{turn.content}")
        if turn.reasoning
        else turn
        for turn in turns[start:]
    ]


def _alternate(turns: list[Turn], capabilities: TemplateCapabilities) -> list[Turn]:
    result: list[Turn] = []
    for (role, plain), group in groupby(turns, lambda turn: (turn.role, turn.role != "tool" and not turn.calls)):
        run = list(group)
        if plain and capabilities.alternates:
            run = [Turn(role, joined(*(turn.content for turn in run)), joined(*(turn.reasoning for turn in run)))]
        previous = result[-1] if result else Turn("system")
        if (
            role == "assistant"
            and capabilities.alternates
            and previous.role in ("system", "assistant")
            and not previous.calls
        ):
            result.append(Turn("user", instructions.USER_FILLER))
        elif role == "user" and capabilities.bridges_results and (previous.role == "tool" or previous.calls):
            result.append(Turn("assistant", instructions.ASSISTANT_FILLER))
        elif role == "assistant" and not plain and capabilities.bridges_results and previous.role == "assistant":
            result.append(Turn("user", instructions.USER_FILLER))
        result += run
    return result


def _message(turn: Turn, capabilities: TemplateCapabilities) -> Json:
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
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    if turn.calls:
        message["tool_calls"] = [_call(call, capabilities) for call in turn.calls]
    return message


def _call(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments = (call.arguments.strip() or "{}") if capabilities.calls == "string" else parsed_arguments(call)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
