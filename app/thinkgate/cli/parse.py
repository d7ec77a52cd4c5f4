"""`thinkgate parse`."""

import json
import sys
from argparse import Namespace

from thinkgate_parsers import CallAbort, Event, Parser, fold
from thinkgate_parsers.integration import find_format

from ..core.errors import SetupError
from ..core.prompt import Prompt
from ..core.request import Request, TextPart, Turn
from ..dialects.bodies import validated
from ..dialects.chat.encode import ReplyStyle, assistant_message
from ..pipeline.cases import Case
from ..pipeline.restoring import Unescape
from ..templates.profile import TemplateProfile
from .offline import choose_model, load_profile, read_document, read_request, render_offline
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
    case = validated(Case, read_document(path))
    parser = case.parser()
    events = parser.feed(case.text) + parser.finish(cut=case.cut)
    for recovery in parser.recoveries:
        print(f"thinkgate: a slip was recovered: {recovery.kind}", file=sys.stderr)
    return events


def _parse_input(arguments: Namespace) -> list[Event]:
    request = (
        read_request(arguments.request) if arguments.request else Request("", [Turn("user", (TextPart("Hello"),))])
    )
    profile = _profile(arguments, request)
    format = profile.format if profile else find_format(arguments.parser)
    prompt = render_offline(profile, request) if profile else Prompt(())
    ending = prompt.conversation
    if arguments.thinking and format.reasoning:
        ending = getattr(format.reasoning, "open" if arguments.thinking == "open" else "close")[0]
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"standard input is not UTF-8: {error}") from None
    tools = [tool.definition for tool in request.tools] if arguments.request else None
    parser = Parser(format, prompt=ending, tools=tools, whole_calls=True)
    parser.prefill(prompt.reply)
    events = parser.feed(text) + parser.finish(cut=arguments.cut)
    if profile and prompt.escaped:
        unescape = Unescape(profile.escaper.tree, answers_in_json=request.answer_schema is not None)
        events = unescape.apply(events, final=True)
    return events


def _profile(arguments: Namespace, request: Request) -> TemplateProfile | None:
    """None if a format is named, and there is no template to go with it."""
    config, name = configure(arguments, needs_engine=False), arguments.model or request.model
    settings = choose_model(config, name)[1]
    if settings.upstream == NO_ENGINE and not settings.template and arguments.parser not in (None, "auto"):
        return None
    return load_profile(config, name)
