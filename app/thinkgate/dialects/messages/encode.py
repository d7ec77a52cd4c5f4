"""Encodes events as the content blocks of a message, streamed or whole, and errors in Anthropic's shape.

A call is held back until it is complete, unless its tool is one whose arguments stream. The parser does that where
there is no such tool, and this encoder does it for the other tools beside one.

The SDKs take any block that is stopped for a complete one, and close its JSON themselves. So the block of a call that
does not end is never stopped, and its arguments end with a mark. A malformed call then ends the stream with an error.
So does a cut one whose tool needs no arguments, since LangChain's JavaScript reads such a block as a call with none.
"""

import re
import secrets
from dataclasses import dataclass
from typing import Literal, assert_never

import msgspec
from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Reasoning, Text, ToolCall

from ...core.errors import OVERFLOW, AnswerOffSchema, ApiError, PromptTooLong, bad_output
from ...core.events import Event, Finish, Logprobs, Preparation, Raw, Tokens, Usage
from ...core.json import Json
from ...core.request import Request, Tool, without_id_mark
from ..base import StreamEncoder
from ..tools import last_fragment
from ..turns import SIGNATURE, pack

BlockType = Literal["thinking", "text", "tool_use"]

# The event for a token. It takes the block's index, the delta's type and key, and the text.
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%s:%s}}\n\n'
_DELTA_TYPES_AND_KEYS = {
    "thinking": b'"thinking_delta","thinking"',
    "text": b'"text_delta","text"',
    "tool_use": b'"input_json_delta","partial_json"',
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_UNCOUNTED = 128  # tokens of a full context that usage may lack: an engine's reserve, and what the gateway wrote
_CALL_ID = re.compile(r"[\w-]{9,}", re.ASCII)

_NO_THREADS = "thread_unsupported_request"  # the code on which the SDK can go on without a thread
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass(slots=True)
class OpenBlock:
    """The block that is being written."""

    type: BlockType
    fields: Json  # those that it starts with
    texts: list[str]  # empty for an answer that is streamed, whose text is not needed again


@dataclass(slots=True)
class HeldCall:
    """A call whose block begins only once it is complete."""

    start: CallStart
    fragments: list[str]


class MessageEncoder(StreamEncoder):
    """The encoder of one message. With `warms_cache`, the client wants no output at all."""

    def __init__(self, request: Request, *, shows_reasoning: bool, warms_cache: bool) -> None:
        self._streams = request.stream
        self._shows_reasoning = shows_reasoning
        self._warms_cache = warms_cache
        self._tools = request.tools
        self.reply_id = f"msg_{secrets.token_hex(12)}"
        self._identity = {"id": self.reply_id, "type": "message", "role": "assistant", "model": request.model}

        # These are settled once the request is prepared.
        self._streamed_tools = request.streamed_tools
        self._token_limit: int | None = None
        self._context_size: int | None = None

        self._block: OpenBlock | None = None
        self._block_index = -1
        self._held: HeldCall | None = None
        self._call_ids: list[str] = []  # as they went out, which need not be as the model wrote them
        self._content: list[Json] = []  # the finished blocks of a reply that is not streamed
        self._unsent: list[bytes] = []  # the events of one that is
        self._stop_reason = "max_tokens"
        self._stop_sequence: str | None = None

    def prepared(self, preparation: Preparation) -> None:
        self._streamed_tools = preparation.streamed_tools
        self._token_limit = preparation.token_limit
        self._context_size = preparation.context_size

    def open(self) -> bytes:
        start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        return _event("message_start", message=self._identity | start)

    def encode(self, index: int, events: list[Event]) -> bytes:
        if self._warms_cache:
            return b""
        for event in events:
            match event:
                case Reasoning(text):
                    self._write("thinking", text)
                case Text(text):
                    if text:
                        self._write("text", text)
                case CallArguments(text) if self._held:
                    self._held.fragments.append(text)
                case CallArguments(text):
                    self._write("tool_use", text)
                case CallStart() if self._streamed_tools is None or event.name in self._streamed_tools:
                    self._start_call(event)
                case CallStart():
                    self._held = HeldCall(event, [])
                case CallEnd():
                    self._end_call()
                case CallAbort():
                    self._abort_call(cut=event.cut)
                case Finish():
                    self._finish(event)
                case Logprobs() | Tokens() | Raw():
                    pass
                case _:
                    assert_never(event)
        return self._take_unsent()

    def heartbeat(self) -> bytes:
        return _event("ping")

    def close(self, usage: Usage) -> bytes:
        if self._stop_reason == "max_tokens" and self._has_filled_context(usage):
            self._stop_reason = "model_context_window_exceeded"
        return self._end(usage)

    def fail(self, error: ApiError, usage: Usage) -> bytes:
        self._abandon_call()
        ending = self.reply_despite(error, usage)
        if ending is None:
            ending = _event("error", error=error_document(error)["error"])
        return self._take_unsent() + ending

    def reply_despite(self, error: ApiError, usage: Usage) -> bytes | None:
        """An answer that misses its schema is left out, or its block is never stopped, so that no client parses it."""
        if not isinstance(error, AnswerOffSchema):
            return None
        self._content = []
        self._stop_reason = "schema_enforcement_failed"
        self._stop_sequence = None
        return self._end(usage)

    def as_sent_back(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        pairs = zip(self._call_ids, calls, strict=False)
        return tuple(ToolCall(call_id, call.name, call.arguments) for call_id, call in pairs)

    def _has_filled_context(self, usage: Usage) -> bool:
        """Engines give one finish reason for the limit and for the context, so the counts have to tell them apart."""
        if self._context_size is None:
            return False
        if self._token_limit and usage.completion >= self._token_limit:
            return False
        return usage.prompt + usage.completion + _UNCOUNTED >= self._context_size

    def _end(self, usage: Usage) -> bytes:
        stop = {"stop_reason": self._stop_reason, "stop_sequence": self._stop_sequence}
        if self._streams:
            return _event("message_delta", delta=stop, usage=_usage(usage)) + _event("message_stop")
        return encode({**self._identity, "content": self._content, **stop, "usage": _usage(usage)})

    def _write(self, kind: BlockType, text: str) -> None:
        """Adds to the open block, or to a new one if the open one is of another type."""
        block = self._block
        if block is None or block.type != kind:
            block = self._start_block(kind, {kind: ""})
        if kind != "text" or not self._streams:
            block.texts.append(text)
        if self._streams and (kind != "thinking" or self._shows_reasoning):
            self._unsent.append(_DELTA % (self._block_index, _DELTA_TYPES_AND_KEYS[kind], encode(text)))

    def _start_block(self, kind: BlockType, fields: Json) -> OpenBlock:
        self._stop_block()
        fields = {"type": kind} | fields
        if kind == "thinking":
            fields["signature"] = ""
        self._block = OpenBlock(kind, fields, [])
        self._block_index += 1
        self._send("content_block_start", content_block=fields)
        return self._block

    def _stop_block(self) -> None:
        block = self._block
        if block is None:
            return
        self._block = None
        text = "".join(block.texts)
        fields = block.fields
        if block.type == "text":
            fields["text"] = text
        elif block.type == "tool_use":
            fields["input"] = msgspec.Raw(text)
        else:
            if self._shows_reasoning:
                fields["thinking"] = text
            fields["signature"] = pack(SIGNATURE, text)
            self._send("content_block_delta", delta={"type": "signature_delta", "signature": fields["signature"]})
        self._send("content_block_stop")
        if not self._streams:
            self._content.append(fields)

    def _start_call(self, start: CallStart) -> None:
        call_id = _usable_id(start.id)
        self._call_ids.append(call_id)
        self._start_block("tool_use", {"id": call_id, "name": start.name, "input": {}})

    def _end_call(self) -> None:
        if self._held:
            self._start_call(self._held.start)
            self._write("tool_use", "".join(self._held.fragments))
            self._held = None
        self._stop_block()

    def _abort_call(self, *, cut: bool) -> None:
        held = self._held
        self._held = None
        if held and not cut:
            raise bad_output(f"The model's call to {held.start.name} was malformed.")
        name = self._abandon_call()
        if name and not cut:
            raise bad_output(f"The model's call to {name} was malformed.")
        if any(tool.name == name and not _needs_arguments(tool) for tool in self._tools):
            raise bad_output(f"The model's call to {name} was cut by the token limit.")

    def _abandon_call(self) -> str:
        """Marks the call whose block is open as unfinished, if there is one, and gives its name."""
        block = self._block
        if block is None or block.type != "tool_use":
            return ""
        self._write("tool_use", last_fragment("".join(block.texts)))
        self._block = None
        return str(block.fields["name"])

    def _finish(self, finish: Finish) -> None:
        self._abandon_call()
        self._stop_block()
        self._stop_reason = _STOP_REASONS[finish.reason]
        if finish.reason == "stop" and finish.stop_string:
            self._stop_reason = "stop_sequence"
            self._stop_sequence = finish.stop_string

    def _send(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._unsent.append(_event(kind, index=self._block_index, **fields))

    def _take_unsent(self) -> bytes:
        data = b"".join(self._unsent)
        self._unsent.clear()
        return data


def _usable_id(call_id: str) -> str:
    """A call's id, or a random one in place of one that numbers the call, such as `functions.weather:0` or `call_0`.

    The API does not allow a dot or a colon. Also, Claude Code drops a call whose id it has seen, and numbers repeat.
    """
    unmarked = without_id_mark(call_id)
    if _CALL_ID.fullmatch(unmarked):
        return call_id
    return f"toolu_{secrets.token_hex(12)}" + call_id.removeprefix(unmarked)


def _needs_arguments(tool: Tool) -> bool:
    """Whether a client's own check would refuse `{}`. Zod lists a key that has a default as required."""
    match tool.parameters:
        case {"required": list(required), "properties": dict(properties)}:
            schemas = [schema for key, schema in properties.items() if key in required]
            return any(isinstance(schema, dict) and "default" not in schema for schema in schemas)
    return False


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), encode({"type": kind} | fields))


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": max(usage.prompt - usage.cached, 0),  # in this API, the two add up to the prompt
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


def thread_refusal() -> ApiError:
    message = (
        "'thread' is not supported: the gateway keeps no threads. Send the whole conversation, as the SDK's helper "
        "does with unsupported_request_behavior='continue_unthreaded'."
    )
    return ApiError(400, message, code=_NO_THREADS, param="thread")


def error_document(error: ApiError) -> Json:
    fields: Json = {"type": _error_type(error.status), "message": _error_message(error)}
    if error.code == _NO_THREADS:
        fields["details"] = {"error_code": _NO_THREADS}
    return {"type": "error", "error": fields}


def _error_type(status: int) -> str:
    if status in _ERROR_TYPES:
        return _ERROR_TYPES[status]
    if status >= 500:
        return "api_error"
    return "invalid_request_error"


def _error_message(error: ApiError) -> str:
    """An overflow has Anthropic's own words, from which clients learn that they must compact, and by how much."""
    if isinstance(error, PromptTooLong):
        return f"prompt is too long: {error.tokens} tokens > {error.maximum} maximum"
    if error.code == OVERFLOW:
        return "prompt is too long" + error.message.removeprefix(OVERFLOW)
    return error.message
