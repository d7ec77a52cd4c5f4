"""`thinkgate trace`."""

import asyncio
import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from ..config.schema import StoreConfig, TraceConfig
from ..core.errors import SetupError
from ..core.json import Json
from ..pipeline.recording import case_of
from ..store.responses import Store, with_request
from .settings import store_of

_WHATEVER_IS_LEFT = TraceConfig(keep="none", retention_days=1e6)
_FACTS = ("id", "reply_id", "trace_id", "key", "path", "status", "model", "engine", "format", "thinking", "finish")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a client's text must not drive the operator's terminal


def run(arguments: Namespace) -> int:
    document = asyncio.run(_find(store_of(arguments), arguments.id))
    if arguments.case:
        _write_case(json.loads(document), Path(arguments.case))
    elif arguments.json:
        sys.stdout.buffer.write(with_request(document) + b"\n")
    else:
        text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], "\n".join(_lines(json.loads(document))))
        sys.stdout.buffer.write(text.encode() + b"\n")
    return 0


async def _find(config: StoreConfig, name: str) -> bytes:
    store = Store(config, _WHATEVER_IS_LEFT)
    try:
        if older := (await store.traces.keys(name, None))[1:]:
            print(f"thinkgate: this is the newest with that id. The others are {', '.join(older)}", file=sys.stderr)
        return await store.traces.document(name, None)
    finally:
        await store.close()


def _write_case(trace: Json, path: Path) -> None:
    if not trace["reply"]:
        raise SetupError("this request was refused before it reached the model, so there is no text to replay")
    try:
        path.write_text(json.dumps(case_of(trace), ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. It has the reply's text and the tools' schemas, so read it before you share it.")
    print(f"To replay it: thinkgate parse --case {path}")


def _lines(trace: Json) -> Iterator[str]:
    yield f"{'time':<10}{datetime.fromtimestamp(trace['time'], UTC):%Y-%m-%d %H:%M:%S} UTC, {trace['ms']} ms"
    yield from (f"{name:<10}{trace[name]}" for name in _FACTS if trace.get(name))
    yield from (f"{'problem':<10}{problem['message']}" for problem in trace["problems"])
    yield from _section("request", trace["request_text"])
    yield from _section("prompt", trace["prompt"])
    for number, request in enumerate(trace["engine_requests"], 1):
        title = f"engine request {number}"
        yield from _section(f"{title}, to {request['path']}", json.dumps(request["fields"], ensure_ascii=False))
        yield from _section(f"{title} continues", request["continues"])
        yield from _section(
            f"{title} gave ({request['error'] or request['finish'] or 'closed'})", request["raw"] or " "
        )
    for index, choice in enumerate(trace["reply"]["choices"] if trace["reply"] else ()):
        for part in choice["parts"]:
            what = f"call to {part['name']} ({part['status']})" if part["type"] == "call" else part["type"]
            yield from _section(f"choice {index}: {what}", part["text"] or " ")


def _section(title: str, text: str) -> tuple[str, ...]:
    return ("", f"--- {title} ---", text) if text else ()
