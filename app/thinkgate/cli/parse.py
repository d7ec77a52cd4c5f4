"""`thinkgate parse`."""

import json
import sys
from argparse import Namespace

from thinkgate_parsers import CallAbort, Event, Parser, fold
from thinkgate_parsers.integration import find_format

from ..config.schema import ModelConfig
from ..core.prompt import Prompt
from ..core.request import Request, TextPart, Turn
from ..dialects.chat.encode import ReplyStyle, assistant_message
from ..pipeline.filters import Unescape
from .offline import choose_model, load_profile, read_case, read_completion, read_request, render_offline
from .settings import NO_ENGINE, configure


def run(arguments: Namespace) -> int:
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
