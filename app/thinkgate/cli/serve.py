"""`thinkgate serve`."""

import asyncio
import gc
import ipaddress
import json
import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from ..config.schema import Config
from ..core.errors import SetupError
from ..engines.local import local_engine
from ..server.app import create_app
from ..server.gateway import Gateway
from ..server.metrics import SHARED_FOLDER
from ..server.protocol import HttpProtocol
from .settings import configure

log = logging.getLogger("thinkgate")
_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class AppFactory:
    """A picklable maker of the app, so that each worker builds its own from the configuration that was verified."""

    config: Config
    log_level: str

    def __call__(self) -> FastAPI:
        _start_logging(self.log_level)
        return _tuned_app(Gateway(self.config))


def run(arguments: Namespace) -> int:
    if arguments.log_level not in _LEVELS:
        raise SetupError(f"--log-level must be one of {', '.join(_LEVELS)}")
    if arguments.workers < 1:
        raise SetupError("--workers must be at least 1")
    _start_logging(arguments.log_level)
    _raise_file_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that a local engine is stopped too
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(arguments.host, arguments.port))
        local = stack.enter_context(local_engine(arguments.local, arguments.template)) if arguments.local else None
        config = configure(arguments, local)
        if arguments.workers == 1:
            asyncio.run(_serve_here(config, listener))
        else:
            asyncio.run(_verify_for_workers(config, listener))
            os.environ[SHARED_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory(prefix="thinkgate-metrics-"))
            factory = AppFactory(config, arguments.log_level)
            Multiprocess(_server_config(factory, config, arguments.workers), sockets=[listener]).run()
    return 0


async def _serve_here(config: Config, listener: socket.socket) -> None:
    """Serves with the gateway that was verified, so that its first request finds the engines already known."""
    gateway = Gateway(config)
    try:
        await _open(gateway, listener)
    except BaseException:
        await gateway.close()
        raise
    await uvicorn.Server(_server_config(lambda: _tuned_app(gateway), config, 1)).serve([listener])


async def _verify_for_workers(config: Config, listener: socket.socket) -> None:
    gateway = Gateway(config)
    try:
        await _open(gateway, listener)
    finally:
        await gateway.close()


async def _open(gateway: Gateway, listener: socket.socket) -> None:
    await gateway.verify()
    listener.listen()  # a request that is pasted at once then waits its turn
    host, port = listener.getsockname()[:2]
    greet(host, port, gateway.config, list(gateway.models.known()))


def _tuned_app(gateway: Gateway) -> FastAPI:
    sys.setswitchinterval(0.0005)  # or a thread that renders a long prompt keeps the loop waiting 5 ms at a time
    app = create_app(gateway)
    gc.freeze()  # what exists now lives for good, and need not be scanned by every collection
    return app


def _server_config(factory: Callable[[], FastAPI], config: Config, workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=workers,
        loop="asyncio",  # uvloop accepts one connection per turn, which starves new clients under load
        http=HttpProtocol,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than a load balancer's, so that it is the one to close
        timeout_graceful_shutdown=config.shutdown_grace,  # type: ignore[arg-type]
    )


def _start_logging(level: str) -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    log.setLevel(level.upper())
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)


def _raise_file_limit() -> None:
    """Lifts the limit on open files. Each stream takes two sockets, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if hard > 0 else 10240), hard))


def _bind(host: str, port: int) -> socket.socket:
    """The listening socket. It is made first, so that a port in use is reported before a model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SetupError(f"cannot listen on {host}:{port}: {error}; choose another with --host or --port") from None
    return listener


def greet(host: str, port: int, config: Config, names: list[str]) -> None:
    address = ipaddress.ip_address(host)
    if not (address.is_loopback or config.api_keys):
        log.warning(
            "warning: listening on %s with no API key, so anyone who can reach it can use it; set --api-key", host
        )
    shown = "127.0.0.1" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    url = f"http://{shown}:{port}"
    body = json.dumps(
        {"model": next(iter(names), "default"), "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    )
    key = ' -H "authorization: Bearer $KEY"' if config.api_keys else ""
    inspector = f", and the inspector is at {url}/" if config.inspector else ""
    curl = f"curl -N {url}/v1/chat/completions{key} -H 'content-type: application/json'"
    log.info(
        "thinkgate is ready. The base URL is %s/v1%s\n\n  %s \\\n    -d %s\n", url, inspector, curl, shlex.quote(body)
    )
