"""What a program that scores replies learns of a text's faults from the public API."""

import pytest

from tests.support.samples import CALLS, EXHAUSTIVE, WEATHER
from thinkgate_parsers import CallAbort, Message, Parser, fold, parse

CALL = CALLS["hermes"]
ENVELOPE = CALL.split("\n")[1]
# Each: a text, the slip that is recovered, and the kinds of problem with recovery off.
SLIPS = [
    (CALL.replace("}}", ",}}"), "comma", ["malformed"]),
    (CALL.replace('"', "'"), "quoting", ["malformed"]),
    (CALL.replace("}}", "}"), "bracket", ["malformed"]),
    (CALL.removesuffix("</tool_call>"), "missing closer", ["malformed"]),
    (CALL.replace("arguments", "parameters"), "other notation", ["malformed"]),
    ('<tool_call>{"name": "weather", "arguments": "{}"}</tool_call>', "wrapped arguments", ["malformed"]),
    (CALL.removeprefix("<tool_call>"), "missing opener", []),
    ("<think>So." + CALL, "call in reasoning", []),
]


def problems_of(text, format="hermes", *, cut=False, recover=True):
    """The problems, which must be the same whole and streamed by character."""
    problems = parse(text, format, tools=[WEATHER], cut=cut, recover=recover).problems
    parser = Parser(format, tools=[WEATHER], recover=recover)
    events = [event for character in text for event in parser.feed(character)] + parser.finish(cut=cut)
    assert fold(events, parser.problems).problems == problems
    return [(problem.kind, problem.message) for problem in problems]


@pytest.mark.parametrize("format", CALLS)
def test_a_good_call_has_none(format):
    assert problems_of(CALLS[format], format) == []


@pytest.mark.parametrize(("text", "slip", "without_recovery"), SLIPS)
def test_a_mended_call_is_marked_and_is_no_call_with_recovery_off(text, slip, without_recovery):
    assert problems_of(text) == [("recovered", f"A slip was recovered: {slip}.")]
    assert [kind for kind, _ in problems_of(text, recover=False)] == without_recovery
    assert parse(text, "hermes", tools=[WEATHER], recover=False).calls == ()


XML = CALLS["qwen-xml"]


@pytest.mark.parametrize(
    ("format", "text", "reason", "before"),
    [
        ("hermes", CALL.replace('"Oslo"', "Os"), "`Os` has no quotes", '{"city": Os'),
        ("hermes", CALL.replace("Oslo", 'Os"lo'), "`,` or `}` was expected", '{"city": "Os"'),
        ("hermes", CALL.replace('"days":', '"days"'), "`:` was expected", '"days"'),
        ("hermes", CALL.replace("2}}", '"2}}'), "a string never ends", '"2}}'),
        ("hermes", CALL.replace("2}}\n", '"2}}\n ') + CALL, "runs on past its end", "</tool_call>"),
        ("hermes", CALL.replace("Oslo", r"C:\temp\data"), "two readings", '"days": 2}'),
        ("pythonic", '[weather(city="A", city="B")]', "the key `city` is repeated", "city="),
        ("qwen-xml", XML.replace("=city>", " city"), "`<parameter=` or `</function>` was", "<function=weather>"),
        ("qwen-xml", XML.replace("days", "city"), "the argument `city` is repeated", r"\n<parameter=city>"),
        ("qwen-xml", XML[: XML.index("lo")], "a value never ends", r"<parameter=city>\nOs"),
        ("harmony", CALLS["harmony"].replace("2}", "two}"), "`two` has no quotes", '"days": two'),
    ],
)
def test_a_malformed_call_says_why_and_where(format, text, reason, before):
    [(kind, message)] = problems_of(text, format)
    assert kind == "malformed" and message.startswith("The call to weather was malformed: ")
    assert reason in message and message.endswith(f"{before}`.")


@pytest.mark.parametrize("format", CALLS)
def test_each_malformed_call_has_one_short_reason_that_no_split_changes(format):
    call = CALLS[format]
    for at in range(0, len(call), 1 if EXHAUSTIVE else 7):
        text = call[:at] + "§" * 100 + call[at + 1 :]
        parser = Parser(format, tools=[WEATHER])
        aborts = (parser.feed(text) + parser.finish()).count(CallAbort(cut=False))
        messages = [message for kind, message in problems_of(text, format) if kind == "malformed"]
        assert len(messages) == aborts and all(len(message) < 300 and "\n" not in message for message in messages)


def test_each_call_counts():
    broken = CALL.replace('"Oslo"', "Os")
    text = SLIPS[0][0] + broken + SLIPS[0][0] + broken + CALL[:-20]
    assert [kind for kind, _ in problems_of(text, cut=True)] == [*["recovered"] * 2, *["malformed"] * 2, "cut"]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("<think>Wh", " inside its reasoning"),
        ("<think>Why.</think>", ""),
        ("<think>Why.</think>So", " inside its answer"),
        ("So." + CALL[:15], " inside a call, which must not be run"),
        ("So." + CALL, ""),
    ],
)
def test_a_cut_names_its_place(text, place):
    assert problems_of(text, cut=True) == [("cut", f"The token limit or the context cut the reply{place}.")]


def test_a_slip_in_a_prefill_is_not_the_models():
    parser = Parser("hermes", tools=[WEATHER])
    parser.prefill(SLIPS[0][0] + "Now ")
    assert fold(parser.feed("then.") + parser.finish(), parser.problems).problems == ()


def test_a_message_equals_one_that_was_built_without_problems():
    message = parse("<think>Why.</think>So", "hermes", cut=True)
    assert message.problems and message == Message("Why.", "So", ()) and message in {Message("Why.", "So")}


def test_a_dict_is_a_formats_description():
    (call,) = parse(f"<do>{ENVELOPE}</do>", {"call": {"open": "<do>", "close": "</do>"}, "envelope": {}}).calls
    assert call.name == "weather"
    with pytest.raises(ValueError, match="a call needs a name"):
        Parser({"call": {"open": "<do>"}})
