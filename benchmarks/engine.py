"""An engine that costs almost nothing: it replays prepared bytes. A request's `seed` picks one of the loads."""

import asyncio
import json
import sys
import time
from dataclasses import dataclass
from functools import cache

COUNTED = "¤"  # each token holds one, so that a client can count what arrived without parsing it
_WORDS = [f" to{COUNTED}", f"the{COUNTED}", f";\n {COUNTED}", f"x=1{COUNTED}"]
_INTO_CALL = '</think>\n\n<tool_call>\n{"name": "save", "arguments": {"text": "'


@dataclass(frozen=True)
class Load:
    tokens: int  # half are reasoning, and half one string argument
    per_write: int = 1
    tick: float = 0  # seconds between writes
    ending: str = '"}}\n</tool_call>'


LOADS = {
    "paced": Load(200, tick=0.02),
    "saturated": Load(8000, per_write=32),
    "short": Load(4),
    "100 KB": Load(50_000, per_write=32),
    "1 MB": Load(500_000, per_write=32),
    "agent": Load(4),
    "slipping": Load(4, ending='",}}\n</toolcall>'),
    "forced": Load(4),  # for a request that requires a call
    "idle": Load(4, tick=2),
    "ticker": Load(1000, tick=0.005),
}
SEEDS = {name: seed for seed, name in enumerate(LOADS)}


def _chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@cache
def _frame(text, finish=None):
    document = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1, "model": "m"}
    document["choices"] = [{"index": 0, "text": text, "logprobs": None, "finish_reason": finish}]
    return _chunk(b"data: %s\n\n" % json.dumps(document, ensure_ascii=False).encode())


@cache
def _writes(load, opened=False):
    """With `opened`, the prompt has the reasoning and the call's opener already."""
    thought = [_WORDS[at % 4] for at in range(load.tokens // 2)]
    texts = [*thought, _INTO_CALL, *(word.replace("\n", "\\n") for word in thought), load.ending]
    if opened:
        texts = [_INTO_CALL.partition("<tool_call>\n")[2], *texts[len(thought) + 1 :]]
    frames = [*map(_frame, texts), _frame("", "stop") + _chunk(b"data: [DONE]\n\n") + _chunk(b"")]
    return [b"".join(frames[at : at + load.per_write]) for at in range(0, len(frames), load.per_write)]


async def _serve(reader, writer):
    listing = json.dumps({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 10**7}]}).encode()
    try:
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if head.startswith(b"get"):
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(listing), listing))
                continue
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            fields = json.loads(body)
            load = list(LOADS.values())[fields["seed"]]
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
            for data in _writes(load, "structured_outputs" in fields):
                # All streams move on the same beat, as they do in an engine that batches.
                await asyncio.sleep(load.tick and load.tick - time.monotonic() % load.tick)
                writer.write(data)
                await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def _main(port):
    async with await asyncio.start_server(_serve, "127.0.0.1", port, backlog=4096, limit=2**22) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))
