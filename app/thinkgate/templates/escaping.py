"""Keeps users' text as text. An engine reads a turn marker anywhere in a prompt as the real thing."""

import json
import re
from collections.abc import Iterable
from typing import Any

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers.integration import MARKER, stripped

from .adapting import parsed_arguments
from .parts import TextTurn
from .probing import AGAIN, ASK, LAST, LOOP, REPLY, SENTINEL, SYSTEM, TOOLS, Prober

ZERO_WIDTH_SPACE = "\u200b"
_PUNCTUATED = r"[\[\]][~\w]{2,4}[\[\]]"  # markers such as ]~b]
_CANDIDATE = re.compile(f"{MARKER}|{_PUNCTUATED}")
_PLAINLY_CONTROL = re.compile(r"[|｜~]|^\[/?[A-Z]+_[A-Z_]+\]")


def turn_markers(prober: Prober, format: Format, special_tokens: Iterable[str]) -> frozenset[str]:
    """What the template puts between messages, and every other token that cannot be ordinary text."""
    plain = prober.render([SYSTEM, ASK, REPLY, AGAIN, REPLY, LAST])
    gaps = SENTINEL.split(plain)
    found = {
        marker
        for gap in gaps[1:]
        for line in gap.splitlines()
        if len(line) < 200
        for marker in _CANDIDATE.findall(line)
    }
    found |= set(_CANDIDATE.findall(gaps[0])[:2])
    everything = prober.template.text + prober.render([*LOOP, REPLY, AGAIN], TOOLS)
    found |= {m for m in _CANDIDATE.findall(everything) if _PLAINLY_CONTROL.search(m) and not re.search(r"[\s'{]", m)}
    found |= {*special_tokens, *prober.template.tokens.values(), *format.end}
    if format.reasoning:  # these start no turn, and people do write about them
        found -= {m for m in stripped(*format.reasoning.open, *format.reasoning.close) if m not in special_tokens}
    return frozenset(marker for marker in found if len(marker) > 2 and not marker[0].isalnum() and marker.strip())


class Escaper:
    """Puts a zero-width space after a marker's first character, so that it no longer reads as one token."""

    def __init__(self, markers: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        for marker in sorted(markers):
            rests.setdefault(marker[0], []).append(re.escape(marker[1:]))
        branches = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def text(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, text)

    def value(self, value: Any) -> Any:
        """An escaped copy of any JSON value."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(member) for key, member in value.items()}
        return [self.value(item) for item in value] if isinstance(value, list) else value

    def turn(self, turn: TextTurn) -> TextTurn:
        texts = {name: self.text(getattr(turn, name)) for name in ("content", "reasoning", "call_id", "name")}
        return TextTurn(turn.role, calls=tuple(map(self._call, turn.calls)), **texts)

    def _call(self, call: ToolCall) -> ToolCall:
        """An escaped call. Its arguments are searched as values, since JSON escapes can spell a marker too."""
        values = parsed_arguments(call)
        escaped = self.value(values)
        arguments = call.arguments if escaped == values else json.dumps(escaped, ensure_ascii=False)
        return ToolCall(self.text(call.id), self.text(call.name), arguments)
