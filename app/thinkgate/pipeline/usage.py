"""Counts one choice's tokens over all of its phases."""

from ..core.completion import Delta
from ..core.events import Usage


class UsageCounter:
    """The counts of one choice. The engine's own win; until they come, and if they never do, a delta is one token."""

    __slots__ = ("_deltas", "_first_phase", "_reasoning_deltas", "_reported", "usage")

    def __init__(self) -> None:
        self.usage = Usage()  # of the phases that have ended
        self._first_phase = True
        self._deltas = self._reasoning_deltas = self._reported = 0

    def add(self, delta: Delta) -> None:
        if delta.text is not None:
            self._deltas += 1
        if counts := delta.counts:
            self._reported = counts.completion
            if self._first_phase:  # later prompts hold the model's own text, which is already counted
                self.usage.prompt, self.usage.cached = counts.prompt, counts.cached

    def mark_reasoning(self) -> None:
        """Counts all of this phase so far as reasoning."""
        self._reasoning_deltas = self._deltas

    @property
    def reasoning(self) -> int:
        """The reasoning's tokens so far: its share of the deltas, since an engine may put several tokens in one."""
        share = round(self._generated * self._reasoning_deltas / self._deltas) if self._deltas else 0
        return self.usage.reasoning + share

    def end_phase(self) -> None:
        self.usage.reasoning = self.reasoning
        self.usage.completion += self._generated
        self._first_phase = False
        self._deltas = self._reasoning_deltas = self._reported = 0

    @property
    def _generated(self) -> int:
        return self._reported or self._deltas
