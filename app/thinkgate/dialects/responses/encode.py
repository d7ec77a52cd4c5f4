"""Encodes events as a response: its stream of events, and the document that they add up to.

At most one output item is open at a time. An event of another kind closes it, and opens the next.
A response repeats its request's settings, each in a form that the SDK's types allow, whatever form the client sent.
"""

import json
import secrets
import time
from typing import assert_never

import msgspec
from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Reasoning, Text, ToolCall
from thinkgate_parsers.integration import MessageStart

from ...core.errors import OVERFLOW, ApiError
from ...core.events import Event, Finish, Logprobs, Preparation, Raw, Tokens, Usage
from ...core.json import Json
from ...core.request import Sampling
from ..base import FinishedResponse, StreamEncoder
from ..openai import error_document, logprob_entries
from .decode import ResponsesBody, TextOptions
from .items import kind_of, to_turns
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

_CALL_ITEMS = {"function": FunctionCallItem, "custom": CustomCallItem}  # by a target's kind
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # by an error's status
_ECHOED = (
    "model",
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "user",
    "max_tool_calls",
)
_DEFAULT_SAMPLING = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
_TOOL_DEFAULTS: dict[str, Json] = {
    "function": {"type": "function", "description": None, "parameters": None, "strict": None},
    "namespace": {"description": ""},
}


class ResponseEncoder(StreamEncoder):
    """The encoder of one response, streamed or not."""

    def __init__(self, body: ResponsesBody, toolbox: Toolbox, *, reasoning_as_text: bool) -> None:
        self._toolbox = toolbox
        self._reasoning_as_text = reasoning_as_text
        self._streams = body.stream
        self._shows_reasoning = body.shows_reasoning
        self._warms_cache = body.warms_cache
        self._conversation: list[Json] | None = None  # kept only if the response is to be stored
        self._writer = EventWriter(streams=body.stream)
        self._response = _new_response(body)
        self.reply_id = str(self._response["id"])

        self._output: list[Json] = []  # the items that have ended
        self._item: Item | None = None
        self._logprobs: list[msgspec.Raw] = []  # those of the next text
        self._phase = ""  # of the next message
        self._is_cut = False

    def store_after(self, conversation: list[Json]) -> None:
        """Marks the response as one that is stored, as the end of this conversation."""
        self._conversation = conversation
        self._response["store"] = True

    def prepared(self, preparation: Preparation) -> None:
        self._response |= _sampling_fields(preparation.sampling)

    def open(self) -> bytes:
        self._writer.send("response.created", {"response": self._response})
        return self.heartbeat()

    def heartbeat(self) -> bytes:
        self._writer.send("response.in_progress", {"response": self._response})
        return self._writer.take()

    def encode(self, index: int, events: list[Event]) -> bytes:
        if self._warms_cache:
            return b""
        for event in events:
            match event:
                case Reasoning() if self._shows_reasoning:
                    item = self._item
                    if type(item) is not ReasoningItem:
                        item = self._start_reasoning()
                    item.add(event.text)
                case CallArguments():
                    assert self._item
                    self._item.add(event.text)
                case MessageStart():
                    self._start_message(event)
                case Text():
                    self._write_text(event.text)
                case CallStart():
                    self._start_call(event)
                case CallEnd():
                    self._close_item()
                case CallAbort():
                    self._abort_call(cut=event.cut)
                case Logprobs():
                    self._logprobs = logprob_entries(event.entries)
                case Finish():
                    self._finish(event)
                case Raw() | Tokens() | Reasoning():
                    pass
                case _:
                    assert_never(event)
        return self._writer.take()

    def close(self, usage: Usage) -> bytes:
        if self._is_cut:
            response = self._ended("incomplete", usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._ended("completed", usage, completed_at=int(time.time()))
        if self._streams:
            return self._writer.next_event(f"response.{response['status']}", {"response": response})
        return encode(response)

    def fail(self, error: ApiError, usage: Usage) -> bytes:
        self._abandon_item()
        response = self._ended("failed", usage, error={"code": _failure_code(error), "message": error.message})
        # The SDK's types have the error flat, but it raises only on the nested form.
        nested = error_document(error)
        self._writer.send("error", {**nested["error"], "type": "error", **nested})
        self._writer.send("response.failed", {"response": response})
        return self._writer.take()

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """They are read from the output, since each kind of tool has an item of its own."""
        items = [item for item in self._output if "call_id" in item]
        turns, _ = to_turns(items, [*map(kind_of, items)], 0)
        return tuple(call for turn in turns for call in turn.calls)

    def _start_reasoning(self) -> Item:
        self._close_item()
        item = ReasoningItem(self._writer, len(self._output), as_text=self._reasoning_as_text)
        self._open_item(item)
        return item

    def _start_message(self, start: MessageStart) -> None:
        """Ends the open item. The next one is opened by its first text, so that no message is empty."""
        self._close_item()
        if start.is_commentary:
            self._phase = "commentary"
        else:
            self._phase = "final_answer"

    def _write_text(self, text: str) -> None:
        item = self._item
        if type(item) is not MessageItem:
            self._close_item()
            item = MessageItem(self._writer, len(self._output), self._phase)
            self._open_item(item)
        if self._logprobs:
            item.add_scored(text, self._logprobs)
            self._logprobs = []
        else:
            item.add(text)

    def _start_call(self, start: CallStart) -> None:
        self._close_item()
        target = self._toolbox.target(start.name)
        item_type = _CALL_ITEMS.get(target.kind, ClientToolCallItem)
        self._open_item(item_type(self._writer, len(self._output), start.id, target))

    def _abort_call(self, *, cut: bool) -> None:
        """Ends a call that went wrong. Only a malformed one gets a done event, on which clients report its JSON."""
        item = self._item
        if not isinstance(item, FunctionCallItem):  # the parser held the call back
            return
        if cut:
            self._abandon_item()
        elif isinstance(item, WholeCallItem):
            self._item = None
            self._write_text(item.as_text())
        else:
            item.mark_unfinished()
            self._close_item("incomplete")

    def _finish(self, finish: Finish) -> None:
        self._is_cut = finish.reason == "length"
        if isinstance(self._item, FunctionCallItem):
            self._abandon_item()
        elif self._is_cut:
            self._close_item("incomplete")
        else:
            self._close_item()

    def _open_item(self, item: Item) -> None:
        self._item = item
        item.open()

    def _close_item(self, status: str = "completed") -> None:
        item = self._item
        self._item = None
        if item:
            self._output.append(item.close(status))

    def _abandon_item(self) -> None:
        """Lists the open item as incomplete, with no done event. A call that the client has not seen is left out."""
        item = self._item
        self._item = None
        if item is None or isinstance(item, WholeCallItem):
            return
        if isinstance(item, FunctionCallItem):
            item.mark_unfinished()
        self._output.append(item.snapshot("incomplete"))

    def _ended(self, status: str, usage: Usage, **details: object) -> Json:
        """The final response, which is also the one to store."""
        response = {**self._response, "status": status, "output": self._output, "usage": usage_fields(usage), **details}
        if self._conversation is not None:
            self.to_store = FinishedResponse(self._conversation, response)
        return response


def _failure_code(error: ApiError) -> str:
    """Codex retries a response that failed with server_error, and gives up on the others."""
    if error.code == OVERFLOW:
        return OVERFLOW
    return _FAILURE_CODES.get(error.status, "server_error")


def _new_response(body: ResponsesBody) -> Json:
    """A response with no output yet. It has every key that the SDK or the Open Responses schema requires."""
    summary = _one_of(body.reasoning.summary, "auto", "concise", "detailed")
    return {
        **{name: getattr(body, name) for name in _ECHOED},
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
        "tools": _echoed_tools(body.tools),
        "tool_choice": _echoed_choice(body.tool_choice),
        "text": _echoed_text(body.text),
        "reasoning": {"effort": body.reasoning.effort, "summary": summary},
        "metadata": {key: _as_string(value) for key, value in body.metadata.items()},
        "prompt_cache_retention": _one_of(body.prompt_cache_retention, "in_memory", "24h"),
        **_sampling_fields(body.as_sampling()),
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
        "completed_at": None,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "store": False,
    }


def _sampling_fields(sampling: Sampling) -> Json:
    """A response must state these four. One that is left to the engine is given as OpenAI's default."""
    given = sampling.given()
    return {name: given.get(name, default) for name, default in _DEFAULT_SAMPLING.items()}


def usage_fields(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }


def _echoed_tools(tools: list[Json]) -> list[Json]:
    """The tools that the model was offered. A search that was not refused was skipped."""
    echoed = []
    for tool in tools:
        kind = str(tool.get("type", "function"))
        if kind != "web_search":
            echoed.append(_TOOL_DEFAULTS.get(kind, {}) | tool)
    return echoed


def _echoed_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, dict) and "tools" in choice:
        return {"mode": "auto"} | choice
    return choice


def _echoed_text(options: TextOptions) -> Json:
    answer_format = options.format or {"type": "text"}
    if answer_format.get("type") == "json_schema":
        answer_format = {"name": "answer"} | answer_format
    text: Json = {"format": answer_format}
    if options.verbosity in ("low", "medium", "high"):
        text["verbosity"] = options.verbosity
    return text


def _as_string(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _one_of(value: object, *allowed: str) -> object:
    """The value if the SDK's types allow it, or else None."""
    if value in allowed:
        return value
    return None
