"""Does ten times the turns cost ten times the CPU? Each template in a folder renders long conversations of each shape.

    python -m benchmarks.turns FOLDER [--turns 100]

A figure is the CPU time of a whole prompt for ten times that many turns, over the time for that many. Nothing is kept
from one rendering to the next, so it holds for a conversation's first request as well.
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

from thinkgate.config.schema import ModelConfig
from thinkgate.core.errors import ApiError
from thinkgate.core.prompt import TemplateSource
from thinkgate.core.request import Request, TextPart, Tool, Turn
from thinkgate.templates.profile import build_profile
from thinkgate.templates.rendering import render
from thinkgate_parsers import ToolCall

_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOLS = (Tool({"name": "read", "description": "Reads a file.", "parameters": _PARAMETERS}),)


def said(role, text, **fields):
    return Turn(role, (TextPart(text),), **fields)


def step(at, calls=1, text="", reasoning=""):
    """A reply with calls, and their results."""
    made = tuple(ToolCall(f"call_{at}_{n}", "read", json.dumps({"path": f"src/{at}.py"})) for n in range(calls))
    results = [said("tool", "x = 1\n" * 100, call_id=call.id) for call in made]
    return [said("assistant", text, reasoning=reasoning, calls=made), *results]


def exchange(at, reasoning=""):
    return [said("assistant", "Done.", reasoning=reasoning), said("user", f"Task {at}")]


SHAPES = {
    "tasks": lambda at: exchange(at) * (at % 10 == 9) + step(at),
    "loop": step,
    "chat": lambda at: exchange(at, reasoning="It is easy."),
    "parallel": lambda at: step(at, calls=3),
    "thought": lambda at: step(at, reasoning="It may be there."),
    "text": lambda at: step(at, text="Let me look."),
}


def conversation(shape, count):
    turns = [said("system", "Be exact."), said("user", "Find the fault.")]
    for at in range(count):
        turns += shape(at)
    return Request("m", turns, _TOOLS)


def seconds(profile, request, repeats):
    start = time.process_time()
    for _ in range(repeats):
        render(profile, request)
    return (time.process_time() - start) / repeats


def ratio(profile, shape, count):
    """The two lengths are timed in turn and for about as long, so that other work on the machine slows both alike."""
    short, long = conversation(shape, count), conversation(shape, 10 * count)
    return statistics.median(seconds(profile, long, 1) / seconds(profile, short, 10) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turns", type=int, default=100)
    options = parser.parse_args()
    print(f"{'':56}" + "".join(f"{name:>9}" for name in SHAPES))
    worst = []
    for path in sorted(options.folder.glob("*.jinja")):
        source = TemplateSource(path.name, path.read_text(encoding="utf-8"))
        profile = build_profile(source, ModelConfig(upstream="http://127.0.0.1:1"))
        gc.freeze()  # as the gateway does once it has started, or each full collection would visit every profile
        try:
            ratios = [ratio(profile, shape, options.turns) for shape in SHAPES.values()]
        except ApiError as refusal:
            print(f"{path.stem:56}{refusal}")
            continue
        print(f"{path.stem:56}" + "".join(f"{each:9.1f}" for each in ratios), flush=True)
        worst.append(max(ratios))
    print(
        f"Of each template's worst shape, the median is {statistics.median(worst):.1f}, and the most {max(worst):.1f}."
    )


if __name__ == "__main__":
    main()
