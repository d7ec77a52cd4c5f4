"""Starts a real engine as a child process on loopback, for `--local`, and stops it again.

A GGUF file is served by llama-server, and any other model by `transformers serve`. The engine does not outlive the
gateway.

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
_OTHER_COPIES = ["onnx/*", "original/*", "consolidated*"]  # of the same weights
_FLOAT32_NEEDS = 2.4  # times the size of 16-bit weights: twice for the weights, and some room to work
_EXIT_0_WITH_ACCELERATOR = "import sys, torch; sys.exit(not torch.accelerator.is_available())"
# What a GGUF file's name has beside its model's: "mmproj", a quantization, or the number of a part.
_NOT_THE_MODELS_NAME = re.compile(r"[-_.]?(mmproj|(ud-)?(i?q\d\w*|b?f(16|32))\b|\d{5}-of-\d{5})")
_PR_SET_PDEATHSIG = 1

# Seconds
_POLL_INTERVAL = 0.25
_REPORT_INTERVAL = 10
_STOP_WAIT = 10


@contextmanager
def local_engine(model: str, template: str | None) -> Iterator[dict[str, str | None]]:
    """Runs the model's engine, and gives the settings that point a gateway at it."""
    naming = {}
    if model.endswith(".gguf"):
        kind = "llamacpp"
        key_variable = "LLAMA_API_KEY"
        command = _llama_server_command(Path(model).expanduser())
    else:
        kind = "transformers"
        key_variable = keyed_transformers.KEY_VARIABLE
        command, folder = _transformers_command(model)
        template = template or str(folder)
        if not Path(model).expanduser().is_dir():  # Clients know it by its id, and the engine by its folder.
            naming = {"model_name": model, "upstream_model": str(folder)}

    port = _free_port()
    key = secrets.token_hex(32)
    log.info("Loading %s ...", model)
    child = _start([*command, "--host", "127.0.0.1", "--port", str(port)], {key_variable: key})
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_ready(child, url, key)
        yield {"engine": kind, "template": template, "upstream": url, "upstream_key": key, **naming}
    finally:
        _stop(child)


# The command for each engine


def _llama_server_command(file: Path) -> list[str]:
    if not file.is_file():
        raise SetupError(f"{file} does not exist")
    program = shutil.which("llama-server")
    if not program:
        raise SetupError("a .gguf file needs llama-server on the PATH; install llama.cpp")
    command = [program, "--model", str(file), "--alias", file.stem]
    projector = _projector_of(file)
    if projector:
        command += ["--mmproj", str(projector)]
    return command


def _projector_of(model: Path) -> Path | None:
    """The file beside a model that lets it see.

    Its name has "mmproj" and the model's own name. If the folder has no other model, it need not name one.
    """
    files = sorted(model.parent.glob("*.gguf"))
    projectors = [file for file in files if "mmproj" in file.name.lower()]
    models_in_folder = {_model_name(file) for file in files if file not in projectors}
    fitting_names = {_model_name(model)}
    if models_in_folder == fitting_names:
        fitting_names |= {"", "model"}
    for file in projectors:
        if _model_name(file) in fitting_names:
            return file
    return None


def _model_name(file: Path) -> str:
    return _NOT_THE_MODELS_NAME.sub("", file.stem.lower()).strip("-_.")


def _transformers_command(model: str) -> tuple[list[str], Path]:
    """The command, and the folder with the model's files. `model` is a folder or a Hugging Face id."""
    if not all(importlib.util.find_spec(name) for name in ("transformers", "torch", "psutil")):
        raise SetupError('--local needs the local extra: pip install ".[local]" in the checkout, or use `make run`')
    folder = Path(model).expanduser()
    if not folder.is_dir():  # Given an id, transformers would ask the hub again, and by commit.
        folder = _download(model)
    command = [sys.executable, "-m", keyed_transformers.__name__, "serve", str(folder), "--log-level", "warning"]
    if not _has_accelerator():
        command += ["--device", "cpu", "--dtype", _dtype_for_cpu(folder)]
    return command, folder


def _download(model: str) -> Path:
    from ..sources.hub import HubRepository  # imported late, since Hugging Face's client is slow to load

    log.info("Fetching %s from Hugging Face, unless it is cached ...", model)
    return HubRepository(model).folder(_MODEL_FILES, _OTHER_COPIES)


def _has_accelerator() -> bool:
    """Asks in another process, so that the gateway does not load PyTorch."""
    return subprocess.run([sys.executable, "-c", _EXIT_0_WITH_ACCELERATOR], check=False).returncode == 0


def _dtype_for_cpu(folder: Path) -> str:
    """Most CPUs have no fast 16-bit arithmetic, so float32 reads a prompt several times sooner, if it fits."""
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    if weights * _FLOAT32_NEEDS < _free_memory():
        return "float32"
    return "auto"


def _free_memory() -> int:
    import psutil  # a part of the local extra

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        containers_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, containers_limit)
    return free


# The child process


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
        return int(port)


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    stderr = None  # on a terminal, the engine shows its progress and its errors itself
    if not sys.stderr.isatty():
        stderr = subprocess.PIPE
    before_exec = None
    if sys.platform == "linux":
        before_exec = _end_with_parent
    child = subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # its access log
        stderr=stderr,
        start_new_session=True,  # so Ctrl-C reaches only the gateway, which lets its streams finish first
        preexec_fn=before_exec,
    )
    if child.stderr:
        threading.Thread(target=_log_lines, args=(child.stderr,), daemon=True).start()
    return child


def _end_with_parent() -> None:
    """Has Linux end this child when the gateway ends, even if the gateway is killed outright."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _log_lines(output: IO[bytes]) -> None:
    """Makes the engine's output a part of the gateway's log, so that every line of that is JSON."""
    for line in output:
        if line.strip():
            log.warning("engine: %s", line.decode(errors="replace").rstrip())


def _wait_until_ready(child: subprocess.Popen[bytes], url: str, key: str) -> None:
    headers = {"authorization": f"Bearer {key}"}
    started = time.monotonic()
    reported = started
    while child.poll() is None:
        with suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", headers=headers, trust_env=False).status_code == 200:
                return
        if time.monotonic() - reported > _REPORT_INTERVAL:
            reported = time.monotonic()
            log.info("Still loading, after %d s ...", reported - started)
        time.sleep(_POLL_INTERVAL)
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
