"""Events as a response: its stream of events, and the object that they add up to."""

import json
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import assert_never

from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Reasoning, Text
from thinkgate_parsers.integration import MessageStart

from ...core.errors import OVERFLOW, ApiError
from ...core.events import Event, Finish, Logprobs, Preparation, Raw, Usage
from ...core.json import Json
from ...core.request import Sampling
from ..base import StreamEncoder
from ..openai import error_fields, logprob_entries
from .decode import ResponsesBody
from .output import (
    ClientToolCallItem,
    CustomCallItem,
    EventWriter,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    WholeCallItem,
)
from .tools import Toolbox

# The fields of a response object, apart from its output. Each is given in a form that the SDK's types allow.

_ECHOED = (
    *("model", "instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls"),
    *("prompt_cache_key", "safety_identifier"),
)
_TOOL_DEFAULTS: dict[str, Json] = {
    "function": {"type": "function", "description": None, "parameters": None, "strict": None},
    "namespace": {"description": ""},
}


def new_response(body: ResponsesBody) -> Json:
    """Every key that the SDK or the Open Responses schema requires."""
    choice, summary = body.tool_choice, _one_of(body.reasoning.summary, "auto", "concise", "detailed")
    return {name: getattr(body, name) for name in _ECHOED} | {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
        "tools": _tools(body),
        "tool_choice": {"mode": "auto"} | choice if isinstance(choice, dict) and "tools" in choice else choice,
        "text": _text(body),
        "reasoning": {"effort": body.reasoning.effort, "summary": summary},
        "metadata": {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in body.metadata.items()
        },
        "user": body.user if isinstance(body.user, str) else None,
        "max_tool_calls": body.max_tool_calls if type(body.max_tool_calls) is int else None,
        "prompt_cache_retention": _one_of(body.prompt_cache_retention, "in_memory", "24h"),
        **sampling_fields(body.as_sampling()),
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    }


def sampling_fields(sampling: Sampling) -> Json:
    """A response must state these four. One that is left to the engine is given as OpenAI's default."""
    defaults, given = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}, sampling.given()
    return {name: given.get(name, default) for name, default in defaults.items()}


def usage_fields(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }


def _tools(body: ResponsesBody) -> list[Json]:
    """The tools that the model was offered. A search that was not refused was skipped."""
    offered = [tool for tool in body.tools if tool.get("type") != "web_search"]
    return [_TOOL_DEFAULTS.get(str(tool.get("type", "function")), {}) | tool for tool in offered]


def _text(body: ResponsesBody) -> Json:
    wanted = body.text.format or {"type": "text"}
    text: Json = {"format": {"name": "answer"} | wanted if wanted.get("type") == "json_schema" else wanted}
    return text | {"verbosity": level} if (level := _one_of(body.text.verbosity, "low", "medium", "high")) else text


def _one_of(value: object, *allowed: str) -> object:
    return value if value in allowed else None


Keep = Callable[[Json], Awaitable[None]]
_CALL_ITEMS = {"function": FunctionCallItem, "custom": CustomCallItem}


class ResponseEncoder(StreamEncoder):
    """The encoder of one response, streamed or not. `keep` stores the finished response."""

    def __init__(self, body: ResponsesBody, toolbox: Toolbox, keep: Keep | None, *, reasoning_as_text: bool) -> None:
        self._toolbox, self._keep, self._reasoning_as_text = toolbox, keep, reasoning_as_text
        self._streams, self._shows_reasoning = body.stream, body.shows_reasoning
        self._writer = EventWriter(streams=body.stream)
        self._response = new_response(body) | {"store": keep is not None}
        self.reply_id = str(self._response["id"])
        self._output: list[Json] = []
        self._item: Item | None = None
        self._logprobs: list[Json] = []
        self._truncated, self._warms_cache = False, body.prompt_cache_options.prewarm
        self._phase = ""  # of the next message

    def prepared(self, preparation: Preparation) -> None:
        self._response |= sampling_fields(preparation.sampling)

    def open(self) -> bytes:
        self._writer.send("response.created", {"response": self._response})
        return self.heartbeat()

    def heartbeat(self) -> bytes:
        self._writer.send("response.in_progress", {"response": self._response})
        return self._writer.take()

    def encode(self, index: int, events: list[Event]) -> bytes:
        for event in () if self._warms_cache else events:
            match event:
                case Reasoning() if self._shows_reasoning:
                    (self._item if type(self._item) is ReasoningItem else self._reasoning()).add(event.text)
                case CallArguments():
                    assert self._item
                    self._item.add(event.text)
                case MessageStart():
                    self._end("completed")
                    self._phase = "commentary" if event.is_commentary else "final_answer"
                case Text():
                    self._text(event.text)
                case CallStart():
                    target = self._toolbox.target(event.name)
                    kind = _CALL_ITEMS.get(target.kind, ClientToolCallItem)
                    self._begin(kind(self._writer, self._end("completed"), event.id, target))
                case CallEnd():
                    self._end("completed")
                case CallAbort():
                    self._abort_call(cut=event.cut)
                case Logprobs():
                    self._logprobs = logprob_entries(event.entries)
                case Finish():
                    self._truncated = event.reason == "length"
                    if isinstance(self._item, FunctionCallItem):
                        self._abandon()
                    self._end("incomplete" if self._truncated else "completed")
                case Raw() | Reasoning():
                    pass
                case _:
                    assert_never(event)
        return self._writer.take()

    async def close(self, usage: Usage) -> bytes:
        status = "incomplete" if self._truncated else "completed"
        ending = (
            {"incomplete_details": {"reason": "max_output_tokens"}}
            if self._truncated
            else {"completed_at": int(time.time())}
        )
        response = self._final(status, usage) | ending
        if self._keep:  # first, so that a client never sees the end of a response that could still be lost
            await self._keep(response)
        self._writer.send(f"response.{status}", {"response": response})
        return self._writer.take() if self._streams else encode(response)

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        self._abandon()
        # Codex retries server_error, and gives up on the others.
        code = (
            OVERFLOW
            if error.code == OVERFLOW
            else {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status)
        )
        response = self._final("failed", usage) | {"error": {"code": code or "server_error", "message": error.message}}
        if self._keep and error.status != 503:
            with suppress(ApiError):
                await self._keep(response)
        # The SDK's types have the error flat, but it raises only on the nested form.
        self._writer.send("error", error_fields(error) | {"type": "error", "error": error_fields(error)})
        self._writer.send("response.failed", {"response": response})
        return self._writer.take()

    def _reasoning(self) -> Item:
        return self._begin(ReasoningItem(self._writer, self._end("completed"), as_text=self._reasoning_as_text))

    def _text(self, text: str) -> None:
        item = self._item
        if not isinstance(item, MessageItem):
            self._begin(item := MessageItem(self._writer, self._end("completed"), self._phase))
        if self._logprobs:
            item.add_scored(text, self._logprobs)
            self._logprobs = []
        else:
            item.add(text)

    def _abort_call(self, *, cut: bool) -> None:
        """Ends a call that went wrong. Only a malformed one gets a done event, on which clients report its JSON."""
        item = self._item
        if not isinstance(item, FunctionCallItem):  # the parser held the call back
            return
        if cut:
            self._abandon()
        elif isinstance(item, WholeCallItem):
            self._item = None
            self._text(item.as_text())
        else:
            item.mark_unfinished()
            self._end("incomplete")

    def _take_item(self) -> Item:
        item, self._item = self._item, None
        assert item
        return item

    def _abandon(self) -> None:
        """Lists the open item as incomplete, with no done event. A call that the client has not seen is left out."""
        item = self._item
        self._item = None
        if item is None or isinstance(item, WholeCallItem):
            return
        if isinstance(item, FunctionCallItem):
            item.mark_unfinished()
        self._output.append(item.snapshot("incomplete"))

    def _begin(self, item: Item) -> Item:
        self._item = item
        item.open()
        return item

    def _end(self, status: str) -> int:
        """Closes the open item, and gives the next one's index."""
        if self._item:
            self._output.append(self._take_item().close(status))
        return len(self._output)

    def _final(self, status: str, usage: Usage) -> Json:
        return self._response | {"status": status, "output": self._output, "usage": usage_fields(usage)}
