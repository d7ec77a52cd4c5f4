"""Keeps one choice as a sequence of token ids, for a client that trains on it. No sampled token is ever changed.

Theory of operation
-------------------
Text does not say which tokens a model sampled: " sh" and "ould" would come back from a tokenizer as " should". So each
phase goes on from the ids of the one before, and not from its text. Only what the gateway writes is tokenized.

The parser pauses at a character, and the text beyond it is thrown away. So the tokens of an engine request wait here
until it is known which of them stay. One that lies across the pause cannot stay whole. It is dropped, and its first
part is written again by the gateway, as a prefill is.

Example
-------
The pause is after `{"name":`, and the prefill is ` "f"`.

    sampled     <tool_call>   {"   name   ":_"   g
    sequence    <tool_call>   {"   name   ":     _"   f   "
    mask        1             1    1      0      0    0   0

The token that ends a turn stays only at the very end of the reply.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from msgspec import structs

from ..core.completion import Delta, TokenLogprob
from ..core.events import Tokens


class Tokenizer(Protocol):
    """Turns text into ids and back. A sequence is lent one between phases, so that reading a reply does no I/O."""

    async def spell(self, ids: list[int], /) -> str: ...

    async def continuation_ids(self, text: str, /) -> list[int]: ...


def with_alternatives(token: TokenLogprob, count: int) -> TokenLogprob:
    """The token with at most so many alternatives. An engine is always asked for one, and some give one more."""
    return structs.replace(token, alternatives=token.alternatives[:count])


class _Token(NamedTuple):
    """A token, with its log probability if those were asked for."""

    id: int
    logprob: TokenLogprob | None


class _Stretch(NamedTuple):
    """Tokens whose text came all at once. It is one token, unless a frame had several, or a character takes several."""

    text: str
    tokens: list[_Token]


class TokenSequence:
    """The ids of one choice's reply. `alternatives` is how many each log probability has, or None for none at all."""

    def __init__(self, alternatives: int | None) -> None:
        self._alternatives = alternatives
        self.ids: list[int] = []  # those that are certain, and have been given out

        # These wait, in this order.
        self._stretches: list[_Stretch] = []
        self._unspelt: list[_Token] = []  # sampled tokens that have given no text yet
        self._dropped = 0  # how many of the stretches' last characters are thrown away
        self._written = ""  # what the gateway has written after them
        self.waiting = 0  # how many sampled tokens that is
        self._taken = 0  # characters, in the last read

    def taking(self, deltas: list[Delta]) -> Iterator[Delta]:
        """The deltas of one read. It takes each one's tokens as it gives that out."""
        self._taken = 0
        for delta in deltas:
            self._add(delta)
            self._taken += len(delta.text or "")
            yield delta

    def keep_of_last_taken(self, length: int) -> None:
        """Throws away all but so many characters of the last read's text."""
        self.drop_tail(self._taken - length)

    def _add(self, delta: Delta) -> None:
        ids = delta.ids or []
        logprobs: list[TokenLogprob | None] = [None] * len(ids)
        if self._alternatives is not None:
            logprobs = [with_alternatives(logprob, self._alternatives) for logprob in delta.logprobs or ()]
        tokens = [_Token(*pair) for pair in zip(ids, logprobs, strict=True)]
        self.waiting += len(tokens)

        end_token = []
        if delta.finish == "stop" and tokens:
            end_token = [tokens.pop()]
        self._unspelt += tokens
        if delta.text:
            self._stretches.append(_Stretch(delta.text, self._unspelt))
            self._unspelt = []
        self._unspelt += end_token

    def write(self, text: str) -> None:
        """Takes a prefill."""
        self._written += text

    def drop_tail(self, length: int) -> None:
        """Throws away the last characters, whoever wrote them."""
        of_written = min(length, len(self._written))
        self._written = self._written[: len(self._written) - of_written]
        self._dropped += length - of_written

    def rewind(self) -> None:
        """Throws away all that the last engine request wrote."""
        self._stretches = []

    def take_spelt(self) -> list[Tokens]:
        """Gives out the tokens whose text has come. It is for a phase in which no text can be thrown away."""
        tokens = [token for stretch in self._stretches for token in stretch.tokens]
        self._stretches = []
        self.waiting = len(self._unspelt)
        return self._given(tokens, [])

    def take_all(self) -> list[Tokens]:
        """Gives out all that the last engine request wrote. A prefill that no engine has read is left out."""
        self._stretches.append(_Stretch("", self._unspelt))
        self._unspelt = []
        return self.take_spelt()

    async def take_for_continuation(self, tokenizer: Tokenizer) -> list[Tokens]:
        """Gives out all that the next engine request goes on from, so that `ids` has the whole reply so far."""
        length = max(sum(len(stretch.text) for stretch in self._stretches) - self._dropped, 0)
        sampled: list[_Token] = []
        rest = ""  # of a token that lies across the pause
        for text, tokens in self._stretches:
            if len(text) > length:
                count, rest = await self._whole_tokens_in(text[:length], tokens, tokenizer)
                sampled += tokens[:count]
                break
            sampled += tokens
            length -= len(text)
        written = await self._tokens_of(rest + self._written, tokenizer)

        self._stretches = []
        self._unspelt = []
        self._dropped = 0
        self._written = ""
        self.waiting = 0
        return self._given(sampled, written)

    async def _whole_tokens_in(self, start: str, tokens: list[_Token], tokenizer: Tokenizer) -> tuple[int, str]:
        """How many of a stretch's tokens lie within the start of its text, and what is left of that start."""
        ids = [token.id for token in tokens]
        count = 0
        spelt = ""
        # `low` tokens are known to end within the start, and `high` tokens beyond it.
        low = 0
        high = len(ids)
        while start and high - low > 1:
            middle = (low + high) // 2
            text = await tokenizer.spell(ids[:middle])
            if start.startswith(text):
                count = middle
                spelt = text
            if len(text) <= len(start):  # It may end inside a character, and then it is no prefix.
                low = middle
            else:
                high = middle
        return count, start.removeprefix(spelt)

    async def _tokens_of(self, text: str, tokenizer: Tokenizer) -> list[_Token]:
        """The tokens of the gateway's own text. Each has the log probability 0."""
        if not text:
            return []
        tokens = []
        for token_id in await tokenizer.continuation_ids(text):
            logprob = None
            if self._alternatives is not None:
                spelt = await tokenizer.spell([token_id])
                logprob = TokenLogprob(spelt, 0.0, spelt.encode())
            tokens.append(_Token(token_id, logprob))
        return tokens

    def _given(self, sampled: list[_Token], written: list[_Token]) -> list[Tokens]:
        tokens = sampled + written
        if not tokens:
            return []
        ids = [token.id for token in tokens]
        self.ids += ids
        mask = [1] * len(sampled) + [0] * len(written)
        return [Tokens(ids, mask, [token.logprob for token in tokens if token.logprob])]
