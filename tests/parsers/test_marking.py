"""The spans of a reply's text, in every format."""

import pytest
from msgspec import structs

from tests.support.samples import WEATHER
from thinkgate.core.prompt import Prompt, Rendered
from thinkgate.pipeline.reader import ParserSettings
from thinkgate.pipeline.recording import Case, _describe_parser
from thinkgate_parsers import fold
from thinkgate_parsers._format.description import builtin_formats
from thinkgate_parsers.integration import write_calls

FORMATS = builtin_formats()


def sample(format):
    """A prompt, and a reply with reasoning if the format has any, and then a call."""
    call = write_calls(format, [("weather", {"city": "Oslo"})])
    if (channels := format.channels) and channels.reasoning:
        word = channels.reasoning[0]
        header = (
            word if word in channels.body else channels.answer_header.replace((channels.answer or [""])[0], word, 1)
        )
        return f"PRIVATE{channels.start}{header}", f"Why.{channels.close[0]}{channels.start}{call}"
    if format.reasoning and not channels:
        return f"PRIVATE{format.reasoning.open[0]}", f"Why.{format.reasoning.close[0]}{call}"
    return f"PRIVATE{channels.start if channels else ''}", call


@pytest.mark.parametrize("name", FORMATS)
def test_spans_cover_what_was_read_in_any_split_and_a_case_reads_the_same(name):
    prompt, text = sample(FORMATS[name])
    settings = ParserSettings(FORMATS[name], [WEATHER["function"]], True, True, marks_spans=True)
    results = []
    for pieces in [text], text:
        parser = settings.parser(Prompt((Rendered(prompt),)))
        reply = fold([event for piece in pieces for event in parser.feed(piece)] + parser.finish())
        results.append(
            [(kind, text[start:end].strip()) for kind, start, end in parser.spans() if text[start:end].strip()]
        )
    *others, (kind, call) = results[0]
    assert results[0] == results[1] and kind == "call" and "Oslo" in call and "Why." not in call
    assert others == [
        (kind, part) for kind, part in (("reasoning", reply.reasoning), ("content", reply.content)) if part
    ]
    case = Case(text=text, **structs.asdict(_describe_parser(settings, Prompt((Rendered(prompt),)))))
    again = case.parser()
    replayed = fold(again.feed(text) + again.finish())
    assert (replayed.reasoning, replayed.calls[0].arguments) == (reply.reasoning, reply.calls[0].arguments)
    assert "PRIVATE" not in case.model_dump_json()
