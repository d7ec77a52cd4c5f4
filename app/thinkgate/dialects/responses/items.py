"""Input items, merged into the turns that a template expects."""

import json
import logging
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from thinkgate_parsers import ToolCall

from ...core.errors import unsupported
from ...core.request import Json, Turn
from ..bodies import validated
from ..openai import Content, text_of
from .reasoning import reasoning_text
from .tools import INPUT, flat_name

log = logging.getLogger("thinkgate")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_HOSTED = ("_call", "_output", "_tools", "_request", "_response")  # how the types of hosted tools' items end


class InputMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None


class InputCall(BaseModel):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str | None = None


class InputResult(BaseModel):
    call_id: str
    output: Content = None


def kind_of(item: Json) -> str:
    return str(item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"))


def to_turns(items: list[Json], first_new: int) -> list[Turn]:
    """`first_new` is where this request's own input begins, after any stored items."""
    answered = {str(item.get("call_id")) for item in items if kind_of(item) in _RESULTS}
    turns: list[Turn] = []
    for at, item in enumerate(items):
        if kind_of(item) in _CALLS and item.get("status") == "incomplete" and str(item.get("call_id")) not in answered:
            continue  # it was cut off, and never ran
        turn = _turn(item, f"input[{at - first_new}]")
        if turn and turns and turn.role == turns[-1].role == "assistant":
            turns[-1] = _merged(turns[-1], turn)
        elif turn:
            turns.append(turn)
    return turns


def _turn(item: Json, place: str) -> Turn | None:
    kind = kind_of(item)
    if kind == "message":
        message = validated(InputMessage, item, place)
        return Turn(
            "system" if message.role == "developer" else message.role, text_of(message.content, f"{place}.content")
        )
    if kind == "reasoning":
        return Turn("assistant", reasoning=text) if (text := reasoning_text(item)) else None
    if kind in _CALLS:
        call = validated(InputCall, item, place)
        arguments = call.arguments if call.input is None else {INPUT: call.input}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return Turn("assistant", calls=(ToolCall(call.call_id, flat_name(call.name, call.namespace), text),))
    if kind in _RESULTS:
        result = validated(InputResult, item, place)
        return Turn("tool", text_of(result.output, f"{place}.output", is_result=True), call_id=result.call_id)
    if not kind.endswith(_HOSTED):
        raise unsupported(f"{place}.type", f"the gateway cannot show a model an item of type {kind[:40]}")
    if kind != "additional_tools":
        log.info("skipped an input item of type %r: it belongs to a hosted tool", kind[:40])
    return None


def _merged(turn: Turn, more: Turn) -> Turn:
    return replace(
        turn,
        reasoning="\n\n".join(filter(None, (turn.reasoning, more.reasoning))),
        content="\n\n".join(filter(None, (turn.content, more.content))),
        calls=turn.calls + more.calls,
    )


def as_listed(item: Json) -> Json:
    """An item with every field that a listing of input items must have."""
    item = item | {"type": kind_of(item)}
    if item["type"] == "message":
        is_output, content = item["role"] == "assistant", item.get("content") or []
        parts = [
            {"text": part} if isinstance(part, str) else part
            for part in ([content] if isinstance(content, str) else content)
        ]
        kind: Json = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        item["content"] = [kind | part | ({"type": kind["type"]} if "text" in part else {}) for part in parts]
    defaults: Json = {"summary": []} if item["type"] == "reasoning" else {"status": "completed"}
    return defaults | {key: value for key, value in item.items() if value is not None}
