"""Reads model text with the parser alone."""

import json

from thinkgate_parsers import Parser, fold

from .samples import CLOCK, WEATHER


def events_of(pieces, format, *, cut=False, whole=True, prompt="", tools=(WEATHER, CLOCK)):
    parser = Parser(format, prompt=prompt, tools=tools, whole_calls=whole)
    return [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut=cut)


def summary(events):
    message = fold(events)
    return message.reasoning, message.content, [(call.name, json.loads(call.arguments)) for call in message.calls]


def read(text, format, **options):
    """The reasoning, content and calls, which must be the same whole and by character."""
    result = summary(events_of([text], format, **options))
    assert summary(events_of(text, format, **options)) == result
    return result
