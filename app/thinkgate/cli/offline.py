"""`thinkgate render` and `thinkgate parse`, which need no running gateway.

They use the same dialects, templates and parser as the server, so what they print is what it would do. Their results
go to standard output as UTF-8, whatever the terminal's encoding, and remarks go to standard error. A user's file reads
the same however an editor or a shell has saved it.
"""

import asyncio
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from thinkgate_parsers import CallAbort, Event, Parser, fold
from thinkgate_parsers.integration import find_format

from ..config.file import decode_saved
from ..config.schema import EVERY_MODEL, Config, ModelConfig
from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Image, Request, TextPart, Turn
from ..dialects import dialects_by_path, guess_path
from ..dialects.base import StoredItems
from ..dialects.bodies import read_json, validated
from ..dialects.chat.encode import ReplyStyle, assistant_message
from ..engines.listing import DEFAULT_MODEL
from ..models.chat_model import SAMPLE_IMAGE
from ..models.registry import ModelRegistry
from ..pipeline.filters import Unescape
from ..pipeline.media import replace_media
from ..pipeline.recording import Case
from ..sources.files import load_source
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .settings import NO_ENGINE, configure

_STANDARD_INPUT = "-"


# `thinkgate render`.


def run_render(arguments: Namespace) -> int:
    request = read_request(arguments.request)
    config = configure(arguments, needs_engine=False)
    profile = _load_profile(config, arguments.model or request.model)
    prompt = render_offline(profile, request)
    sys.stdout.buffer.write(prompt.text.encode())  # No newline is added, since a prompt's last bytes matter.
    return 0


def render_offline(profile: TemplateProfile, request: Request) -> Prompt:
    """The prompt, with a placeholder for each image. None is opened or fetched."""

    async def load(url: str) -> Image:
        return SAMPLE_IMAGE

    why_no_images = ""
    if not profile.images.placeholder:
        why_no_images = "its chat template prints no placeholder for one"
    request = asyncio.run(replace_media(request, why_no_images, load))
    return render(profile, request)


def _load_profile(config: Config, name: str | None) -> TemplateProfile:
    """The profile of a model's template. The engine is asked only if it has to supply the template."""
    key, settings = _model_entry(config, name)
    if settings.template:
        return build_profile(load_source(settings.template), settings)
    if settings.upstream == NO_ENGINE:
        raise SetupError("give the model's template with --template, --upstream or --config")

    async def ask() -> TemplateProfile:
        models = ModelRegistry(config.model_copy(update={"models": {key: settings}}))
        try:
            await models.refresh()
            if key != EVERY_MODEL:
                model = await models.find(key)
            elif name in models.known():
                model = await models.find(name)
            else:
                model = await models.find(DEFAULT_MODEL)
            chat = await model.for_chat()
            return chat.profile
        finally:
            await models.close()

    return asyncio.run(ask())


def _model_entry(config: Config, name: str | None) -> tuple[str, ModelConfig]:
    """The entry of `models` that has this name, or else the only one."""
    if name in config.models:
        return name, config.models[name]
    if len(config.models) > 1:
        raise SetupError(f"choose one of the config's models with --model: {', '.join(config.models)}")
    return next(iter(config.models.items()))


# `thinkgate parse`.


def run_parse(arguments: Namespace) -> int:
    if arguments.case:
        events = _replay(arguments.case)
    else:
        events = _parse_input(arguments)
    for event in events:
        match event:
            case CallAbort(cut=True):
                print("thinkgate: a call was cut, and is dropped", file=sys.stderr)
            case CallAbort():
                print("thinkgate: a call was malformed, and stays text", file=sys.stderr)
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
    """Parses standard input as the reply to a request, or to a plain greeting if none is given."""
    request = Request("", [Turn("user", (TextPart("Hello"),))])
    tools = None  # With no request, a call to any tool counts.
    if arguments.request:
        request = read_request(arguments.request)
        tools = [tool.definition for tool in request.callable_tools]
    config = configure(arguments, needs_engine=False)
    name = arguments.model or request.model
    _, settings = _model_entry(config, name)

    profile = None
    if _uses_template(settings, arguments.parser):
        profile = _load_profile(config, name)
        format = profile.format
        prompt = render_offline(profile, request)
    else:
        format = find_format(arguments.parser)
        prompt = Prompt(())

    ending = prompt.conversation
    if format.reasoning and arguments.thinking == "open":
        ending = format.reasoning.open[0]
    elif format.reasoning and arguments.thinking == "closed":
        ending = format.reasoning.close[0]

    text = _read_completion()
    parser = Parser(format, prompt=ending, tools=tools, whole_calls=True, recover=settings.recover)
    parser.prefill(prompt.reply)
    events = parser.feed(text) + parser.finish(cut=arguments.cut)
    if profile and prompt.escaped:
        unescape = Unescape(profile.escaper.tree, answers_in_json=request.answer_schema is not None)
        events = unescape.apply(events, final=True)
    return events


def _uses_template(settings: ModelConfig, parser: str | None) -> bool:
    """Whether a template was given, or is needed. A format that is named can do without one."""
    if settings.template or settings.upstream != NO_ENGINE:
        return True
    return parser in (None, "auto")


# Users' files.


def read_request(path: str) -> Request:
    with _naming(path):
        return _as_request({"model": DEFAULT_MODEL} | _read_document(path))


def read_case(path: str) -> Case:
    with _naming(path):
        return validated(Case, _read_document(path))


def _read_completion() -> str:
    """A model's text, from standard input. If every line ends in CRLF, the CRs came with saving it."""
    text = _read_text(_STANDARD_INPUT)
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        return text.replace("\r\n", "\n")
    if "\r" in text:
        print("thinkgate: not every line ends in CRLF, so each CR is read as the model's own", file=sys.stderr)
    return text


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


def _read_document(path: str) -> Json:
    text = _read_text(path)
    try:
        json.loads(text)  # This is only for a line and a column, which the server's decoder does not give.
    except json.JSONDecodeError as error:
        place = f"{_name_of(path)}, line {error.lineno}, column {error.colno}"
        raise SetupError(f"{place}: this is not JSON: {error.msg.removesuffix(' at')}") from None
    except (RecursionError, ValueError):
        pass  # `read_json` names the limit.
    return read_json(text.encode())


def _read_text(path: str) -> str:
    try:
        if path == _STANDARD_INPUT:
            data = sys.stdin.buffer.read()
        else:
            data = Path(path).read_bytes()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    return decode_saved(data, _name_of(path))


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts the file's name before a complaint that was written for an HTTP body."""
    try:
        yield
    except ApiError as error:
        raise SetupError(f"{_name_of(path)}: {error}") from None


def _name_of(path: str) -> str:
    if path == _STANDARD_INPUT:
        return "standard input"
    return path
