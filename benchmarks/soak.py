"""`python -m benchmarks.soak [SECONDS]`: mixed traffic, clients that leave and an engine that is killed.

It fails if memory grows, a connection is left over, the gateway logs a traceback, or a cut reply looks complete.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import httpx

from . import agent, rig
from .engine import COUNTED, LOADS

CLIENTS = 40
_COMPLETE = ('"finish_reason":"tool_calls"', '"status":"completed","output"', '"stop_reason":"tool_use"')
_REQUIRED = {"chat": "required", "responses": "required", "messages": {"type": "any"}}
_STRICT = {"name": "other", "strict": True, "parameters": {"properties": {"day": {"pattern": "^[a-z]+$"}}}}


def request_for(chance):
    load = chance.choice(["paced", "short", "short", "saturated", "slipping"])
    api, fields = chance.choice(["chat", "responses", "messages"]), {"stream": chance.random() < 0.8}
    match chance.randrange(8):
        case 0 if api == "chat":
            fields |= chance.choice([{"n": 2}, {"stop": "never"}])
        case 1 if api != "messages":
            fields |= {"messages": agent.history(api, chance.randrange(60)), "more_tools": agent.TOOLS, "store": False}
        case 2:
            load, fields = "forced", fields | {"tool_choice": _REQUIRED[api], "more_tools": [_STRICT]}
    return load, rig.request(load, api, **fields)


async def one_request(http, chance):
    load, data = request_for(chance)
    head, _, body = data.partition(b"\r\n\r\n")
    leaves = chance.random() < 0.4
    try:
        async with asyncio.timeout(chance.uniform(0, 1) ** 3 * 4 if leaves else 120):
            reply = await http.post(head.split()[1].decode(), content=body)
    except TimeoutError:
        return "left" if leaves else "WRONG"
    if reply.status_code != 200:
        return str(reply.status_code) if "The engine" in reply.text else "WRONG"
    if '"error":{' in reply.text:
        return "error event" if "The engine" in reply.text else "WRONG"  # only its death may fail a reply
    is_whole = reply.text.count(COUNTED) >= LOADS[load].tokens and any(mark in reply.text for mark in _COMPLETE)
    return "complete" if is_whole else "WRONG"


async def client(http, seed, until, outcomes):
    chance = random.Random(seed)
    while time.monotonic() < until:
        outcomes[await one_request(http, chance)] += 1
        await asyncio.sleep(chance.uniform(0, 0.5))


async def restart_engine(port, until, outcomes):
    chance = random.Random(0)
    while time.monotonic() < until:
        with rig.engine(port):
            await asyncio.sleep(min(chance.uniform(10, 30), until - time.monotonic() + 6))
        outcomes["engine kills"] += 1
        await asyncio.sleep(chance.uniform(0, 2))


async def soak(gateway, port, seconds):
    until, outcomes, memory = time.monotonic() + seconds, Counter(), []
    options = {"limits": httpx.Limits(max_connections=None), "timeout": None, "trust_env": False}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{gateway.port}", **options) as http:
        running = asyncio.gather(
            restart_engine(port, until, outcomes), *(client(http, n, until, outcomes) for n in range(CLIENTS))
        )
        while not (await asyncio.wait([running], timeout=1))[0]:
            memory.append(gateway.resident_kb() / 1024)
        running.result()
        metrics = (await http.get("/metrics")).text.splitlines()
    await asyncio.sleep(3)
    fifths = [round(median(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]), 1) for n in range(5)]
    open_streams = sum(float(line.split()[-1]) for line in metrics if line.startswith("thinkgate_open_streams"))
    connections = [connection for connection in gateway.process.net_connections() if connection.status != "LISTEN"]
    print(
        f"{dict(outcomes)}\nMB in each fifth of the run: {fifths}\n"
        f"left open: {len(connections)} connections, {open_streams:.0f} streams"
    )
    return (
        outcomes["complete"] and not (outcomes["WRONG"] or connections or open_streams) and fifths[4] < fifths[1] * 1.05
    )


def main():
    port = rig.free_port()
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        with rig.thinkgate(port, f"{folder}/responses.db", stderr=stderr) as gateway:
            passed = asyncio.run(soak(gateway, port, float(sys.argv[1]) if sys.argv[1:] else 600))
        tracebacks = log.read_text().split("Traceback")[1:]
    print(f"{len(tracebacks)} tracebacks", *(text[:3000] for text in tracebacks[:3]))
    sys.exit(not passed or bool(tracebacks))


if __name__ == "__main__":
    main()
