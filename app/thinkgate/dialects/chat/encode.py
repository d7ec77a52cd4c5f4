"""Events as Chat Completions chunks, or folded into one completion."""

import secrets
import time
from typing import assert_never

from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Message, Reasoning, Text

from ...core.errors import ApiError
from ...core.events import Event, Finish, Logprobs, Raw, Usage, message_of
from ...core.json import Json
from ...core.request import Request
from ..base import Encoder, StreamEncoder
from ..openai import error_fields, logprob_entries

_DONE = b"data: [DONE]\n\n"
_UNFINISHED = b'},"logprobs":null,"finish_reason":null}]}\n\n'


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

    def __init__(self, request: Request, reasoning_field: str, *, include_usage: bool) -> None:
        self._identity = _identity(request, "chat.completion.chunk")
        start = b"data: " + encode(self._identity)[:-1]
        self._starts = [b'%s,"choices":[{"index":%d,"delta":{' % (start, index) for index in range(request.n)]
        self._reasoning_key = b'"%s":' % reasoning_field.encode()
        self._include_usage = include_usage
        self._calls = [-1] * request.n  # the index of each choice's latest call
        self._logprobs: list[Json] = []

    def open(self) -> bytes:
        return b"".join(start + b'"role":"assistant","content":""' + _UNFINISHED for start in self._starts)

    def encode(self, index: int, events: list[Event]) -> bytes:
        parts: list[bytes] = []
        start = self._starts[index]
        for event in events:
            match event:
                case Reasoning():
                    parts += (start, self._reasoning_key, encode(event.text), _UNFINISHED)
                case CallArguments():
                    call = b'"tool_calls":[{"index":%d,"function":{"arguments":' % self._calls[index]
                    parts += (start, call, encode(event.text), b"}}]", _UNFINISHED)
                case Text():
                    parts += (
                        start,
                        b'"content":',
                        encode(event.text),
                        self._ending(None) if self._logprobs else _UNFINISHED,
                    )
                case CallStart():
                    self._calls[index] += 1
                    head = {"index": self._calls[index], "id": event.id, "type": "function"}
                    calls = [head | {"function": {"name": event.name, "arguments": ""}}]
                    parts += (start, b'"tool_calls":', encode(calls), _UNFINISHED)
                case Logprobs():
                    self._logprobs = logprob_entries(event.entries)
                case Finish():
                    parts += (start, self._ending(event.reason))
                case CallEnd() | CallAbort() | Raw():
                    pass
                case _:
                    assert_never(event)
        return b"".join(parts)

    def heartbeat(self) -> bytes:
        return self._starts[0] + _UNFINISHED

    async def close(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return _DONE
        return b"data: %s\n\n" % encode(self._identity | {"choices": [], "usage": _usage(usage)}) + _DONE

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        return b"data: %s\n\n" % encode({"error": error_fields(error)}) + _DONE

    def _ending(self, finish: str | None) -> bytes:
        logprobs, self._logprobs = {"content": self._logprobs, "refusal": None} if self._logprobs else None, []
        return b'},"logprobs":%s,"finish_reason":%s}]}\n\n' % (encode(logprobs), encode(finish))


class CompletionEncoder(Encoder):
    """The encoder of a reply that is not streamed. It keeps the events, and folds them at the end."""

    def __init__(self, request: Request, reasoning_field: str) -> None:
        self._request, self._reasoning_field = request, reasoning_field
        self._events: list[list[Event]] = [[] for _ in range(request.n)]

    def encode(self, index: int, events: list[Event]) -> bytes:
        self._events[index] += events
        return b""

    async def close(self, usage: Usage) -> bytes:
        choices = [{"index": index} | self._choice(events) for index, events in enumerate(self._events)]
        return encode(_identity(self._request, "chat.completion") | {"choices": choices, "usage": _usage(usage)})

    def _choice(self, events: list[Event]) -> Json:
        reply = message_of(events)
        message = assistant_message(reply, self._reasoning_field)
        entries = [entry for event in events if isinstance(event, Logprobs) for entry in logprob_entries(event.entries)]
        return {
            "message": message,
            "logprobs": None if self._request.logprobs is None else {"content": entries, "refusal": None},
            "finish_reason": next(event.reason for event in reversed(events) if isinstance(event, Finish)),
        }


def assistant_message(reply: Message, reasoning_field: str = "reasoning_content") -> Json:
    content = reply.content or (None if reply.calls or reply.reasoning else "")
    message: Json = {"role": "assistant", "content": content, reasoning_field: reply.reasoning or None, "refusal": None}
    if reply.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.calls
        ]
    return message
