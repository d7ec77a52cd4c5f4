"""The one request that both APIs decode to. Nothing after this point knows which API was used."""

from dataclasses import dataclass, field
from typing import Any, Literal

from thinkgate_parsers import ToolCall

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool result answers
    name: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    turns: list[Turn]
    tools: list[Json] = field(default_factory=list)  # only those that may be called, in Chat's shape
    restricts_tools: bool = False  # a call to any other tool is not passed on
    must_call: bool = False
    forced_tool: str | None = None
    parallel_calls: bool = True
    answer_schema: Json | None = None
    schema_param: str = "response_format"  # what to call it in an error
    sampling: Json = field(default_factory=dict)  # only what the client set
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give for each token
    effort: Effort | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    template_kwargs: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final: bool = False
    stream: bool = False
    traced: bool = False  # the raw text is wanted too

    @property
    def callable_names(self) -> list[str]:
        return [self.forced_tool] if self.forced_tool else [tool["function"]["name"] for tool in self.tools]
