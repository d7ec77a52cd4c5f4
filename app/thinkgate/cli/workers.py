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
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Protocol

from ..config.schema import Config
from ..core.errors import SetupError
from ..server.gateway import Gateway

log = logging.getLogger("thinkgate")
_LOOK_EVERY = 0.5  # seconds; a worker that cannot start is tried no more often than this
_STDERR = 2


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


class Reloadable(Protocol):
    """What a reload changes: a gateway, or the parent of several."""

    def take_keys(self, config: Config) -> None: ...

    async def take_models(self, config: Config) -> None:
        """Raises, and keeps the old ones, if they cannot be served."""


class Reloader:
    """Answers SIGHUP. From the moment that it is made, a signal waits for `run`."""

    def __init__(self) -> None:
        self._had_terminal = os.isatty(_STDERR)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    async def run(self, config: Config, read: Callable[[], Config], target: Reloadable) -> None:
        """`config` is the one that the gateway started with."""
        if sys.platform == "win32":
            return
        hung_up = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        loading: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as group:
            while await hung_up.wait():
                hung_up.clear()
                # The signal's other meaning is that the terminal was closed.
                if self._had_terminal and not os.isatty(_STDERR):
                    signal.raise_signal(signal.SIGTERM)
                    return
                new = await _read_again(config, read)
                if new is None:
                    continue
                target.take_keys(new)
                if new.api_keys != config.api_keys:
                    log.info("The API keys have changed, and there are now %d", len(new.api_keys))
                config = config.with_keys_of(new)
                if loading:
                    loading.cancel()  # An earlier reload's models may not be ready yet.
                loading = group.create_task(_load_models(target, config, new))


async def _read_again(old: Config, read: Callable[[], Config]) -> Config | None:
    """The new configuration. If it cannot be used, this logs why and gives None."""
    try:
        new = await asyncio.to_thread(read)
        if old.api_keys and not new.api_keys:
            raise SetupError("it would remove the last API key; put another in its place, or restart the gateway")
        return new
    except SetupError as error:
        log.error("The reload failed, and nothing has changed: %s", error)
    except Exception:
        log.exception("The reload failed, and nothing has changed")
    return None


async def _load_models(target: Reloadable, old: Config, new: Config) -> None:
    try:
        await target.take_models(new)
    except SetupError as error:
        log.error("The reload took the keys but failed on the models, which stay as they were: %s", error)
        return
    except Exception:
        log.exception("The reload took the keys but failed on the models, which stay as they were")
        return
    log.info("Reloaded, with %d keys and these models: %s", len(new.api_keys), ", ".join(new.models))
    applied = old.with_models_of(new)
    needing_restart = [key for key in Config.model_fields if getattr(applied, key) != getattr(new, key)]
    if needing_restart:
        log.warning("warning: a change to %s takes effect only after a restart", ", ".join(needing_restart))
