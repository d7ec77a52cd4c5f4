"""What `render` and `parse` share: users' files, and a template's profile with no server running."""

import asyncio
import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from thinkgate_parsers import CallAbort, Event, Parser, fold
from thinkgate_parsers.integration import find_format

from ..config.file import decode_saved
from ..config.schema import EVERY_MODEL, Config, ModelConfig, StoreConfig, TraceConfig
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Image, Request, TextPart, Turn
from ..core.trace import GenerationReport, Trace, with_request
from ..dialects import dialects_by_path, guess_path
from ..dialects.base import StoredItems
from ..dialects.bodies import read_json, validated
from ..dialects.chat.encode import ReplyStyle, assistant_message
from ..engines.listing import DEFAULT_MODEL
from ..models.chat_model import SAMPLE_IMAGE
from ..models.registry import ModelRegistry
from ..pipeline.filters import Unescape
from ..pipeline.media import replace_media
from ..pipeline.recording import Case, case_of
from ..sources.files import load_source
from ..store.responses import Store
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .settings import NO_ENGINE, configure, store_of

STANDARD_INPUT = "-"


def read_completion() -> str:
    """A model's text, from standard input. If every line ends in CRLF, the CRs came with saving it."""
    text = _read_text(STANDARD_INPUT)
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        return text.replace("\r\n", "\n")
    if "\r" in text:
        print("thinkgate: not every line ends in CRLF, so each CR is read as the model's own", file=sys.stderr)
    return text


def read_case(path: str) -> Case:
    with _naming(path):
        return validated(Case, _read_document(path))


def read_request(path: str) -> Request:
    with _naming(path):
        return _as_request({"model": DEFAULT_MODEL} | _read_document(path))


def _name_of(path: str) -> str:
    if path == STANDARD_INPUT:
        return "standard input"
    return path


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts the file's name before a complaint that was written for an HTTP body."""
    try:
        yield
    except ApiError as error:
        raise SetupError(f"{_name_of(path)}: {error}") from None


def _read_text(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    return decode_saved(data, _name_of(path))


def _read_document(path: str) -> Json:
    text = _read_text(path)
    try:
        json.loads(text)  # the server's decoder gives only a byte's offset
    except json.JSONDecodeError as error:
        place = f"{_name_of(path)}, line {error.lineno}, column {error.colno}"
        raise SetupError(f"{place}: this is not JSON: {error.msg.removesuffix(' at')}") from None
    except (RecursionError, ValueError):
        pass  # read_json names the limit
    return read_json(text.encode())


def _as_request(fields: Json) -> Request:
    dialect = dialects_by_path()[guess_path(fields)]
    body = validated(dialect.schema, fields)
    references = dialect.references(body)
    if references and references.previous_response_id:
        raise SetupError("a request with previous_response_id needs the server's store; give its whole input instead")
    exchange = dialect.decode(body, StoredItems(), size=0)
    if exchange.skipped:
        print(f"thinkgate: skipped hosted tools, or their items: {', '.join(exchange.skipped)}", file=sys.stderr)
    return exchange.request


def choose_model(config: Config, name: str | None) -> tuple[str, ModelConfig]:
    if name in config.models:
        return name, config.models[name]
    if len(config.models) > 1:
        raise SetupError(f"choose one of the config's models with --model: {', '.join(config.models)}")
    return next(iter(config.models.items()))


def load_profile(config: Config, name: str | None) -> TemplateProfile:
    """The profile of a model's template. The engine is asked only if it has to supply the template."""
    key, settings = choose_model(config, name)
    if settings.template:
        return build_profile(load_source(settings.template), settings)
    if settings.upstream == NO_ENGINE:
        raise SetupError("give the model's template with --template, --upstream or --config")

    async def ask() -> TemplateProfile:
        models = ModelRegistry(config.model_copy(update={"models": {key: settings}}))
        try:
            await models.refresh()
            wanted = key if key != EVERY_MODEL else name if name in models.known() else DEFAULT_MODEL
            return (await (await models.find(wanted)).for_chat()).profile
        finally:
            await models.close()

    return asyncio.run(ask())


def render_offline(profile: TemplateProfile, request: Request) -> Prompt:
    """The prompt, with a placeholder for each image. None is opened or fetched."""

    async def load(url: str) -> Image:
        return SAMPLE_IMAGE

    fault = "" if profile.images.placeholder else "its chat template prints no placeholder for one"
    return render(profile, asyncio.run(replace_media(request, fault, load)))


# `thinkgate render`.


def run_render(arguments: Namespace) -> int:
    request = read_request(arguments.request)
    profile = load_profile(configure(arguments, needs_engine=False), arguments.model or request.model)
    sys.stdout.buffer.write(
        render_offline(profile, request).text.encode()
    )  # exactly, since a prompt's last bytes matter
    return 0


# `thinkgate parse`.


def run_parse(arguments: Namespace) -> int:
    events = _replay(arguments.case) if arguments.case else _parse_input(arguments)
    for event in events:
        if isinstance(event, CallAbort):
            fate = "cut, and is dropped" if event.cut else "malformed, and stays text"
            print(f"thinkgate: a call was {fate}", file=sys.stderr)
    message = assistant_message(fold(events), ReplyStyle())
    sys.stdout.buffer.write(json.dumps(message, ensure_ascii=False, indent=2).encode() + b"\n")
    return 0


def _replay(path: str) -> list[Event]:
    case = read_case(path)
    parser = case.parser()
    events = parser.feed(case.text) + parser.finish(cut=case.cut)
    for recovery in parser.recoveries:
        print(f"thinkgate: a slip was recovered: {recovery.kind}", file=sys.stderr)
    return events


def _parse_input(arguments: Namespace) -> list[Event]:
    request = (
        read_request(arguments.request) if arguments.request else Request("", [Turn("user", (TextPart("Hello"),))])
    )
    config = configure(arguments, needs_engine=False)
    name = arguments.model or request.model
    settings = choose_model(config, name)[1]
    profile = None
    if _has_template(settings, arguments.parser):
        profile = load_profile(config, name)
    format = profile.format if profile else find_format(arguments.parser)
    prompt = render_offline(profile, request) if profile else Prompt(())
    ending = prompt.conversation
    if arguments.thinking and format.reasoning:
        ending = getattr(format.reasoning, "open" if arguments.thinking == "open" else "close")[0]
    text = read_completion()
    tools = [tool.definition for tool in request.tools] if arguments.request else None
    parser = Parser(format, prompt=ending, tools=tools, whole_calls=True, recover=settings.recover)
    parser.prefill(prompt.reply)
    events = parser.feed(text) + parser.finish(cut=arguments.cut)
    if profile and prompt.escaped:
        unescape = Unescape(profile.escaper.tree, answers_in_json=request.answer_schema is not None)
        events = unescape.apply(events, final=True)
    return events


def _has_template(settings: ModelConfig, parser: str | None) -> bool:
    """A format that is named needs none."""
    return bool(settings.template) or settings.upstream != NO_ENGINE or parser in (None, "auto")


# `thinkgate trace`.

_WHATEVER_IS_LEFT = TraceConfig(keep="none", retention_days=1e6)
_FACTS = ("id", "reply_id", "trace_id", "key", "path", "status", "model", "engine", "format", "thinking", "finish")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a client's text must not drive the operator's terminal


def run_trace(arguments: Namespace) -> int:
    document = asyncio.run(_find(store_of(arguments), arguments.id))
    if arguments.case:
        _write_case(Trace.decode(document).report, Path(arguments.case))
    elif arguments.json:
        sys.stdout.buffer.write(with_request(document) + b"\n")
    else:
        text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], "\n".join(_lines(Trace.decode(document))))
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


def _write_case(report: GenerationReport, path: Path) -> None:
    if not report.reply:
        raise SetupError("this request was refused before it reached the model, so there is no text to replay")
    try:
        path.write_text(json.dumps(case_of(report), ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    print(f"Wrote {path}. It has the reply's text and the tools' schemas, so read it before you share it.")
    print(f"To replay it: thinkgate parse --case {path}")


def _lines(trace: Trace) -> Iterator[str]:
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
    return ("", f"--- {title} ---", text) if text else ()
