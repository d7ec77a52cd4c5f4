"""Starts a real engine as a child process on loopback, and stops it again.

Every user of the machine can reach loopback, and so can every page in a browser. So the engine gets a random key,
which only the gateway knows. It is passed in the environment, since other users can see a command line.
"""

import importlib.util
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx

from ..core.errors import SetupError
from . import keyed_transformers

log = logging.getLogger("thinkgate")
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_OTHER_COPIES = ["onnx/*", "original/*", "consolidated*"]
_FLOAT32_NEEDS = 2.4  # times the size of 16-bit weights: twice for the weights, and some room to work
_HAS_ACCELERATOR = "import sys, torch; sys.exit(not torch.accelerator.is_available())"
_STOP_WAIT = 10
_NOT_A_NAME = re.compile(r"[-_.]?(mmproj|(ud-)?(i?q\d\w*|b?f(16|32))\b|\d{5}-of-\d{5})")  # in a GGUF file's name


@contextmanager
def local_engine(model: str, template: str | None) -> Iterator[dict[str, str | None]]:
    """Runs the model's engine, and gives the settings that point a gateway at it."""
    port = _free_port()
    key = secrets.token_hex(32)
    if model.endswith(".gguf"):
        key_variable = "LLAMA_API_KEY"
        command, settings = _llama_server(Path(model).expanduser()), {"engine": "llamacpp", "template": template}
    else:
        key_variable = keyed_transformers.KEY_VARIABLE
        command, folder = _transformers_serve(model)
        settings = {"engine": "transformers", "template": template or str(folder)}
    log.info("Loading %s ...", model)
    # In a session of its own, Ctrl-C reaches only the gateway, which lets its streams finish first.
    child = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env=os.environ | {key_variable: key},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # its access log; progress and errors go to stderr
        stderr=None if sys.stderr.isatty() else subprocess.PIPE,
        start_new_session=True,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    )
    if child.stderr:
        threading.Thread(target=_log_lines, args=(child.stderr,), daemon=True).start()
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_ready(child, url, key)
        yield settings | {"upstream": url, "upstream_key": key}
    finally:
        _stop(child)


def _log_lines(output: IO[bytes]) -> None:
    """Makes the engine's output a part of the gateway's log, so that every line of that is JSON."""
    for line in filter(bytes.strip, output):
        log.warning("engine: %s", line.decode(errors="replace").rstrip())


def _llama_server(file: Path) -> list[str]:
    if not file.is_file():
        raise SetupError(f"{file} does not exist")
    if not (program := shutil.which("llama-server")):
        raise SetupError("a .gguf file needs llama-server on the PATH; install llama.cpp")
    projector = _projector_of(file)
    return [program, "--model", str(file), "--alias", file.stem, *(["--mmproj", str(projector)] if projector else [])]


def _projector_of(model: Path) -> Path | None:
    """The file that lets a model see. Its name has "mmproj", and either the model's own name or none."""

    def family(file: Path) -> str:
        return _NOT_A_NAME.sub("", file.stem.lower()).strip("-_.")

    files = sorted(model.parent.glob("*.gguf"))
    is_alone = {family(file) for file in files if "mmproj" not in file.name.lower()} == {family(model)}
    fitting = (family(model), *(("", "model") if is_alone else ()))
    return next((file for file in files if "mmproj" in file.name.lower() and family(file) in fitting), None)


def _transformers_serve(model: str) -> tuple[list[str], Path]:
    if not all(importlib.util.find_spec(name) for name in ("transformers", "torch", "psutil")):
        raise SetupError('--local needs the local extra: pip install ".[local]" in the checkout, or use `make run`')
    folder = Path(model).expanduser()
    name = str(folder) if folder.is_dir() else model
    folder = folder if folder.is_dir() else _download(model)
    command = [sys.executable, "-m", keyed_transformers.__name__, "serve", name, "--log-level", "warning"]
    if subprocess.run([sys.executable, "-c", _HAS_ACCELERATOR], check=False).returncode:
        # Most CPUs have no fast 16-bit arithmetic, so float32 reads a prompt several times sooner.
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        command += ["--device", "cpu", "--dtype", "float32" if weights * _FLOAT32_NEEDS < _free_memory() else "auto"]
    return command, folder


def _download(model: str) -> Path:
    from ..sources.hub import HubRepository

    log.info("Fetching %s from Hugging Face, unless it is cached ...", model)
    return HubRepository(model).folder(_MODEL_FILES, _OTHER_COPIES)


def _free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _end_with_parent() -> None:
    """Has Linux end this child when the gateway ends, even if the gateway is killed outright."""
    import ctypes

    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)


def _wait_until_ready(child: subprocess.Popen[bytes], url: str, key: str) -> None:
    headers = {"authorization": f"Bearer {key}"}
    started = reported = time.monotonic()
    while child.poll() is None:
        with suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", headers=headers, trust_env=False).status_code == 200:
                return
        if time.monotonic() - reported > 10:
            reported = time.monotonic()
            log.info("Still loading, after %d s ...", reported - started)
        time.sleep(0.25)
    raise SetupError(f"the engine exited with status {child.returncode} before it was ready; its output is above")


def _stop(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_WAIT)
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # whatever is left of it, its own children included
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
