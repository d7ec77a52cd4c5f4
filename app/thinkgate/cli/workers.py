"""Keeps several server processes running on one socket, and reloads the configuration of one or of all.

At SIGHUP the configuration is read again, and its keys and models are taken. The keys are taken first, and at once.
Models depend on engines and downloads, which may stall or fail, and nothing of that kind may keep a removed key
working. A reload restarts no process, so no stream is cut.

That is why uvicorn's own supervisor is not used. Its SIGHUP restarts the workers, which cuts any stream that outlasts
the grace period. It also runs only uvicorn's own `Server` class, and the gateway needs its subclass.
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
_LOOK_EVERY = 0.5  # seconds; a worker that cannot start is tried no more often than this


class Workers:
    """A number of processes. Each runs `serve`, which has to be picklable, and is to `follow` the pipe that it gets."""

    def __init__(self, serve: Callable[[Config, Connection], None], config: Config, count: int) -> None:
        self._serve = serve
        self._config = config
        self._count = count
        self._pipes: dict[BaseProcess, Connection] = {}

    async def keep_running(self) -> None:
        while True:
            dead = [process for process in self._pipes if not process.is_alive()]
            for process in dead:
                log.error("worker %d died of %s, and is being replaced", process.pid, _cause_of_exit(process))
                self._pipes.pop(process).close()
            while len(self._pipes) < self._count:
                self._start_one()
            await asyncio.sleep(_LOOK_EVERY)

    def hand_out(self, config: Config, *, with_models: bool) -> None:
        """Has each worker take the keys of this configuration, and perhaps its models too."""
        self._config = config
        for pipe in self._pipes.values():
            with suppress(OSError):  # It has died, and its successor will start with this configuration.
                pipe.send((config, with_models))

    def stop(self) -> None:
        """Asks each worker to stop, and waits while it finishes its replies."""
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


def _cause_of_exit(process: BaseProcess) -> str:
    status = process.exitcode or 0
    if status < 0:
        return f"signal {-status}"
    return f"exit status {status}"


async def follow(pipe: Connection, gateway: Gateway) -> None:
    """In a worker: takes each configuration that the parent sends, and stops if the parent is gone."""
    loop = asyncio.get_running_loop()
    to_load = asyncio.Queue[Config | None]()  # None says that the parent is gone.

    def take(config: Config, with_models: bool) -> None:
        gateway.take_keys(config)  # This does not wait for earlier models that are still loading.
        if with_models:
            to_load.put_nowait(config)

    def receive() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(EOFError, OSError):
                while True:
                    config, with_models = pipe.recv()
                    loop.call_soon_threadsafe(take, config, with_models)
            loop.call_soon_threadsafe(to_load.put_nowait, None)

    threading.Thread(target=receive, daemon=True).start()
    while config := await to_load.get():
        try:
            await gateway.take_models(config, verify=False)
        except SetupError as error:
            log.error("A worker's reload failed, and it keeps its models: %s", error)
    signal.raise_signal(signal.SIGTERM)
