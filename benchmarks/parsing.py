"""The parser alone: microseconds for a 4-character delta of a call that writes a source file."""

import json
import time
from pathlib import Path

from thinkgate_parsers import Parser, fold
from thinkgate_parsers._format.description import find_format
from thinkgate_parsers._format.writer import write_calls

FORMATS = ("hermes", "qwen-xml", "glm", "deepseek-v32", "gemma4", "harmony")
_TOOLS = [{"name": "save", "parameters": {"properties": {"text": {"type": "string"}}}}]
_SOURCE = Path(json.decoder.__file__).read_text() * 8  # about 100 KB, with real quotes, newlines and brackets


def microseconds_per_delta(name):
    text = write_calls(find_format(name), [("save", {"text": _SOURCE})])
    deltas, times = [text[at : at + 4] for at in range(0, len(text), 4)], []
    for _ in range(5):
        parser, events = Parser(name, tools=_TOOLS), []
        start = time.process_time()
        for delta in deltas:
            events += parser.feed(delta)
        times.append(time.process_time() - start)
        if json.loads(fold(events + parser.finish()).calls[0].arguments) != {"text": _SOURCE}:
            raise SystemExit(f"{name} misread the call")
    return sorted(times)[2] / len(deltas) * 1e6
