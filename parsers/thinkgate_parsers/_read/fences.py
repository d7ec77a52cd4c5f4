"""Knows whether the answer so far ends inside Markdown code, where a call is only an example."""

import re

_OPENING = re.compile(r"\s*(?:(?:[-*+>]|\d+[.)])\s+)*(?:(`{3,})[^`]*|(~{3,})[^~]*)")
_LINE_ENDS = 64  # only the two ends of a line can open or close a fence


class CodeFences:
    """The state of the Markdown code fences and backticks in the answer so far."""

    __slots__ = ("_fence", "_line", "_ticks", "_unseen")

    def __init__(self) -> None:
        self._unseen: list[str] = []
        self._fence = self._line = ""
        self._ticks = 0

    def add(self, text: str) -> None:
        self._unseen.append(text)
        if len(self._unseen) > 256:
            self._catch_up()

    def inside(self) -> bool:
        self._catch_up()
        if self._fence:
            return bool(self._fence_after_line())
        return bool(self._fence_after_line()) or (self._ticks % 2 == 1 and self._line.endswith("`"))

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
