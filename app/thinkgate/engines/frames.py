"""The frames of /v1/completions, as deltas."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from ..core.completion import Delta, TokenCounts, TokenLogprob
from ..core.json import Json
from . import failures

# Reads the log probabilities in a frame of /v1/completions, and finds each token's bytes.
#
# A character may take several tokens, and none of those is text by itself. vLLM gives them as empty text and the last
# as the whole character, SGLang as Latin-1, and older releases as U+FFFD. So the bytes are taken from the reply's text.

_UNKNOWN_LOGPROB = -9999.0  # OpenAI's value for a token that is too unlikely to score


class LogprobReader:
    """The reader of one stream's log probabilities. A token waits here until the text that it spells has come."""

    def __init__(self) -> None:
        self._tokens: list[TokenLogprob] = []
        self._text = b""  # what no token has been matched to yet

    def read(self, logprobs: Json | None, text: str, *, final: bool) -> list[TokenLogprob]:
        """Takes one frame's `logprobs` and `text`, and gives the tokens that are now complete."""
        try:
            if logprobs and "content" in logprobs:  # llama.cpp's shape, which is Chat's, has the bytes already
                return [*map(_listed_token, logprobs["content"] or ())]
            self._tokens += _tokens_in_columns(logprobs) if logprobs else []
        except (KeyError, TypeError, ValueError, AttributeError):
            raise failures.broken("it sent log probabilities in an unknown shape") from None
        self._text += text.encode()
        complete: list[TokenLogprob] = []
        while self._tokens and (spellings := self._next_spellings(final)):
            complete += [structs.replace(self._tokens.pop(0), utf8=utf8) for utf8 in spellings]
            spelt = b"".join(spellings)
            # Where the two disagree, as on a token that the engine hides, both start afresh.
            self._text = self._text[len(spelt) :] if self._text.startswith(spelt) else b""
        return complete

    def _next_spellings(self, final: bool) -> list[bytes]:
        """The bytes of the next token, or of the next few if they share a character. Empty while they have to wait."""
        first = self._tokens[0]
        candidates = _candidates(first.token) if first.token else []
        if found := next((utf8 for utf8 in candidates if self._text.startswith(utf8)), None):
            return [found]
        if not _is_fragment(first):
            may_come = any(utf8.startswith(self._text) for utf8 in candidates)
            return [] if may_come and not final else [first.utf8]
        count = next((at for at, token in enumerate(self._tokens) if not _is_fragment(token)), len(self._tokens))
        following = self._tokens[count].utf8 if count < len(self._tokens) else b""
        end = self._text.find(following) if following else len(self._text)
        if end == 0 and following and not following.isascii():  # it is the last fragment, given as the whole character
            return _shared(following, count + 1)
        if end < 0 or not (following or final or not self._text.isascii()):
            return [b""] * count if final or self._text[len(following) :] else []
        return _shared(self._text[:end], count)


def _is_fragment(token: TokenLogprob) -> bool:
    return not token.token or "\ufffd" in token.token


def _candidates(token: str) -> list[bytes]:
    candidates = [token.encode()]
    with suppress(UnicodeEncodeError):
        candidates.append(token.encode("latin-1"))
    return candidates


def _shared(utf8: bytes, count: int) -> list[bytes]:
    """Divides bytes among tokens. Unless there is one for each, the division is not known, and the last gets all."""
    return [bytes([byte]) for byte in utf8] if len(utf8) == count else [*[b""] * (count - 1), utf8]


def _tokens_in_columns(logprobs: Json) -> list[TokenLogprob]:
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    rows = zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
    return [_token(text, logprob, None, [_token(*pair) for pair in (top or {}).items()]) for text, logprob, top in rows]


def _listed_token(item: Json) -> TokenLogprob:
    return _token(item["token"], item["logprob"], item.get("bytes"), map(_listed_token, item.get("top_logprobs") or ()))


def _token(
    text: str, logprob: float | None, raw: list[int] | None = None, alternatives: Iterable[TokenLogprob] = ()
) -> TokenLogprob:
    likeliest = tuple(sorted(alternatives, key=lambda other: -other.logprob))
    return TokenLogprob(text, _UNKNOWN_LOGPROB if logprob is None else logprob, bytes(raw or text.encode()), likeliest)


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


# The frames of /generate, which SGLang and LMDeploy both have, as deltas.

GENERATE = "/generate"


class _GenerateMeta(Struct, gc=False):
    """A frame's `meta_info`."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Json | None = None


class _GenerateFrame(Struct, gc=False):
    """The fields of a frame that the gateway reads."""

    text: str = ""
    meta_info: _GenerateMeta | None = None
    error: Any = None


_decode_generated = msgspec.json.Decoder(_GenerateFrame).decode


class GenerateDecoder:
    """The decoder of one stream's frames. With `cumulative`, each frame has all the text so far."""

    def __init__(self, *, cumulative: bool = False) -> None:
        self._cumulative, self._seen = cumulative, 0

    def decode(self, data: bytes) -> Delta:
        frame = _decode_generated(data)
        if frame.error or (meta := frame.meta_info) is None:
            raise failures.from_reply(200, data)
        text = frame.text
        if self._cumulative:
            text, self._seen = text[self._seen :], max(len(text), self._seen)
        counts = TokenCounts(meta.prompt_tokens or 0, meta.cached_tokens or 0, meta.completion_tokens or 0)
        if not (reason := meta.finish_reason):
            return Delta(text, None, counts)
        if reason.get("message"):  # SGLang's way to refuse a request that it has already begun
            raise failures.from_reply(int(reason.get("status_code") or 500), msgspec.json.encode(reason))
        return Delta(text or None, finish_of(str(reason.get("type"))), counts)
