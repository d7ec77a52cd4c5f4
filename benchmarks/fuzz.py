"""`python -m benchmarks.fuzz -max_total_time=600 -timeout=10`: atheris on all that reads a model's or a client's text.

Besides crashes and hangs, it looks for a result that depends on the split, a finished call that is not JSON, a grammar
that is not well formed, and a body that gets anything but a reply or a 4xx.
"""

import json
import sys

import atheris

with atheris.instrument_imports(include=["thinkgate_parsers", "thinkgate"]):
    from thinkgate.engines.event_stream import FrameReader
    from thinkgate.engines.frames import CompletionsDecoder
    from thinkgate_parsers import CallStart, fold
    from thinkgate_parsers._events import merged
    from thinkgate_parsers._format.description import builtin_formats
    from thinkgate_parsers._format.writer import write_calls
    from thinkgate_parsers._read.parser import SteerableParser

    from .fuzz_requests import fuzz_dialects, fuzz_grammars

TOOLS = [{"name": "f", "parameters": {"properties": {"s": {"type": ["string", "null"]}, "n": {"type": "integer"}}}}]
ARGUMENTS = {"s": 'a"\\\né', "n": 2, "o": {"k": [1.5, None, True]}}
SLIPS = [*"{}[](),'\\\n", "```\n", "</other>", "<function=f>", "f("]
FORMATS = [
    (format, [*format.markers(), *format.end, *SLIPS], write_calls(format, [("f", ARGUMENTS)] * 2))
    for format in builtin_formats().values()
]
STREAM = 'data: {"choices": [{"text": "é", "finish_reason": null}], "usage": {"prompt_tokens": 1}}\n\n: x\r\n'
STREAM_WORDS = ['data: {"error": {"code": "400", "message": "x"}}\n', "data: [DONE]\n", "error: ", "data:", "\n"]


def mixture(source, words, sample):
    """Random bytes alone would seldom get past an opener."""
    parts = []
    while source.remaining_bytes() and len(parts) < 24:
        kind, start = source.ConsumeIntInRange(0, 3), source.ConsumeIntInRange(0, len(sample))
        choices = (sample[:start], sample[start:], words[start % len(words)])
        parts.append(choices[kind] if kind < 3 else source.ConsumeUnicodeNoSurrogates(start % 8))
    return "".join(parts)


def pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def fuzz_parser(source):
    format, words, sample = source.PickValueInList(FORMATS)
    cut, whole, opened, size = (
        source.ConsumeBool(),
        source.ConsumeBool(),
        source.ConsumeBool(),
        source.ConsumeIntInRange(1, 9),
    )
    recover = source.ConsumeIntInRange(0, 3) > 0
    text, results = mixture(source, words, sample), []
    for deltas in ([text], pieces(text, size)):
        parser = SteerableParser(
            format,
            prompt=format.reasoning.open[0] if opened and format.reasoning else "",
            tools=TOOLS,
            whole_calls=whole,
            recover=recover,
        )
        events = merged([event for delta in deltas for event in parser.feed(delta)] + parser.finish(cut=cut))
        results.append([event.name if isinstance(event, CallStart) else event for event in events + parser.recoveries])
    assert results[0] == results[1], (text, results)
    assert all(isinstance(json.loads(call.arguments.encode()), dict) for call in fold(events).calls), text


def fuzz_frames(source):
    size, junk = source.ConsumeIntInRange(1, 9), source.ConsumeBytes(source.ConsumeIntInRange(0, 8))
    data, results = mixture(source, STREAM_WORDS, STREAM).encode().replace("é".encode(), junk), []
    for reads in ([data], pieces(data, size)):
        reader = FrameReader(CompletionsDecoder(logprobs=True).decode, 400)
        frames = [frame for read in reads for frame in reader.feed(read)]
        results.append((frames, reader.error and vars(reader.error), reader.done))
    assert results[0] == results[1], (data, results)


def fuzz(data):
    source = atheris.FuzzedDataProvider(data)
    source.PickValueInList([fuzz_parser, fuzz_parser, fuzz_frames, fuzz_grammars, fuzz_dialects])(source)


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz)
    atheris.Fuzz()
