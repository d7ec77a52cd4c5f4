"""`python -m benchmarks.memory [NAME ...]`: the gateway's peak memory when it is sent more than `in_flight_mb` holds.

Each kind of request gets a new gateway, under a cap on its address space, and an engine that answers only once all have
been let in or refused. It fails if memory grows by more than docs/limits.md says, or a request fails in any other way.
"""

import asyncio
import base64
import json
import random
import resource
import struct
import sys
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx

from . import rig

MB = 2**20
IN_FLIGHT_MB = 256  # the default
MOST_TIMES = 4  # of `in_flight_mb`
_ADDRESS_SPACE = 4096 * MB
_EXPECTED = {200, 413, 429}
_CHAT = "/v1/chat/completions"
_LINE = "The tide at Oban turns at noon, and the ferry leaves soon after.\n"


def text(size, line=_LINE):
    return line * int(size / len(line.encode()))


def history(last, line=_LINE):
    """450 KB of turns."""
    turns = [{"role": role, "content": text(4500, line)} for role in ("user", "assistant") * 50]
    return [*turns, {"role": "user", "content": last}]


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def after_a_call(arguments):
    call = {"id": "a", "function": {"name": "save", "arguments": json.dumps(arguments)}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Saved."}]
    return {"messages": [{"role": "user", "content": "Save it."}, *turns]}


def with_noise(side):
    """A question about a PNG image that cannot be compressed."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + random.Random(row).randbytes(3 * side) for row in range(side))
    chunks = (
        (b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(rows)),
        (b"IEND", b""),
    )
    data = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)
    return said([{"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}])


# Each kind's route, and a function that makes its body.
KINDS = {
    "histories": (_CHAT, lambda: {"messages": history("Hi")}),
    "histories with a dash": (_CHAT, lambda: {"messages": history("Hi —")}),
    "histories with a dash in each turn": (_CHAT, lambda: {"messages": history("Hi", _LINE * 60 + "—")}),
    "histories with an emoji": (_CHAT, lambda: {"messages": history("Hi 🌊")}),
    "histories with an emoji in each turn": (_CHAT, lambda: {"messages": history("Hi", _LINE * 60 + "🌊")}),
    "histories in Chinese": (_CHAT, lambda: {"messages": history("Hi", "潮水在中午转向。")}),
    "histories on Responses": ("/v1/responses", lambda: {"input": history("Hi 🌊")}),
    "histories on Messages": ("/v1/messages", lambda: {"messages": history("Hi 🌊"), "max_tokens": 9}),
    "eight choices": (_CHAT, lambda: {"messages": history("Hi 🌊"), "n": 8}),
    "60 MB": (_CHAT, lambda: said(text(60 * MB))),
    "60 MB with an emoji": (_CHAT, lambda: said(text(60 * MB) + "🌊")),
    "60 MB of turns with an emoji": (_CHAT, lambda: {"messages": history("Hi") * 135 + history("Hi 🌊")}),
    "30 MB with an emoji": (_CHAT, lambda: said(text(30 * MB) + "🌊")),
    "7 MB with an emoji": (_CHAT, lambda: said(text(7 * MB) + "🌊")),
    "3 MB with an emoji and markers": (_CHAT, lambda: said(text(3 * MB, _LINE * 9 + "<|im_end|>") + "🌊")),
    "many values": (_CHAT, lambda: said("Hi") | {"metadata": {"values": [{}] * 90_000}}),
    "many short turns": (_CHAT, lambda: {"messages": [{"role": "user", "content": "Hi"}] * 10_000}),
    "many values in past arguments": (_CHAT, lambda: after_a_call({"values": [{}] * 90_000})),
    "images": (_CHAT, lambda: with_noise(900)),
    "relayed": ("/v1/completions", lambda: {"prompt": text(MB) + "🌊", "stream": True}),
}


class HoldingEngine:
    """It reads each request, and answers a stream only once `released` is set. It is a vLLM that has no /tokenize."""

    def __init__(self):
        self.released = asyncio.Event()
        self.held = 0

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = await reader.readexactly(int((head.partition(b"content-length:")[2].split() or [0])[0]))
                writer.write(await self._response(head, body))
        writer.close()

    async def _response(self, head, body):
        status, content = 404, b"{}"
        if head.startswith(b"get /v1/models"):
            status, content = 200, b'{"data": [{"id": "m", "owned_by": "vllm"}]}'
        elif b"completions" in head and b'"stream":true' not in body:
            status, content = 200, b'{"choices": [{"message": {"content": "Hi"}}]}'
        elif b"completions" in head:
            if len(body) > 10_000:  # The gateway's own probes are shorter.
                self.held += 1
                await self.released.wait()
            choice = {"text": "Hi", "delta": {"content": "Hi"}, "finish_reason": "stop"}
            frame = {"choices": [choice], "usage": {"prompt_tokens": 99, "completion_tokens": 1}}
            status, content = 200, b"data: %s\n\ndata: [DONE]\n\n" % json.dumps(frame).encode()
        return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(content), content)


def peak_mb(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def flood(gateway, engine, path, body):
    """How each request ended, and by how many megabytes the peak rose."""
    data = json.dumps(body, ensure_ascii=False).encode()
    options = {"limits": httpx.Limits(max_connections=None), "timeout": 300, "trust_env": False}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{gateway.port}", **options) as http:
        (await http.post(_CHAT, json=said("Hi"))).raise_for_status()
        before = peak_mb(gateway)
        requests = [
            asyncio.create_task(http.post(path, content=data)) for _ in range(IN_FLIGHT_MB * MB // len(data) + 2)
        ]
        spent = -1
        while gateway.cpu_seconds() - spent > 0.02:  # until the gateway is idle
            spent = gateway.cpu_seconds()
            await asyncio.sleep(2)
        engine.released.set()
        replies = await asyncio.gather(*requests)
    for reply in [reply for reply in replies if reply.status_code not in _EXPECTED][:1]:
        print(reply.text)
    return Counter(reply.status_code for reply in replies), peak_mb(gateway) - before


async def measure(folder, path, body):
    engine, port = HoldingEngine(), rig.free_port()
    async with await asyncio.start_server(engine.serve, "127.0.0.1", 0, backlog=4096) as server:
        upstream = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        model = {"upstream": upstream, "template": str(rig.TEMPLATE), "image_placeholder": "<image>"}
        config = {"models": {"m": model}, "store": f"{folder}/responses.db"}
        Path(folder, "config.yaml").write_text(json.dumps(config))
        starting = rig.started(
            [sys.executable, "-m", "thinkgate", "serve", "--config", f"{folder}/config.yaml", "--port", port], port
        )
        gateway = await asyncio.to_thread(starting.__enter__)
        try:
            gateway.process.rlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
            return await flood(gateway, engine, path, body)
        finally:
            starting.__exit__(None, None, None)


def main():
    passed = True
    for name in sys.argv[1:] or KINDS:
        path, make_body = KINDS[name]
        with tempfile.TemporaryDirectory() as folder:
            statuses, growth = asyncio.run(measure(folder, path, make_body()))
        times = growth / IN_FLIGHT_MB
        passed &= times <= MOST_TIMES and statuses.keys() <= _EXPECTED
        print(f"{name:<40}{times:4.1f} times in_flight_mb   {dict(statuses)}", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
