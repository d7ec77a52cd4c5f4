"""`make bench`: CPU time of thinkgate, of the obvious relay and of nginx, under the same loads. It needs Linux."""

import argparse
import asyncio
import shutil
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from . import agent, parsing, rig
from .engine import LOADS

RUNS = 5
# Each: the load, how many streams at once, and how many requests on each.
SCENES = {
    "Per token, 50 streams at 50/s": ("paced", 50, 1),  # with more, the relay fills a core and is no longer paced
    "Per token, saturated": ("saturated", 4, 1),
    "Per short request": ("short", 8, 40),
    "Per agent's turn": ("agent", 1, 40),
}


async def cost(server, api, load, streams, repeats):
    """CPU microseconds for each token, or for each request where requests are short."""
    turn = {"messages": agent.history(api), "more_tools": agent.TOOLS, "store": False} if load == "agent" else {}
    data, before = rig.request(load, api, **turn), server.cpu_seconds()
    await asyncio.gather(*(rig.stream(server, load, data, repeats) for _ in range(streams)))
    return (
        (server.cpu_seconds() - before)
        * 1e6
        / (streams * repeats * (1 if load in ("short", "agent") else LOADS[load].tokens))
    )


async def kb_per_stream(server, streams=2000):
    before = peak = server.resident_kb()
    running = asyncio.create_task(cost(server, "chat", "idle", streams, 1))
    while not (await asyncio.wait([running], timeout=0.25))[0]:
        peak = max(peak, server.resident_kb())
    running.result()
    return (peak - before) / streams


async def longest_pause(server, conversation):
    """Of a stream that gets a token every 5 ms, while another client sends the conversation."""
    times, large = [], conversation and rig.request("short", messages=conversation)
    ticking = asyncio.create_task(
        rig.stream(server, "ticker", rig.request("ticker"), on_read=lambda: times.append(time.monotonic()))
    )
    await asyncio.sleep(0.5)
    if large:
        await rig.stream(server, "short", large)
    await ticking
    return max(later - earlier for earlier, later in pairwise(times)) * 1000


async def measure(contenders):
    gateway = contenders["thinkgate, Chat"][0]
    for server, api in contenders.values():
        await cost(server, api, "short", 8, 5)
    print(f"Memory for each of 2,000 open streams: {await kb_per_stream(gateway):.0f} KB")
    figures = {}
    for scene, load in SCENES.items():
        runs = [{name: await cost(*contender, *load) for name, contender in contenders.items()} for _ in range(RUNS)]
        figures[scene] = {name: median(run[name] for run in runs) for name in contenders}
        for name, figure in figures[scene].items():
            print(f"{scene:32}{name:22}{figure:8.1f} µs {figure / figures[scene]['obvious relay']:6.3f} of the relay")
    growth = [
        await cost(gateway, "chat", "1 MB", 1, 1) / await cost(gateway, "chat", "100 KB", 1, 3) for _ in range(RUNS)
    ]
    print(f"Cost per token of a 1 MB argument, over that of a 100 KB one: {median(growth):.2f}")
    conversation = [{"role": ("user", "assistant")[at % 2], "content": "word " * 400} for at in range(2001)]
    for label, messages in (("alone", None), ("beside a 4 MB conversation", conversation)):
        pauses = [await longest_pause(gateway, messages) for _ in range(RUNS)]
        print(f"Longest pause in a stream {label}: {median(pauses):.0f} ms")
    return figures


def plot(figures, path):
    from matplotlib.figure import Figure

    picture = Figure(figsize=(13, 2.4), layout="constrained")
    for axes, (scene, costs) in zip(picture.subplots(1, len(figures), sharey=True), figures.items(), strict=True):
        colours = ["#1f5fd1" if name.startswith("thinkgate") else "#9aa3b1" for name in costs]
        axes.bar_label(
            axes.barh(list(costs), list(costs.values()), color=colours),
            fmt="%.1f" if "token" in scene else "%.0f",
            padding=3,
        )
        axes.set(title=scene, xlabel="CPU µs (less is better)", xlim=(0, max(costs.values()) * 1.2))
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=110)


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--plot", metavar="FILE", help="also draw the figures")
    arguments = cli.parse_args()
    for name in parsing.FORMATS:
        print(f"The parser alone, {name}: {parsing.microseconds_per_delta(name):.2f} µs for a 4-character delta")
    with ExitStack() as stack:
        folder, port = stack.enter_context(tempfile.TemporaryDirectory()), rig.free_port()
        stack.enter_context(rig.engine(port))
        gateway = stack.enter_context(rig.thinkgate(port, f"{folder}/responses.db"))
        contenders = {
            "obvious relay": (stack.enter_context(rig.relay(port)), "chat"),
            "thinkgate, Responses": (gateway, "responses"),
            "thinkgate, Chat": (gateway, "chat"),
        }
        if shutil.which("nginx"):
            contenders["nginx"] = (stack.enter_context(rig.nginx(port, folder)), "chat")
        else:
            print("nginx is not on the PATH, so the floor is left out")
        figures = asyncio.run(measure(contenders))
    if arguments.plot:
        plot(figures, arguments.plot)


if __name__ == "__main__":
    main()
