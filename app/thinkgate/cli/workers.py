"""Keeps several server processes running on one socket. Each worker has a channel to their parent.

The parent polls each worker every few seconds, and the worker's event loop answers with a snapshot of its metrics:

- The answer is a sign of life. A worker that stays silent is killed and replaced.
- The parent adds the snapshots up for whichever worker is asked for /metrics. So no folder is needed for them.

The parent also hands out what a reload has read. A worker reads no template itself, so one that is started later serves
the same prompts as the others, whatever has become of the file.

uvicorn's own supervisor is not used. Its SIGHUP restarts the workers, which cuts any stream that outlasts the grace
period. It also runs only uvicorn's own `Server` class, and the gateway needs its subclass.
"""

import asyncio
import logging
import multiprocessing
import pickle
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import NamedTuple, Self

from ..config.schema import Config
from ..core.errors import ApiError, SetupError
from ..models.registry import Templates
from ..server.gateway import Gateway
from ..server.metrics import Snapshot, added_up, without_gauges

log = logging.getLogger("thinkgate")

# Seconds
_LOOK_EVERY = 0.1  # for a worker that has died, and for the order to stop
_POLL_EVERY = 4.0
_METRICS_WAIT = 2.0  # for fresh snapshots; a worker that takes longer counts with its last one
_TOTALS_WAIT = 10.0
_FIRST_PAUSE = 0.5  # after a worker has died at its start. It doubles each time.
_LONGEST_PAUSE = 30.0
_CLOSING = 10.0  # after the grace period, for a worker to write its traces and close its store

# Silence is counted in polls and not in seconds, so that a machine which was suspended loses no worker.
_MOST_MISSED_POLLS = 5
_MOST_MISSED_AT_START = 45
_MOST_FAILED_STARTS = 3  # in a row, if no worker serves meanwhile
_LENGTH_BYTES = 4


class Setup(NamedTuple):
    """What a worker serves."""

    config: Config
    templates: Templates


# What the parent sends.


class _Reload(NamedTuple):
    """Has a worker take the keys of a new setup, and perhaps its models too."""

    setup: Setup
    with_models: bool


class _Poll(NamedTuple):
    """Asks a worker for its `_OwnMetrics`."""


class _Totals(NamedTuple):
    """The metrics of all workers, in answer to `_TotalsWanted`."""

    snapshot: Snapshot


# What a worker sends.


class _OwnMetrics(NamedTuple):
    """One worker's metrics."""

    snapshot: Snapshot


class _TotalsWanted(NamedTuple):
    """Asks the parent for `_Totals`."""


class _Channel:
    """One end of the socket between the parent and a worker. Sending never waits, since the other end may hang."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def messages(self) -> AsyncIterator[object]:
        """It ends when the other process is gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()


class _Worker:
    """One worker, as its parent knows it."""

    def __init__(self, process: BaseProcess, channel: _Channel) -> None:
        self.process = process
        self.channel = channel
        self.has_started = False  # it has answered a poll
        self.missed_polls = 0
        self.snapshot: Snapshot = []
        self._unanswered = asyncio.Queue[None]()  # an item for each poll

    def poll(self) -> None:
        self._unanswered.put_nowait(None)
        self.channel.send(_Poll())

    def take_answer(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.has_started = True
        self.missed_polls = 0
        self._unanswered.get_nowait()
        self._unanswered.task_done()

    async def has_answered(self) -> None:
        await self._unanswered.join()


class Workers:
    """A number of processes. Each runs `serve`, which must be picklable, and is to `follow` the socket that it gets."""

    def __init__(self, serve: Callable[[Setup, socket.socket], None], setup: Setup, count: int) -> None:
        self._serve = serve
        self._setup = setup
        self._count = count
        self._workers: list[_Worker] = []
        self._counts_of_the_dead: Snapshot = []  # so that no total falls when a worker is replaced
        self._failed_starts = 0  # in a row
        self._next_start = 0.0

    async def keep_running(self, until: asyncio.Event) -> None:
        """Starts the workers, and replaces any that dies or hangs. It raises a SetupError if none can serve."""
        async with asyncio.TaskGroup() as group:
            polling = group.create_task(self._poll_forever())
            while not (until.is_set() or self._is_hopeless()):
                while len(self._workers) < self._count and time.monotonic() >= self._next_start:
                    group.create_task(self._listen_to(await self._start_one()))
                await asyncio.sleep(_LOOK_EVERY)
                for worker in [*self._workers]:
                    if not (worker.process.is_alive() or until.is_set()):
                        self._bury(worker)
            polling.cancel()
            for worker in self._workers:
                worker.channel.close()
        if not until.is_set():
            raise SetupError("no worker can start; the log says why")

    def hand_out(self, setup: Setup, *, with_models: bool) -> None:
        """Has each worker take the keys of this setup, and perhaps its models too."""
        self._setup = setup
        for worker in self._workers:
            worker.channel.send(_Reload(setup, with_models))

    def stop(self) -> None:
        """Asks each worker to stop, and waits while it finishes its replies. One that takes too long is killed."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes = [worker.process for worker in self._workers]
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + self._setup.config.shutdown_grace + _CLOSING
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                log.error("worker %d has not stopped within shutdown_grace, and is being killed", process.pid)
                process.kill()
                process.join()

    async def _start_one(self) -> _Worker:
        ours, theirs = socket.socketpair()
        channel = await _Channel.open(ours)
        process = multiprocessing.get_context("spawn").Process(target=self._serve, args=(self._setup, theirs))
        with theirs:
            process.start()
        worker = _Worker(process, channel)
        self._workers.append(worker)
        worker.poll()
        return worker

    def _bury(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.channel.close()
        self._counts_of_the_dead = added_up([self._counts_of_the_dead, without_gauges(worker.snapshot)])
        cause = _cause_of_exit(worker.process)
        if worker.has_started:
            log.error("worker %d died of %s, and is being replaced", worker.process.pid, cause)
            return
        log.error("worker %d died of %s before it could serve", worker.process.pid, cause)
        pause = _FIRST_PAUSE * 2 ** min(self._failed_starts, 10)
        self._next_start = time.monotonic() + min(pause, _LONGEST_PAUSE)
        self._failed_starts += 1

    def _is_hopeless(self) -> bool:
        """Whether the port would only hang. The parent then exits, so that whatever runs it can tell."""
        return self._failed_starts >= _MOST_FAILED_STARTS and not self._workers

    async def _poll_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_EVERY)
            for worker in self._workers:
                patience = _MOST_MISSED_POLLS if worker.has_started else _MOST_MISSED_AT_START
                if worker.missed_polls == patience:
                    log.error("worker %d hangs, and is being killed", worker.process.pid)
                    worker.process.kill()
                worker.missed_polls += 1
                worker.poll()

    async def _listen_to(self, worker: _Worker) -> None:
        async with asyncio.TaskGroup() as answering:
            async for message in worker.channel.messages():
                match message:
                    case _OwnMetrics(snapshot):
                        if not worker.has_started:
                            self._failed_starts = 0
                        worker.take_answer(snapshot)
                    case _TotalsWanted():
                        answering.create_task(self._send_totals(worker))

    async def _send_totals(self, asker: _Worker) -> None:
        polled = [worker for worker in self._workers if worker.has_started]
        for worker in polled:
            worker.poll()
        with suppress(TimeoutError):
            async with asyncio.timeout(_METRICS_WAIT):
                for worker in polled:
                    await worker.has_answered()
        snapshots = [self._counts_of_the_dead, *(worker.snapshot for worker in self._workers)]
        asker.channel.send(_Totals(added_up(snapshots)))


def _cause_of_exit(process: BaseProcess) -> str:
    status = process.exitcode or 0
    if status < 0:
        return f"signal {-status}"
    return f"exit status {status}"


async def follow(end: socket.socket, gateway: Gateway) -> None:
    """In a worker: answers its parent, and stops the worker if the parent is gone."""
    channel = await _Channel.open(end)
    to_load = asyncio.Queue[Setup]()
    totals = asyncio.Queue[Snapshot]()
    one_scrape = asyncio.Lock()

    async def ask_for_totals() -> Snapshot:
        async with one_scrape:
            while not totals.empty():  # It came too late for an earlier scrape.
                totals.get_nowait()
            channel.send(_TotalsWanted())
            try:
                async with asyncio.timeout(_TOTALS_WAIT):
                    return await totals.get()
            except TimeoutError:
                raise ApiError(503, "The workers' parent does not answer.", code="metrics_unavailable") from None

    gateway.metrics.totals = ask_for_totals
    async with asyncio.TaskGroup() as group:
        loading = group.create_task(_load_models(to_load, gateway))
        async for message in channel.messages():
            match message:
                case _Poll():
                    channel.send(_OwnMetrics(gateway.metrics.snapshot()))
                case _Totals(snapshot):
                    totals.put_nowait(snapshot)
                case _Reload(setup, with_models):
                    gateway.take_keys(setup.config)  # This does not wait for earlier models that are still loading.
                    if with_models:
                        to_load.put_nowait(setup)
        loading.cancel()
    signal.raise_signal(signal.SIGTERM)


async def _load_models(to_load: asyncio.Queue[Setup], gateway: Gateway) -> None:
    while True:
        setup = await to_load.get()
        try:
            await gateway.take_models(setup.config, verified_with=setup.templates)
        except SetupError as error:
            log.error("A worker's reload failed, and it keeps its models: %s", error)
