"""Decodes the frames of the raw routes that engines share, /v1/completions and /generate, into deltas.

A decoder serves one stream, and gives exactly one delta for each frame. It raises `ApiError` for a frame that reports
a failure, so a failure never passes for the end of a reply. `decode` runs for every token, which is why each frame is
a struct with only the fields that the gateway reads.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from ..core.completion import Delta, TokenCounts, TokenLogprob
from ..core.json import Json
from . import failures

GENERATE = "/generate"  # SGLang and LMDeploy both have it

_FINISHES: dict[str, Literal["stop", "length"]] = {
    "stop": "stop",
    "eos": "stop",
    "eos_token": "stop",  # TGI's, as is the next
    "stop_sequence": "stop",
    "length": "length",
    "repetition": "length",
}
_UNKNOWN_LOGPROB = -9999.0  # OpenAI's value for a token that is too unlikely to score


class AbortingFrame(Exception):
    """A frame that ends its stream with `abort`. Its own tokens still count."""

    def __init__(self, delta: Delta) -> None:
        self.delta = delta


def finished(delta: Delta, reason: str) -> Delta:
    """A stream's last delta, given the meaning of the engine's finish reason. It raises if that is a failure."""
    if reason in _FINISHES:
        delta.finish = _FINISHES[reason]
        return delta
    if reason == "abort":
        raise AbortingFrame(delta)
    if reason == "timeout":
        raise failures.stalled()
    raise failures.broken(f"it ended the reply with {reason[:40]!r}")


# /v1/completions


class _Choice(Struct, gc=False):
    """An entry of a frame's `choices`."""

    text: str | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None
    token_ids: list[int] | None = None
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
        cached = 0
        if self.prompt_tokens_details:
            cached = self.prompt_tokens_details.cached_tokens or 0
        return TokenCounts(self.prompt_tokens or 0, cached, self.completion_tokens or 0)


class _Timings(Struct, gc=False):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0  # without those that were cached
    predicted_n: int = 0

    def counts(self) -> TokenCounts:
        return TokenCounts(self.cache_n + self.prompt_n, self.cache_n, self.predicted_n)


class _CompletionsFrame(Struct, gc=False):
    """A frame of /v1/completions."""

    choices: list[_Choice] | None = None
    usage: FrameUsage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None


_decode_completions = msgspec.json.Decoder(_CompletionsFrame).decode


class CompletionsDecoder:
    """The decoder of one stream from /v1/completions. `breaks` are the stop strings that the engine was given."""

    def __init__(self, *, logprobs: bool = False, breaks: tuple[str, ...] = ()) -> None:
        self._breaks = breaks
        self._logprobs: LogprobReader | None = None
        if logprobs:
            self._logprobs = LogprobReader()

    def decode(self, data: bytes) -> Delta:
        frame = _decode_completions(data)
        if frame.error or frame.object == "error":
            raise failures.from_reply(200, data)
        counts = None
        usage = frame.usage or frame.timings
        if usage:
            counts = usage.counts()
        if not frame.choices:
            return Delta(counts=counts)

        choice = frame.choices[0]
        text = choice.text or ""
        reason = choice.finish_reason
        logprobs = None
        if self._logprobs:
            logprobs = self._logprobs.read(choice.logprobs, text, final=bool(reason))
        if not reason:
            return Delta(text, None, counts, logprobs, choice.token_ids)
        matched = choice.stop_reason or choice.matched_stop
        if matched in self._breaks:
            return Delta(text + matched, "break", counts, logprobs)  # the engine leaves it out of the text
        return finished(Delta(text or None, None, counts, logprobs, choice.token_ids), reason)


# /generate


class _GenerateMeta(Struct, gc=False):
    """A frame's `meta_info`."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Json | None = None


class _GenerateFrame(Struct, gc=False):
    """A frame of /generate."""

    text: str = ""
    meta_info: _GenerateMeta | None = None
    error: Any = None


_decode_generate = msgspec.json.Decoder(_GenerateFrame).decode


class GenerateDecoder:
    """The decoder of one stream from /generate. With `cumulative`, each frame has all the text so far."""

    def __init__(self, *, cumulative: bool = False) -> None:
        self._cumulative = cumulative
        self._seen = 0  # characters

    def decode(self, data: bytes) -> Delta:
        frame = _decode_generate(data)
        meta = frame.meta_info
        if frame.error or meta is None:
            raise failures.from_reply(200, data)
        text = frame.text
        if self._cumulative:
            text = text[self._seen :]
            self._seen += len(text)
        counts = TokenCounts(meta.prompt_tokens or 0, meta.cached_tokens or 0, meta.completion_tokens or 0)
        reason = meta.finish_reason
        if not reason:
            return Delta(text, None, counts)
        if reason.get("message"):  # SGLang's way to refuse a request that it has already begun
            status = int(reason.get("status_code") or 500)
            raise failures.from_reply(status, msgspec.json.encode(reason))
        return finished(Delta(text or None, None, counts), str(reason.get("type")))


# Log probabilities


class LogprobReader:
    """Reads one stream's log probabilities, and finds each token's bytes.

    A character may take several tokens. None of those is text by itself, and they are called fragments here. vLLM gives
    them as empty text and the last as the whole character, SGLang as Latin-1, and older releases as U+FFFD. So the
    bytes are taken from the reply's text, and a token waits here until the text that it spells has come.
    """

    def __init__(self) -> None:
        self._tokens: list[TokenLogprob] = []  # those that wait
        self._text = b""  # what no token has been matched to yet

    def read(self, logprobs: Json | None, text: str, *, final: bool) -> list[TokenLogprob]:
        """Takes one frame's `logprobs` and `text`, and gives the tokens that are now complete."""
        if logprobs:
            try:
                if "content" in logprobs:  # llama.cpp's shape, which is Chat's, has the bytes already
                    return [listed_token(item) for item in logprobs["content"] or ()]
                self._tokens += _tokens_in_columns(logprobs)
            except (KeyError, TypeError, ValueError, AttributeError):
                raise failures.broken("it sent log probabilities in an unknown shape") from None
        self._text += text.encode()

        complete = []
        while self._tokens:
            spellings = self._next_spellings(final)
            if not spellings:
                break
            for utf8 in spellings:
                complete.append(structs.replace(self._tokens.pop(0), utf8=utf8))
            spelt = b"".join(spellings)
            if self._text.startswith(spelt):
                self._text = self._text[len(spelt) :]
            else:  # the two disagree, as on a token that the engine hides, so both start afresh
                self._text = b""
        return complete

    def _next_spellings(self, final: bool) -> list[bytes]:
        """The bytes of the next token, or of the next few if they share a character. Empty while they have to wait."""
        first = self._tokens[0]
        candidates = _possible_bytes(first.token)
        for utf8 in candidates:
            if self._text.startswith(utf8):
                return [utf8]
        if _is_fragment(first):
            return self._spellings_of_fragments(final)
        may_still_come = any(utf8.startswith(self._text) for utf8 in candidates)
        if may_still_come and not final:
            return []
        return [first.utf8]

    def _spellings_of_fragments(self, final: bool) -> list[bytes]:
        """The bytes of the run of fragments that comes next. They spell the text before the next whole token."""
        count = 0
        next_whole = b""
        for token in self._tokens:
            if not _is_fragment(token):
                next_whole = token.utf8
                break
            count += 1

        if not next_whole:
            if final or not self._text.isascii():
                return _divided(self._text, count)
        else:
            end = self._text.find(next_whole)
            if end == 0 and not next_whole.isascii():  # that token is the last fragment, given as the whole character
                return _divided(next_whole, count + 1)
            if end >= 0:
                return _divided(self._text[:end], count)

        has_text_gone_past = len(self._text) > len(next_whole)
        if final or has_text_gone_past:  # they spell nothing that the text shows
            return [b""] * count
        return []


def _is_fragment(token: TokenLogprob) -> bool:
    return not token.token or "\ufffd" in token.token


def _possible_bytes(token: str) -> list[bytes]:
    """What a token's text may stand for: itself, or bytes that were given as Latin-1."""
    if not token:
        return []
    candidates = [token.encode()]
    with suppress(UnicodeEncodeError):
        candidates.append(token.encode("latin-1"))
    return candidates


def _divided(utf8: bytes, count: int) -> list[bytes]:
    """Divides bytes among tokens. Unless there is one for each, the division is not known, and the last gets all."""
    if len(utf8) == count:
        return [bytes([byte]) for byte in utf8]
    return [b""] * (count - 1) + [utf8]


def _tokens_in_columns(logprobs: Json) -> list[TokenLogprob]:
    """Reads the shape of /v1/completions, which has a list for each property of the tokens."""
    texts = logprobs["tokens"]
    tops = logprobs.get("top_logprobs") or [None] * len(texts)
    tokens = []
    for text, logprob, top in zip(texts, logprobs["token_logprobs"], tops, strict=True):
        alternatives = [_token(*alternative) for alternative in (top or {}).items()]
        tokens.append(_token(text, logprob, None, alternatives))
    return tokens


def listed_token(item: Json) -> TokenLogprob:
    """Reads the shape of Chat, which has an object for each token."""
    alternatives = map(listed_token, item.get("top_logprobs") or ())
    return _token(item["token"], item["logprob"], item.get("bytes"), alternatives)


def _token(
    text: str, logprob: float | None, raw: list[int] | None = None, alternatives: Iterable[TokenLogprob] = ()
) -> TokenLogprob:
    if logprob is None:
        logprob = _UNKNOWN_LOGPROB
    likeliest_first = sorted(alternatives, key=lambda other: -other.logprob)
    return TokenLogprob(text, logprob, bytes(raw or text.encode()), tuple(likeliest_first))
