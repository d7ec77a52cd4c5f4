"""Serves a gateway on a socket, in this process."""

import asyncio
import errno
import logging
import socket
import sys
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any, cast

import uvicorn

from .app import create_app
from .gateway import Gateway
from .protocol import HttpProtocol

log = logging.getLogger("thinkgate")
BACKLOG = 4096
_PAUSE = 0.1  # seconds, after a connection could not be accepted
_WARN_EVERY = 60.0


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)


class HttpServer(uvicorn.Server):
    """uvicorn's server, with a loop of its own to accept connections.

    uvloop's accepts only one in each turn, which starves new clients under load. asyncio's logs thousands of tracebacks
    when it runs out of file descriptors.
    """

    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        protocol = partial(HttpProtocol, patience=gateway.config.limits.client_seconds)
        config = uvicorn.Config(
            create_app(gateway),
            http=cast(type[asyncio.Protocol], protocol),
            interface="asgi3",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than a load balancer's, so that it is the one to close
            timeout_graceful_shutdown=gateway.config.shutdown_grace,  # type: ignore[arg-type]
        )
        super().__init__(config)
        self._listener = listener
        self._new_protocol = partial(protocol, config, self.server_state, {})
        self._opening: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.stop_accepting()
        await super().shutdown()

    async def stop_accepting(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._opening])
        self._listener.close()

    async def _accept(self) -> None:
        loop, warned_at = asyncio.get_running_loop(), -_WARN_EVERY
        while True:
            try:
                self._open((await loop.sock_accept(self._listener))[0])
                for _ in range(BACKLOG):
                    self._open(self._listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                if time.monotonic() - warned_at >= _WARN_EVERY:
                    advice = "; raise the limit with ulimit -n" if error.errno == errno.EMFILE else ""
                    log.warning("warning: new connections have to wait: %s%s", error.strerror, advice)
                    warned_at = time.monotonic()
                await asyncio.sleep(_PAUSE)

    def _open(self, connection: socket.socket) -> None:
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(self._new_protocol, connection))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
