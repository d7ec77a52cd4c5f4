"""`thinkgate parse`."""

import json
import sys
from argparse import Namespace

from thinkgate_parsers import CallAbort, Parser, fold
from thinkgate_parsers._format.catalog import find_format
from thinkgate_parsers._format.description import Format

from ..core.errors import SetupError
from ..core.request import Request, Turn
from ..dialects.chat.encode import assistant_message
from ..templates.rendering import Prompt, render
from .offline import choose_model, load_profile, read_request
from .settings import NO_ENGINE, configure


def run(arguments: Namespace) -> int:
    request = read_request(arguments.request) if arguments.request else Request("", [Turn("user", "Hello")])
    format, prompt = _format_and_prompt(arguments, request)
    head = prompt.head
    if arguments.thinking and format.reasoning:
        head = getattr(format.reasoning, "open" if arguments.thinking == "open" else "close")[0]
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"standard input is not UTF-8: {error}") from None
    parser = Parser(format, prompt=head, tools=request.tools if arguments.request else None, whole_calls=True)
    parser.prefill(prompt.prefill)
    events = parser.feed(text) + parser.finish(cut=arguments.cut)
    for event in events:
        if isinstance(event, CallAbort):
            print(
                "thinkgate: a call was",
                "cut, and is dropped" if event.cut else "malformed, and stays text",
                file=sys.stderr,
            )
    sys.stdout.buffer.write(json.dumps(assistant_message(fold(events)), ensure_ascii=False, indent=2).encode() + b"\n")
    return 0


def _format_and_prompt(arguments: Namespace, request: Request) -> tuple[Format, Prompt]:
    config, name = configure(arguments, needs_engine=False), arguments.model or request.model
    settings = choose_model(config, name)[1]
    if settings.upstream == NO_ENGINE and not settings.template and arguments.parser not in (None, "auto"):
        return find_format(arguments.parser), Prompt("")
    profile = load_profile(config, name)
    return profile.format, render(profile, request)
