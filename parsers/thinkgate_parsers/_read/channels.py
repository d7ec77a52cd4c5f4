"""Reads a turn that is a series of messages, where each one's header says where its body goes.

In gpt-oss's format, a message is:

    <|start|>assistant   <|channel|>analysis   <|message|>       Let me look.   <|end|>
    the start marker     the header            its body marker   the body       the closer

The prompt has usually written the first start marker. Text that only looked like a header is never lost: it is read
again, as the answer.
"""

import re
from enum import Enum, auto

from .._events import Slip
from .._format.description import NAME, Channels, stripped
from .._format.prefills import Thinking
from .cursor import SPACE, Step, drop
from .mentions import TextReader, drop_the_rest
from .sections import SectionReader
from .state import Point, ReaderState

_WORDS = re.compile(r"<[^<>\s]*>|[^<\s]+")  # of a header, where a marker counts as a word
_LONGEST_HEADER = 400  # characters
_BEFORE_A_MENTION = ("`", '"', "'", "(")


class _Destination(Enum):
    """Where the body of a message goes."""

    REASONING = auto()
    ANSWER = auto()
    COMMENTARY = auto()  # text for the user that is not yet the answer
    CALLS = auto()
    NOWHERE = auto()  # it addresses something that the client does not have, such as a built-in browser


def open_message(prompt: str, channels: Channels) -> str:
    """What the prompt has already written of the message that the model continues."""
    _, start, written = prompt[-_LONGEST_HEADER:].rpartition(channels.start)
    if not start or any(closer in written for closer in channels.close):
        return ""
    return written


class ChannelReader:
    """The reader of a whole turn, for a format with channels."""

    def __init__(self, state: ReaderState, channels: Channels) -> None:
        self._state = state
        self._cursor = state.cursor
        self._output = state.output
        self._channels = channels
        self._calls = SectionReader(state)
        self._reasoning = TextReader(state, in_answer=False)
        self._answer = TextReader(state, in_answer=True)
        self._recipient_prefixes = tuple(filter(None, (channels.tool, channels.foreign)))
        preamble_words = set(_WORDS.findall(channels.preamble_header))
        self._commentary_words = preamble_words.difference(_WORDS.findall(channels.answer_header))

    def read(self) -> Step[None]:
        """Reads the turn to its end."""
        while not (yield from self._cursor.at_end()):
            yield from self._message()

    def _message(self) -> Step[None]:
        state = self._state
        cursor = self._cursor
        state.thinking = Thinking.UNDECIDED
        cursor.record()
        if (yield from cursor.take_spaced((self._channels.start,))):
            cursor.record()  # a start marker is never given back
        start = cursor.position
        header, ending = yield from self._header()
        has_body = ending in self._channels.body
        destination = _Destination.ANSWER
        name = ""
        if has_body:
            destination, name = self._destination(header + ending)

        if destination is not _Destination.REASONING and Point.REPLY in state.pause_at and not cursor.ended:
            # The caller may want another kind of message here, so the pause comes before this header.
            cursor.rewind()
            self._output.discard_calls()
            yield from state.reach(Point.REPLY)
        elif has_body:
            cursor.recorded()
            yield from self._body(destination, name)
        else:
            yield from self._without_body_marker(header, ending, start)

    # Headers

    def _header(self, other_endings: tuple[str, ...] = ()) -> Step[tuple[str, str]]:
        """Reads what may be a header. It gives the text, and the marker that ended it if one did."""
        endings = self._channels.body + self._channels.close + self._state.format.end + other_endings
        header = ""
        while len(header) < _LONGEST_HEADER:
            ending = yield from self._cursor.take(endings)
            if ending:
                return header, ending
            character = yield from self._cursor.characters(1)
            if not character:
                break
            header += character
        return header, ""

    def _destination(self, header: str) -> tuple[_Destination, str]:
        """Where the body after this header goes, and the name of the tool if the header gives one."""
        state = self._state
        channels = self._channels
        words = _WORDS.findall(header)
        labels = channels.reasoning + channels.answer
        others = [word for word in words if word not in labels]

        for word in others:
            if channels.tool and word.startswith(channels.tool):
                return self._destination_of_calls(), word.removeprefix(channels.tool)
        if any(word in channels.calls for word in words):
            return self._destination_of_calls(), ""
        name = self._offered_recipient(others)
        if name and state.can_recover:
            state.slip(Slip.HEADER)
            return _Destination.CALLS, name

        if channels.foreign and any(word.startswith(channels.foreign) for word in others):
            return _Destination.NOWHERE, ""
        if any(word in channels.reasoning for word in words):
            return _Destination.REASONING, ""
        if self._commentary_words.intersection(words):
            return _Destination.COMMENTARY, ""
        return _Destination.ANSWER, ""

    def _destination_of_calls(self) -> _Destination:
        if self._state.expects_calls:
            return _Destination.CALLS
        return _Destination.ANSWER

    def _offered_recipient(self, words: list[str]) -> str:
        """The offered tool that one of a header's words addresses, with or without the prefix for tools."""
        for word in words:
            for prefix in self._recipient_prefixes:
                name = word.removeprefix(prefix)
                if word.startswith(prefix) and name and name in self._state.tools:
                    return name
        return ""

    def _header_starts(self) -> tuple[str, ...]:
        """The first words of the headers of an answer and of a call."""
        before_name, _, _ = self._channels.call_header.partition(NAME)
        answer_words = _WORDS.findall(self._channels.answer_header)
        call_words = _WORDS.findall(before_name)
        return (*answer_words[:1], *call_words[:1])

    # Headers that no body marker ends

    def _without_body_marker(self, text: str, ending: str, start: int) -> Step[None]:
        """Deals with a text that was read as a header from the position `start`, and reached no body marker."""
        state = self._state
        cursor = self._cursor
        size = 0
        if state.recover:
            size = self._size_of_call_header(text) or self._size_of_text_header(text)
        if size:
            # A header lacks its body marker, and has run into its body.
            cursor.back_to(start + size)
            cursor.recorded()
            destination, name = self._destination(text[:size])
            if destination is _Destination.CALLS:
                self._output.slips[Slip.HEADER] = cursor.position
            else:
                state.recovered(Slip.HEADER)
            yield from self._body(destination, name)
        elif self._is_only_markup(text, ending):
            cursor.recorded()
            if ending in state.format.end and state.recover and not text.strip():
                yield from self._after_end_token()
        else:
            cursor.rewind()
            yield from self._body(_Destination.ANSWER, "", has_header=False)

    def _size_of_call_header(self, text: str) -> int:
        """How much of the text is a header that names an offered tool, before a call's opener. It may be 0."""
        if not self._state.can_recover:
            return 0
        for opener in self._state.format.openers or ("{",):
            header, found, _ = text.partition(opener)
            if found and self._offered_recipient(_WORDS.findall(header)):
                return len(header)
        return 0

    def _size_of_text_header(self, text: str) -> int:
        """How much of the text is the header of the answer or of the reasoning, before some words. It may be 0."""
        channels = self._channels
        answer_header = channels.answer_header.removesuffix(channels.body[0]).strip()
        if not answer_header or answer_header in channels.body:
            return 0
        # The reasoning's header is the answer's with another last word.
        stem = answer_header.removesuffix(_WORDS.findall(answer_header)[-1])
        reasoning_headers = [stem + word for word in channels.reasoning]
        for header in (answer_header, *reasoning_headers):
            before, found, after = text.partition(header)
            body = after.lstrip()
            if not found or before.strip() or not body:
                continue
            word_goes_on = after[0].islower()
            header_goes_on = body.startswith(("<", *self._recipient_prefixes))
            if not (word_goes_on or header_goes_on or self._may_be_cut_header(body)):
                return len(text) - len(body)
        return 0

    def _is_only_markup(self, header: str, ending: str) -> bool:
        """Whether a header that no body follows holds nothing for the client."""
        if not header.strip():
            return True
        if ending:
            starts = self._header_starts() + stripped(self._channels.tool)
            return header.lstrip().startswith(starts)
        return self._may_be_cut_header(header)

    def _may_be_cut_header(self, text: str) -> bool:
        """Whether the token limit has just cut the text, and that text is one word or holds a marker."""
        if not self._cursor.hit_token_limit:
            return False
        return len(text.split()) <= 1 or "<" in text

    def _after_end_token(self) -> Step[None]:
        """Drops all that follows an end token, unless it is another message of the assistant's."""
        if (yield from self._cursor.peek_spaced((self._channels.start,))):
            return
        if not (yield from self._cursor.at_end()):
            yield from drop_the_rest(self._state)

    # Bodies

    def _body(self, destination: _Destination, name: str, *, has_header: bool = True) -> Step[None]:
        """Reads a body through its closer."""
        state = self._state
        cursor = self._cursor
        output = self._output
        closers = self._channels.close
        state.thinking = Thinking.CLOSED
        match destination:
            case _Destination.REASONING:
                state.thinking = Thinking.OPEN
                yield from state.reach(Point.REASONING)
                yield from self._text(self._reasoning)
                output.end_reasoning()
                state.reasoning_end = cursor.position + len(closers[0])
            case _Destination.ANSWER | _Destination.COMMENTARY:
                yield from state.reach(Point.ANSWER)
                state.has_reply = True
                if has_header:
                    output.begin_message(is_commentary=destination is _Destination.COMMENTARY)
                yield from self._text(self._answer)
            case _Destination.CALLS:
                yield from self._calls.read(name=name)
                space = yield from cursor.read_while(SPACE)
                output.text(space)
                yield from self._text(self._answer)
            case _Destination.NOWHERE:
                yield from cursor.stream_before(closers + state.format.end, drop)
        yield from cursor.take(closers)

    def _text(self, field: TextReader) -> Step[None]:
        """Streams a body up to its closer or, if that is missing, up to the whole header of the next message."""
        channels = self._channels
        markers = channels.close
        if self._state.recover:
            markers += (channels.start, *self._header_starts())
        while marker := (yield from field.stream_before(markers)):
            if (yield from self._ends_body(marker, field)):
                if marker not in channels.close:
                    self._state.recovered(Slip.MISSING_CLOSER)
                return
            yield from field.keep(marker)

    def _ends_body(self, marker: str, field: TextReader) -> Step[bool]:
        """Whether the marker that comes next is meant. Nothing is consumed."""
        state = self._state
        if (yield from field.is_quoted(marker)):
            return False
        self._cursor.record()
        if marker not in self._channels.close:
            is_meant = yield from state.sees(self._next_message_begins(marker, field))
        elif field is self._answer:
            is_meant = yield from state.sees(self._closes_answer())
        else:
            is_meant = True
        self._cursor.rewind()
        return is_meant

    def _closes_answer(self) -> Step[bool]:
        """Whether markup or the end of the turn follows the closer, and not more of a sentence."""
        state = self._state
        cursor = self._cursor
        yield from cursor.take(self._channels.close)
        if state.in_prefill:
            return True
        if (yield from cursor.peek_spaced(("<", self._channels.start, *state.format.end))):
            return True
        header, ending = yield from self._header(("\n",))
        if ending:
            return ending in self._channels.body
        return self._is_only_markup(header, ending)

    def _next_message_begins(self, marker: str, field: TextReader) -> Step[bool]:
        """Whether a whole header comes next. With no start marker, it must be the answer's or that of a last call."""
        channels = self._channels
        has_start = marker == channels.start
        before = field.quotes.line()[-1:]
        if field is self._answer and (field.quotes.is_open() or self._output.has_mentions):
            return False
        if before in _BEFORE_A_MENTION or (has_start and before == " "):
            return False

        yield from self._cursor.take((channels.start,))
        header, ending = yield from self._header((channels.start, "\n"))
        if ending not in channels.body:
            return False
        if has_start:
            return True
        destination, name = self._destination(header + ending)
        if destination is not _Destination.CALLS:
            return field is self._reasoning and header + ending == channels.answer_header.strip()
        if not self._state.can_recover:
            return False
        return (yield from self._calls.last_call_follows(name))
