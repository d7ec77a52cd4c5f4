"""Input items, merged into the turns that a template expects."""

import json
import logging
from typing import Literal

from pydantic import BaseModel

from thinkgate_parsers import ToolCall

from ...core.errors import unsupported
from ...core.json import Json
from ...core.request import Turn
from ..bodies import validated
from ..custom_tools import INPUT
from ..openai import Content, parts_of
from ..turns import merge_replies
from .reasoning import reasoning_text
from .tools import flat_name

log = logging.getLogger("thinkgate")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_HOSTED = ("_call", "_output", "_tools", "_request", "_response")  # how the types of hosted tools' items end


class InputMessage(BaseModel):
    """An input item that is a message."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None


class InputCall(BaseModel):
    """An input item that is a past call, to a function or a custom tool."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str | None = None


class InputResult(BaseModel):
    """An input item that is a call's output."""

    call_id: str
    output: Content = None


def kind_of(item: Json) -> str:
    return str(item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"))


def to_turns(items: list[Json], first_new: int) -> list[Turn]:
    """The items as turns. `first_new` is where this request's own input begins, after any stored items."""
    answered = {str(item.get("call_id")) for item in items if kind_of(item) in _RESULTS}
    pieces: list[Turn] = []
    for at, item in enumerate(items):
        if kind_of(item) in _CALLS and item.get("status") == "incomplete" and str(item.get("call_id")) not in answered:
            continue  # it was cut off, and never ran
        if piece := _turn(item, f"input[{at - first_new}]"):
            pieces.append(piece)
    return merge_replies(pieces)


def _turn(item: Json, place: str) -> Turn | None:
    kind = kind_of(item)
    if kind == "message":
        message = validated(InputMessage, item, place)
        role = "system" if message.role == "developer" else message.role
        return Turn(role, parts_of(message.content, f"{place}.content"))
    if kind == "reasoning":
        return Turn("assistant", reasoning=text) if (text := reasoning_text(item)) else None
    if kind in _CALLS:
        call = validated(InputCall, item, place)
        arguments = call.arguments if call.input is None else {INPUT: call.input}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return Turn("assistant", calls=(ToolCall(call.call_id, flat_name(call.name, call.namespace), text),))
    if kind in _RESULTS:
        result = validated(InputResult, item, place)
        return Turn("tool", parts_of(result.output, f"{place}.output"), call_id=result.call_id)
    if not kind.endswith(_HOSTED):
        raise unsupported(f"{place}.type", f"the gateway cannot show a model an item of type {kind[:40]}")
    if kind != "additional_tools":
        log.info("skipped an input item of type %r: it belongs to a hosted tool", kind[:40])
    return None


def as_listed(item: Json) -> Json:
    """An item with every field that a listing of input items must have."""
    item = item | {"type": kind_of(item)}
    if item["type"] == "message":
        is_output, content = item["role"] == "assistant", item.get("content") or []
        parts = [
            {"text": part} if isinstance(part, str) else part
            for part in ([content] if isinstance(content, str) else content)
        ]
        item["content"] = [_listed_part(part, is_output) for part in parts]
    defaults: Json = {"summary": []} if item["type"] == "reasoning" else {"status": "completed"}
    return defaults | {key: value for key, value in item.items() if value is not None}


def _listed_part(part: Json, is_output: bool) -> Json:
    if "text" not in part:
        return {"detail": "auto"} | part if part.get("type") == "input_image" else part
    return (
        {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
        if is_output
        else part | {"type": "input_text"}
    )
