"""Knows whether a text so far ends inside a quotation, where a marker is only mentioned and a call is an example.

A quotation is a Markdown fence, a code span, an indented line, or a string in quotation marks. Only the text so far
is looked at. Whether a quotation ever closes is a question for mentions.py.

Every token of a reply passes through here, but the question comes up only at a marker. So text is collected as it
arrives, and scanned when somebody asks.
"""

import re

# A line that opens a fence. It may stand in a list item, a block quote or a comment.
_FENCE = re.compile(r"\s*(?:(?:[-*+>#]|//[/!]?|\d+[.)])\s+)*(?:(?P<ticks>`{3,})[^`]*|(?P<tildes>~{3,})[^~]*)")
_LINE_ENDS = 64  # characters; only the two ends of a line can open or close a fence
_MOST_UNSCANNED = 256  # pieces
_INDENT = ("    ", "\t")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c]\w")

# Backticks, quotation marks, and the escapes that keep a character from being one.
_MARK = re.compile(r"""\\["'\\]|`+|\"{3}|'{3}|["'“”]""")
_LONG_QUOTES = ('"""', "'''")  # the only marks that go on past the end of their line
_OPENING_MARKS = ('"', "'", "“")
_CLOSING_MARKS = {"“": "”"}
# After a word, a mark is an apostrophe or an inch sign. A string's prefix, as in f"...", is no word.
_WORD_BEFORE = re.compile(r"(?:\w{2}|[^\Wfrb])\Z", re.ASCII)
_LOOK_BEHIND = 2  # characters; as many as _WORD_BEFORE needs


class Quotes:
    """The quotations that are open at the end of a text."""

    __slots__ = ("_fence", "_line", "_mark", "_names_token", "_unscanned")

    def __init__(self) -> None:
        self._unscanned: list[str] = []
        self.reset()

    def add(self, text: str) -> None:
        """Takes the next piece. It is looked at when a marker raises the question, or when many have piled up."""
        self._unscanned.append(text)
        if len(self._unscanned) > _MOST_UNSCANNED:
            lines, newline, rest = "".join(self._unscanned).rpartition("\n")
            self._scan(lines + newline)  # whole lines only, since a run of backticks may go on in the next piece
            self._unscanned = [rest]

    def reset(self) -> None:
        """Forgets the text so far. No quotation goes on across a call."""
        self._unscanned.clear()
        self._fence = ""  # as of the start of the line
        self._mark = ""  # the one that would close the open span or string
        self._line = ""
        self._names_token = False

    def fence(self) -> str:
        """The fence that would close the open block of code, if there is one."""
        self._catch_up()
        return self._fence_after_line()

    def mark(self) -> str:
        """The backticks or quotation marks that would close the open quotation, if there is one outside a fence."""
        if self.fence():
            return ""
        return self._mark

    def is_open(self) -> bool:
        """Whether any kind of quotation is open. It may yet turn out never to close."""
        return bool(self.fence() or self._mark or self._line.startswith(_INDENT))

    def names_token(self) -> bool:
        """Whether the text holds what looks like a special token of any model's, as a transcript does."""
        self._catch_up()
        return self._names_token

    def line(self) -> str:
        """The line so far. The middle of a long one is left out."""
        self._catch_up()
        return self._line

    def _catch_up(self) -> None:
        if self._unscanned:
            self._scan("".join(self._unscanned))
            self._unscanned.clear()

    def _scan(self, text: str) -> None:
        if _SPECIAL_TOKEN.search(text):
            self._names_token = True
        for number, part in enumerate(text.split("\n")):
            if number:
                self._end_line()
            if not self._fence:
                self._follow_marks(part)
            self._line += part
            if len(self._line) > 2 * _LINE_ENDS:
                self._line = self._line[:_LINE_ENDS] + self._line[-_LINE_ENDS:]

    def _end_line(self) -> None:
        self._fence = self._fence_after_line()
        self._line = ""
        if self._mark not in _LONG_QUOTES:
            self._mark = ""

    def _follow_marks(self, part: str) -> None:
        """Opens and closes spans and strings, over a further part of the line."""
        context = self._line[-_LOOK_BEHIND:]
        text = context + part
        for found in _MARK.finditer(text, len(context)):
            mark = found[0]
            follows_word = _WORD_BEFORE.search(text, max(found.start() - _LOOK_BEHIND, 0), found.start())
            if self._mark:
                next_character = text[found.end() : found.end() + 1]
                is_apostrophe = mark == "'" and follows_word and next_character.isalpha()
                if mark == self._mark and not is_apostrophe:
                    self._mark = ""
            elif mark.startswith("`"):
                self._mark = mark
            elif mark.startswith(_OPENING_MARKS) and not follows_word:
                self._mark = _CLOSING_MARKS.get(mark, mark)

    def _fence_after_line(self) -> str:
        if self._fence:
            if self._line.rstrip().endswith(self._fence):
                return ""
            return self._fence
        opening = _FENCE.fullmatch(self._line)
        if not opening:
            return ""
        return opening["ticks"] or opening["tildes"]
