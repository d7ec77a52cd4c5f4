"""Events as Chat Completions chunks, or folded into one completion."""

import secrets
import time
from typing import assert_never

from msgspec import Struct
from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Message, Reasoning, Text, ToolCall

from ...core.errors import ApiError
from ...core.events import Event, Finish, Logprobs, Raw, Usage, message_of
from ...core.json import Json
from ...core.request import Request
from ..base import Encoder, StreamEncoder
from ..openai import error_fields, logprob_entries
from ..tools import custom_input, last_fragment

_DONE = b"data: [DONE]\n\n"
_UNFINISHED = b'},"logprobs":null,"finish_reason":null}]}\n\n'


class ReplyStyle(Struct, frozen=True):
    """How one client wants its reply spelt."""

    reasoning_fields: tuple[str, ...] = ("reasoning_content",)  # the reasoning goes out under each of these
    as_function_call: bool = False  # it sent `functions`, and so reads `function_call`
    custom_tools: frozenset[str] = frozenset()  # calls to these have raw text in place of arguments
    include_usage: bool = False

    def finish_reason(self, finish: Finish) -> str:
        return "function_call" if self.as_function_call and finish.reason == "tool_calls" else finish.reason


def _identity(request: Request, kind: str) -> Json:
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": request.model,
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


class ChunkEncoder(StreamEncoder):
    """The encoder of a stream. A token's chunk is put together from bytes that were encoded once."""

    def __init__(self, request: Request, style: ReplyStyle) -> None:
        self._identity = _identity(request, "chat.completion.chunk")
        self.reply_id = self._identity["id"]
        start = b"data: " + encode(self._identity | ({"usage": None} if style.include_usage else {}))[:-1]
        self._starts = [b'%s,"choices":[{"index":%d,"delta":{' % (start, index) for index in range(request.n)]
        self._style = style
        self._reasoning_keys = [b'"%s":' % name.encode() for name in style.reasoning_fields]
        self._calls = [-1] * request.n  # the index of each choice's latest call
        self._arguments: dict[int, list[str]] = {}  # what has been sent of each choice's unfinished call
        self._logprobs: list[Json] = []
        self._last_chunk = b""
        self._custom: dict[int, list[Event]] = {}  # each choice's unfinished call to a custom tool

    def open(self) -> bytes:
        return b"".join(start + b'"role":"assistant","content":""' + _UNFINISHED for start in self._starts)

    def encode(self, index: int, events: list[Event]) -> bytes:
        parts: list[bytes] = []
        start = self._starts[index]
        for event in events:
            match event:  # the commonest come first
                case Reasoning():
                    if keys := self._reasoning_keys:
                        text = encode(event.text)
                        parts += (start, (text + b",").join(keys), text, _UNFINISHED)
                case CallArguments() if index not in self._custom:
                    self._arguments[index].append(event.text)
                    parts += self._fragment(index, event.text)
                case Text():
                    if event.text:
                        ending = self._ending(None) if self._logprobs else _UNFINISHED
                        parts += (start, b'"content":', encode(event.text), ending)
                case CallEnd() if index not in self._custom:
                    del self._arguments[index]
                case CallAbort() if index not in self._custom:
                    parts += self._abandon_call(index)
                case CallArguments() | CallEnd() | CallAbort():
                    if delta := self._custom_delta(index, event):
                        parts += (start, delta, _UNFINISHED)
                case CallStart() if event.name in self._style.custom_tools:
                    self._custom[index] = [event]
                case CallStart():
                    parts += (start, self._start_call(index, event), _UNFINISHED)
                case Logprobs():
                    self._logprobs = logprob_entries(event.entries)
                case Finish("tool_calls") if self._style.custom_tools and self._calls[index] < 0:
                    parts += self._finish(start, "stop")  # its only call was malformed, and went out as text
                case Finish():
                    parts += self._abandon_call(index)
                    parts += self._finish(start, self._style.finish_reason(event))
                case Raw():
                    pass
                case _:
                    assert_never(event)
        return b"".join(parts)

    def heartbeat(self) -> bytes:
        return self._starts[0] + _UNFINISHED

    async def close(self, usage: Usage) -> bytes:
        if not self._style.include_usage:
            return self._last_chunk + _DONE
        counts = encode(self._identity | {"choices": [], "usage": _usage(usage)})
        return b"%sdata: %s\n\n%s" % (self._last_chunk, counts, _DONE)

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        parts: list[bytes] = []
        for index in [*self._arguments]:  # some clients go on after an error
            parts += self._abandon_call(index)
        parts += (b"data: %s\n\n" % encode({"error": error_fields(error)}), _DONE)
        return b"".join(parts)

    def _start_call(self, index: int, event: CallStart) -> bytes:
        self._arguments[index] = []
        function = {"name": event.name, "arguments": ""}
        if self._style.as_function_call:
            return b'"function_call":' + encode(function)
        self._calls[index] += 1
        call = {"index": self._calls[index], "id": event.id, "type": "function", "function": function}
        return b'"tool_calls":' + encode([call])

    def _fragment(self, index: int, text: str) -> tuple[bytes, ...]:
        """The chunk that adds to the arguments of a choice's latest call."""
        start = self._starts[index]
        if self._style.as_function_call:
            return start, b'"function_call":{"arguments":', encode(text), b"}", _UNFINISHED
        call = b'"tool_calls":[{"index":%d,"function":{"arguments":' % self._calls[index]
        return start, call, encode(text), b"}}]", _UNFINISHED

    def _abandon_call(self, index: int) -> tuple[bytes, ...]:
        """The chunk that keeps a choice's unfinished call from being run, if the client has seen one."""
        if index not in self._arguments:
            return ()
        sent = "".join(self._arguments.pop(index))
        return self._fragment(index, last_fragment(sent))

    def _custom_delta(self, index: int, event: CallArguments | CallEnd | CallAbort) -> bytes:
        """A custom tool's call is sent only once it is whole, since half of a raw input does not look broken."""
        self._custom[index].append(CallEnd() if isinstance(event, CallAbort) else event)
        if isinstance(event, CallArguments):
            return b""
        (call,) = message_of(self._custom.pop(index)).calls
        if isinstance(event, CallAbort):
            return b"" if event.cut else b'"content":' + encode(call.arguments or call.name)
        self._calls[index] += 1
        return b'"tool_calls":' + encode([{"index": self._calls[index]} | _call(call, self._style)])

    def _finish(self, start: bytes, reason: str) -> tuple[bytes, ...]:
        """An only choice's last chunk goes out with the end of the stream, which follows at once."""
        if len(self._starts) > 1:
            return start, self._ending(reason)
        self._last_chunk = start + self._ending(reason)
        return ()

    def _ending(self, finish: str | None) -> bytes:
        logprobs, self._logprobs = {"content": self._logprobs, "refusal": None} if self._logprobs else None, []
        return b'},"logprobs":%s,"finish_reason":%s}]}\n\n' % (encode(logprobs), encode(finish))


class CompletionEncoder(Encoder):
    """The encoder of a reply that is not streamed. It keeps the events, and folds them at the end."""

    def __init__(self, request: Request, style: ReplyStyle) -> None:
        self._request, self._style, self._identity = request, style, _identity(request, "chat.completion")
        self.reply_id = self._identity["id"]
        self._events: list[list[Event]] = [[] for _ in range(request.n)]

    def encode(self, index: int, events: list[Event]) -> bytes:
        self._events[index] += events
        return b""

    async def close(self, usage: Usage) -> bytes:
        choices = [{"index": index} | self._choice(events) for index, events in enumerate(self._events)]
        return encode(self._identity | {"choices": choices, "usage": _usage(usage)})

    def _choice(self, events: list[Event]) -> Json:
        finish = next(event for event in reversed(events) if isinstance(event, Finish))
        entries = [entry for event in events if isinstance(event, Logprobs) for entry in logprob_entries(event.entries)]
        return {
            "message": assistant_message(message_of(events), self._style),
            "logprobs": None if self._request.logprobs is None else {"content": entries, "refusal": None},
            "finish_reason": self._style.finish_reason(finish),
        }


def assistant_message(reply: Message, style: ReplyStyle) -> Json:
    content = reply.content or (None if reply.calls or reply.reasoning else "")
    reasoning = dict.fromkeys(style.reasoning_fields, reply.reasoning or None)
    message: Json = {"role": "assistant", "content": content, **reasoning, "refusal": None}
    if reply.calls and style.as_function_call:
        message["function_call"] = {"name": reply.calls[0].name, "arguments": reply.calls[0].arguments}
    elif reply.calls:
        message["tool_calls"] = [_call(call, style) for call in reply.calls]
    return message


def _call(call: ToolCall, style: ReplyStyle) -> Json:
    if call.name in style.custom_tools:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
