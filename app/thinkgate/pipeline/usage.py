"""Counts one choice's tokens over all of its phases."""

from ..core.completion import Delta
from ..core.events import Usage


class UsageCounter:
    """The counts of one choice.

    A delta may hold any number of tokens, and the engine's running count says how many. Where it gives none, a delta
    counts as one token, and the reasoning keeps its share when the engine's total comes.
    """

    __slots__ = ("_first_phase", "_is_estimate", "_reasoning", "generated", "usage")

    def __init__(self) -> None:
        self.usage = Usage()  # of the phases that have ended
        self.generated = self._reasoning = 0  # in this phase
        self._first_phase, self._is_estimate = True, False

    def add(self, delta: Delta) -> None:
        if (counts := delta.counts) and self._first_phase:  # later prompts hold text that is already counted
            self.usage.prompt, self.usage.cached = counts.prompt, counts.cached
        if counts and counts.completion:
            if self._is_estimate:
                self._reasoning = round(self._reasoning * counts.completion / self.generated)
            self.generated, self._is_estimate = counts.completion, False
        elif delta.text is not None:
            self.generated += 1
            self._is_estimate = True

    def mark_reasoning(self, but: int = 0) -> None:
        """Counts all of this phase so far as reasoning, but for its last few tokens."""
        self._reasoning = self.generated - but

    @property
    def reasoning(self) -> int:
        """The reasoning's tokens so far, in all phases."""
        return self.usage.reasoning + self._reasoning

    def end_phase(self) -> None:
        self.usage.reasoning = self.reasoning
        self.usage.completion += self.generated
        self.generated = self._reasoning = 0
        self._first_phase = self._is_estimate = False
