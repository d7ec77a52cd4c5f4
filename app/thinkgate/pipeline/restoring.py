"""Takes the gateway's escapes out of what the model writes, so that text which it copies comes back exact.

`templates/escaping.py` explains the escape. One space goes wherever it follows the first character of a word. Text is
held back only from such a space, and only until it is known whether the rest of the word follows.
"""

import json
import re
from collections import deque

from thinkgate_parsers import CallArguments, CallStart, Event, Reasoning, Text
from thinkgate_parsers.integration import MessageStart

from ..templates.escaping import ZERO_WIDTH_SPACE, WordTree

_PLAIN_PIECE = re.compile(f"{ZERO_WIDTH_SPACE}|[^{ZERO_WIDTH_SPACE}]+")
_JSON_PIECE = re.compile(
    rf"""(?P<escape>\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt])
       | (?P<unfinished>\\(?:u[0-9a-fA-F]{{0,3}})?\Z)
       | [^\\{ZERO_WIDTH_SPACE}]+ | .""",
    re.VERBOSE,
)
_Fragment = Reasoning | Text | CallArguments


class Unescape:
    """The filter that restores reasoning, answer and calls. It never stops a reply."""

    stopped = False

    def __init__(self, words: WordTree, *, answers_in_json: bool) -> None:
        self._words, self._answers_in_json = words, answers_in_json
        self._run: tuple[type[_Fragment], RestoredText] | None = None  # of fragments of one kind

    def apply(self, events: list[Event], *, final: bool) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self._run and self._run[0] is not type(event):
                passed += self._end_run()
            if isinstance(event, _Fragment) and not isinstance(event, MessageStart):
                passed += self._restored(event)
            elif isinstance(event, CallStart):
                name = RestoredText(self._words, is_json=False)
                passed.append(CallStart(event.id, name.feed(event.name) + name.finish()))
            else:
                passed.append(event)
        return passed + self._end_run() if final else passed

    def _restored(self, fragment: _Fragment) -> list[Event]:
        kind = type(fragment)
        if not self._run:
            is_json = kind is CallArguments or (kind is Text and self._answers_in_json)
            self._run = kind, RestoredText(self._words, is_json=is_json)
        text = self._run[1].feed(fragment.text)
        return [kind(text)] if text else []

    def _end_run(self) -> list[Event]:
        run, self._run = self._run, None
        return [run[0](text)] if run and (text := run[1].finish()) else []


class RestoredText:
    """One text, restored as its fragments arrive. In JSON, any character may be written as an escape."""

    def __init__(self, words: WordTree, *, is_json: bool) -> None:
        self._words, self._is_json = words, is_json
        self._previous = ""  # the last character that was passed on
        self._unfinished = ""  # the start of a JSON escape
        self._held: list[tuple[str, str]] = []  # pieces from a space on, each as it is written and as it is read
        self._rest: WordTree = {}  # what has to follow them, to make a word

    def feed(self, fragment: str) -> str:
        if self._is_json:
            return self._read(self._json_pieces(fragment))
        return self._read(deque((piece, piece) for piece in _PLAIN_PIECE.findall(fragment)))

    def finish(self) -> str:
        passed = ""
        while self._held:  # a shorter word may still stand inside the unfinished one
            pieces = deque[tuple[str, str]]()
            passed += self._release(pieces) + self._read(pieces)
        return passed + self._unfinished

    def _json_pieces(self, fragment: str) -> deque[tuple[str, str]]:
        text, self._unfinished = self._unfinished + fragment, ""
        pieces = deque[tuple[str, str]]()
        for piece in _JSON_PIECE.finditer(text):
            if piece["unfinished"]:
                self._unfinished = piece[0]
            else:
                pieces.append((piece[0], json.loads(f'"{piece[0]}"') if piece["escape"] else piece[0]))
        return pieces

    def _read(self, pieces: deque[tuple[str, str]]) -> str:
        passed: list[str] = []
        while pieces:
            written, read = piece = pieces.popleft()
            if self._held:
                self._held.append(piece)
                if (is_word := self._completes_word(read)) is not None:
                    space = self._release(pieces)
                    passed.append("" if is_word else space)
            elif read == ZERO_WIDTH_SPACE and self._previous in self._words:
                self._held, self._rest = [piece], self._words[self._previous]
            else:
                passed.append(written)
                self._previous = read[-1]
        return "".join(passed)

    def _completes_word(self, text: str) -> bool | None:
        """None while it is too soon to say."""
        for character in "" if text == ZERO_WIDTH_SPACE else text:
            if character not in self._rest:
                return False
            self._rest = self._rest[character]
            if not self._rest:
                return True
        return None

    def _release(self, pieces: deque[tuple[str, str]]) -> str:
        """Gives the held space, and puts what followed it back among the pieces, since it may hold another word."""
        (space, _), *following = self._held
        pieces.extendleft(reversed(following))
        self._held, self._previous = [], ZERO_WIDTH_SPACE
        return space
