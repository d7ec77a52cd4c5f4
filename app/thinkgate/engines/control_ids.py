"""Makes ids of a prompt for an engine whose tokenizer reads control tokens as plain text, as Mistral's own does.

No text can give such a model its `[INST]`. So the prompt is cut at its control tokens, whose ids are known from the
model's files, and the engine's tokenizer is asked for each *piece* of text between them. That is how the publisher's
encoder does it. A piece's ids are kept, so a growing conversation asks only for what is new.

Such a tokenizer also hides most control tokens in a reply. One that the format needs is put back, by its id.
"""

import asyncio
import hashlib
import re
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from functools import partial

from ..core.completion import Delta
from ..core.deadline import check_time
from ..core.limits import offload
from ..core.prompt import Prompt, Rendered
from . import failures
from .exact_ids import Detokenize, Tokenize
from .passages import STORE, TokenIds

_BOS = "<s>"
_REQUESTS_AT_ONCE = 8  # to the tokenizer, for one prompt


class ControlIds:
    """One tokenizer's control tokens, and the way to ask it for all else."""

    def __init__(self, ids: Mapping[str, int], tokenize: Tokenize) -> None:
        self._ids = {text: TokenIds.of([token]) for text, token in ids.items()}
        self._texts = {token: text for text, token in ids.items()}
        self._tokenize = tokenize
        longest_first = sorted(ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._salt = secrets.token_bytes(16)  # of its pieces' keys, so that no other tokenizer finds them

    async def are_the_engines(self) -> bool:
        """Whether the engine tokenizes at all, and begins a text with the BOS that the files have."""
        ids = await self._tokenize(Prompt((Rendered("a"),), lacks_bos=True))
        return bool(ids) and self._texts.get(ids[0]) == _BOS

    def is_control(self, text: str) -> bool:
        return text in self._ids

    # The prompt

    async def ids(self, prompt: Prompt) -> TokenIds:
        parts, pieces = await offload(prompt.size, partial(self._cut, prompt), is_light=True)
        known = STORE.find(pieces)
        missing = [(key, text) for key, text in pieces.items() if key not in known]
        await self._learn(missing, known)
        return TokenIds.joined([known[part] if isinstance(part, bytes) else part for part in parts])

    def _cut(self, prompt: Prompt) -> tuple[list[TokenIds | bytes], dict[bytes, str]]:
        """The prompt as control tokens and the keys of pieces, and each piece's text by its key."""
        parts: list[TokenIds | bytes] = []
        pieces: dict[bytes, str] = {}

        def add_piece(text: str) -> None:
            if text:
                key = hashlib.sha256(self._salt + text.encode()).digest()
                pieces[key] = text
                parts.append(key)

        text = prompt.text
        if prompt.lacks_bos:
            text = _BOS + text
        start = 0
        for control in self._pattern.finditer(text):
            check_time()
            add_piece(text[start : control.start()])
            parts.append(self._ids[control[0]])
            start = control.end()
        add_piece(text[start:])
        return parts, pieces

    async def _learn(self, missing: list[tuple[bytes, str]], known: dict[bytes, TokenIds]) -> None:
        """Asks for each missing piece, and adds its ids to `known`. The first failure ends the other requests."""

        async def ask(pieces: Iterator[tuple[bytes, str]]) -> None:
            for key, text in pieces:
                ids = await self._tokenize(Prompt((Rendered(text),)))
                if not ids:
                    raise failures.broken("it did not tokenize the prompt, and this model can be sent only token ids")
                known[key] = TokenIds.of(ids)
                STORE.keep({key: known[key]})

        shared = iter(missing)
        tasks = [asyncio.create_task(ask(shared)) for _ in missing[:_REQUESTS_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    # The reply

    async def restored(
        self, stream: AsyncGenerator[list[Delta], None], markers: tuple[str, ...], detokenize: Detokenize
    ) -> AsyncGenerator[list[Delta], None]:
        """The same stream, with each of these control tokens in its text wherever the model wrote one."""
        async with aclosing(stream):
            async for deltas in stream:
                for delta in deltas:
                    ids = delta.ids or []
                    if delta.finish == "stop":
                        ids = ids[:-1]  # the token that ended the turn is no part of its text
                    for at in reversed(range(len(ids))):
                        marker = self._texts.get(ids[at], "")
                        if marker in markers:
                            delta.text = await self._with_marker(delta.text or "", marker, ids[at + 1 :], detokenize)
                yield deltas

    async def _with_marker(self, text: str, marker: str, later_ids: list[int], detokenize: Detokenize) -> str:
        """A frame's text, in which `marker` stands before the text of the frame's later ids."""
        later = ""
        if later_ids:
            later = await detokenize(later_ids)
        # The engine holds back the tokens of an unfinished character, so the text may have only the start of `later`.
        while later_ids and later.endswith("\ufffd") and not text.endswith(later):
            later_ids = later_ids[:-1]
            later = await detokenize(later_ids)
        if not text.endswith(later):
            raise failures.broken(f"its text leaves {marker} out, and the place of that cannot be found")
        before = text.removesuffix(later)
        if before.endswith(marker):
            return text
        return before + marker + later
