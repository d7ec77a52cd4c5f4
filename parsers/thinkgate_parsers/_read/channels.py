"""Reads a turn that is a series of messages: each header says where its body goes."""

import re
from enum import Enum, auto

from .._events import Slip
from .._format.description import NAME, Channels, stripped
from .._format.prefills import Thinking
from .cursor import SPACE, Step, drop
from .mentions import Mentions, drop_the_rest
from .sections import CallReader
from .state import Point, ReaderState

_WORDS = re.compile(r"<[^<>\s]*>|[^<\s]+")
_LONGEST_HEADER = 400


class Destination(Enum):
    """Where the body of a message goes."""

    REASONING = auto()
    ANSWER = auto()
    COMMENTARY = auto()  # text for the user that is not yet the answer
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
        self._reasoning = Mentions(state, in_answer=False)
        self._answer = Mentions(state, in_answer=True)
        self._commentary_words = {*_WORDS.findall(channels.preamble_header)} - {*_WORDS.findall(channels.answer_header)}

    def read(self) -> Step[None]:
        state, cursor, channels = self._state, self._cursor, self._channels
        while not (yield from cursor.at_end()):
            state.thinking = Thinking.UNDECIDED
            cursor.record()
            if (yield from cursor.take_spaced((channels.start,))):
                cursor.record()
            start = cursor.position
            header, ending = yield from self._header()
            destination, name = (
                self._destination(header + ending) if ending in channels.body else (Destination.ANSWER, "")
            )
            if destination is not Destination.REASONING and Point.REPLY in state.pause_at and not cursor.ended:
                cursor.rewind()
                self._output.discard_calls()
                yield from state.reach(Point.REPLY)
                continue
            if ending not in channels.body and state.recover and (size := self._size_of_unended(header)):
                cursor.back_to(start + size)
                cursor.recorded()
                yield from self._body_after_unended(header[:size])
                continue
            if ending not in channels.body and not self._is_only_markup(header, ending):
                cursor.rewind()  # no header after all: nothing may be lost
                yield from self._body(Destination.ANSWER, "", has_header=False)
                continue
            cursor.recorded()
            if ending in channels.body:
                yield from self._body(destination, name)
            elif ending in state.format.end and state.recover and not header.strip():
                yield from self._after_end_token()

    def _after_end_token(self) -> Step[None]:
        if not (yield from self._cursor.peek_spaced((self._channels.start,))) and not (
            yield from self._cursor.at_end()
        ):
            yield from drop_the_rest(self._state)

    def _header(self, other_endings: tuple[str, ...] = ()) -> Step[tuple[str, str]]:
        endings, header = self._channels.body + self._channels.close + self._state.format.end + other_endings, ""
        while len(header) < _LONGEST_HEADER:
            if ending := (yield from self._cursor.take(endings)):
                return header, ending
            if not (character := (yield from self._cursor.characters(1))):
                break
            header += character
        return header, ""

    def _size_of_unended(self, text: str) -> int:
        """How much of the text is a header that lacks its last marker and runs into its body. It is 0 if none is."""
        state, channels = self._state, self._channels
        for opener in state.format.openers or ("{",):
            header, found, _ = text.partition(opener)
            if found and state.can_recover and any(map(self._offered_recipient, _WORDS.findall(header))):
                return len(header)
        answer = channels.answer_header.removesuffix(channels.body[0]).strip()
        if not answer or answer in channels.body:
            return 0
        stem = answer.removesuffix(_WORDS.findall(answer)[-1])
        for label in (answer, *(stem + word for word in channels.reasoning)):
            before, found, after = text.partition(label)
            body = after.lstrip()
            is_more_header = body.startswith(tuple(filter(None, ("<", channels.tool, channels.foreign))))
            may_be_cut_header = (
                self._cursor.truncated and self._cursor.hit_eof and (len(body.split()) < 2 or "<" in body)
            )
            if (
                found
                and not before.strip()
                and body
                and not (after[0].islower() or is_more_header or may_be_cut_header)
            ):
                return len(text) - len(body)
        return 0

    def _body_after_unended(self, header: str) -> Step[None]:
        destination, name = self._destination(header)
        if destination is Destination.CALLS:
            self._output.slips[Slip.HEADER] = self._cursor.position
        else:
            self._state.recovered(Slip.HEADER)
        yield from self._body(destination, name)

    def _offered_recipient(self, word: str) -> str:
        """The offered tool that a word of a header addresses, with or without the prefix for tools."""
        prefixes = filter(None, (self._channels.tool, self._channels.foreign))
        names = (word.removeprefix(prefix) for prefix in prefixes if word.startswith(prefix))
        return next((name for name in names if name in self._state.tools), "")

    def _is_only_markup(self, header: str, ending: str) -> bool:
        """Whether a header that no body follows holds nothing for the client."""
        cursor = self._cursor
        if not header.strip():
            return True
        if ending:
            return header.lstrip().startswith((*self._header_starts(), *stripped(self._channels.tool)))
        return cursor.truncated and cursor.hit_eof and (len(header.split()) < 2 or "<" in header)

    def _header_starts(self) -> tuple[str, ...]:
        """The first words of the headers of an answer and of a call."""
        channels = self._channels
        headers = (channels.answer_header, channels.call_header.partition(NAME)[0])
        return tuple(words[0] for words in map(_WORDS.findall, headers) if words)

    def _destination(self, header: str) -> tuple[Destination, str]:
        channels, words = self._channels, _WORDS.findall(header)
        labels = channels.reasoning + channels.answer
        others = [word for word in words if word not in labels]
        tools = [
            word.removeprefix(channels.tool) for word in others if channels.tool and word.startswith(channels.tool)
        ]
        if tools or any(word in channels.calls for word in words):
            return Destination.CALLS if self._state.expects_calls else Destination.ANSWER, tools[0] if tools else ""
        if self._state.can_recover and (name := next(filter(None, map(self._offered_recipient, others)), "")):
            self._state.slip(Slip.HEADER)
            return Destination.CALLS, name
        if channels.foreign and any(word.startswith(channels.foreign) for word in others):
            return Destination.NOWHERE, ""
        is_reasoning = any(word in channels.reasoning for word in words)
        if not is_reasoning and self._commentary_words.intersection(words):
            return Destination.COMMENTARY, ""
        return Destination.REASONING if is_reasoning else Destination.ANSWER, ""

    def _body(self, destination: Destination, name: str, *, has_header: bool = True) -> Step[None]:
        state, output, closers = self._state, self._output, self._channels.close
        state.thinking = Thinking.OPEN if destination is Destination.REASONING else Thinking.CLOSED
        if destination is Destination.REASONING:
            yield from state.reach(Point.REASONING)
            yield from self._text(self._reasoning)
            output.end_reasoning()
            state.reasoning_end = self._cursor.position + len(closers[0])
        elif destination is Destination.NOWHERE:
            yield from self._cursor.stream_before(closers + state.format.end, drop)
        else:
            if destination is Destination.CALLS:
                yield from self._calls.read(name=name)
                output.text((yield from self._cursor.read_while(SPACE)))
            else:
                yield from state.reach(Point.ANSWER)
                state.has_reply = True
                if has_header:
                    output.begin_message(is_commentary=destination is Destination.COMMENTARY)
            yield from self._text(self._answer)
        yield from self._cursor.take(closers)

    def _text(self, field: Mentions) -> Step[None]:
        """Streams a body up to its closer or, if that is missing, up to the whole header of the next message."""
        state = self._state
        cursor = self._cursor
        channels = self._channels
        markers = channels.close
        if state.recover:
            markers += (channels.start, *self._header_starts())
        while marker := (yield from field.stream_before(markers)):
            if not (yield from field.is_quoted(marker)):
                cursor.record()
                if marker in channels.close:
                    ends_body = field is self._reasoning or (yield from state.sees(self._closes_answer()))
                else:
                    ends_body = yield from state.sees(self._next_message_begins(marker, field))
                cursor.rewind()
                if ends_body:
                    break
            yield from field.keep(marker)
        if marker and marker not in channels.close:
            state.recovered(Slip.MISSING_CLOSER)

    def _closes_answer(self) -> Step[bool]:
        """Whether markup or the end of the turn follows the closer, and not more of a sentence."""
        state = self._state
        cursor = self._cursor
        yield from cursor.take(self._channels.close)
        if state.in_prefill or (yield from cursor.peek_spaced(("<", self._channels.start, *state.format.end))):
            return True
        header, ending = yield from self._header(("\n",))
        return ending in self._channels.body or (not ending and self._is_only_markup(header, ending))

    def _next_message_begins(self, marker: str, field: Mentions) -> Step[bool]:
        """Whether a whole header comes next. With no start marker, it must be the answer's or that of a last call."""
        channels = self._channels
        before = field.quotes.line()[-1:]
        has_start = marker == channels.start
        if field is self._answer and (field.quotes.is_open() or self._output.has_mentions):
            return False
        if before in ("`", '"', "'", "(") or (has_start and before == " "):
            return False
        yield from self._cursor.take((channels.start,))
        header, ending = yield from self._header((channels.start, "\n"))
        if has_start or ending not in channels.body:
            return ending in channels.body
        destination, name = self._destination(header + ending)
        if destination is Destination.CALLS:
            return self._state.can_recover and (yield from self._calls.last_call_follows(name))
        return field is self._reasoning and header + ending == channels.answer_header.strip()
