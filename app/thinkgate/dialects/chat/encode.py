"""Encodes events as the chunks of a Chat Completions stream, or folds them into one completion.

A chunk is sent for every token, so it is put together from bytes, of which only the token's text is encoded anew:

    data: {"id":...,"choices":[{"index":0,"delta":{    "content":"Hi"    },"logprobs":null,"finish_reason":null}]}
    `-------------- the choice's start -----------'    `-- delta --'     `------------- _UNFINISHED --------------'

A call that the client has seen the start of either ends whole, or ends with the mark that keeps it from being run.
"""

import secrets
import time
from typing import assert_never

import msgspec
from msgspec import Struct
from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Message, Reasoning, Text, ToolCall

from ...core.errors import ApiError
from ...core.events import Event, Finish, Logprobs, Preparation, Raw, Tokens, Usage, message_of
from ...core.json import Json
from ...core.request import Request
from ..base import Encoder, StreamEncoder
from ..openai import error_document, logprob_entries
from ..tools import INPUT, custom_input, last_fragment
from ..turns import json_text

_DONE = b"data: [DONE]\n\n"
_UNFINISHED = b'},"logprobs":null,"finish_reason":null}]}\n\n'


class ReplyStyle(Struct, frozen=True):
    """How one client wants its reply spelt."""

    reasoning_fields: tuple[str, ...] = ("reasoning_content",)  # the reasoning goes out under each of these
    as_function_call: bool = False  # it sent `functions`, and so reads `function_call`
    custom_tools: frozenset[str] = frozenset()  # calls to these have raw text in place of arguments
    include_usage: bool = False
    shows_prompt: bool = False

    def prompt_fields(self, preparation: Preparation) -> Json:
        """What the client has asked to be told of its prompt."""
        fields: Json = {}
        if preparation.prompt_ids is not None:
            fields["prompt_token_ids"] = preparation.prompt_ids
        if preparation.prompt_logprobs is not None:
            fields["prompt_logprobs"] = preparation.prompt_logprobs
        if self.shows_prompt:
            fields["prompt_text"] = preparation.prompt.text
        return fields

    def finish_reason(self, finish: Finish) -> str:
        if self.as_function_call and finish.reason == "tool_calls":
            return "function_call"
        return finish.reason

    def as_sent_back(self, call: ToolCall) -> ToolCall:
        if self.as_function_call:
            return ToolCall("", call.name, call.arguments)
        if call.name in self.custom_tools:
            return ToolCall(call.id, call.name, json_text({INPUT: custom_input(call.arguments)}))
        return call


class ChunkEncoder(StreamEncoder):
    """The encoder of a stream. Wherever a method takes an `index`, it is that of a choice."""

    def __init__(self, request: Request, style: ReplyStyle) -> None:
        self._style = style
        self._identity = _identity(request, "chat.completion.chunk")
        self.reply_id = self._identity["id"]
        start = b"data: " + encode(self._identity).removesuffix(b"}")
        if style.include_usage:
            start += b',"usage":null'
        self._starts = [b'%s,"choices":[{"index":%d,"delta":{' % (start, index) for index in range(request.n)]
        self._reasoning_keys = [b'"%s":' % name.encode() for name in style.reasoning_fields]
        self._latest_calls = [-1] * request.n  # the number of each choice's latest call
        self._arguments: dict[int, list[str]] = {}  # what has been sent of each choice's unfinished call
        self._custom_calls: dict[int, list[Event]] = {}  # each choice's unfinished call to a custom tool
        self._logprobs: list[msgspec.Raw] = []  # those of the next chunk that can have any
        self._prompt_fields: Json = {}  # until they have gone out
        self._last_chunk = b""

    def prepared(self, preparation: Preparation) -> None:
        self._prompt_fields = self._style.prompt_fields(preparation)

    def open(self) -> bytes:
        chunks = [start + b'"role":"assistant","content":""' + _UNFINISHED for start in self._starts]
        chunks[0] = self._with_prompt_fields(chunks[0])
        return b"".join(chunks)

    def encode(self, index: int, events: list[Event]) -> bytes:
        parts: list[bytes] = []
        start = self._starts[index]
        if self._prompt_fields:  # The stream had to open before they were known.
            parts.append(self._with_prompt_fields(start + _UNFINISHED))
        for event in events:
            match event:  # the commonest come first
                case Reasoning():
                    if self._reasoning_keys:
                        text = encode(event.text)
                        parts += (start, (text + b",").join(self._reasoning_keys), text, _UNFINISHED)
                case CallArguments() if index not in self._custom_calls:
                    self._arguments[index].append(event.text)
                    parts += self._fragment(index, event.text)
                case Text():
                    if event.text and self._logprobs:
                        parts += (start, b'"content":', encode(event.text), self._chunk_end(finish_reason=None))
                    elif event.text:
                        parts += (start, b'"content":', encode(event.text), _UNFINISHED)
                case CallStart() if event.name in self._style.custom_tools:
                    self._custom_calls[index] = [event]
                case CallStart():
                    parts += (start, self._start_call(index, event), _UNFINISHED)
                case CallEnd() if index not in self._custom_calls:
                    del self._arguments[index]
                case CallAbort() if index not in self._custom_calls:
                    parts += self._abandon_call(index)
                case CallArguments():
                    self._custom_calls[index].append(event)
                case CallEnd() | CallAbort():
                    parts += self._end_custom_call(index, event)
                case Logprobs():
                    self._logprobs = logprob_entries(event.entries)
                case Tokens():
                    self._logprobs = logprob_entries(event.logprobs)
                    parts += (start, self._chunk_end(None, {"token_ids": event.ids, "response_mask": event.mask}))
                case Finish():
                    parts += self._abandon_call(index)
                    parts += self._finish(index, event)
                case Raw():
                    pass
                case _:
                    assert_never(event)
        return b"".join(parts)

    def heartbeat(self) -> bytes:
        return self._starts[0] + _UNFINISHED

    def close(self, usage: Usage) -> bytes:
        if not self._style.include_usage:
            return self._last_chunk + _DONE
        counts = self._identity | {"choices": [], "usage": _usage(usage)}
        return self._last_chunk + _frame(counts) + _DONE

    def fail(self, error: ApiError, usage: Usage) -> bytes:
        parts: list[bytes] = []
        for index in [*self._arguments]:  # some clients go on after an error
            parts += self._abandon_call(index)
        parts += (_frame(error_document(error)), _DONE)
        return b"".join(parts)

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        return tuple(map(self._style.as_sent_back, calls))

    def _with_prompt_fields(self, chunk: bytes) -> bytes:
        if not self._prompt_fields:
            return chunk
        fields = _members(self._prompt_fields)
        self._prompt_fields = {}
        return b"data: {%s,%s" % (fields, chunk.removeprefix(b"data: {"))

    def _start_call(self, index: int, event: CallStart) -> bytes:
        """The delta that gives a call's id and name."""
        self._arguments[index] = []
        function = {"name": event.name, "arguments": ""}
        if self._style.as_function_call:
            return b'"function_call":' + encode(function)
        return self._new_call(index, {"id": event.id, "type": "function", "function": function})

    def _new_call(self, index: int, call: Json) -> bytes:
        self._latest_calls[index] += 1
        return b'"tool_calls":' + encode([{"index": self._latest_calls[index]} | call])

    def _fragment(self, index: int, text: str) -> tuple[bytes, ...]:
        """The chunk that adds to the arguments of a choice's latest call."""
        start = self._starts[index]
        if self._style.as_function_call:
            return start, b'"function_call":{"arguments":', encode(text), b"}", _UNFINISHED
        call = b'"tool_calls":[{"index":%d,"function":{"arguments":' % self._latest_calls[index]
        return start, call, encode(text), b"}}]", _UNFINISHED

    def _abandon_call(self, index: int) -> tuple[bytes, ...]:
        """The chunk that keeps a choice's unfinished call from being run, if the client has seen one."""
        if index not in self._arguments:
            return ()
        sent = "".join(self._arguments.pop(index))
        return self._fragment(index, last_fragment(sent))

    def _end_custom_call(self, index: int, end: CallEnd | CallAbort) -> tuple[bytes, ...]:
        """The chunk for a call to a custom tool. It is sent only whole, since half of a raw input does not look broken.

        A call that was cut is left out, and a malformed one is sent as text.
        """
        events = self._custom_calls.pop(index)
        (call,) = message_of([*events, CallEnd()]).calls
        if isinstance(end, CallEnd):
            delta = self._new_call(index, _call(call, self._style))
        elif end.cut:
            return ()
        else:
            delta = b'"content":' + encode(call.arguments or call.name)
        return self._starts[index], delta, _UNFINISHED

    def _finish(self, index: int, finish: Finish) -> tuple[bytes, ...]:
        """A choice's last chunk. That of an only choice goes out with the end of the stream, which follows at once."""
        reason = self._style.finish_reason(finish)
        has_sent_calls = self._latest_calls[index] >= 0
        if finish.reason == "tool_calls" and self._style.custom_tools and not has_sent_calls:
            reason = "stop"  # its only call was malformed, and went out as text
        chunk = self._starts[index] + self._chunk_end(reason, _problem_fields(finish))
        if len(self._starts) > 1:
            return (chunk,)
        self._last_chunk = chunk
        return ()

    def _chunk_end(self, finish_reason: str | None, more: Json | None = None) -> bytes:
        """What follows a chunk's delta, with `more` fields of its choice. It takes the log probabilities that wait."""
        fields: Json = {"logprobs": None, "finish_reason": finish_reason, **(more or {})}
        if self._logprobs:
            fields["logprobs"] = {"content": self._logprobs, "refusal": None}
            self._logprobs = []
        return b"},%s}]}\n\n" % _members(fields)


class _WholeChoice(Struct):
    """What has come of one choice of a reply that is not streamed."""

    events: list[Event] = []
    logprobs: list[msgspec.Raw] = []
    ids: list[int] = []
    mask: list[int] = []


class CompletionEncoder(Encoder):
    """The encoder of a reply that is not streamed. It keeps the events, and folds them at the end."""

    def __init__(self, request: Request, style: ReplyStyle) -> None:
        self._style = style
        self._gives_logprobs = request.logprobs is not None
        self._gives_ids = request.returns_ids
        self._identity = _identity(request, "chat.completion")
        self.reply_id = self._identity["id"]
        self._prompt_fields: Json = {}
        self._choices = [_WholeChoice() for _ in range(request.n)]

    def prepared(self, preparation: Preparation) -> None:
        self._prompt_fields = self._style.prompt_fields(preparation)

    def encode(self, index: int, events: list[Event]) -> bytes:
        choice = self._choices[index]
        for event in events:
            if type(event) is Logprobs:
                choice.logprobs += logprob_entries(event.entries)
            elif type(event) is Tokens:
                choice.logprobs += logprob_entries(event.logprobs)
                choice.ids += event.ids
                choice.mask += event.mask
            else:
                choice.events.append(event)
        return b""

    def close(self, usage: Usage) -> bytes:
        choices = [self._choice(index, choice) for index, choice in enumerate(self._choices)]
        return encode({**self._identity, "choices": choices, "usage": _usage(usage), **self._prompt_fields})

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        return tuple(map(self._style.as_sent_back, calls))

    def _choice(self, index: int, choice: _WholeChoice) -> Json:
        finish = choice.events[-1]
        assert isinstance(finish, Finish)
        fields: Json = {
            "index": index,
            "message": assistant_message(message_of(choice.events), self._style),
            "logprobs": None,
            "finish_reason": self._style.finish_reason(finish),
        }
        if self._gives_logprobs:
            fields["logprobs"] = {"content": choice.logprobs, "refusal": None}
        if self._gives_ids:
            fields |= {"token_ids": choice.ids, "response_mask": choice.mask}
        return fields | _problem_fields(finish)


def assistant_message(reply: Message, style: ReplyStyle) -> Json:
    """A whole reply's `message`. Its content is null only beside calls or reasoning."""
    message: Json = {"role": "assistant", "content": reply.content}
    if not reply.content and (reply.calls or reply.reasoning):
        message["content"] = None
    for name in style.reasoning_fields:
        message[name] = reply.reasoning or None
    message["refusal"] = None
    if reply.calls and style.as_function_call:
        message["function_call"] = {"name": reply.calls[0].name, "arguments": reply.calls[0].arguments}
    elif reply.calls:
        message["tool_calls"] = [_call(call, style) for call in reply.calls]
    return message


def _call(call: ToolCall, style: ReplyStyle) -> Json:
    if call.name in style.custom_tools:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _problem_fields(finish: Finish) -> Json:
    if finish.problems is None:
        return {}
    return {"problems": [{"kind": problem.kind, "message": problem.message} for problem in finish.problems]}


def _members(fields: Json) -> bytes:
    """The JSON of an object, without its braces."""
    return encode(fields)[1:-1]


def _identity(request: Request, kind: str) -> Json:
    """The fields that a completion and each of its chunks begin with."""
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


def _frame(document: Json) -> bytes:
    return b"data: %s\n\n" % encode(document)
