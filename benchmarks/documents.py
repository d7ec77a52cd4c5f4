"""Does the parser harm real text? Documents about chat formats are given to it as answers and as arguments.

    python -m benchmarks.documents [FOLDER ...]

The documents are the installed packages' own files, and those of any folders that are named. Each text that holds a
marker is used: the whole file if it is short enough, and each of its paragraphs that holds one.
"""

import argparse
import json
import re
import sysconfig
from collections import Counter
from pathlib import Path

from thinkgate_parsers import parse
from thinkgate_parsers._format.description import find_format
from thinkgate_parsers._format.writer import write_calls
from thinkgate_parsers._read.state import is_tag

FORMATS = (
    *("hermes", "qwen-xml", "glm", "deepseek-v4", "kimi-k2"),
    *("minimax-m2", "gemma4", "harmony", "mistral", "llama3-json"),
)
SUFFIXES = (".py", ".md", ".rst", ".txt", ".jinja", ".cpp", ".rs", ".yaml")
LONGEST_FILE = 60_000  # characters
# The names that examples use most, since only a call to an offered tool is recovered.
EXAMPLE_TOOLS = """get_weather get_current_weather get_current_temperature get_time search calculate calculator
    function_name func_name func tool_name example_function_name weather f""".split()  # noqa: SIM905
TEXT = {"type": "string"}
TOOLS = [
    {"name": "save", "parameters": {"properties": {"path": TEXT, "text": TEXT}, "required": ["path", "text"]}},
    *({"name": name, "parameters": {"type": "object"}} for name in EXAMPLE_TOOLS),
]


def documents(folders):
    markers = {marker for format in map(find_format, FORMATS) for marker in (*format.markers(), *format.end)}
    holds_marker = re.compile("|".join(map(re.escape, filter(is_tag, markers)))).search
    texts = set()
    for path in (path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES):
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        if not holds_marker(text):
            continue
        if len(text) <= LONGEST_FILE:
            texts.add(text)
        texts.update(part for part in text.split("\n\n") if holds_marker(part) and len(part) <= LONGEST_FILE)
    return sorted(texts)


def answer_fault(name, text, recover):
    """What goes wrong when the text is the whole answer, after the reasoning."""
    format = find_format(name)
    prompt = ""
    if format.channels:
        prompt = format.channels.start + format.channels.answer_header
    elif format.reasoning:
        prompt = format.reasoning.close[0]
    message = parse(text, name, prompt=prompt, tools=TOOLS, recover=recover)
    if message.calls:
        return "false call"
    # An end token that is the last of the text is the model's own, and so is dropped by right.
    kept = text.strip()
    allowed = {kept, *(kept.removesuffix(end).strip() for end in format.end)}
    if message.content.strip() not in allowed:
        return "text lost or changed"
    return None


def fenced_answer_fault(name, text, recover):
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return answer_fault(name, f"The file reads:\n\n{fence}\n{text}\n{fence}\n\nThat is all.", recover)


def argument_fault(name, arguments, recover):
    text = write_calls(find_format(name), [("save", arguments)])
    calls = [(call.name, json.loads(call.arguments)) for call in parse(text, name, tools=TOOLS, recover=recover).calls]
    if not calls:
        return "no call"
    if calls != [("save", arguments)]:
        return "wrong value"
    return None


USES = {
    "Plain answer": answer_fault,
    "Fenced answer": fenced_answer_fault,
    "Last argument": lambda name, text, recover: argument_fault(name, {"path": "a", "text": text}, recover),
    "First argument": lambda name, text, recover: argument_fault(name, {"text": text, "path": "a"}, recover),
}


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("folders", nargs="*", type=Path)
    options.add_argument("--faults", type=Path, help="a file to write each fault to, as a line of JSON")
    arguments = options.parse_args()
    texts = documents([Path(sysconfig.get_path("purelib")), *arguments.folders])
    print(f"{len(texts)} texts in {len(FORMATS)} formats: {len(texts) * len(FORMATS)} runs of each use\n")
    print("| Use | Fault | By default | With `recover: false` | Only with recovery |\n|---|---|---|---|---|")
    lines = []
    for use, fault_of in USES.items():
        by_default, without, only_with = Counter(), Counter(), Counter()
        for name, text in ((name, text) for name in FORMATS for text in texts):
            fault = fault_of(name, text, True)
            plain_fault = fault_of(name, text, False)
            by_default[fault] += 1
            without[plain_fault] += 1
            only_with[fault] += plain_fault is None
            if fault:
                lines.append({"use": use, "format": name, "fault": fault, "without": plain_fault, "text": text})
        for fault in ("false call", "text lost or changed") if "answer" in use else ("wrong value", "no call"):
            print(f"| {use} | {fault} | {by_default[fault]} | {without[fault]} | {only_with[fault]} |")
    if arguments.faults:
        arguments.faults.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main()
