"""Counts one choice's tokens over all of its legs."""

from ..core.events import Usage
from ..engines.http.sse import Frame


class UsageCounter:
    """The engine's own counts win. Until they come, and if they never do, a frame counts as one token."""

    __slots__ = ("_first_leg", "_reported", "frames", "reasoning_frames", "usage")

    def __init__(self) -> None:
        self.usage = Usage()
        self._first_leg = True
        self._reported: int | None = None
        self.frames = self.reasoning_frames = 0

    def read(self, frame: Frame) -> None:
        if usage := frame.usage:
            cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
            self._report(usage.prompt_tokens or 0, cached or 0, usage.completion_tokens)
        elif timings := frame.timings:
            self._report(timings.cache_n + timings.prompt_n, timings.cache_n, timings.predicted_n)

    @property
    def reasoning(self) -> int:
        """Scaled, for engines that put several tokens in a frame."""
        return self.usage.reasoning + (
            round(self._generated * self.reasoning_frames / self.frames) if self.frames else 0
        )

    def end_leg(self) -> None:
        self.usage.reasoning = self.reasoning
        self.usage.completion += self._generated
        self._first_leg, self._reported = False, None
        self.frames = self.reasoning_frames = 0

    @property
    def _generated(self) -> int:
        return self._reported or self.frames

    def _report(self, prompt: int, cached: int, completion: int | None) -> None:
        self._reported = completion
        if self._first_leg:  # later prompts hold the model's own text, which is already counted
            self.usage.prompt, self.usage.cached = prompt, cached
