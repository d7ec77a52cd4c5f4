"""The frames of /v1/completions, as deltas."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from ..core.completion import Delta, TokenCounts
from ..core.json import Json
from .http import failures
from .logprobs import LogprobReader

_FINISHES: dict[str, Literal["stop", "length"]] = {
    "stop": "stop",
    "eos": "stop",
    "length": "length",
    "repetition": "length",
}


class _Choice(Struct, gc=False):
    """An entry of a frame's `choices`."""

    text: str | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None
    stop_reason: Any = None  # vLLM's name for the stop string or token that ended the text
    matched_stop: Any = None  # SGLang's


class _CacheUse(Struct, gc=False):
    """A frame's `prompt_tokens_details`."""

    cached_tokens: int | None = None


class FrameUsage(Struct, gc=False):
    """A frame's `usage`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _CacheUse | None = None

    def counts(self) -> TokenCounts:
        cached = self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else 0
        return TokenCounts(self.prompt_tokens or 0, cached or 0, self.completion_tokens or 0)


class _Timings(Struct, gc=False):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0

    def counts(self) -> TokenCounts:
        return TokenCounts(self.cache_n + self.prompt_n, self.cache_n, self.predicted_n)


class _Frame(Struct, gc=False):
    """The fields of a frame that the gateway reads."""

    choices: list[_Choice] | None = None
    usage: FrameUsage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Frame).decode


class CompletionsDecoder:
    """The decoder of one stream's frames. `breaks` are the stop strings that the engine was given."""

    def __init__(self, *, logprobs: bool = False, breaks: tuple[str, ...] = ()) -> None:
        self._logprobs, self._breaks = LogprobReader() if logprobs else None, breaks

    def decode(self, data: bytes) -> Delta:
        frame = _decode(data)
        if frame.error or frame.object == "error":
            raise failures.from_reply(200, data)
        counts = usage.counts() if (usage := frame.usage or frame.timings) else None
        if not frame.choices:
            return Delta(counts=counts)
        choice = frame.choices[0]
        text, reason = choice.text or "", choice.finish_reason
        logprobs = self._logprobs.read(choice.logprobs, text, final=bool(reason)) if self._logprobs else None
        if not reason:
            return Delta(text, None, counts, logprobs)
        if (matched := choice.stop_reason or choice.matched_stop) in self._breaks:
            return Delta(text + matched, "break", counts, logprobs)  # the engine leaves it out of the text
        return Delta(text or None, finish_of(reason), counts, logprobs)


def finish_of(reason: str) -> Literal["stop", "length"]:
    """The meaning of an engine's finish reason. It raises for those that mean a failure, such as `abort`."""
    if reason in _FINISHES:
        return _FINISHES[reason]
    raise failures.stalled() if reason == "timeout" else failures.broken(f"it ended the reply with {reason[:40]!r}")
