"""Decodes a Chat Completions body to a `Request`. Each of its messages becomes one turn."""

from typing import Any, Literal, Self

from msgspec.structs import replace
from pydantic import BaseModel, Field, model_validator

from thinkgate_parsers import ToolCall

from ...core.deadline import check_time
from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Effort, Request, Role, Tool, Turn
from ..bodies import NO_ENTRIES, Entries, Options, validated
from ..fields import constraint_of
from ..openai import Content, OpenAIFields, parts_of
from ..tools import INPUT, Offer, custom_as_function, force_tool, function_tool, offer_tools, without_mark
from ..turns import json_text, text_of, text_parts
from ..values import Stops, TokenLimit

_REASONING_PARTS = ("thinking", "reasoning")  # the types of the parts in which some clients send reasoning back
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class PastFunction(BaseModel):
    """The function of a call in the history."""

    name: str
    arguments: Any = None

    def as_call(self, call_id: str) -> ToolCall:
        if isinstance(self.arguments, str):
            return ToolCall(call_id, self.name, without_mark(self.arguments))
        return ToolCall(call_id, self.name, json_text(self.arguments or {}))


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
        call_id = self.id or ""
        if self.custom:
            return ToolCall(call_id, self.custom.name, json_text({INPUT: self.custom.input}))
        assert self.function
        return self.function.as_call(call_id)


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


class ChatBody(OpenAIFields):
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
    function_call: Literal["none", "auto", "required"] | Json = "auto"
    modalities: Entries[str] = NO_ENTRIES
    # For training and evaluation. All but the last are vLLM's.
    return_token_ids: bool = False
    return_prompt_text: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0, le=20)
    invalid_output: Literal["error", "return"] | None = None

    def custom_tools(self) -> frozenset[str]:
        """The names of the custom tools. The tools must have been decoded, which checks their shape."""
        return frozenset(tool["custom"]["name"] for tool in self.tools if tool.get("type") == "custom")


def decode(body: ChatBody, size: int = 0) -> Request:
    """`size` is that of the body's JSON, in bytes."""
    if body.functions and body.tools:
        raise bad_request("'functions' is the older form of 'tools', and cannot be given beside it.", "functions")
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "replies are text only")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise bad_request("'continue_final_message' needs a final assistant message.", "continue_final_message")
    if body.functions:
        offer = _offer_functions(body)
    else:
        offer = _offer_tools(body)
    constraint = constraint_of(body.response_format, "response_format")
    turns = [_turn(message, f"messages[{at}].content") for at, message in enumerate(body.messages)]
    return replace(
        body.as_request(turns, offer, constraint, size),
        thinking=body.thinking_options(body.reasoning_effort),
        max_tokens=body.n_predict or body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, body.stop)),
        n=body.n,
        logprobs=body.logprob_alternatives(are_asked_for=body.logprobs),
        shows_usage=not body.stream or bool(body.stream_options.include_usage),
        streams_logprobs=body.stream,
        prompt_logprobs=body.prompt_logprobs,
        returns_ids=body.return_token_ids,
        invalid_output=body.invalid_output,
        add_generation_prompt=body.add_generation_prompt,
        continue_final=body.continue_final_message,
    )


def _turn(message: ChatMessage, place: str) -> Turn:
    check_time()
    role = _ROLES[message.role]
    if role == "assistant":
        return _assistant_turn(message, place)
    return Turn(role, parts_of(message.content, place), call_id=message.tool_call_id or "", name=message.name or "")


def _assistant_turn(message: ChatMessage, place: str) -> Turn:
    reasoning = message.reasoning_content or message.reasoning or ""
    text = message.content
    if isinstance(text, list):
        thoughts, others = _part_thoughts(text)
        if not reasoning:
            reasoning = "\n".join(_thought_text(part, place) for part in thoughts)
        text = text_of(parts_of(others, place))
    calls: tuple[ToolCall, ...] = ()
    if message.tool_calls:
        calls = tuple(map(PastCall.as_call, message.tool_calls))
    elif message.function_call:
        calls = (message.function_call.as_call(call_id=""),)
    return Turn("assistant", text_parts(text or message.refusal), reasoning, calls)


def _part_thoughts(content: list[Json | str]) -> tuple[list[Json], list[Json | str]]:
    """The parts that hold reasoning, and the others."""
    thoughts = []
    others = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
            thoughts.append(part)
        else:
            others.append(part)
    return thoughts, others


def _thought_text(part: Json, place: str) -> str:
    """The text of a reasoning part. It may be a string or a list of parts, as a message's content may."""
    content = part.get("thinking") or part.get("text")
    message = validated(ChatMessage, {"role": "assistant", "content": content}, place)
    return text_of(parts_of(message.content, place))


def _offer_tools(body: ChatBody) -> Offer:
    tools = [_tool(tool, f"tools[{at}]") for at, tool in enumerate(body.tools)]
    parallel = body.parallel_tool_calls
    match body.tool_choice:
        case str(mode):
            return offer_tools(tools, mode, None, parallel=parallel)
        case {"function": {"name": name}} | {"custom": {"name": name}}:
            return force_tool(tools, name)
        case {"allowed_tools": {"tools": list(allowed), **rest}}:
            return offer_tools(tools, rest.get("mode", "auto"), map(_name_of, allowed), parallel=parallel)
    raise bad_request("'tool_choice' must be none, auto, required, a function or allowed_tools.", "tool_choice")


def _tool(tool: Json, place: str) -> Tool:
    kind = tool.get("type", "function")
    if kind not in ("function", "custom"):
        raise unsupported(f"{place}.type", "this route takes only function tools and custom tools")
    if kind not in tool:
        shape = f'{{"type": "{kind}", "{kind}": {{"name": ...}}}}'
        raise bad_request(f"On Chat Completions, write '{place}' as {shape}.", f"{place}.{kind}")
    definition = tool[kind]
    if kind == "custom" and isinstance(definition, dict):
        definition = custom_as_function(definition)
    return function_tool(definition, f"{place}.{kind}")


def _offer_functions(body: ChatBody) -> Offer:
    """The offer for the older form of tools, whose reply has room for one call."""
    tools = [function_tool(function, f"functions[{at}]") for at, function in enumerate(body.functions)]
    if isinstance(body.function_call, str):
        return offer_tools(tools, body.function_call, None, parallel=False)
    return force_tool(tools, body.function_call.get("name"))


def _name_of(tool: object) -> object:
    """The name in an entry of `allowed_tools`."""
    match tool:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            return name
    return tool
