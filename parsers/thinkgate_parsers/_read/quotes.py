"""Knows whether the answer so far ends inside Markdown code, where a call is only an example."""

import re

_OPENING = re.compile(r"\s*(?:(?:[-*+>]|\d+[.)])\s+)*(?:(`{3,})[^`]*|(~{3,})[^~]*)")
_LINE_ENDS = 64  # only the two ends of a line can open or close a fence


class CodeFences:
    """The state of the Markdown code fences and backticks in the answer so far."""

    __slots__ = ("_fence", "_line", "_ticks", "_unseen", "add")

    def __init__(self) -> None:
        self._unseen: list[str] = []
        self.add = self._unseen.append  # text is looked at only when a marker raises the question
        self._fence = self._line = ""
        self._ticks = 0

    def inside(self) -> bool:
        """True in a fenced block, and right after an opening backtick."""
        return self.in_block() or (not self._fence and self._ticks % 2 == 1 and self._line.endswith("`"))

    def in_block(self) -> bool:
        self._catch_up()
        return bool(self._fence_after_line())

    def line(self) -> str:
        """The line so far. The middle of a long one is left out."""
        self._catch_up()
        return self._line

    def _catch_up(self) -> None:
        for number, part in enumerate("".join(self._unseen).split("\n")):
            if number:
                self._fence, self._line, self._ticks = self._fence_after_line(), "", 0
            line = self._line + part
            self._line = line if len(line) <= 2 * _LINE_ENDS else line[:_LINE_ENDS] + line[-_LINE_ENDS:]
            self._ticks += part.count("`")
        self._unseen.clear()

    def _fence_after_line(self) -> str:
        if self._fence:
            return "" if self._line.rstrip().endswith(self._fence) else self._fence
        opening = _OPENING.fullmatch(self._line)
        return opening[1] or opening[2] if opening else ""
