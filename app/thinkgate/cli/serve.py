"""`thinkgate serve`: takes the gateway from its flags to a server that is listening, in one process or several.

Start-up goes from what fails quickly to what takes long: the port is bound, the configuration is read, a local engine
is started, and the models are verified. Only then does the socket listen. With one worker, this process serves. With
more, it becomes their parent, which shares its socket with them and serves nothing itself.
"""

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
from argparse import Namespace
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from ..config.schema import Config
from ..core.errors import SetupError
from ..engines.local import local_engine
from ..server.gateway import Gateway
from ..server.listener import BACKLOG, HttpServer, run_loop
from .logs import start_logging
from .reloading import Reloadable, Reloader, on_signal
from .settings import NO_ENGINE, configure
from .workers import Setup, Workers, follow

log = logging.getLogger("thinkgate")
_LEVELS = ("debug", "info", "warning", "error")
_OPEN_FILES = 10240  # the limit to ask for where the system sets no hard one
_SWITCH_SECONDS = 0.0005
_OBJECTS_PER_COLLECTION = 10_000

_Reloading = Callable[[Reloadable], Coroutine[Any, Any, None]]  # It answers each SIGHUP, until it is cancelled.


def run(arguments: Namespace) -> int:
    if arguments.log_level not in _LEVELS:
        raise SetupError(f"--log-level must be one of {', '.join(_LEVELS)}")
    if arguments.workers < 1:
        raise SetupError("--workers must be at least 1")
    log.setLevel(arguments.log_level.upper())
    _raise_file_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # An orderly exit stops a local engine too.
    reloader = Reloader()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(arguments.host, arguments.port))
        host = listener.getsockname()[0]
        local = None
        if arguments.local:
            _read_config(arguments, host, {"upstream": NO_ENGINE})  # A mistake is reported before the model is fetched.
            local = stack.enter_context(local_engine(arguments.local, arguments.template))
        read = partial(_read_config, arguments, host, local)
        config = read()
        reload_with = partial(reloader.run, config, read)
        if arguments.workers == 1:
            run_loop(_serve_here(Gateway(config), listener, reload_with))
        else:
            gateway = Gateway(config)
            workers = Workers(partial(_run_worker, listener, log.level), _setup_of(gateway), arguments.workers)
            stack.callback(workers.stop)
            stack.callback(listener.close)  # This comes first, so that nobody can connect while the workers finish.
            asyncio.run(_run_parent(workers, gateway, listener, reload_with))
    return 0


def _read_config(arguments: Namespace, host: str, local: Mapping[str, str | None] | None) -> Config:
    """The configuration, unless it would let in clients whom the operator may not have meant."""
    config = configure(arguments, local)
    if config.api_keys and config.no_auth:
        raise SetupError("--no-auth (no_auth) lets in anyone, so it does not go with an API key; remove one of them")
    is_local = ipaddress.ip_address(host).is_loopback
    if not (config.api_keys or config.no_auth or is_local):
        raise SetupError(
            f"listening on {host} needs an API key: set THINKGATE_API_KEY or --api-key, or pass --no-auth to let in "
            "anyone who can reach it"
        )
    return config


async def _serve_here(gateway: Gateway, listener: socket.socket, reload_with: _Reloading) -> None:
    """Serves with the gateway that was verified, so that its first request finds the engines already known."""
    await _verify_and_listen(gateway, listener)
    await _serve(gateway, listener, reload_with(gateway))


def _setup_of(gateway: Gateway) -> Setup:
    return Setup(gateway.config, gateway.models.templates)


class _Parent:
    """Passes each reload on to the workers. Its own gateway serves nothing, and only verifies the models for them."""

    def __init__(self, gateway: Gateway, workers: Workers) -> None:
        self._gateway = gateway
        self._workers = workers

    def take_keys(self, config: Config) -> None:
        self._gateway.take_keys(config)
        self._workers.hand_out(_setup_of(self._gateway), with_models=False)

    async def take_models(self, config: Config) -> None:
        await self._gateway.take_models(config)
        self._workers.hand_out(_setup_of(self._gateway), with_models=True)


async def _run_parent(workers: Workers, gateway: Gateway, listener: socket.socket, reload_with: _Reloading) -> None:
    """Keeps the workers running, and passes reloads on to them, until SIGTERM."""
    await _verify_and_listen(gateway, listener)
    stopping = asyncio.Event()
    on_signal(signal.SIGTERM, stopping.set)
    reloading = asyncio.create_task(reload_with(_Parent(gateway, workers)))
    try:
        await workers.keep_running(until=stopping)
    finally:
        reloading.cancel()
        await gateway.close()


async def _verify_and_listen(gateway: Gateway, listener: socket.socket) -> None:
    try:
        await gateway.verify()
    except BaseException:
        await gateway.close()
        raise
    listener.listen(BACKLOG)  # If the greeting's request is sent at once, it waits its turn.
    host, port = listener.getsockname()[:2]
    _greet(host, port, gateway.config, list(gateway.models.known()))


def _run_worker(listener: socket.socket, log_level: int, setup: Setup, to_parent: socket.socket) -> None:
    """All that a worker process does. It builds its own gateway, from the setup that was verified."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The parent answers it.
    start_logging(as_json=not sys.stderr.isatty())
    log.setLevel(log_level)
    try:
        gateway = Gateway(setup.config, setup.templates)
        run_loop(_serve(gateway, listener, follow(to_parent, gateway)))
    except KeyboardInterrupt:
        pass
    except SetupError as error:
        log.error("A worker cannot start: %s", error)
        sys.exit(1)
    except Exception:
        log.exception("A worker failed")
        sys.exit(1)


async def _serve(gateway: Gateway, listener: socket.socket, reloading: Coroutine[Any, Any, None]) -> None:
    # By default, a thread that renders a long prompt keeps the event loop waiting 5 ms at a time.
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = HttpServer(gateway, listener)
    task = asyncio.create_task(reloading)
    # What exists now lives for good, so no collection need scan it. And collections can be rare: a long conversation
    # makes thousands of objects, but nearly all of them free themselves.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        await server.serve()
    finally:
        task.cancel()


def _raise_file_limit() -> None:
    """Lifts the limit on open files. Each stream takes two sockets, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES
        if hard > 0:
            wanted = hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _bind(host: str, port: int) -> socket.socket:
    """The listening socket. It is made first, so that a port in use is reported before a model is loaded."""
    family = socket.AF_INET
    if ":" in host:
        family = socket.AF_INET6
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SetupError(f"cannot listen on {host}:{port}: {error}; choose another with --host or --port") from None
    return listener


def _greet(host: str, port: int, config: Config, names: list[str]) -> None:
    """Logs where the gateway is, with a request to try."""
    if config.no_auth:
        log.warning("warning: listening on %s with no API key, so anyone who can reach it can use it", host)
    url = _url_of(host, port)
    where = f"The base URL is {url}/v1"
    if config.inspector:
        where += f", and the inspector is at {url}/"

    curl = f"curl -N {url}/v1/chat/completions"
    if config.api_keys:
        curl += ' -H "authorization: Bearer $KEY"'
    curl += " -H 'content-type: application/json'"
    model = next(iter(names), "default")
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hi"}], "stream": True})
    log.info("thinkgate is ready. %s\n\n  %s \\\n    -d %s\n", where, curl, shlex.quote(body))


def _url_of(host: str, port: int) -> str:
    """A URL at which this machine reaches the gateway."""
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        return f"http://127.0.0.1:{port}"
    if address.version == 6:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"
