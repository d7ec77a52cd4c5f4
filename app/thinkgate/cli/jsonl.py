"""Converts a JSONL file line by line, for `render` and `parse`.

Each line that is not blank gives exactly one line on standard output, in order: its result, or else its error. So the
two files stay aligned, and one bad line does not end a long run. Only one line is held at a time, and its result is
written before the next is read.

    {"id": 7, "messages": [...]}   gives   {"id": 7, "prompt_text": "..."}
    {"id": 8, "messages": 5}       gives   {"id": 8, "error": {"line": 2, "message": "Invalid 'messages': ..."}}
"""

import io
import json
import os
import sys
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import cast

from tqdm import tqdm

from ..core.errors import ApiError, SetupError, bad_request
from ..core.json import Json
from ..dialects.bodies import read_json

STANDARD_INPUT = "-"

Remark = Callable[[str], None]  # tells the user of something that is no error
Converter = Callable[[Json, Remark], Json]  # An ApiError fails its line, and a SetupError ends the run.

_SUFFIXES = (".jsonl", ".ndjson")
_BYTE_ORDER_MARK = "\ufeff"  # `cat` leaves one at the start of each file that it joins
# JSON allows these in a string, but Python's `splitlines` and some editors break a line at them.
_OTHER_LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}
_encode = json.JSONEncoder(ensure_ascii=False).encode


def convert_lines(path: str, convert: Converter, consumed: Callable[[Json], Collection[str]]) -> int:
    """Converts every line, and gives the exit status. A line's keys go into its result, but for those `consumed`."""
    name = name_of(path)
    remarks: set[str] = set()
    number = 0
    count = 0
    failures = 0

    def say(text: str) -> None:
        tqdm.write(f"thinkgate: {name}, line {number}: {text}", sys.stderr)

    def remark(text: str) -> None:
        if text not in remarks:
            remarks.add(text)
            say(f"{text} (said only once)")

    with opened(path) as stream, closing(_numbered_lines(stream, name)) as lines:
        for number, line in lines:
            result: Json = {}
            try:
                fields = _fields_of(line)
                left_out = consumed(fields)
                result = {key: value for key, value in fields.items() if key not in left_out}
                result |= convert(fields, remark)
            except ApiError as error:
                result["error"] = {"line": number, "message": error.message}
                say(error.message)
                failures += 1
            _write(result)
            count += 1
    if count == 0:
        print(f"thinkgate: {name} is empty", file=sys.stderr)
    if failures:
        print(f'thinkgate: {failures} of {count} lines failed; each has an "error" in the output', file=sys.stderr)
        return 1
    return 0


def is_named_jsonl(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def name_of(path: str) -> str:
    """How a message names a file."""
    if path == STANDARD_INPUT:
        return "standard input"
    return path


@contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """A user's file, or standard input."""
    if path == STANDARD_INPUT:
        yield cast(io.BufferedReader, sys.stdin.buffer)
        return
    try:
        stream = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    with stream:
        yield stream


def _numbered_lines(stream: io.BufferedReader, name: str) -> Generator[tuple[int, str]]:
    """The lines that are not blank, with their numbers in the file. A terminal is shown how far they have come."""
    encoding = json.detect_encoding(stream.peek())
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")  # so that a bad byte fails only its line
    number = 0
    with _progress_bar(stream) as bar:
        try:
            for number, line in enumerate(text, 1):
                line = line.removeprefix(_BYTE_ORDER_MARK)
                if line.strip():
                    yield number, line
                if bar.total:
                    bar.update(stream.tell() - bar.n)
                else:
                    bar.update()
        except UnicodeDecodeError:
            raise SetupError(f"{name}, after line {number}: this is not valid {encoding}; save it as UTF-8") from None


def _progress_bar(stream: io.BufferedReader) -> tqdm:
    """A bar of a file's bytes, or a count of a pipe's lines. Results on the terminal are progress enough."""
    is_hidden = not sys.stderr.isatty() or sys.stdout.isatty()
    if is_hidden or not stream.seekable():
        return tqdm(unit=" lines", disable=is_hidden)
    return tqdm(total=os.fstat(stream.fileno()).st_size, unit="B", unit_scale=True)


def _fields_of(line: str) -> Json:
    try:
        return read_json(line.encode())
    except UnicodeEncodeError:
        raise bad_request("This is not UTF-8; save it as UTF-8.") from None
    except ApiError as error:
        raise _syntax_error(line) or error from None


def _syntax_error(line: str) -> ApiError | None:
    """An error with a column, which the server's decoder does not give."""
    try:
        json.loads(line.rstrip())
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return bad_request(f"This is not JSON: {cause} at column {error.colno}. Each line must be one whole object.")
    except (RecursionError, ValueError):
        pass  # `read_json` has named the limit.
    return None


def _write(result: Json) -> None:
    line = _encode(result)
    for character, escape in _OTHER_LINE_BREAKS.items():
        line = line.replace(character, escape)
    sys.stdout.buffer.write(line.encode() + b"\n")
    sys.stdout.buffer.flush()
