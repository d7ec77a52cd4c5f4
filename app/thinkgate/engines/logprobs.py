"""Reads the log probabilities in a frame of /v1/completions, and finds each token's bytes.

A character may take several tokens, and none of those is text by itself. vLLM gives them as empty text and the last
as the whole character, SGLang as Latin-1, and older releases as U+FFFD. So the bytes are taken from the reply's text.
"""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import structs

from ..core.completion import TokenLogprob
from ..core.json import Json
from .http import failures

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
