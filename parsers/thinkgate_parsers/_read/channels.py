"""Reads a turn that is a series of messages: each header says where its body goes."""

import re
from enum import Enum, auto

from .._format.description import Channels
from .calls import CallReader
from .cursor import SPACE, Step
from .state import Point, Thinking, Turn

_WORDS = re.compile(r"<[^<>\s]*>|[^<\s]+")
_LONGEST_HEADER = 400


class Route(Enum):
    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()
    NOWHERE = auto()


def open_message(prompt: str, channels: Channels) -> str:
    """What the prompt has already written of the message that the model continues."""
    _, start, written = prompt[-_LONGEST_HEADER:].rpartition(channels.start)
    return written if start and not any(closer in written for closer in channels.close) else ""


class ChannelReader:
    def __init__(self, turn: Turn, channels: Channels) -> None:
        self._turn, self._cursor, self._output, self._channels = turn, turn.cursor, turn.output, channels
        self._calls = CallReader(turn)

    def read(self) -> Step[None]:
        turn, cursor, channels = self._turn, self._cursor, self._channels
        while not (yield from cursor.at_end()):
            turn.thinking = Thinking.UNDECIDED
            cursor.record()
            if (yield from cursor.take_spaced((channels.start,))):
                cursor.record()
            header, ending = yield from self._header()
            route, name = self._route(header + ending) if ending in channels.body else (Route.ANSWER, "")
            if route is not Route.REASONING and turn.pause_at is Point.REPLY and not cursor.ended:
                cursor.rewind()
                yield from turn.reach(Point.REPLY)
                continue
            raw = cursor.recorded()
            if ending in channels.body:
                yield from self._body(route, name)
            elif not ending and not self._is_bare_framing(raw):
                self._output.text(raw)  # no header after all: nothing may be lost
                yield from self._body(Route.ANSWER, "")

    def _header(self) -> Step[tuple[str, str]]:
        endings, header = self._channels.body + self._channels.close + self._turn.format.end, ""
        while len(header) < _LONGEST_HEADER:
            if ending := (yield from self._cursor.take(endings)):
                return header, ending
            if not (character := (yield from self._cursor.characters(1))):
                break
            header += character
        return header, ""

    def _is_bare_framing(self, raw: str) -> bool:
        cursor = self._cursor
        cut_here = cursor.cut and cursor.starved and (len(raw.split()) < 2 or "<" in raw)
        return cut_here or not raw.strip()

    def _route(self, header: str) -> tuple[Route, str]:
        channels, words = self._channels, _WORDS.findall(header)
        labels = channels.reasoning + channels.answer
        others = [word for word in words if word not in labels]
        tools = [
            word.removeprefix(channels.tool) for word in others if channels.tool and word.startswith(channels.tool)
        ]
        if tools or any(word in channels.calls for word in words):
            return Route.CALLS if self._turn.expects_calls else Route.ANSWER, tools[0] if tools else ""
        if channels.foreign and any(word.startswith(channels.foreign) for word in others):
            return Route.NOWHERE, ""
        is_reasoning = any(word in channels.reasoning for word in words)
        return Route.REASONING if is_reasoning else Route.ANSWER, ""

    def _body(self, route: Route, name: str) -> Step[None]:
        turn, output, closers = self._turn, self._output, self._channels.close
        turn.thinking = Thinking.OPEN if route is Route.REASONING else Thinking.CLOSED
        if route is Route.REASONING:
            yield from turn.flow(closers, output.reasoning)
            output.end_reasoning()
        elif route is Route.NOWHERE:
            yield from turn.flow(closers, lambda _: None)
        else:
            if route is Route.CALLS:
                yield from self._calls.read(name=name)
                output.text((yield from self._cursor.run(SPACE)))
            else:
                yield from turn.reach(Point.PROSE)
            yield from turn.flow(closers, output.text)
        yield from self._cursor.take(closers)
