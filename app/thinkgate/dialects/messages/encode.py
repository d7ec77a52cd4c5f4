"""Events as the content blocks of a message, streamed or whole.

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

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Reasoning, Text

from ...core.errors import OVERFLOW, AnswerOffSchema, ApiError, PromptTooLong, bad_output
from ...core.events import Event, Finish, Logprobs, Preparation, Raw, Usage
from ...core.json import Json
from ...core.request import Request, Tool
from ..base import StreamEncoder
from ..tools import last_fragment
from ..turns import SIGNATURE, pack

# Errors in Anthropic's shape.

_NO_THREADS = "thread_unsupported_request"  # the code on which the SDK can go on without one
_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def thread_refusal() -> ApiError:
    message = (
        "'thread' is not supported: the gateway keeps no threads. Send the whole conversation, as the SDK's helper "
        "does with unsupported_request_behavior='continue_unthreaded'."
    )
    return ApiError(400, message, code=_NO_THREADS, param="thread")


def error_document(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    fields: Json = {"type": kind, "message": _message(error)}
    if error.code == _NO_THREADS:
        fields["details"] = {"error_code": _NO_THREADS}
    return {"type": "error", "error": fields}


def _message(error: ApiError) -> str:
    """An overflow has Anthropic's own words, from which clients learn that they must compact, and by how much."""
    if isinstance(error, PromptTooLong):
        return f"prompt is too long: {error.tokens} tokens > {error.maximum} maximum"
    return "prompt is too long" + error.message.removeprefix(OVERFLOW) if error.code == OVERFLOW else error.message


BlockType = Literal["thinking", "text", "tool_use"]

_DELTAS = {
    "thinking": b'"thinking_delta","thinking"',
    "text": b'"text_delta","text"',
    "tool_use": b'"input_json_delta","partial_json"',
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":%s:%s}}\n\n'
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_OFF_SCHEMA = {"stop_reason": "schema_enforcement_failed", "stop_sequence": None}
_UNCOUNTED = 128  # tokens of a full context that usage may lack: an engine's reserve, and what the gateway wrote
_CALL_ID = re.compile(r"[\w-]+", re.ASCII)


@dataclass(slots=True)
class OpenBlock:
    """The block that is being written, and its text so far if that will be needed."""

    type: BlockType
    fields: Json
    texts: list[str]


@dataclass(slots=True)
class HeldCall:
    """A call whose block begins only once it is complete."""

    start: CallStart
    fragments: list[str]


class MessageEncoder(StreamEncoder):
    """The encoder of one message. With `warms_cache`, the client wants no output at all."""

    def __init__(self, request: Request, *, shows_reasoning: bool, warms_cache: bool) -> None:
        self._streams, self._shows_reasoning, self._warms_cache = request.stream, shows_reasoning, warms_cache
        self.reply_id = f"msg_{secrets.token_hex(12)}"
        self._identity = {"id": self.reply_id, "type": "message", "role": "assistant", "model": request.model}
        self._call_ids = {call.id for turn in request.turns for call in turn.calls}
        self._block: OpenBlock | None = None
        self._tools = request.tools
        self._streamed_tools = request.streamed_tools
        self._token_limit: int | None = None
        self._context_size: int | None = None
        self._held: HeldCall | None = None
        self._index = -1
        self._content: list[Json] = []  # the finished blocks of a reply that is not streamed
        self._unsent: list[bytes] = []
        self._ending: Json = {"stop_reason": "max_tokens", "stop_sequence": None}

    def prepared(self, preparation: Preparation) -> None:
        self._streamed_tools = preparation.streamed_tools
        self._token_limit = preparation.token_limit
        self._context_size = preparation.context_size

    def open(self) -> bytes:
        start: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        return _event("message_start", message=self._identity | start)

    def encode(self, index: int, events: list[Event]) -> bytes:
        for event in () if self._warms_cache else events:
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
                case Logprobs() | Raw():
                    pass
                case _:
                    assert_never(event)
        return self._take_unsent()

    def heartbeat(self) -> bytes:
        return _event("ping")

    async def close(self, usage: Usage) -> bytes:
        if self._ending["stop_reason"] == "max_tokens" and self._has_filled_context(usage):
            self._ending["stop_reason"] = "model_context_window_exceeded"
        return self._end(usage)

    async def fail(self, error: ApiError, usage: Usage) -> bytes:
        self._abandon_call()
        ending = self.reply_despite(error, usage) or _event("error", error=error_document(error)["error"])
        return self._take_unsent() + ending

    def reply_despite(self, error: ApiError, usage: Usage) -> bytes | None:
        """An answer that misses its schema is left out, or its block is never stopped, so that no client parses it."""
        if not isinstance(error, AnswerOffSchema):
            return None
        self._content = []
        self._ending = _OFF_SCHEMA
        return self._end(usage)

    def _has_filled_context(self, usage: Usage) -> bool:
        """Engines give one finish reason for the limit and for the context, so the counts have to tell them apart."""
        if self._context_size is None or (self._token_limit and usage.completion >= self._token_limit):
            return False
        return usage.prompt + usage.completion + _UNCOUNTED >= self._context_size

    def _end(self, usage: Usage) -> bytes:
        if self._streams:
            return _event("message_delta", delta=self._ending, usage=_usage(usage)) + _event("message_stop")
        return encode(self._identity | {"content": self._content} | self._ending | {"usage": _usage(usage)})

    def _write(self, kind: BlockType, text: str) -> None:
        block = self._block if self._block and self._block.type == kind else self._start(kind, {kind: ""})
        if kind != "text" or not self._streams:
            block.texts.append(text)
        if self._streams and (kind != "thinking" or self._shows_reasoning):
            self._unsent.append(_DELTA % (self._index, _DELTAS[kind], encode(text)))

    def _start(self, kind: BlockType, fields: Json) -> OpenBlock:
        self._stop()
        fields = {"type": kind} | fields | ({"signature": ""} if kind == "thinking" else {})
        self._block, self._index = OpenBlock(kind, fields, []), self._index + 1
        self._send("content_block_start", content_block=fields)
        return self._block

    def _stop(self) -> None:
        block, self._block = self._block, None
        if block is None:
            return
        text = "".join(block.texts)
        written: Json = {"text": text} if block.type == "text" else {"input": msgspec.Raw(text)}
        if block.type == "thinking":
            written = {"thinking": text if self._shows_reasoning else "", "signature": pack(SIGNATURE, text)}
            self._send("content_block_delta", delta={"type": "signature_delta", "signature": written["signature"]})
        self._send("content_block_stop")
        if not self._streams:
            self._content.append(block.fields | written)

    def _start_call(self, start: CallStart) -> None:
        self._start("tool_use", {"id": self._unique(start.id), "name": start.name, "input": {}})

    def _end_call(self) -> None:
        if self._held:
            self._start_call(self._held.start)
            self._write("tool_use", "".join(self._held.fragments))
            self._held = None
        self._stop()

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
        self._stop()
        self._ending["stop_reason"] = _STOP_REASONS[finish.reason]
        if finish.reason == "stop" and finish.stop_string:
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}

    def _unique(self, call_id: str) -> str:
        """Claude Code drops a call whose id it has seen, and a model that numbers its calls begins again at 0."""
        if call_id in self._call_ids or not _CALL_ID.fullmatch(call_id):
            call_id = f"toolu_{secrets.token_hex(12)}"
        self._call_ids.add(call_id)
        return call_id

    def _send(self, kind: str, **fields: object) -> None:
        if self._streams:
            self._unsent.append(_event(kind, index=self._index, **fields))

    def _take_unsent(self) -> bytes:
        data, self._unsent = b"".join(self._unsent), []
        return data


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
