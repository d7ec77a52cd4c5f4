"""A scripted llama-server that keeps its cache as the real one does, in one slot."""

import asyncio
from itertools import takewhile
from operator import eq

from .engine import StandIn, _reply
from .habits import NATIVE


class SlottedStandIn(StandIn):
    """A hybrid model resumes only at the slot's end, or at a checkpoint. Each prompt leaves one near its end."""

    def __init__(self, template):
        super().__init__("llamacpp", template)
        self.slots = 1  # as it states them
        self.is_hybrid = True
        self.keeps_cache = True
        self.primers = []  # the requests with nothing to generate
        self.primer_status = 200
        self.primer_begun, self.primer_may_end = asyncio.Event(), asyncio.Event()
        self.primer_may_end.set()
        self.read = 0  # tokens, in all
        self.has_aborted = False
        self.restart()

    def restart(self):
        self._held, self._checkpoints = [], []

    def _props(self, name):
        newer = {} if self.is_old else {"model_ftype": "Q8_0"}
        return super()._props(name) | {"total_slots": self.slots} | newer

    def _read(self, ids):
        """How many of the tokens were cached."""
        shared = sum(takewhile(bool, map(eq, self._held, ids))) * self.keeps_cache
        self.has_aborted |= self.is_old and self.is_hybrid and self._held == ids
        cached = min(shared, len(ids) - 1)
        if self.is_hybrid:
            cached = max(at for at in (0, *self._checkpoints, len(self._held)) if at <= cached)
            self._checkpoints = [at for at in self._checkpoints if at <= cached]
            self._checkpoints += [len(ids) - 4] * (len(ids) - 4 > cached)
        self._held = ids
        self.read += len(ids) - cached
        return cached

    async def _answer(self, path, body, writer):
        if path != NATIVE:
            return await super()._answer(path, body, writer)
        self.primers.append(body)
        if self.primer_status != 200:
            return _reply(writer, self.primer_status, {"error": "no"})
        cached = self._read(body["prompt"])
        self.primer_begun.set()
        await self.primer_may_end.wait()
        return _reply(writer, 200, {"timings": {"cache_n": cached, "prompt_n": len(body["prompt"]) - cached}})

    def _take_prompt(self, path, body):
        total = len(ids := self.read_ids(body))
        cached = self._read(ids)
        self._held = [*ids, -1]  # with the reply
        pauses = [total - 4] * (self.is_hybrid and total - 4 > cached)
        empty = {"content": ""} if path == NATIVE else {"choices": [{"text": ""}]}
        reports = [{"total": total, "cache": cached, "processed": at} for at in (cached, *pauses, total)]
        return cached, [empty | {"prompt_progress": report} for report in reports if body.get("return_progress")]
