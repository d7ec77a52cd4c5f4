"""Reloads the configuration at SIGHUP: its keys, and then its models.

The keys are taken first, and at once. Models depend on engines and downloads, which may stall or fail, and nothing of
that kind may keep a removed key working. A reload restarts no process, so no stream is cut.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Protocol

from ..config.schema import Config
from ..core.errors import SetupError

log = logging.getLogger("thinkgate")
_STDERR = 2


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
        on_signal(signal.SIGHUP, hung_up.set)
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


def on_signal(number: int, callback: Callable[[], None]) -> None:
    """Has the running loop answer a signal. Once the loop has closed, the signal is ignored.

    A loop's own handler is removed when it closes, and the signal would then kill a parent that waits for its workers.
    """
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(callback)

    signal.signal(number, handle)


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
