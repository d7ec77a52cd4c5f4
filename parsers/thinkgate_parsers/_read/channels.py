"""Reads a turn that is a series of messages: each header says where its body goes."""

import re
from enum import Enum, auto

from .._format.description import Channels
from .._format.thinking import Thinking
from .calls import CallReader
from .cursor import SPACE, Step
from .state import Point, ReaderState

_WORDS = re.compile(r"<[^<>\s]*>|[^<\s]+")
_LONGEST_HEADER = 400


class Destination(Enum):
    """Where the body of a message goes."""

    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()
    NOWHERE = auto()


def open_message(prompt: str, channels: Channels) -> str:
    """What the prompt has already written of the message that the model continues."""
    _, start, written = prompt[-_LONGEST_HEADER:].rpartition(channels.start)
    return written if start and not any(closer in written for closer in channels.close) else ""


class ChannelReader:
    """The reader of a whole turn, for a format with channels."""

    def __init__(self, state: ReaderState, channels: Channels) -> None:
        self._state, self._cursor, self._output, self._channels = state, state.cursor, state.output, channels
        self._calls = CallReader(state)

    def read(self) -> Step[None]:
        state, cursor, channels = self._state, self._cursor, self._channels
        while not (yield from cursor.at_end()):
            state.thinking = Thinking.UNDECIDED
            cursor.record()
            if (yield from cursor.take_spaced((channels.start,))):
                cursor.record()
            header, ending = yield from self._header()
            destination, name = (
                self._destination(header + ending) if ending in channels.body else (Destination.ANSWER, "")
            )
            if destination is not Destination.REASONING and Point.REPLY in state.pause_at and not cursor.ended:
                cursor.rewind()
                yield from state.reach(Point.REPLY)
                continue
            raw = cursor.recorded()
            if ending in channels.body:
                yield from self._body(destination, name)
            elif not ending and not self._is_only_markup(raw):
                self._output.text(raw)  # no header after all: nothing may be lost
                yield from self._body(Destination.ANSWER, "")

    def _header(self) -> Step[tuple[str, str]]:
        endings, header = self._channels.body + self._channels.close + self._state.format.end, ""
        while len(header) < _LONGEST_HEADER:
            if ending := (yield from self._cursor.take(endings)):
                return header, ending
            if not (character := (yield from self._cursor.characters(1))):
                break
            header += character
        return header, ""

    def _is_only_markup(self, raw: str) -> bool:
        cursor = self._cursor
        truncated_here = cursor.truncated and cursor.hit_eof and (len(raw.split()) < 2 or "<" in raw)
        return truncated_here or not raw.strip()

    def _destination(self, header: str) -> tuple[Destination, str]:
        channels, words = self._channels, _WORDS.findall(header)
        labels = channels.reasoning + channels.answer
        others = [word for word in words if word not in labels]
        tools = [
            word.removeprefix(channels.tool) for word in others if channels.tool and word.startswith(channels.tool)
        ]
        if tools or any(word in channels.calls for word in words):
            return Destination.CALLS if self._state.expects_calls else Destination.ANSWER, tools[0] if tools else ""
        if channels.foreign and any(word.startswith(channels.foreign) for word in others):
            return Destination.NOWHERE, ""
        is_reasoning = any(word in channels.reasoning for word in words)
        return Destination.REASONING if is_reasoning else Destination.ANSWER, ""

    def _body(self, destination: Destination, name: str) -> Step[None]:
        state, output, closers = self._state, self._output, self._channels.close
        state.thinking = Thinking.OPEN if destination is Destination.REASONING else Thinking.CLOSED
        if destination is Destination.REASONING:
            yield from state.reach(Point.REASONING)
            yield from state.stream_before(closers, output.reasoning)
            output.end_reasoning()
            state.reasoning_end = self._cursor.position + len(closers[0])
        elif destination is Destination.NOWHERE:
            yield from state.stream_before(closers, lambda _: None)
        else:
            if destination is Destination.CALLS:
                yield from self._calls.read(name=name)
                output.text((yield from self._cursor.read_while(SPACE)))
            else:
                yield from state.reach(Point.ANSWER)
                state.has_reply = True
            yield from state.stream_before(closers, output.text)
        yield from self._cursor.take(closers)
