"""The fields that mean the same on both APIs, and what both need from an encoder."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field

from ..config.schema import Sampling
from ..core.errors import ApiError, bad_request, unsupported
from ..core.events import Event, Usage
from ..core.request import Effort, Json
from .bodies import validated

TokenLimit = Annotated[int, Field(gt=0, lt=2**31)]
Content = str | list[Json | str] | None

_OWN_KWARGS = ("messages", "tools", "add_generation_prompt")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")


class Encoder(Protocol):
    """Each method gives the bytes to send. For a reply that is not streamed, only `close` gives any."""

    def open(self) -> bytes: ...
    def encode(self, index: int, events: list[Event]) -> bytes: ...
    def heartbeat(self) -> bytes: ...
    async def close(self, usage: Usage) -> bytes: ...
    async def fail(self, error: ApiError, usage: Usage) -> bytes: ...


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    summary: str | None = None


class Function(BaseModel):
    name: str = Field(pattern=r'^[^\s<>"]{1,256}$')
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class SharedFields(Sampling):
    model: str
    stream: bool = False
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None
    thinking_budget: int | None = Field(default=None, ge=0)
    thinking_token_budget: int | None = Field(default=None, ge=0)  # vLLM's name for it
    chat_template_kwargs: Json = {}

    def request_fields(self) -> Json:
        for name in _OWN_KWARGS:
            if name in self.chat_template_kwargs:
                raise bad_request(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
        sampling = {name: getattr(self, name) for name in (*Sampling.model_fields, "seed")}
        return {
            "model": self.model,
            "stream": self.stream,
            "sampling": {name: value for name, value in sampling.items() if value is not None},
            "parallel_calls": self.parallel_tool_calls,
            "effort": self.reasoning.effort,
            "thinking": self.enable_thinking,
            "thinking_budget": self.thinking_token_budget if self.thinking_budget is None else self.thinking_budget,
            "template_kwargs": self.chat_template_kwargs,
        }


def function_tool(fields: object, place: str) -> Json:
    """Keys keep the client's order, since the model sees them."""
    validated(Function, fields, place)
    assert isinstance(fields, dict)
    return {
        "type": "function",
        "function": {k: v for k, v in fields.items() if k in Function.model_fields and v is not None},
    }


def tool_fields(tools: list[Json], mode: object, names: Iterable[object] | None, *, named: bool = False) -> Json:
    """`names` are the tools that tool_choice singles out, if it does."""
    offered = [tool["function"]["name"] for tool in tools]
    wanted = offered if names is None else list(names)
    if mode not in ("none", "auto", "required"):
        raise bad_request("The mode of 'tool_choice' must be none, auto or required.", "tool_choice")
    for name in wanted:
        if name not in offered:
            raise bad_request(f"'tool_choice' names {str(name)[:200]!r}, which is not among 'tools'.", "tool_choice")
    if mode == "required" and not wanted:
        raise bad_request("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    return {
        # A named function is written by the gateway, so the model may see every tool and the prompt stays the same.
        "tools": [] if mode == "none" else [tool for tool in tools if named or tool["function"]["name"] in wanted],
        "restricts_tools": names is not None,
        "must_call": mode == "required",
        "forced_tool": wanted[0] if named else None,
    }


def answer_schema(kind: object, schema: object, param: str) -> Json | None:
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise unsupported(param, "its type must be text, json_object or json_schema")
    if not isinstance(schema, dict):
        raise bad_request(f"'{param}' of type json_schema needs a 'schema' object.", param)
    return schema


def text_of(content: Content, place: str, *, is_result: bool = False) -> str:
    """Media in a tool's result becomes a note, so that an agent's run goes on."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_part_text(part, f"{place}[{at}]", is_result) for at, part in enumerate(content))


def _part_text(part: Any, place: str, is_result: bool) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text"))
    if kind in _TEXT_PARTS:
        if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
            raise bad_request(f"'{place}' needs a '{_TEXT_PARTS[kind]}' string.", place)
        return text
    medium = next((medium for medium in _MEDIA if medium in kind), None)
    if medium and is_result:
        return f"[The tool returned {medium} data, which cannot be shown here.]"
    raise unsupported(place, f"it is a part of type {kind[:40]}, and this gateway passes only text to the model")
