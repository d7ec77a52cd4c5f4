r"""Finds the tokens that llama-server leaves out of a stream, for a client that wants every id.

The server sends no frame for a token that ends inside a character. The next frame has the whole character as its text,
but only the last token's id, and its count shows how many are missing:

    sampled      " \xf0\x9f"    "\x98"    "\x8a"
    streamed                              " 😊", with the id of "\x8a", and a count that has grown by three

Each missing token is a *fragment*, one that is no text by itself, and a vocabulary has few of those. The ids are known
if there is exactly one way to spell the missing bytes with so many. Otherwise the request fails: nothing is guessed.

The log probability of a fragment is found by asking for the likeliest tokens at its place.

The end token has a frame of its own, which looks like any other. It is moved into the frame that ends the stream.
"""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from msgspec import structs

from ..core.completion import Delta, TokenLogprob
from ..core.json import Json
from .checkpoints import cache_fields
from .client import EngineClient
from .exact_ids import joined, no_ids
from .frames import listed_token

_PAGE = 8192  # tokens of the vocabulary in one request
_MOST_FRAGMENTS = 16  # in a row; the ways to spell bytes grow fast with their number
_LIKELIEST = (64, 4096)  # how many tokens to ask for, until the fragment is among them or too unlikely to score
_CONTROL_SHAPE = re.compile(r"<.+>|\[.+[\[\]]")  # of an end token, which has text if the server was told to show it
# Only a token that is whole text comes with the likeliest ones. With two, the slot never holds just the prompt.
_TWO_WHOLE_TOKENS = {"n_predict": 2, "grammar": "root ::= [a-z]+"}


class Fragments:
    """The fragments of one model's vocabulary. They are fetched when a stream first lacks one."""

    def __init__(self, client: EngineClient, model: str) -> None:
        self._client = client
        self._model = model
        self._bytes: dict[int, bytes] = {}
        self._ids: dict[bytes, list[int]] = {}

    async def restored(
        self, stream: AsyncGenerator[list[Delta], None], body: Json
    ) -> AsyncGenerator[list[Delta], None]:
        """The stream of a request with this body, with every token in it."""
        sampled: list[int] = []
        held: list[Delta] = []  # the last token, while it may be the end token
        async with aclosing(stream):
            async for deltas in stream:
                ready: list[Delta] = []
                for delta in deltas:
                    assert delta.counts
                    if delta.finish:
                        delta.counts.completion = len(sampled)  # A limit may cut a character short, which is dropped.
                        if held and delta.finish == "stop":
                            held[0].text = None
                        ready.append(joined([*held, delta]))
                        continue
                    missing = delta.counts.completion - len(sampled) - len(delta.ids or ())
                    if missing > 0:
                        await self._restore(delta, missing, sampled, body)
                    sampled += delta.ids or ()
                    ready += held
                    held = []
                    if not delta.text or _CONTROL_SHAPE.fullmatch(delta.text):
                        held.append(delta)
                    else:
                        ready.append(delta)
                yield ready

    async def _restore(self, delta: Delta, missing: int, sampled: list[int], body: Json) -> None:
        """Puts the missing tokens before the one that a delta has."""
        if not self._bytes:
            await self._fetch()
        utf8 = (delta.text or "").encode()
        last = b""
        if delta.ids:
            last = self._bytes.get(delta.ids[0], b"")
        ways = []
        if last and utf8.endswith(last) and missing <= _MOST_FRAGMENTS:
            ways = list(self._spellings(utf8, 0, len(utf8) - len(last), missing))
        if len(ways) != 1:
            raise no_ids("llama-server hides the tokens inside a character, and this reply's cannot be told for sure")
        found = ways[0]
        delta.ids = [*found, *(delta.ids or ())]
        if delta.logprobs:
            before = body["prompt"] + sampled
            scored = [await self._scored(token, before + found[:at], body) for at, token in enumerate(found)]
            delta.logprobs = [*scored, structs.replace(delta.logprobs[0], utf8=last)]

    def _spellings(self, utf8: bytes, start: int, end: int, count: int) -> Iterator[list[int]]:
        """Each way to spell a part of a text with so many tokens, which all end inside a character."""
        if count == 0:
            if start == end:
                yield []
            return
        for cut in range(start + 1, end + 1):
            if not _goes_on_with_a_character(utf8[cut]):
                continue
            for token in self._ids.get(utf8[start:cut], ()):
                for rest in self._spellings(utf8, cut, end, count - 1):
                    yield [token, *rest]

    async def _scored(self, token: int, before: list[int], body: Json) -> TokenLogprob:
        fields = cache_fields(body) | _TWO_WHOLE_TOKENS
        fields |= {"model": self._model, "prompt": before, "response_fields": ["completion_probabilities"]}
        entry: Json = {"token": "", "bytes": self._bytes[token], "logprob": None}
        for size in _LIKELIEST:
            fields["n_probs"] = size
            answer = await self._client.request_json("/completion", fields, optional=False, may_load=True)
            places = answer.get("completion_probabilities")
            if not places:
                raise no_ids("llama-server gives no log probability for a token inside a character")
            likeliest = places[0]["top_logprobs"]
            entry["top_logprobs"] = likeliest[: body["n_probs"]]
            for item in likeliest:
                if item["id"] == token:
                    return listed_token(entry | item)
        return listed_token(entry)

    async def _fetch(self) -> None:
        """/tokenize also takes ids, and gives the bytes of a token that is no text as a list."""
        fragments: dict[int, bytes] = {}
        size = await self._vocabulary_size()
        for start in range(0, size, _PAGE):
            page = list(range(start, min(start + _PAGE, size)))
            body = {"model": self._model, "content": page, "with_pieces": True}
            answer = await self._client.request_json("/tokenize", body)
            for entry in answer.get("tokens") or ():
                if isinstance(entry["piece"], list):
                    fragments[entry["id"]] = bytes(entry["piece"])
        self._bytes = fragments
        self._ids = {}
        for token, utf8 in fragments.items():
            self._ids.setdefault(utf8, []).append(token)

    async def _vocabulary_size(self) -> int:
        """It is asked for now, since a router gives it only for a model that is loaded."""
        listing = await self._client.request_json("/v1/models")
        entries = listing.get("data") or []
        for entry in entries:
            match entry:
                case {"id": name, "meta": {"n_vocab": int(size)}} if name == self._model or len(entries) == 1:
                    return size
        return 0


def _goes_on_with_a_character(byte: int) -> bool:
    return 0x80 <= byte < 0xC0
