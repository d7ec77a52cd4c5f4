"""`thinkgate trace`: prints what was recorded of a request, or writes its case for a bug report.

It reads the store itself, so it needs no running gateway. What it prints is UTF-8, whatever the terminal's encoding.
"""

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
from ..core.trace import GenerationReport, Trace, with_request
from ..pipeline.recording import case_of
from ..store.records import StoreUnavailable
from ..store.responses import Store
from .settings import store_of

# Reading a trace must not depend on the settings under which it was written.
_ANY_TRACE = TraceConfig(keep="none", retention_days=1e6)
_FACTS = ("id", "reply_id", "trace_id", "key", "path", "status", "model", "engine", "format", "thinking", "finish")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: Namespace) -> int:
    document = asyncio.run(_find_trace(store_of(arguments), arguments.id))
    if arguments.case:
        _write_case(Trace.decode(document).report, Path(arguments.case))
    elif arguments.json:
        sys.stdout.buffer.write(with_request(document) + b"\n")
    else:
        text = "\n".join(_trace_lines(Trace.decode(document)))
        sys.stdout.buffer.write(_with_controls_escaped(text).encode() + b"\n")
    return 0


async def _find_trace(config: StoreConfig, name: str) -> bytes:
    store = Store(config, _ANY_TRACE)
    try:
        keys = await store.traces.keys(name, None)
        older = keys[1:]
        if older:
            print(f"thinkgate: this is the newest with that id. The others are {', '.join(older)}", file=sys.stderr)
        return await store.traces.document(name, None)
    except StoreUnavailable as error:
        raise SetupError(error.reason) from None
    finally:
        await store.close()


def _write_case(report: GenerationReport, path: Path) -> None:
    if not report.reply:
        raise SetupError("this request was refused before it reached the model, so there is no text to replay")
    try:
        path.write_text(json.dumps(case_of(report), ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. It has the reply's text and the tools' schemas, so read it before you share it.")
    print(f"To replay it: thinkgate parse --case {path}")


def _trace_lines(trace: Trace) -> Iterator[str]:
    facts = trace.facts
    report = trace.report
    yield f"{'time':<10}{datetime.fromtimestamp(facts.time, UTC):%Y-%m-%d %H:%M:%S} UTC, {facts.ms} ms"
    for name in _FACTS:
        value = getattr(facts, name)
        if value:
            yield f"{name:<10}{value}"
    for problem in report.problems:
        yield f"{'problem':<10}{problem.message}"
    yield from _section("request", trace.request_text)
    yield from _section("prompt", report.prompt)
    for number, request in enumerate(report.engine_requests, 1):
        title = f"engine request {number}"
        end = request.error or request.finish or "closed"
        yield from _section(f"{title}, to {request.path}", json.dumps(request.fields, ensure_ascii=False))
        yield from _section(f"{title} continues", request.continues)
        yield from _section(f"{title} gave ({end})", request.raw or " ")
    if not report.reply:
        return
    for index, choice in enumerate(report.reply.choices):
        for part in choice.parts:
            what = part.type
            if part.type == "call":
                what = f"call to {part.name} ({part.status})"
            yield from _section(f"choice {index}: {what}", part.text or " ")


def _section(title: str, text: str) -> tuple[str, ...]:
    """The lines of a section. One with no text is left out, so a space stands in where that emptiness matters."""
    if not text:
        return ()
    return ("", f"--- {title} ---", text)


def _with_controls_escaped(text: str) -> str:
    """A client's text must not drive the operator's terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
