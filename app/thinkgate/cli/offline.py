"""`thinkgate render` and `thinkgate parse`, which need no running gateway.

They use the same dialects, templates and parser as the server, so what they print is what it would do. Each takes one
input, or a JSONL file of many, and a line goes the same way as a single input does. Results go to standard output as
UTF-8, whatever the terminal's encoding, and remarks go to standard error. A user's file reads the same however an
editor or a shell has saved it.
"""

import asyncio
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

import regex
from msgspec.structs import replace
from pydantic import BaseModel

from thinkgate_parsers import CallAbort, Event, Format, Parser, ReadingProblem, ToolCall, fold
from thinkgate_parsers.integration import find_format

from ..config.file import decode_saved
from ..config.schema import EVERY_MODEL, Config, ModelConfig
from ..core.errors import ApiError, SetupError, bad_request
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import Image, MediaPart, Request, TextPart, Tool, Turn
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
from ..pipeline.schemas import arguments_error
from ..sources.files import load_source
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .jsonl import Remark, convert_lines, is_named_jsonl, name_of, opened
from .settings import NO_ENGINE, configure

_GREETING = Request("", [Turn("user", (TextPart("Hello"),))])  # stands in for a request that is not given
_WRAPPERS = ("request", "body")  # the keys under which a line may hold its body; OpenAI's batch files use the second
_CONVERSATION_KEYS = ("messages", "input", "system", "instructions")
_OWN_BESIDE_MESSAGES = ("prompt", "text")  # Data sets have these columns, which an API would refuse.
_PARSED_KEYS = ("text", "request", "tools", "prompt_text")  # The message takes their place.
_NESTED_TOOL_KEYS = {"function", "custom", "input_schema"}  # Responses' tools have none of them.


# `thinkgate render`.


def run_render(arguments: Namespace) -> int:
    if arguments.jsonl or is_named_jsonl(arguments.request):
        return _render_lines(arguments)
    with _naming(arguments.request):
        request = _request_to_render(_read_document(arguments.request), arguments, _remark)
    prompt = render_offline(_OfflineModels(arguments).profile(request), request)
    sys.stdout.buffer.write(prompt.text.encode())  # No newline is added, since a prompt's last bytes matter.
    return 0


def _render_lines(arguments: Namespace) -> int:
    models = _OfflineModels(arguments)

    def render_line(line: Json, remark: Remark) -> Json:
        request = _request_to_render(_body_in(line), arguments, remark)
        prompt = render_offline(models.profile(request), request)
        if request.turns[-1].role == "assistant" and (request.add_generation_prompt or request.continue_final):
            remark(
                "the assistant spoke last, and the prompt asks it for more; for training, add --no-generation-prompt"
            )
        return {"prompt_text": prompt.text}

    return convert_lines(arguments.request, render_line, _rendered_keys)


def _body_in(line: Json) -> Json:
    """A line is a body with further keys of the user's, or else it holds one."""
    wrapper = _wrapper_in(line)
    if wrapper:
        return dict(line[wrapper])
    if "messages" in line:
        return {key: value for key, value in line.items() if key not in _OWN_BESIDE_MESSAGES}
    return line


def _rendered_keys(line: Json) -> tuple[str, ...]:
    """The keys whose place the prompt takes."""
    wrapper = _wrapper_in(line)
    if wrapper:
        return (wrapper,)
    return _CONVERSATION_KEYS


def _wrapper_in(line: Json) -> str:
    """The key under which a line holds its body, or "" if the line is the body."""
    for key in _WRAPPERS:
        if isinstance(line.get(key), dict):
            return key
    return ""


def _request_to_render(body: Json, arguments: Namespace, remark: Remark) -> Request:
    """A body's request. In any API, it may be a finished conversation, which the server takes only on Chat."""
    is_finished = arguments.no_generation_prompt or body.get("add_generation_prompt") is False
    if not is_finished:
        return _as_request(body, remark)
    request = _as_request(body | {"add_generation_prompt": None}, remark)
    # Messages would continue a final assistant message unasked.
    is_continued = request.continue_final and bool(body.get("continue_final_message"))
    return replace(request, add_generation_prompt=False, continue_final=is_continued)


def render_offline(profile: TemplateProfile, request: Request) -> Prompt:
    """The prompt, with a placeholder for each image. None is opened or fetched."""

    async def load(url: str) -> Image:
        return SAMPLE_IMAGE

    if not any(isinstance(part, MediaPart) for turn in request.turns for part in turn.content):
        return render(profile, request)
    why_no_images = ""
    if not profile.images.placeholder:
        why_no_images = "its chat template prints no placeholder for one"
    request = asyncio.run(replace_media(request, why_no_images, load))
    return render(profile, request)


# The models' templates.


class _OfflineModels:
    """The models that a command's flags name. Each template is loaded once, when a request first needs it."""

    def __init__(self, arguments: Namespace) -> None:
        self._config = configure(arguments, needs_engine=False)
        self._chosen: str | None = arguments.model
        self._profiles: dict[str, TemplateProfile] = {}

    def settings(self, request: Request) -> ModelConfig:
        _, settings = _model_entry(self._config, self._chosen or request.model)
        return settings

    def profile(self, request: Request) -> TemplateProfile:
        name = self._chosen or request.model
        key, settings = _model_entry(self._config, name)
        if key == EVERY_MODEL and not settings.template:
            key = name  # Each of the engine's models has a template of its own.
        if key not in self._profiles:
            try:
                self._profiles[key] = _load_profile(self._config, name)
            except ApiError as error:  # The engine has failed, which is no fault of one line.
                raise SetupError(error.message) from None
        return self._profiles[key]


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
        raise bad_request(f"choose one of the config's models with --model: {', '.join(config.models)}")
    return next(iter(config.models.items()))


# `thinkgate parse`.


class _SampledText(BaseModel):
    """A model's text, and what is known of how it came about. A line of JSONL has these keys."""

    text: str
    request: Json | None = None
    tools: list[Json] | None = None
    prompt_text: str | None = None
    cut: bool = False
    finish_reason: str = ""


class _ParsedText(NamedTuple):
    """What the parser made of a text."""

    events: list[Event]
    problems: tuple[ReadingProblem, ...]
    tools: tuple[Tool, ...] | None  # those that were offered; with None, any call counts


class _SampleReader:
    """Parses texts as the flags say, unless a text comes with a request or tools of its own."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._request: Request | None = None
        if arguments.request:
            self._request = read_request(arguments.request)
        self._models = _OfflineModels(arguments)

    def read(self, sampled: _SampledText, remark: Remark) -> _ParsedText:
        request = self._request
        if sampled.request is not None:
            request = _as_request(sampled.request, remark)
        tools = None
        if sampled.tools is not None:
            tools = _as_tools(sampled.tools, remark)
        elif request:
            tools = request.callable_tools
        request = request or _GREETING

        settings = self._models.settings(request)
        profile = None
        format = _format_without_template(settings)
        prompt = Prompt(())
        if format is None:
            profile = self._models.profile(request)
            format = profile.format
        if sampled.prompt_text is not None:
            is_escaped = profile is not None and profile.escaper.has_escaped(sampled.prompt_text)
            prompt = Prompt((Rendered(sampled.prompt_text),), escaped=is_escaped)
        elif profile:
            prompt = render_offline(profile, request)

        definitions = None
        if tools is not None:
            definitions = [tool.definition for tool in tools]
        ending = self._prompt_end(prompt, format)
        parser = Parser(format, prompt=ending, tools=definitions, whole_calls=True, recover=settings.recover)
        parser.prefill(prompt.reply)
        is_cut = self._arguments.cut or sampled.cut or sampled.finish_reason == "length"
        events = parser.feed(sampled.text) + parser.finish(cut=is_cut)
        if profile and prompt.escaped:
            unescape = Unescape(profile.escaper.tree, answers_in_json=request.answer_schema is not None)
            events = unescape.apply(events, final=True)
        return _ParsedText(events, parser.problems, tools)

    def _prompt_end(self, prompt: Prompt, format: Format) -> str:
        """The text whose end sets the thinking mode."""
        if format.reasoning and self._arguments.thinking == "open":
            return format.reasoning.open[0]
        if format.reasoning and self._arguments.thinking == "closed":
            return format.reasoning.close[0]
        return prompt.conversation


def run_parse(arguments: Namespace) -> int:
    is_jsonl = arguments.jsonl or is_named_jsonl(arguments.file)
    if is_jsonl and arguments.case:
        raise SetupError("--case replays one text, and does not go with JSONL")
    if is_jsonl:
        return _parse_lines(arguments)
    if arguments.case:
        _print_message(_replay(arguments.case))
        return 0
    reader = _SampleReader(arguments)
    text = _read_completion(arguments.file)
    _print_message(reader.read(_SampledText(text=text), _remark).events)
    if _begins_with_sampled_text(text):
        _remark('this was read as one text of a model\'s. If it is JSONL with a "text" on each line, add --jsonl')
    return 0


def _parse_lines(arguments: Namespace) -> int:
    reader = _SampleReader(arguments)

    def parse_line(line: Json, remark: Remark) -> Json:
        parsed = reader.read(validated(_SampledText, line), remark)
        message = fold(parsed.events)
        problems = [asdict(problem) for problem in parsed.problems]
        if parsed.tools is not None:
            for call in message.calls:
                error = _call_error(call, parsed.tools)
                if error:
                    problems.append({"kind": "off_schema", "message": f"The call to {call.name} {error}"})
        return {"message": assistant_message(message, ReplyStyle()), "problems": problems}

    return convert_lines(arguments.file, parse_line, lambda _: _PARSED_KEYS)


def _print_message(events: list[Event]) -> None:
    for event in events:
        match event:
            case CallAbort(cut=True):
                _remark("a call was cut, and is dropped")
            case CallAbort():
                _remark("a call was malformed, and stays text")
    message = assistant_message(fold(events), ReplyStyle())
    sys.stdout.buffer.write(json.dumps(message, ensure_ascii=False, indent=2).encode() + b"\n")
    sys.stdout.buffer.flush()


def _replay(path: str) -> list[Event]:
    case = read_case(path)
    parser = case.parser()
    events = parser.feed(case.text) + parser.finish(cut=case.cut)
    for recovery in parser.recoveries:
        _remark(f"a slip was recovered: {recovery.kind}")
    return events


def _format_without_template(settings: ModelConfig) -> Format | None:
    """The format, if it was given alone. It is None if a template was given too, or is needed."""
    if settings.template or settings.upstream != NO_ENGINE or settings.parser == "auto":
        return None
    if isinstance(settings.parser, str):
        return find_format(settings.parser)
    return settings.parser


def _call_error(call: ToolCall, tools: tuple[Tool, ...]) -> str:
    """How a call fails to fit its tool, or "" if it fits."""
    for tool in tools:
        if tool.name == call.name:
            try:
                return arguments_error(call.arguments, tool.parameters)
            except (regex.error, RecursionError):
                return ""  # A schema that cannot be applied shows no mistake of the model's.
    return "is to a tool that was not offered."


def _begins_with_sampled_text(text: str) -> bool:
    first_line, _, _ = text.lstrip().partition("\n")
    try:
        return "text" in read_json(first_line.encode())
    except ApiError:
        return False


# Users' files.


def read_request(path: str) -> Request:
    with _naming(path):
        return _as_request(_read_document(path), _remark)


def read_case(path: str) -> Case:
    with _naming(path):
        return validated(Case, _read_document(path))


def _read_completion(path: str) -> str:
    """A model's text. If every line ends in CRLF, the CRs came with saving it."""
    text = _read_text(path)
    if "\n" in text and text.count("\r\n") == text.count("\n"):
        return text.replace("\r\n", "\n")
    if "\r" in text:
        _remark("not every line ends in CRLF, so each CR is read as the model's own")
    return text


def _as_request(fields: Json, remark: Remark) -> Request:
    dialect = dialects_by_path()[guess_path(fields)]
    body = validated(dialect.schema, {"model": DEFAULT_MODEL} | fields)
    references = dialect.references(body)
    if references and references.previous_response_id:
        raise bad_request("a request with previous_response_id needs the server's store; give its whole input instead")
    exchange = dialect.decode(body, StoredItems(), size=0)
    if exchange.skipped:
        remark(f"skipped hosted tools, or their items: {', '.join(exchange.skipped)}")
    return exchange.request


def _as_tools(tools: list[Json], remark: Remark) -> tuple[Tool, ...]:
    """Tools in the shape of any API, or as bare functions."""
    if any(tool.keys() & _NESTED_TOOL_KEYS for tool in tools):
        body: Json = {"messages": [{"role": "user", "content": "Hello"}], "tools": tools}
    else:
        body = {"input": "Hello", "tools": [{"type": "function"} | tool for tool in tools]}
    return _as_request(body, remark).callable_tools


def _read_document(path: str) -> Json:
    text = _read_text(path)
    try:
        json.loads(text)  # This is only for a line and a column, which the server's decoder does not give.
    except json.JSONDecodeError as error:
        place = f"{name_of(path)}, line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at")
        if cause == "Extra data" and text.startswith("{", error.pos):
            raise SetupError(f"{place}: a second object begins here; for one on each line, use --jsonl") from None
        raise SetupError(f"{place}: this is not JSON: {cause}") from None
    except (RecursionError, ValueError):
        pass  # `read_json` names the limit.
    return read_json(text.encode())


def _read_text(path: str) -> str:
    with opened(path) as stream:
        return decode_saved(stream.read(), name_of(path))


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts the file's name before a complaint that was written for an HTTP body."""
    try:
        yield
    except ApiError as error:
        raise SetupError(f"{name_of(path)}: {error}") from None


def _remark(text: str) -> None:
    print(f"thinkgate: {text}", file=sys.stderr)
