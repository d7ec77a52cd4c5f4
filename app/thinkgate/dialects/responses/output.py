"""A response's output items. Each one streams its own events, and ends up as the item that the final event lists."""

import secrets
from typing import ClassVar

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

    @staticmethod
    def start_of(kind: str, fields: Json) -> bytes:
        return b"event: %s\ndata: %s," % (kind.encode(), encode({"type": kind} | fields)[:-1])

    def send(self, kind: str, fields: Json) -> None:
        if self._streams:
            self._parts += (self.start_of(kind, fields), b'"sequence_number":%d}\n\n' % self._sequence)
            self._sequence += 1

    def send_delta(self, starts: tuple[bytes, ...], text: str) -> None:
        """Sends one token's text. All but the text and the number was encoded once, in `starts`."""
        if self._streams:
            delta = encode(text)
            for start in starts:
                self._parts.append(b'%s"delta":%s,"sequence_number":%d}\n\n' % (start, delta, self._sequence))
                self._sequence += 1

    def take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        return data


class Item:
    """One output item, from the event that adds it to the event that says it is done."""

    prefix: ClassVar[str]

    def __init__(self, writer: EventWriter, index: int) -> None:
        self._writer, self._index = writer, index
        self._id = f"{self.prefix}_{secrets.token_hex(16)}"
        self._place: Json = {"item_id": self._id, "output_index": index}
        self._starts: tuple[bytes, ...] = ()
        self._pieces: list[str] = []

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._writer.send_delta(self._starts, text)

    def snapshot(self, status: str) -> Json:
        return {"id": self._id, "status": status} | self._fields("".join(self._pieces))

    def open(self) -> None:
        self._writer.send(
            "response.output_item.added", {"output_index": self._index, "item": self.snapshot("in_progress")}
        )

    def close(self, status: str) -> Json:
        item = self.snapshot(status)
        self._end_parts(item)
        self._writer.send("response.output_item.done", {"output_index": self._index, "item": item})
        return item

    def _fields(self, text: str) -> Json:
        raise NotImplementedError

    def _end_parts(self, item: Json) -> None:
        raise NotImplementedError

    def _send(self, kind: str, **fields: object) -> None:
        self._writer.send(f"response.{kind}", self._place | fields)

    def _stream_as(self, kind: str, **fields: object) -> None:
        self._starts += (self._writer.start_of(f"response.{kind}.delta", self._place | fields),)


class ReasoningItem(Item):
    """The model's reasoning."""

    prefix = "rs"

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
        content = [{"type": "reasoning_text", "text": text}] if text and self._as_text else []
        summary = [{"type": "summary_text", "text": text}] if text else []
        return {"type": "reasoning", "summary": summary, "content": content} | (
            {"encrypted_content": pack(ENCRYPTED_CONTENT, text)} if text else {}
        )

    def _end_parts(self, item: Json) -> None:
        for part in item["content"]:
            self._send("reasoning_text.done", content_index=0, text=part["text"])
            self._send("content_part.done", content_index=0, part=part)
        self._send("reasoning_summary_text.done", summary_index=0, text=item["summary"][0]["text"])
        self._send("reasoning_summary_part.done", summary_index=0, part=item["summary"][0])


class MessageItem(Item):
    """The model's answer, or its commentary."""

    prefix = "msg"

    def __init__(self, writer: EventWriter, index: int, phase: str = "") -> None:
        super().__init__(writer, index)
        self._kind = {"type": "message", "role": "assistant"} | ({"phase": phase} if phase else {})
        self._logprobs: list[Json] = []

    def open(self) -> None:
        super().open()
        self._send("content_part.added", content_index=0, part=self._part(""))
        self._stream_as("output_text", content_index=0, logprobs=[])

    def add_scored(self, text: str, logprobs: list[Json]) -> None:
        self._pieces.append(text)
        self._logprobs += logprobs
        self._send("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _fields(self, text: str) -> Json:
        return {**self._kind, "content": [self._part(text)] if text else []}

    def _end_parts(self, item: Json) -> None:
        self._send("output_text.done", content_index=0, text=item["content"][0]["text"], logprobs=self._logprobs)
        self._send("content_part.done", content_index=0, part=item["content"][0])


class FunctionCallItem(Item):
    """A call to a function."""

    prefix = "fc"

    def __init__(self, writer: EventWriter, index: int, call_id: str, target: Target) -> None:
        super().__init__(writer, index)
        self._call = {"call_id": call_id, "name": target.name} | (
            {"namespace": target.namespace} if target.namespace else {}
        )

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
        pass

    def as_text(self) -> str:
        """What the client is shown in its place if it is malformed."""
        return self.arguments or self._call["name"]


class ClientToolCallItem(WholeCallItem):
    """A call to a built-in tool that the client runs."""

    prefix = "call"

    def close(self, status: str) -> Json:
        Item.open(self)
        return super().close(status)

    def _fields(self, text: str) -> Json:
        tool = CLIENT_TOOLS[name := self._call["name"]]
        try:
            arguments = tool.default_arguments | decode(text)
        except (ValueError, RecursionError):  # valid JSON that is beyond the decoder's limits
            raise bad_output(f"The model's call to {name} cannot be read.") from None
        return {"type": f"{name}_call", "call_id": self._call["call_id"], tool.key: arguments} | tool.item_fields

    def _end_parts(self, item: Json) -> None:
        """It has no events of its own."""


class CustomCallItem(WholeCallItem):
    """A call to a custom tool."""

    prefix = "ctc"

    def close(self, status: str) -> Json:
        text, self._pieces = custom_input(self.arguments), []
        Item.open(self)
        self._stream_as("custom_tool_call_input")
        self.add(text)
        return super().close(status)

    def _fields(self, text: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": text}

    def _end_parts(self, item: Json) -> None:
        self._send("custom_tool_call_input.done", input=item["input"])
