"""Turns a long prompt into the ids that its engine would make of it, and has only what is new tokenized.

An agent sends its whole history on every turn. To tokenize that is most of what the turn costs an engine's front end.

Theory of operation
-------------------
A tokenizer takes the control tokens out of a text first, and then reads what lies between them, each part by itself. So
a prompt is cut at control tokens into *passages*, whose ids do not depend on what stands around them. The ids are kept
under a hash of the passage's text, and one request to the engine's tokenizer asks for all that are not known:

    the prompt      system text <|end|> a file <|end|> a new result <|end|> assistant
    the request     <|end|> <|end|> witness <|end|> <|end|> a new result <|end|> <|end|> assistant

A passage is always tokenized with both its control tokens, since those may swallow whitespace or be followed by a dummy
space. The first passage has the BOS, so it is tokenized at the start of the request. What follows the last cut is
tokenized every time.

Nothing here is taken on trust:

- A marker is cut at only once the engine has shown that it is one token, whatever stands beside it.
- A sample must then give the same ids in passages as it does whole.
- In every answer, each marker's id must come as often as its text does.
- Every request has the *witness*, a short text whose ids are known. If they change, the engine has another tokenizer,
  though nothing else may show it, and all that was kept is dropped.

Each owner has its own passages, or the speed of a reply would show what another owner has sent.
"""

import asyncio
import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Self

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from ..core.context import cache_scope
from ..core.deadline import check_time
from ..core.errors import ApiError
from ..core.limits import offload
from ..core.prompt import Prompt, Rendered
from .exact_ids import Tokenize

# Characters
_SHORTEST_PROMPT = 8192  # below which one more request costs about as much as it saves
_SHORTEST_PASSAGE = 256  # A marker within so many of the last cut is passed over.

_STORE_SIZE = 64 * 2**20  # bytes, in each process
_ENTRY_SIZE = 300  # bytes that a passage takes beside its ids
_PROVE_AGAIN_AFTER = 60.0  # seconds; a router may gain its /tokenize, or the engine may only have been busy

_WITNESS = "Witness: 4096 naïve_tokens, 東京!"
# What a tokenizer might join to a marker, strip beside it or normalise
_NEIGHBOURS = (
    "",
    "a",
    " b ",
    "\n",
    "\n\nc\n\n",
    "  ",
    "12",
    ".",
    "<",
    ">",
    "]d[",
    "\u0301e\u0301",
    "\u200b東 🌊",
    "\t_\r\n",
)


class TokenIds(Struct, frozen=True):
    """Ids as the members of a JSON list. They are kept, joined and sent so, with no work for each one."""

    members: bytes
    count: int

    @classmethod
    def of(cls, ids: list[int]) -> Self:
        return cls(msgspec.json.encode(ids)[1:-1], len(ids))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        members = b",".join([part.members for part in parts if part.count])
        return cls(members, sum([part.count for part in parts]))

    def as_json(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % self.members)

    def as_list(self) -> list[int]:
        return msgspec.json.decode(self.as_json(), type=list[int])


class PassageStore:
    """Every owner's passages, within one bound. Whoever holds the most loses what it used longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._owners: dict[str, LRUCache[bytes, TokenIds]] = {}

    def find(self, keys: Iterable[bytes]) -> dict[bytes, TokenIds]:
        own = self._own()
        return {key: own[key] for key in keys if key in own}

    def keep(self, passages: dict[bytes, TokenIds]) -> None:
        own = self._own()
        for key, ids in passages.items():
            with suppress(ValueError):  # It is larger than the whole store.
                own[key] = ids
        caches = self._owners.values()
        excess = sum(cache.currsize for cache in caches) - self._size
        while excess > 0:
            largest = max(caches, key=lambda cache: cache.currsize)
            _, dropped = largest.popitem()
            excess -= _size_of(dropped)

    def _own(self) -> LRUCache[bytes, TokenIds]:
        scope = cache_scope()
        if scope not in self._owners:
            self._owners[scope] = LRUCache(self._size, getsizeof=_size_of)
        return self._owners[scope]


def _size_of(ids: TokenIds) -> int:
    return len(ids.members) + _ENTRY_SIZE


STORE = PassageStore(_STORE_SIZE)


class _Passage(Struct, frozen=True):
    """Text from one marker through a later one. Its ids are those after the first marker's."""

    text: str
    opener: str  # empty at the start of a prompt
    closer: str  # empty at its end
    key: bytes = b""


@dataclass(frozen=True, slots=True)
class _Cutter:
    """The markers at which one tokenizer lets a text be cut."""

    marker_ids: dict[str, int]
    pattern: re.Pattern[str]
    salt: bytes  # of its passages' keys, so that no other tokenizer finds them
    witness: _Passage
    witness_ids: TokenIds | None = None

    @property
    def lead(self) -> _Passage:
        """What begins a request that does not need the prompt's own start."""
        return _Passage(self.witness.opener, "", self.witness.opener)

    def cut(self, prompt: Prompt) -> list[_Passage]:
        text = prompt.text
        passages: list[_Passage] = []
        start = 0
        opener = ""
        salt = self.salt + repr((prompt.bos, prompt.lacks_bos)).encode()  # Those bear on the first passage alone.
        while True:
            check_time()
            found = self.pattern.search(text, start + _SHORTEST_PASSAGE)
            if not found:
                return [*passages, _Passage(text[start:], opener, "")]
            passage = text[start : found.end()]
            passages.append(_Passage(passage, opener, found[0], hashlib.sha256(salt + passage.encode()).digest()))
            start = found.start()
            opener = found[0]
            salt = self.salt

    def divide(self, ids: list[int], asked: list[_Passage]) -> list[TokenIds]:
        """Each passage's share of a request's ids. It is empty if the markers' ids are not where their texts are."""
        for marker in {passage.closer for passage in asked} - {""}:
            check_time()
            if ids.count(self.marker_ids[marker]) != sum(passage.text.count(marker) for passage in asked):
                return []
        shares = []
        at = 0
        for passage in asked:
            check_time()
            if passage.opener:
                if ids[at : at + 1] != [self.marker_ids[passage.opener]]:
                    return []
                at += 1
            end = self._end_of(passage, ids, at)
            shares.append(TokenIds.of(ids[at:end]))
            at = end
        return shares

    def _end_of(self, passage: _Passage, ids: list[int], at: int) -> int:
        if not passage.closer:
            return len(ids)
        with suppress(ValueError):  # Then the next passage does not find its opener.
            for _ in range(passage.text.count(passage.closer, len(passage.opener))):
                at = ids.index(self.marker_ids[passage.closer], at) + 1
            return at
        return len(ids)


class Passages:
    """Tokenizes one model's long prompts, once it has been given markers to try."""

    def __init__(self, tokenize: Tokenize) -> None:
        self.markers: Sequence[str] = ()  # those of the template, any of which may be a control token
        self._tokenize = tokenize
        self._cutter: _Cutter | None = None
        self._proving = asyncio.Lock()
        self._next_proof = 0.0

    def are_for(self, prompt: Prompt) -> bool:
        return bool(self.markers) and prompt.size >= _SHORTEST_PROMPT

    async def ids(self, prompt: Prompt) -> TokenIds | None:
        """The prompt's ids, or None if it has to be tokenized whole."""
        if not self.are_for(prompt):
            return None
        cutter = await self._proven_cutter(prompt)
        if not cutter:
            return None
        ids = await self._in_passages(cutter, prompt, STORE)
        if ids is None and await self._ids_of_witness(cutter) != cutter.witness_ids:
            self._cutter = None
            self._next_proof = 0.0
        return ids

    async def _in_passages(self, cutter: _Cutter, prompt: Prompt, store: PassageStore) -> TokenIds | None:
        *passages, last = await offload(prompt.size, partial(cutter.cut, prompt), is_light=True)
        if not passages:
            return None
        known = store.find([passage.key for passage in passages])
        missing = {passage.key: passage for passage in passages if passage.key not in known}
        first = missing.pop(passages[0].key, cutter.lead)
        shares = await self._ask(cutter, [first, cutter.witness, *missing.values(), last], prompt)
        if not shares or shares[1] != cutter.witness_ids:
            return None
        learned = dict(zip(missing, shares[2:-1], strict=True))
        if first.key:
            learned[first.key] = shares[0]
        store.keep(learned)
        known |= learned
        return TokenIds.joined([*[known[passage.key] for passage in passages], shares[-1]])

    async def _ask(self, cutter: _Cutter, asked: list[_Passage], prompt: Prompt) -> list[TokenIds]:
        """The ids of each passage, in one request. The first stands where `prompt` would begin."""
        text = "".join([passage.text for passage in asked])
        ids = await self._tokenize(Prompt((Rendered(text),), prompt.bos, prompt.lacks_bos))
        return await offload(len(text), partial(cutter.divide, ids, asked))

    async def _ids_of_witness(self, cutter: _Cutter) -> TokenIds | None:
        shares = await self._ask(cutter, [cutter.lead, cutter.witness], Prompt(()))
        if not shares:
            return None
        return shares[1]

    # The proof

    async def _proven_cutter(self, prompt: Prompt) -> _Cutter | None:
        async with self._proving:
            if not self._cutter and time.monotonic() >= self._next_proof:
                with suppress(ApiError):
                    self._cutter = await self._prove(prompt)
                self._next_proof = time.monotonic() + _PROVE_AGAIN_AFTER
            return self._cutter

    async def _prove(self, prompt: Prompt) -> _Cutter | None:
        """A cutter, if a sample that begins as `prompt` does has the same ids in passages as it has whole."""
        marker_ids = await self._control_tokens()
        if not marker_ids:
            return None
        pattern = re.compile("|".join(map(re.escape, marker_ids)))
        marker = next(iter(marker_ids))
        witness = _Passage(marker + _WITNESS + marker, marker, marker)
        cutter = _Cutter(marker_ids, pattern, secrets.token_bytes(16), witness)
        cutter = replace(cutter, witness_ids=await self._ids_of_witness(cutter))

        filler = "word " * (_SHORTEST_PASSAGE // 5) + "end"
        turns = [beside + filler + beside + marker for beside, marker in zip(_NEIGHBOURS, cycle(marker_ids))]
        store = PassageStore(_STORE_SIZE)
        # The second sample has the first one's start, and its other passages in new places.
        for texts in (turns[:7], [turns[0], *turns[3:], *turns[1:3]]):
            sample = Prompt((Rendered(prompt.bos + "".join(texts) + " so "),), prompt.bos, prompt.lacks_bos)
            if await self._in_passages(cutter, sample, store) != TokenIds.of(await self._tokenize(sample)):
                return None
        return cutter

    async def _control_tokens(self) -> dict[str, int]:
        """The id of each marker that is always one token, and parts the text on its two sides."""
        between = [*_NEIGHBOURS, *reversed(_NEIGHBOURS)]
        marker_ids = {}
        for marker in self.markers:
            # With `lacks_bos` the engine adds its BOS, and so a marker that is the BOS comes once too often.
            sample = Prompt((Rendered(marker.join(["a", *between, ""])),), lacks_bos=True)
            ids = await self._tokenize(sample)
            if not ids:
                return {}
            parts = _split(ids, ids[-1])[1:]
            if len(parts) == len(between) and not parts[0] and parts == parts[::-1]:
                marker_ids[marker] = ids[-1]
        return marker_ids


def _split(ids: list[int], divider: int) -> list[list[int]]:
    """The ids before each divider."""
    parts: list[list[int]] = [[]]
    for token in ids:
        if token == divider:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts[:-1]
