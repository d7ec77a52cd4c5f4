"""A Chat Completions body, as the one request."""

from typing import Any, Literal, Self

from msgspec.structs import replace
from pydantic import BaseModel, Field, model_validator

from thinkgate_parsers import ToolCall

from ...core.deadline import check_time
from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Effort, Request, Role, TextPart, Tool, ToolChoice, Turn
from ..bodies import NO_ENTRIES, Entries, Options, validated
from ..fields import Stops, TokenLimit, format_binding
from ..openai import Content, SharedFields, parts_of
from ..tools import INPUT, as_function, force_tool, function_tool, offer_tools, without_mark
from ..turns import json_text, text_of

_THOUGHTS = ("thinking", "reasoning")
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class PastFunction(BaseModel):
    """The function of a call in the history."""

    name: str
    arguments: Any = None


class PastCustomTool(BaseModel):
    """The custom tool of a call in the history."""

    name: str
    input: str = ""


class PastCall(BaseModel):
    """A call in the history."""

    id: str | None = None
    function: PastFunction | None = None
    custom: PastCustomTool | None = None

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("a call needs 'function' or 'custom'")
        return self

    def as_call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, json_text({INPUT: self.custom.input}))
        assert self.function
        return ToolCall(self.id or "", self.function.name, _as_text(self.function.arguments))


class ChatMessage(BaseModel):
    """An entry of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Entries[PastCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None


class StreamOptions(Options):
    """A body's `stream_options`."""

    include_usage: bool | None = None


class ChatBody(SharedFields):
    """The body of a Chat Completions request."""

    api = "chat"

    messages: Entries[ChatMessage] = Field(min_length=1)
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    n: int = Field(default=1, ge=1, le=65536)  # an encoder is made for each before `limits.choices` is checked
    stop: Stops = NO_ENTRIES
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    response_format: Json | None = None
    stream_options: StreamOptions = StreamOptions()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    functions: Entries[Json] = NO_ENTRIES
    function_call: Literal["none", "auto"] | Json = "auto"
    modalities: Entries[str] = NO_ENTRIES

    def custom_tools(self) -> frozenset[str]:
        return frozenset(tool["custom"]["name"] for tool in self.tools if tool.get("type") == "custom")


def decode(body: ChatBody, size: int = 0) -> Request:
    """`size` is that of the body's JSON, in bytes."""
    if body.functions and body.tools:
        raise bad_request("'functions' is the older form of 'tools', and cannot be given beside it.", "functions")
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "replies are text only")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise bad_request("'continue_final_message' needs a final assistant message.", "continue_final_message")
    offer = _functions(body) if body.functions else _tools(body)
    answer_format = format_binding(body.response_format, "response_format")
    turns = [_turn(message, f"messages[{at}].content") for at, message in enumerate(body.messages)]
    return replace(
        body.as_request(turns, offer, answer_format, size),
        thinking=body.thinking_options(body.reasoning_effort),
        max_tokens=body.n_predict or body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
        n=body.n,
        logprobs=body.top_logprobs or (0 if body.logprobs else None),
        add_generation_prompt=body.add_generation_prompt,
        continue_final=body.continue_final_message,
    )


def _turn(message: ChatMessage, place: str) -> Turn:
    check_time()
    role = _ROLES.get(message.role, "tool")
    if role == "assistant":
        return _assistant(message, place)
    return Turn(role, parts_of(message.content, place), call_id=message.tool_call_id or "", name=message.name or "")


def _assistant(message: ChatMessage, place: str) -> Turn:
    content, reasoning = message.content, message.reasoning_content or message.reasoning or ""
    if isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THOUGHTS]
        content = [part for part in content if isinstance(part, str) or part.get("type") not in _THOUGHTS]
        reasoning = reasoning or "\n".join(_thought(part, place) for part in thoughts)
    past = message.tool_calls or ([PastCall(function=message.function_call)] if message.function_call else [])
    calls = tuple(map(PastCall.as_call, past))
    text = (text_of(parts_of(content, place)) if isinstance(content, list) else content) or message.refusal
    return Turn("assistant", (TextPart(text),) if text else (), reasoning, calls)


def _thought(part: Json, place: str) -> str:
    inner = validated(ChatMessage, {"role": "assistant", "content": part.get("thinking") or part.get("text")}, place)
    return text_of(parts_of(inner.content, place))


def _as_text(arguments: object) -> str:
    if isinstance(arguments, str):
        return without_mark(arguments)
    return json_text(arguments or {})


def _tools(body: ChatBody) -> tuple[tuple[Tool, ...], ToolChoice]:
    tools, parallel = [], body.parallel_tool_calls
    for at, tool in enumerate(body.tools):
        if (kind := tool.get("type", "function")) not in ("function", "custom"):
            raise unsupported(f"tools[{at}].type", "this route takes only function tools and custom tools")
        if kind not in tool:
            shape = f'{{"type": "{kind}", "{kind}": {{"name": ...}}}}'
            raise bad_request(f"On Chat Completions, write 'tools[{at}]' as {shape}.", f"tools[{at}].{kind}")
        is_custom = kind == "custom" and isinstance(tool.get(kind), dict)
        tools.append(function_tool(as_function(tool[kind]) if is_custom else tool.get(kind), f"tools[{at}].{kind}"))
    match body.tool_choice:
        case str(mode):
            return offer_tools(tools, mode, None, parallel=parallel)
        case {"function": {"name": name}} | {"custom": {"name": name}}:
            return force_tool(tools, name)
        case {"allowed_tools": {"tools": list(allowed), **rest}}:
            return offer_tools(tools, rest.get("mode", "auto"), map(_name_of, allowed), parallel=parallel)
    raise bad_request("'tool_choice' must be none, auto, required, a function or allowed_tools.", "tool_choice")


def _functions(body: ChatBody) -> tuple[tuple[Tool, ...], ToolChoice]:
    """The older form of tools, whose reply has room for one call."""
    tools = [function_tool(function, f"functions[{at}]") for at, function in enumerate(body.functions)]
    if isinstance(body.function_call, str):
        return offer_tools(tools, body.function_call, None, parallel=False)
    return force_tool(tools, body.function_call.get("name"))


def _name_of(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            return name
    return tool
