"""A response's output items: its reasoning, its messages and its calls.

An item is opened, is added to, and is closed. At each step it sends its own events through the response's writer.
What `close` gives is the item as the final response lists it, so the stream and the document always agree.
"""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import Raw
from msgspec.json import decode, encode

from ...core.errors import bad_output
from ...core.json import Json
from ..tools import custom_input, last_fragment
from ..turns import ENCRYPTED_CONTENT, pack
from .tools import CLIENT_TOOLS, Target


class EventWriter:
    """The numbered events of one stream, gathered as bytes. For a reply that is not streamed it gathers nothing."""

    def __init__(self, *, streams: bool) -> None:
        self._streams = streams
        self._parts: list[bytes] = []
        self._sequence = 0

    def send(self, kind: str, fields: Json) -> None:
        if self._streams:
            self._parts.append(self.next_event(kind, fields))
            self._sequence += 1

    def next_event(self, kind: str, fields: Json) -> bytes:
        """An event with the next number. It does not use the number up, so another event can take its place."""
        return b'%s"sequence_number":%d}\n\n' % (_event_start(kind, fields), self._sequence)

    def send_delta(self, starts: tuple[bytes, ...], text: str) -> None:
        """Sends one token's text, in an event for each of the `starts`. Those were encoded once, for all tokens."""
        if self._streams:
            delta = encode(text)
            for start in starts:
                self._parts.append(b'%s"delta":%s,"sequence_number":%d}\n\n' % (start, delta, self._sequence))
                self._sequence += 1

    def take(self) -> bytes:
        """The events that have been gathered since the last time."""
        data = b"".join(self._parts)
        self._parts.clear()
        return data


def _event_start(kind: str, fields: Json) -> bytes:
    """An event whose JSON is left open for more fields."""
    data = encode({"type": kind} | fields).removesuffix(b"}")
    return b"event: %s\ndata: %s," % (kind.encode(), data)


class Item(ABC):
    """One output item, from the event that adds it to the event that says it is done."""

    id_prefix: ClassVar[str]

    def __init__(self, writer: EventWriter, index: int) -> None:
        self._writer = writer
        self._index = index
        self._id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._place: Json = {"item_id": self._id, "output_index": index}
        self._delta_starts: tuple[bytes, ...] = ()
        self._pieces: list[str] = []

    def open(self) -> None:
        self._announce()

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._writer.send_delta(self._delta_starts, text)

    def close(self, status: str) -> Json:
        item = self.snapshot(status)
        self._end_parts(item)
        self._writer.send("response.output_item.done", {"output_index": self._index, "item": item})
        return item

    def snapshot(self, status: str) -> Json:
        """The item, with all that has been added so far."""
        return {"id": self._id, "status": status} | self._fields("".join(self._pieces))

    @abstractmethod
    def _fields(self, text: str) -> Json:
        """The fields of its own kind, for all its text so far."""

    @abstractmethod
    def _end_parts(self, item: Json) -> None:
        """Sends the events of its own kind that come before its done event."""

    def _announce(self) -> None:
        item = self.snapshot("in_progress")
        self._writer.send("response.output_item.added", {"output_index": self._index, "item": item})

    def _send(self, kind: str, **fields: object) -> None:
        self._writer.send(f"response.{kind}", self._place | fields)

    def _stream_as(self, kind: str, **fields: object) -> None:
        """From now on, each text that is added also goes out in a delta event of this kind."""
        self._delta_starts += (_event_start(f"response.{kind}.delta", self._place | fields),)


class ReasoningItem(Item):
    """The model's reasoning. It goes out as a summary, and with `as_text` as raw text too."""

    id_prefix = "rs"

    def __init__(self, writer: EventWriter, index: int, *, as_text: bool) -> None:
        super().__init__(writer, index)
        self._as_text = as_text

    def open(self) -> None:
        super().open()
        if self._as_text:
            self._send("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})
            self._stream_as("reasoning_text", content_index=0)
        self._send("reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""})
        self._stream_as("reasoning_summary_text", summary_index=0)

    def _fields(self, text: str) -> Json:
        fields: Json = {"type": "reasoning", "summary": [], "content": []}
        if text:
            fields["summary"] = [{"type": "summary_text", "text": text}]
            fields["encrypted_content"] = pack(ENCRYPTED_CONTENT, text)
        if text and self._as_text:
            fields["content"] = [{"type": "reasoning_text", "text": text}]
        return fields

    def _end_parts(self, item: Json) -> None:
        for part in item["content"]:
            self._send("reasoning_text.done", content_index=0, text=part["text"])
            self._send("content_part.done", content_index=0, part=part)
        summary = item["summary"][0]
        self._send("reasoning_summary_text.done", summary_index=0, text=summary["text"])
        self._send("reasoning_summary_part.done", summary_index=0, part=summary)


class MessageItem(Item):
    """The model's answer, or its commentary."""

    id_prefix = "msg"

    def __init__(self, writer: EventWriter, index: int, phase: str = "") -> None:
        super().__init__(writer, index)
        self._message = {"type": "message", "role": "assistant"}
        if phase:
            self._message["phase"] = phase
        self._logprobs: list[Raw] = []

    def open(self) -> None:
        super().open()
        self._send("content_part.added", content_index=0, part=self._part(""))
        self._stream_as("output_text", content_index=0, logprobs=[])

    def add_scored(self, text: str, logprobs: list[Raw]) -> None:
        """As `add`, for a text that has log probabilities."""
        self._pieces.append(text)
        self._logprobs += logprobs
        self._send("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _fields(self, text: str) -> Json:
        if not text:
            return {**self._message, "content": []}
        return {**self._message, "content": [self._part(text)]}

    def _end_parts(self, item: Json) -> None:
        part = item["content"][0]
        self._send("output_text.done", content_index=0, text=part["text"], logprobs=self._logprobs)
        self._send("content_part.done", content_index=0, part=part)


class CompactionItem(Item):
    """The summary of a conversation, which is whole from the start."""

    id_prefix = "cmp"

    def __init__(self, writer: EventWriter, index: int, packed: str) -> None:
        super().__init__(writer, index)
        self._packed = packed

    def _fields(self, text: str) -> Json:
        return {"type": "compaction", "encrypted_content": self._packed}

    def _end_parts(self, item: Json) -> None:
        """It has no events of its own."""


class FunctionCallItem(Item):
    """A call to a function."""

    id_prefix = "fc"

    def __init__(self, writer: EventWriter, index: int, call_id: str, target: Target) -> None:
        super().__init__(writer, index)
        self._call = {"call_id": call_id, "name": target.name}
        if target.namespace:
            self._call["namespace"] = target.namespace

    def open(self) -> None:
        super().open()
        self._stream_as("function_call_arguments")

    @property
    def arguments(self) -> str:
        return "".join(self._pieces)

    def mark_unfinished(self) -> None:
        """Keeps clients from running it. The mark is also in the item that is listed and stored."""
        self.add(last_fragment(self.arguments))

    def _fields(self, text: str) -> Json:
        return {"type": "function_call", **self._call, "arguments": text}

    def _end_parts(self, item: Json) -> None:
        self._send("function_call_arguments.done", name=item["name"], arguments=item["arguments"])


class WholeCallItem(FunctionCallItem):
    """A call that is sent only once it is whole, since half of it would not look broken."""

    def open(self) -> None:
        """It is announced when it is closed."""

    def as_text(self) -> str:
        """What the client is shown in its place if it is malformed."""
        return self.arguments or self._call["name"]


class ClientToolCallItem(WholeCallItem):
    """A call to a built-in tool that the client runs."""

    id_prefix = "call"

    def close(self, status: str) -> Json:
        self._announce()
        return super().close(status)

    def _fields(self, text: str) -> Json:
        name = self._call["name"]
        tool = CLIENT_TOOLS[name]
        try:
            arguments = tool.default_arguments | decode(text)
        except (ValueError, RecursionError):  # valid JSON that is beyond the decoder's limits
            raise bad_output(f"The model's call to {name} cannot be read.") from None
        return {"type": f"{name}_call", "call_id": self._call["call_id"], tool.key: arguments} | tool.item_fields

    def _end_parts(self, item: Json) -> None:
        """It has no events of its own."""


class CustomCallItem(WholeCallItem):
    """A call to a custom tool."""

    id_prefix = "ctc"

    def close(self, status: str) -> Json:
        text = custom_input(self.arguments)
        self._pieces.clear()  # its raw input takes the place of the arguments that the model wrote
        self._announce()
        self._stream_as("custom_tool_call_input")
        self.add(text)
        return super().close(status)

    def _fields(self, text: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": text}

    def _end_parts(self, item: Json) -> None:
        self._send("custom_tool_call_input.done", input=item["input"])
