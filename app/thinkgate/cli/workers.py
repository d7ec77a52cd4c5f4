"""Keeps several server processes running on one socket, and hands them each new configuration.

uvicorn's own supervisor kills a worker that is silent for five seconds, as each is that starts on a busy machine.
"""

import asyncio
import logging
import multiprocessing
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from ..config.schema import Config
from ..core.errors import SetupError
from ..server.gateway import Gateway

log = logging.getLogger("thinkgate")
_LOOK_EVERY = 0.5  # seconds; so a worker that cannot start is tried no more often than this


class Workers:
    """A number of processes. Each runs `serve`, which has to be picklable, and is to `follow` the pipe that it gets."""

    def __init__(self, serve: Callable[[Config, Connection], None], config: Config, count: int) -> None:
        self._serve, self._config, self._count = serve, config, count
        self._pipes: dict[BaseProcess, Connection] = {}

    async def keep_running(self) -> None:
        while True:
            for process in [process for process in self._pipes if not process.is_alive()]:
                status = process.exitcode or 0
                cause = f"signal {-status}" if status < 0 else f"exit status {status}"
                log.error("worker %d died of %s, and is being replaced", process.pid, cause)
                self._pipes.pop(process).close()
            while len(self._pipes) < self._count:
                self._start_one()
            await asyncio.sleep(_LOOK_EVERY)

    def hand_out(self, config: Config, *, with_models: bool) -> None:
        """Has each worker take the keys of this configuration, and perhaps its models too."""
        self._config = config
        for pipe in self._pipes.values():
            with suppress(OSError):  # it has died, and its successor will start with this one
                pipe.send((config, with_models))

    def stop(self) -> None:
        """Lets each finish its replies."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for process in self._pipes:
            process.terminate()
        for process in self._pipes:
            process.join()

    def _start_one(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=self._serve, args=(self._config, theirs))
        process.start()
        theirs.close()
        self._pipes[process] = ours


async def follow(pipe: Connection, gateway: Gateway) -> None:
    """In a worker: takes each configuration that the parent sends, and stops if the parent is gone."""
    loop = asyncio.get_running_loop()
    to_load = asyncio.Queue[Config | None]()

    def take(config: Config, with_models: bool) -> None:
        gateway.take_keys(config)  # even while earlier models are still loading
        if with_models:
            to_load.put_nowait(config)

    def receive() -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(take, *pipe.recv())
            loop.call_soon_threadsafe(to_load.put_nowait, None)

    threading.Thread(target=receive, daemon=True).start()
    while config := await to_load.get():
        try:
            await gateway.take_models(config, verify=False)
        except SetupError as error:
            log.error("A worker's reload failed, and it keeps its models: %s", error)
    signal.raise_signal(signal.SIGTERM)
