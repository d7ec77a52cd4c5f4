"""The frames of /v1/completions, as deltas. No other module knows their shape."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ..core.completion import Delta, TokenCounts, TokenLogprob
from ..core.json import Json
from .http import failures

_FINISHES: dict[str, Literal["stop", "length"]] = {
    "stop": "stop",
    "eos": "stop",
    "length": "length",
    "repetition": "length",
}
_UNKNOWN_LOGPROB = -9999.0  # OpenAI's value for a token that is too unlikely to score


class _Choice(Struct, gc=False):
    """An entry of a frame's `choices`."""

    text: str | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None


class _CacheUse(Struct, gc=False):
    """A frame's `prompt_tokens_details`."""

    cached_tokens: int | None = None


class _FrameUsage(Struct, gc=False):
    """A frame's `usage`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _CacheUse | None = None


class _Timings(Struct, gc=False):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Frame(Struct, gc=False):
    """The fields of a frame that the gateway reads."""

    choices: list[_Choice] | None = None
    usage: _FrameUsage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Frame).decode


def decode_frame(data: bytes) -> Delta:
    frame = _decode(data)
    if frame.error or frame.object == "error":
        raise failures.from_reply(200, data)
    counts = _counts(frame) if frame.usage or frame.timings else None
    if not frame.choices:
        return Delta(counts=counts)
    choice = frame.choices[0]
    logprobs = _logprobs(choice.logprobs) if choice.logprobs else None
    if choice.finish_reason:
        return Delta(choice.text or None, finish_of(choice.finish_reason), counts, logprobs)
    return Delta(choice.text or "", None, counts, logprobs)


def finish_of(reason: str) -> Literal["stop", "length"]:
    """The meaning of an engine's finish reason. It raises for those that mean a failure, such as `abort`."""
    if reason in _FINISHES:
        return _FINISHES[reason]
    raise failures.stalled() if reason == "timeout" else failures.broken(f"it ended the reply with {reason[:40]!r}")


def _counts(frame: _Frame) -> TokenCounts:
    if usage := frame.usage:
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        return TokenCounts(usage.prompt_tokens or 0, cached or 0, usage.completion_tokens or 0)
    assert frame.timings
    return TokenCounts(frame.timings.cache_n + frame.timings.prompt_n, frame.timings.cache_n, frame.timings.predicted_n)


def _logprobs(logprobs: Json) -> list[TokenLogprob]:
    """Reads either shape: llama.cpp sends a list of tokens, as Chat does, and the others send parallel arrays."""
    try:
        if "content" in logprobs:
            return [*map(_listed_token, logprobs["content"] or ())]
        tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        columns = zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
        return [_token(text, p, None, [_token(*pair) for pair in (top or {}).items()]) for text, p, top in columns]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise failures.broken("it sent log probabilities in an unknown shape") from None


def _listed_token(item: Json) -> TokenLogprob:
    alternatives = [*map(_listed_token, item.get("top_logprobs") or ())]
    return _token(item["token"], item["logprob"], item.get("bytes"), alternatives)


def _token(
    text: str, logprob: float | None, raw: list[int] | None = None, alternatives: Iterable[TokenLogprob] = ()
) -> TokenLogprob:
    likeliest = tuple(sorted(alternatives, key=lambda other: -other.logprob))
    return TokenLogprob(text, _UNKNOWN_LOGPROB if logprob is None else logprob, bytes(raw or text.encode()), likeliest)
