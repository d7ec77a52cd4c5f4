"""Starts the servers under test, and drives them with a client that only counts."""

import asyncio
import json
import resource
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from .engine import COUNTED, LOADS, SEEDS

TEMPLATE = Path(__file__).parents[1] / "tests" / "support" / "chatml.jinja"
_SAVE = {"name": "save", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
    access_log off; client_body_buffer_size 1m;
    {temporary}
    upstream engine {{ server 127.0.0.1:{engine}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        location / {{ proxy_pass http://engine; }}
    }}
}}
"""


@dataclass
class Server:
    port: int
    process: psutil.Process

    def cpu_seconds(self):
        """From the scheduler's own count, which is much finer than the clock ticks that psutil reports."""
        return (
            sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{self.process.pid}/task").glob("*/schedstat"))
            / 1e9
        )

    def resident_kb(self):
        return self.process.memory_info().rss / 1024


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(command, port, **options):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with subprocess.Popen([*map(str, command)], **{"stderr": subprocess.DEVNULL} | options) as child:
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                if child.poll() is not None:
                    raise SystemExit(f"{command} exited")
                time.sleep(0.05)
            yield Server(port, psutil.Process(child.pid))
        finally:
            child.kill()


def engine(port):
    return started([sys.executable, "-m", "benchmarks.engine", port], port)


def thinkgate(engine_port, store, **options):
    port = free_port()
    flags = ["--upstream", f"http://127.0.0.1:{engine_port}", "--template", TEMPLATE, "--store", store, "--port", port]
    return started([sys.executable, "-m", "thinkgate", "serve", *flags], port, **options)


def relay(engine_port):
    port = free_port()
    return started([sys.executable, "-m", "benchmarks.relay", port, f"http://127.0.0.1:{engine_port}"], port)


def nginx(engine_port, folder):
    port = free_port()
    temporary = " ".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (config := Path(folder, "nginx.conf")).write_text(
        _NGINX.format(folder=folder, temporary=temporary, engine=engine_port, port=port)
    )
    return started(["nginx", "-c", config], port)


def request(load, api="chat", messages=({"role": "user", "content": "Save it."},), more_tools=(), **fields):
    body = {"model": "m", "stream": True, "seed": SEEDS[load], "enable_thinking": True} | fields
    tools, path = [_SAVE, *more_tools], "chat/completions" if api == "chat" else api
    if api == "chat":
        body |= {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in tools]}
    elif api == "responses":
        body |= {"input": messages, "tools": [{"type": "function", **tool} for tool in tools]}
    else:
        body |= {"messages": messages, "tools": [{"name": t["name"], "input_schema": t["parameters"]} for t in tools]}
    data = json.dumps(body).encode()
    head = f"POST /v1/{path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


async def stream(server, load, data, repeats=1, on_read=lambda: None):
    """Every token must arrive, or the figures would flatter."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    for _ in range(repeats):
        writer.write(data)
        arrived, tail = 0, b""
        while not tail.endswith(b"\r\n0\r\n\r\n"):
            if not (received := await reader.read(2**18)):
                break
            on_read()
            arrived, tail = arrived + received.count(COUNTED.encode()[-1:]), (tail + received[-300:])[-300:]
        if arrived < LOADS[load].tokens:
            raise SystemExit(f"{arrived} of {LOADS[load].tokens} tokens arrived; the reply ended {tail!r}")
    writer.close()
