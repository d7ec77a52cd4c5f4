"""SIGHUP: reads the configuration again, and takes its models and keys."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable

from ..config.schema import Config
from ..core.errors import SetupError

log = logging.getLogger("thinkgate")


class Reloader:
    """Answers SIGHUP. From the moment that it is made, a signal waits for `run`."""

    def __init__(self) -> None:
        self._had_terminal = os.isatty(2)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    async def run(self, config: Config, read: Callable[[], Config], apply: Callable[[Config], Awaitable[None]]) -> None:
        """`config` is the one that the gateway started with. `apply` raises if a new one cannot be served."""
        if sys.platform == "win32":
            return
        came = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, came.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        while await came.wait():
            came.clear()
            if self._had_terminal and not os.isatty(2):  # the terminal was closed, which is the signal's other meaning
                signal.raise_signal(signal.SIGTERM)
                return
            try:
                await apply(new := await asyncio.to_thread(read))
            except SetupError as error:
                log.error("The reload failed, and nothing has changed: %s", error)
            except Exception:
                log.exception("The reload failed")
            else:
                _announce(config, new)
                config = config.with_reloaded(new)


def _announce(old: Config, new: Config) -> None:
    log.info("Reloaded, with %d keys and these models: %s", len(new.api_keys), ", ".join(new.models))
    applied = old.with_reloaded(new)
    if fixed := [key for key in Config.model_fields if getattr(applied, key) != getattr(new, key)]:
        log.warning("warning: a change to %s takes effect only after a restart", ", ".join(fixed))
    if old.api_keys and not new.api_keys:
        log.warning("warning: there are no API keys any more, so anyone who can reach the gateway can use it")
