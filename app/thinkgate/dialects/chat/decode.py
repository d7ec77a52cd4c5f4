"""A Chat Completions body, as the one request."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from thinkgate_parsers import ToolCall

from ...core.errors import bad_request, unsupported
from ...core.request import Effort, Json, Request, Role, Turn
from ..bodies import validated
from ..openai import Content, SharedFields, TokenLimit, answer_schema, function_tool, text_of, tool_fields

Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(max_length=64),
]
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class PastFunction(BaseModel):
    name: str
    arguments: Any = None


class PastCall(BaseModel):
    id: str | None = None
    function: PastFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: str = "text"
    json_schema: Json | None = None


class ChatBody(SharedFields):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: int = Field(default=1, ge=1)
    stop: Stops = []
    logprobs: bool = False
    logit_bias: dict[str, float] = {}
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream_options: StreamOptions = StreamOptions()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    functions: list[Any] = []
    modalities: list[str] = []


def decode(body: ChatBody) -> Request:
    if body.functions:
        raise unsupported("functions", "use 'tools'")
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "replies are text only")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise bad_request("'continue_final_message' needs a final assistant message.", "continue_final_message")
    fields, wanted = body.request_fields(), body.response_format
    if body.logit_bias:
        fields["sampling"]["logit_bias"] = body.logit_bias
    fields["effort"] = body.reasoning_effort or fields["effort"]
    return Request(
        turns=_turns(body.messages),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
        n=body.n,
        logprobs=body.top_logprobs or (0 if body.logprobs else None),
        answer_schema=answer_schema(wanted.type, (wanted.json_schema or {}).get("schema"), "response_format"),
        add_generation_prompt=body.add_generation_prompt,
        continue_final=body.continue_final_message,
        **fields,
        **_tool_fields(body),
    )


def _turns(messages: list[ChatMessage]) -> list[Turn]:
    turns: list[Turn] = []
    for at, message in enumerate(messages):
        role, place = _ROLES.get(message.role, "tool"), f"messages[{at}].content"
        if role == "assistant":
            turns.append(_assistant(message, place))
            continue
        text = text_of(message.content, place, is_result=role == "tool")
        turns.append(Turn(role, text, call_id=message.tool_call_id or "", name=message.name or ""))
    return turns


def _assistant(message: ChatMessage, place: str) -> Turn:
    content, reasoning = message.content, message.reasoning_content or message.reasoning or ""
    if isinstance(content, list):
        thoughts = [
            part for part in content if isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")
        ]
        content = [part for part in content if part not in thoughts]
        reasoning = reasoning or "\n".join(_thought(part, place) for part in thoughts)
    past = message.tool_calls or ([PastCall(function=message.function_call)] if message.function_call else [])
    calls = tuple(ToolCall(call.id or "", call.function.name, _as_text(call.function.arguments)) for call in past)
    return Turn("assistant", text_of(content, place) or message.refusal or "", reasoning, calls)


def _thought(part: Json, place: str) -> str:
    inner = validated(ChatMessage, {"role": "assistant", "content": part.get("thinking") or part.get("text")}, place)
    return text_of(inner.content, place)


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _tool_fields(body: ChatBody) -> Json:
    tools = []
    for at, tool in enumerate(body.tools):
        if tool.get("type", "function") != "function":
            raise unsupported(f"tools[{at}].type", "this route takes only function tools")
        tools.append(function_tool(tool.get("function"), f"tools[{at}].function"))
    match body.tool_choice:
        case str(mode):
            return tool_fields(tools, mode, None)
        case {"function": {"name": name}}:
            return tool_fields(tools, "required", [name], named=True)
        case {"allowed_tools": {"tools": list(allowed), **rest}}:
            return tool_fields(tools, rest.get("mode", "auto"), map(_name_of, allowed))
    raise bad_request("'tool_choice' must be none, auto, required, a function or allowed_tools.", "tool_choice")


def _name_of(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return tool
