"""Slips that have one reading. Each is made in the sample call of every format that it fits."""

import json
import re

import pytest

from tests.support.parsing import summary
from tests.support.samples import CALLS, CLOCK, EXHAUSTIVE, OSLO, ROOT, WEATHER, some_of, tool
from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Parser, Text, parse
from thinkgate_parsers._events import Slip
from thinkgate_parsers._format.description import KEY, NAME, builtin_formats, canonical
from thinkgate_parsers._format.writer import write_calls
from thinkgate_parsers._read.parser import SteerableParser
from thinkgate_parsers._read.state import Point, is_tag

FORMATS = builtin_formats()
TOOLS = (WEATHER, CLOCK)
ARGUMENTS = json.dumps(OSLO[1])
ENVELOPE = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'


def run(pieces, name, *, cut=False, tools=TOOLS, **options):
    parser = SteerableParser(name, tools=tools, **{"whole_calls": True} | options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut=cut)
    return events, parser.recoveries


def recovered(text, name, **options):
    """The reasoning, content, calls and kinds of slip, which must be the same whole and by character."""
    events, recoveries = run([text], name, **options)
    by_character, again = run(text, name, **options)
    assert (summary(by_character), again) == (summary(events), recoveries)
    return *summary(events), {recovery.kind for recovery in recoveries}


def opener(part):
    return canonical(part.open).strip()


def closer(part):
    return canonical(part.close).strip()


def value_closer(format, key):
    return format.arguments.tagged.close.replace(KEY, key).strip()


def swap(text, old, new):
    """The text with the last `old` replaced, or None if it has none."""
    before, found, after = text.rpartition(old) if old else ("", "", "")
    return before + new + after if found else None


def misspelt(text, marker):
    return is_tag(marker) and swap(text, marker, marker[:-3] + marker[-2:])


def has_wrapper(format):
    return format.call.open and format.section.open and not (format.section.optional or format.channels)


def without_any_opener(format, text):
    if format.channels or format.unmarked or not (format.envelope or format.arguments.literal.bare_keys):
        return None
    text = text.replace('"tool_call_id": "0", ', "")
    return text.replace(opener(format.section), "").replace(opener(format.call), "")


def as_envelope(format, text):
    if format.envelope or format.channels or format.call.head[0] != NAME or opener(format.call)[-1:] not in ("", ">"):
        return None
    end = closer(format.call) or closer(format.section)
    return end and end in text and text[: text.index("weather")] + ENVELOPE + text[text.rindex(end) :]


def with_json_for_tags(format, text):
    start = text.index(format.arguments.tagged.open.strip() + "city")
    return text[:start] + ARGUMENTS + text[text.rindex(closer(format.call)) :]


# Each damage is a kind of slip, and a function of a format and its sample that gives nothing where it does not fit.
ANY_CALL = {
    "no wrapper": (Slip.MISSING_WRAPPER, lambda f, t: has_wrapper(f) and swap(t, opener(f.section), "")),
    "no opener at all": (Slip.MISSING_OPENER, without_any_opener),
    "no opener in the section": (Slip.MISSING_OPENER, lambda f, t: has_wrapper(f) and swap(t, opener(f.call), "")),
    "no closer": (Slip.MISSING_CLOSER, lambda f, t: f.section.close and swap(t, closer(f.call), "")),
    "wrapper misspelt": (Slip.MISSPELT_MARKER, lambda f, t: misspelt(t, opener(f.section))),
    "opener misspelt": (Slip.MISSPELT_MARKER, lambda f, t: misspelt(t, opener(f.call))),
    "closer misspelt": (Slip.MISSPELT_MARKER, lambda f, t: misspelt(t, closer(f.call))),
    "wrapper's closer misspelt": (Slip.MISSPELT_MARKER, lambda f, t: misspelt(t, closer(f.section))),
    "opener with no bracket": (
        Slip.MISSPELT_MARKER,
        lambda f, t: has_wrapper(f) and swap(t, m := opener(f.call), m[1:]),
    ),
    "opener twice": (Slip.STRAY_MARKER, lambda f, t: is_tag(m := opener(f.section)) and swap(t, m, m * 2)),
    "closer twice": (
        Slip.STRAY_MARKER,
        lambda f, t: not f.section.drops_text and is_tag(m := closer(f.call)) and swap(t, m, m * 2),
    ),
    "foreign closer": (
        Slip.STRAY_MARKER,
        lambda f, t: not f.section.drops_text and swap(t, closer(f.call), closer(f.call) + "\n</use>"),
    ),
    "list left open": (Slip.BRACKET, lambda f, t: f.section.listed is True and swap(t, "]", "")),
    "an envelope": (Slip.OTHER_NOTATION, as_envelope),
    "a namespace": (
        Slip.QUALIFIED_NAME,
        lambda f, t: "functions." not in t and t.replace("weather", "functions.weather"),
    ),
    "other bars": (
        Slip.MISSPELT_MARKER,
        lambda f, t: any("｜" in marker for marker in f.openers) and t.replace("｜", "||"),
    ),
    "a padded name": (Slip.QUALIFIED_NAME, lambda f, t: f.envelope and swap(t, '"weather"', '" weather "')),
    "a fence": (Slip.OPEN_FENCE, lambda f, t: f.openers and not (f.unmarked or f.channels) and "~~~\n" + t),
}
JSON_CALL = {
    "trailing comma": (Slip.COMMA, lambda f, t: swap(t, "2}", "2, }")),
    "two commas": (Slip.COMMA, lambda f, t: swap(t, '"Oslo",', '"Oslo",,')),
    "no comma": (Slip.COMMA, lambda f, t: swap(t, '"Oslo",', '"Oslo"')),
    "a brace too many": (Slip.BRACKET, lambda f, t: '"id"' not in t and swap(t, "2}", "2}}")),
    "a brace too few": (Slip.BRACKET, lambda f, t: swap(t, "2}}", "2}")),
    "the wrong bracket": (Slip.BRACKET, lambda f, t: '"id"' not in t and swap(t, "2}", "2]")),
    "single quotes": (Slip.QUOTING, lambda f, t: t.replace('"', "'")),
    "bare keys": (Slip.QUOTING, lambda f, t: re.sub(r'"(city|days|name)":', r"\1:", t)),
    "wrapped": (Slip.WRAPPED_ARGUMENTS, lambda f, t: swap(t, ARGUMENTS, f'{{"arguments": {ARGUMENTS}}}')),
    "wrapped as text": (Slip.WRAPPED_ARGUMENTS, lambda f, t: swap(t, ARGUMENTS, json.dumps({"input": ARGUMENTS}))),
    "a Python call": (
        Slip.OTHER_NOTATION,
        lambda f, t: not f.unmarked and swap(t, ENVELOPE, "weather(city='Oslo', days=2)"),
    ),
}
TAGGED_CALL = {
    "first value unclosed": (
        Slip.MISSING_CLOSER,
        lambda f, t: f.arguments.tagged.unclosed == "never" and t.replace(value_closer(f, "city"), "", 1),
    ),
    "last value unclosed": (
        Slip.MISSING_CLOSER,
        lambda f, t: f.arguments.tagged.unclosed == "never" and swap(t, value_closer(f, "days"), ""),
    ),
    "value closed twice": (
        Slip.STRAY_MARKER,
        lambda f, t: not f.arguments.tagged.item and swap(t, m := value_closer(f, "days"), m * 2),
    ),
    "value's closer misspelt": (Slip.MISSPELT_MARKER, lambda f, t: misspelt(t, value_closer(f, "days"))),
    "tag misspelt": (
        Slip.MISSPELT_MARKER,
        lambda f, t: not f.arguments.tagged.item and misspelt(t, f.arguments.tagged.open),
    ),
    "no value opener": (Slip.MISSING_OPENER, lambda f, t: swap(t, f.arguments.tagged.value_open.strip(), "")),
    "no key opener": (
        Slip.MISSING_OPENER,
        lambda f, t: f.arguments.tagged.value_open and swap(t, f.arguments.tagged.open, ""),
    ),
    "no type label": (
        Slip.MISSING_OPENER,
        lambda f, t: f.arguments.tagged.type and re.sub(r' (string|type)="\w+"', "", t),
    ),
    "no quotes around a key": (
        Slip.QUOTING,
        lambda f, t: f.arguments.tagged.key_end == '">' and swap(t, '"days"', "days"),
    ),
    "wrapped": (
        Slip.WRAPPED_ARGUMENTS,
        lambda f, t: write_calls(f, [("weather", {"arguments": OSLO[1]})]),
    ),
    "JSON for tags": (Slip.OTHER_NOTATION, with_json_for_tags),
}
DELIMITED_CALL = {
    "ordinary quotes": (Slip.QUOTING, lambda f, t: t.replace(f.arguments.literal.quotes[0], '"')),
    "no opening quote": (Slip.QUOTING, lambda f, t: t.replace(f.arguments.literal.quotes[0], "", 1)),
    "no quotes": (Slip.QUOTING, lambda f, t: t.replace(f.arguments.literal.quotes[0], "")),
    "quoted keys": (Slip.QUOTING, lambda f, t: t.replace("days", '"days"')),
    "parentheses": (Slip.OTHER_NOTATION, lambda f, t: t.replace("{city:", "(city=").replace("days:2}", "days=2)")),
    "half a head": (Slip.MISSING_OPENER, lambda f, t: t.replace("call:", ":")),
}


def damages(format):
    if format.arguments.tagged:
        return ANY_CALL | TAGGED_CALL
    if format.writes_json:
        return ANY_CALL | JSON_CALL
    return ANY_CALL | (DELIMITED_CALL if format.arguments.literal.escapes == "none" else {})


DAMAGED = [
    pytest.param(name, text, kind, id=f"{name}: {what}")
    for name, format in FORMATS.items()
    for what, (kind, damage) in damages(format).items()
    if (text := damage(format, CALLS[name]))
]
JSON_FORMATS = [name for name, format in FORMATS.items() if format.writes_json]
TAG_FORMATS = [name for name, format in FORMATS.items() if format.arguments.tagged]
THINKING_FORMATS = [name for name, f in FORMATS.items() if f.reasoning and is_tag(opener(f.reasoning))]


def a_few(cases):
    return some_of(some_of(cases))


@pytest.mark.parametrize(("name", "text", "kind"), some_of(DAMAGED))
def test_a_slip_is_read_and_reported(name, text, kind):
    reasoning, content, calls, kinds = recovered(text, name)
    assert (reasoning, content.strip("~\n"), calls) == ("", "", [OSLO])
    assert kind in kinds
    assert summary(run([text], name, whole_calls=False)[0])[2] == [OSLO]


@pytest.mark.parametrize(("name", "text", "kind"), a_few(DAMAGED))
def test_nothing_is_recovered_when_that_is_off_or_the_tool_was_not_offered(name, text, kind):
    assert run([text], name, recover=False)[1] == run([text], name, tools=[CLOCK])[1] == []


@pytest.mark.parametrize("name", some_of(JSON_FORMATS))
def test_a_slip_is_malformed_when_recovery_is_off(name):
    text = CALLS[name].replace('"Oslo",', '"Oslo"')
    message = parse(text, name, tools=TOOLS, recover=False)
    assert not message.calls and '"Oslo" "days"' in message.content


@pytest.mark.parametrize(("name", "text", "kind"), a_few(DAMAGED)[:: 1 if EXHAUSTIVE else 4])
def test_a_damaged_call_that_is_cut_is_never_closed(name, text, kind):
    for end in range(len(text) + 1):
        events, recoveries = run([text[:end]], name, cut=True, whole_calls=False)
        if CallEnd() in events:
            assert summary(events)[2] == [OSLO] and end > text.index("2", text.index("days")) + 1
        else:
            assert not recoveries
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(event.text for event in events if isinstance(event, CallArguments)))


@pytest.mark.parametrize("name", some_of(list(FORMATS)))
def test_good_calls_report_no_slip(name):
    assert recovered(CALLS[name], name) == ("", "", [OSLO], set())
    assert recovered(write_calls(FORMATS[name], [OSLO, ("clock", {})]), name)[2:] == ([OSLO, ("clock", {})], set())


@pytest.mark.parametrize("name", some_of([name for name, f in FORMATS.items() if f.call.close and not f.channels]))
def test_two_calls_do_not_merge_when_the_first_lacks_its_closer(name):
    calls = [OSLO, ("weather", {"city": "Bergen"})]
    text = write_calls(FORMATS[name], calls).replace(closer(FORMATS[name].call), "", 1)
    assert recovered(text, name) == ("", "", calls, {Slip.MISSING_CLOSER})


@pytest.mark.parametrize("name", a_few(JSON_FORMATS))
@pytest.mark.parametrize(
    ("written", "value", "kind"),
    [
        ('"a\n\tb"', "a\n\tb", Slip.CONTROL_CHARACTER),
        (r'"\w+\.\"\u00e9"', '\\w+\\."é', Slip.UNKNOWN_ESCAPE),
        (r'"D:\usr"', "D:\\usr", Slip.UNKNOWN_ESCAPE),
        ("[True, None]", [True, None], Slip.QUOTING),
        ("[1, 2,]", [1, 2], Slip.COMMA),
    ],
)
def test_a_json_value_keeps_its_one_meaning(name, written, value, kind):
    calls = [("weather", {"city": value, "days": 2})]
    assert recovered(CALLS[name].replace('"Oslo"', written), name) == ("", "", calls, {kind})


@pytest.mark.parametrize("ending", ["]}}", "}]}", "}}]", "]}"])
def test_nested_arguments_may_end_in_the_wrong_brackets(ending):
    text = '<tool_call>{"name": "weather", "arguments": {"city": {"id": 1' + ending + "</tool_call>"
    assert recovered(text, "hermes") == ("", "", [("weather", {"city": {"id": 1}})], {Slip.BRACKET})


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": {"ids": [1}, "days": 2}}',  # `days` may belong to either object
        '{"city": {"id": 1, "days": 2}}',
        '{"city": {"id": 1}}, "days": 2}}',
        '{"city": "Oslo"], "days": 2}}',
        '{"city": ["Os" "lo"]}}',
        '{"city": [1,, 2]}}',
        '{"city": "it\\\'s"}}',
        '{"city": "say "hi" now"}}',
        '{"city": Oslo}}',
        '{"city": "Oslo"',
    ],
)
def test_json_with_two_readings_or_none_stays_text(arguments):
    text = f'<tool_call>{{"name": "weather", "arguments": {arguments}</tool_call>'
    assert recovered(text, "hermes") == ("", text, [], set())


def test_a_good_call_is_not_lost_to_an_attempt_at_the_one_before_it():
    for name, good, bad in (("longcat", "2}", '2"}'), ("lfm2", "'Oslo'", "'Oslo''"), ("minimax-m1", 'days"', "days")):
        assert recovered(CALLS[name].replace(good, bad) + CALLS[name], name)[2] == [OSLO]


def test_a_call_that_lacks_both_its_markers_is_never_begun():
    text = re.sub("<｜tool▁call▁(begin|end)｜>", "", CALLS["deepseek-v3"])
    parser = Parser("deepseek-v3", tools=TOOLS)
    assert CallStart not in map(type, [event for piece in text for event in parser.feed(piece)] + parser.finish())


def test_a_head_that_is_written_twice_is_no_call_of_its_own():
    head = '<invoke name="weather">'
    assert recovered(CALLS["minimax-m2"].replace(head, head * 2), "minimax-m2")[2] == [OSLO]


def test_an_id_does_not_become_an_argument_for_want_of_a_brace():
    assert recovered(CALLS["mistral-json"].replace("2}", "2"), "mistral-json")[2] == []


def test_a_string_left_open_does_not_swallow_the_next_call():
    broken = CALLS["hermes"].replace('Oslo", "days": 2', "Oslo")
    assert recovered(broken + CALLS["hermes"], "hermes") == ("", broken, [OSLO], set())


@pytest.mark.parametrize("name", some_of(TAG_FORMATS))
def test_a_tag_value_may_hold_other_markers(name):
    format = FORMATS[name]
    values = [f"a{closer(format.section)}\n{opener(format.call)}clock", "ends a line\n", "<br/>", f"x{format.end[:1]}"]
    values.append("x" + (misspelt(value_closer(format, "city"), value_closer(format, "city")) or ""))
    if not format.arguments.tagged.item:
        values.append(f"each {format.arguments.tagged.open} opens, and {closer(format.call)} closes")
    for value in values:
        calls = [("weather", {"city": value, "days": 2})]
        assert recovered(write_calls(format, calls), name) == ("", "", calls, set())


@pytest.mark.parametrize("name", some_of([name for name in TAG_FORMATS if not FORMATS[name].arguments.tagged.type]))
def test_loose_type_names_are_understood(name):
    tools = [tool("weather", city="str", days="Int64")]
    assert recovered(CALLS[name], name, tools=tools) == ("", "", [OSLO], {Slip.LOOSE_TYPE})
    assert json.loads(parse(CALLS[name], name, tools=tools, recover=False).calls[0].arguments)["days"] == "2"


def test_the_end_of_the_turn_closes_tags_only_if_no_parameter_is_left():
    text = CALLS["glm"].removesuffix("</tool_call>")
    assert recovered(text, "glm") == ("", "", [OSLO], {Slip.MISSING_CLOSER})
    first = text[: text.rindex("<arg_key>")]
    assert recovered(first, "glm") == ("", first, [], set())


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("hermes", CALLS["qwen-xml"], Slip.OTHER_NOTATION),
        ("qwen-xml", CALLS["hermes"], Slip.OTHER_NOTATION),
        ("cohere", CALLS["cohere"].replace("parameters", "arguments"), Slip.OTHER_NOTATION),
        (
            "k2-horizon",
            CALLS["k2-horizon"].replace("y>\n", "y>\n<ifm|arg_type>any</ifm|arg_type>"),
            Slip.OTHER_NOTATION,
        ),
        ("seed-oss", re.sub(r"=(\w+)", r' name="\1"', CALLS["seed-oss"]), Slip.MISSPELT_MARKER),
        ("minimax-m2", CALLS["minimax-m2"].replace("tool_call", "tool"), Slip.MISSPELT_MARKER),
        ("mistral-json", "[TOOL_CALLS]" + ENVELOPE, Slip.BRACKET),
        ("deepseek-v4", CALLS["deepseek-v32"], Slip.MISSPELT_MARKER),
        ("muse", CALLS["muse"].replace("weather", "weather.get"), Slip.QUALIFIED_NAME),
        ("deepseek-v4", CALLS["deepseek-v4"].replace("｜", "‖"), Slip.MISSPELT_MARKER),
        ("deepseek-v4", CALLS["deepseek-v4"].replace("｜", "｜｜"), Slip.MISSPELT_MARKER),
        ("deepseek-v4", CALLS["deepseek-v4"].replace("｜DSML｜", ""), Slip.OTHER_NOTATION),
        ("deepseek-v4", re.sub("｜DSML｜(?!tool)", "", CALLS["deepseek-v4"]), Slip.OTHER_NOTATION),
        ("qwen-xml", re.sub("</?minimax:tool_call>", "", CALLS["minimax-m2"]), Slip.OTHER_NOTATION),
        ("hermes", CALLS["minimax-m2"].replace("minimax:tool_call", "function_calls"), Slip.OTHER_NOTATION),
        ("kimi-k3", re.sub(r"(<\|close\|>\w+)<\|sep\|>", r"\1", CALLS["kimi-k3"]), Slip.MISSPELT_MARKER),
        ("harmony", CALLS["harmony"].replace("functions.", ""), Slip.HEADER),
        ("harmony", CALLS["harmony"].replace("<|message|>", ""), Slip.HEADER),
        ("muse", CALLS["muse"].replace("<|message|>", ""), Slip.HEADER),
    ],
)
def test_slips_of_single_formats(name, text, kind):
    reasoning, content, calls, kinds = recovered(text, name)
    assert (reasoning, content, calls) == ("", "", [OSLO]) and kind in kinds


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("harmony", "<|channel|>analysis Why.<|end|><|start|>assistant<|channel|>finalSo.<|return|>", Slip.HEADER),
        ("muse", " to=self<|message|>Why.<|eom|><|start|>assistant to=user So.", Slip.HEADER),
        ("muse", " to=self<|message|>Why.<|start|>assistant to=user<|message|>So.", Slip.MISSING_CLOSER),
        ("solar", "<|think|>Why.<|begin|>assistant<|content|>So.", Slip.MISSING_CLOSER),
        ("gemma4", "<|channel>thought\nWhy.<channel|><channel|>So.", Slip.STRAY_MARKER),
        ("gemma4", "<|channel>thought\nWhy.<channel|>So.<channel|>", Slip.STRAY_MARKER),
        ("gemma4", "<|channel>thought\nWhy.<channel|>So.<|channel>thought\n<channel|>", Slip.STRAY_MARKER),
        ("kimi-k3", "<|open|>think<|sep|>Why.<|close|>think<|open|>response<|sep|>So.", Slip.MISSPELT_MARKER),
        ("harmony", "<|channel|>analysis<|message|>Why.<|channel|>final<|message|>So.", Slip.MISSING_CLOSER),
        ("hermes", "<think>Why.</think>So.<|im_end|>\n<|im_start|>user\nThanks", Slip.TEXT_AFTER_END),
        ("glm", "<think>Why.</think>So.<|user|>Thanks", Slip.TEXT_AFTER_END),
        ("mistral", "[THINK]Why.[/THINK]So.</s>[INST]Thanks", Slip.TEXT_AFTER_END),
    ],
)
def test_slips_around_reasoning_and_answer(name, text, kind):
    assert recovered(text, name) == ("Why.", "So.", [], {kind})


@pytest.mark.parametrize("name", some_of(THINKING_FORMATS))
def test_a_further_block_of_reasoning_is_reasoning(name):
    start, end = opener(FORMATS[name].reasoning), closer(FORMATS[name].reasoning)
    block = f"{start}\nWhy.\n{end}\n"
    assert recovered(block + "So.", name, prompt=end) == ("Why.", "So.", [], {Slip.EXTRA_REASONING})
    assert recovered(f"Well.\n{block}So.", name, prompt=end)[:2] == ("Why.", "Well.\nSo.")
    for text in (f"{start} opens it and {end} ends it", f"So.\n{start}\nNever closed", f"```\n{block}```"):
        assert recovered(text, name, prompt=end) == ("", text, [], set())
    assert parse(block, name, prompt=end, recover=False).content == block


@pytest.mark.parametrize("name", some_of([name for name in THINKING_FORMATS if name != "kimi-k3"]))
def test_a_call_in_reasoning_is_real_if_only_the_closer_follows(name):
    start, end = opener(FORMATS[name].reasoning), closer(FORMATS[name].reasoning)
    text = f"Why.\n{CALLS[name]}\n{end}\n"
    assert recovered(text, name, prompt=start) == ("Why.", "", [OSLO], {Slip.CALL_IN_REASONING})
    assert recovered(text + "So.", name, prompt=start)[1:] == ("So.", [], set())
    assert recovered(text, name, prompt=start, cut=True)[2:] == ([], set())


@pytest.mark.parametrize("name", some_of([name for name, format in FORMATS.items() if format.end]))
def test_a_call_after_the_end_of_the_turn_is_not_run(name):
    text = f"{CALLS[name]}{FORMATS[name].end[0]}\nIt is sunny.\n{CALLS[name]}"
    assert recovered(text, name) == ("", "", [OSLO], {Slip.TEXT_AFTER_END})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", ENVELOPE + " is what I would send."),
        ("hermes", "I would send:\n" + ENVELOPE),
        ("hermes", f"```json\n{ENVELOPE}\n```"),
        ("hermes", f"```\n{CALLS['hermes']}\nand so on"),
        ("hermes", "It ends with <|im_end|>\nand no more."),
        ("hermes", "```\nHi<|im_end|>\n<|im_start|>user\n```"),
        ("mistral", "<s>Old</s>\n<b>New</b>"),
        ("glm", "weather is a tool, and clock is one too"),
        ("minimax-m2", 'Write <invoke name="clock"></invoke> to ask.'),
        ("minimax-m2", 'It begins:\n<invoke name="clock">'),
        ("minimax-m2", '<invoke name="other"></invoke>'),
        ("firefunction", "functools.partial binds arguments"),
    ],
)
def test_text_that_resembles_a_slip_stays_text(name, text):
    assert recovered(text, name) == ("", text, [], set())


def test_slips_in_a_draft_or_a_failed_call_are_not_reported():
    slipped = CALLS["hermes"].replace('"Oslo",', '"Oslo"')
    assert recovered(f"{slipped} No.</think>So.", "hermes", prompt="<think>")[1:] == ("So.", [], set())
    assert recovered(slipped.replace("2", "two"), "hermes")[2:] == ([], set())


def test_a_recovered_call_streams_as_a_good_one_does():
    text = CALLS["minimax-m2"].removeprefix("<minimax:tool_call>")
    assert Parser("minimax-m2", tools=TOOLS).feed(text[: text.index("lo<")])[-1] == CallArguments('{"city": "Os')


@pytest.mark.parametrize("text", ['{"answer": "a', '{"name": "Ada", "born', "weather is", "<think> is", "<table>"])
def test_an_answer_is_released_as_soon_as_it_is_no_call(text):
    assert Parser("glm", prompt="</think>", tools=TOOLS).feed(text) == [Text(text)]


def test_a_prefill_is_not_held_back_as_a_possible_call():
    parser = Parser("hermes", tools=TOOLS)
    parser.prefill('{"name"')
    assert parser.feed(": 1}") + parser.finish() == [Text(": 1}")]


@pytest.mark.parametrize("text", [ENVELOPE, CALLS["hermes"], "```\n" + CALLS["qwen-xml"]])
@pytest.mark.parametrize("point", [Point.CALL, Point.ARGUMENTS])
def test_no_recovered_call_gets_past_a_pause(text, point):
    parser = SteerableParser("qwen-xml", tools=TOOLS)
    parser.pause_at([point])
    assert summary(parser.feed(text) + parser.finish()) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "thought"), [("muse", " to=self<|message|>Why."), ("harmony", "<|channel|>analysis<|message|>Why.")]
)
def test_a_header_straight_after_a_message_counts_if_its_call_ends_the_turn(name, thought):
    call = write_calls(FORMATS[name], [OSLO]).lstrip()
    assert recovered(thought + call, name) == ("Why.", "", [OSLO], {Slip.MISSING_CLOSER})
    assert recovered(f"{thought}{call} Or not.", name) == (f"Why.{call} Or not.", "", [], set())
    answer = FORMATS[name].channels.answer_header + "So."
    assert recovered(answer + call, name) == ("", "So.", [OSLO], {Slip.MISSING_CLOSER})


@pytest.mark.parametrize("name", ["deepseek-v31", "deepseek-v4", "step3"])
def test_several_calls_may_all_have_other_bars(name):
    calls = [OSLO, ("clock", {}), OSLO]
    text = write_calls(FORMATS[name], calls).replace("｜", "||")
    assert recovered(text, name) == ("", "", calls, {Slip.MISSPELT_MARKER})


@pytest.mark.parametrize("name", some_of(TAG_FORMATS))
def test_a_key_that_is_repeated_for_a_list_gives_its_entries(name):
    tools = [tool("tag", ids={"type": "array", "items": {"type": "integer"}}, note="string")]
    text = write_calls(FORMATS[name], [("tag", {"ids": 1, "ids2": 2, "note": "a"})]).replace("ids2", "ids")
    assert recovered(text, name, tools=tools) == ("", "", [("tag", {"ids": [1, 2], "note": "a"})], {Slip.REPEATED_KEY})


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"input": "object"}, {"input": {}}),
        ({"city": "string"}, {"arguments": {"town": "Oslo"}}),
        ({"city": "string", "days": "integer"}, {"arguments": {"days": 2}}),
        ({"city": "string"}, {"arguments": {"city": "Oslo"}, "city": "Bergen"}),
        ({"city": "string"}, {"input": "Oslo"}),
    ],
)
def test_arguments_are_unwrapped_only_if_nothing_else_fits(parameters, arguments):
    text = write_calls(FORMATS["hermes"], [("f", arguments)])
    assert recovered(text, "hermes", tools=[tool("f", **parameters)]) == ("", "", [("f", arguments)], set())


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("hermes", CALLS["hermes"].removesuffix("</tool_call>"), Slip.MISSING_CLOSER),
        ("qwen-xml", CALLS["qwen-xml"].removesuffix("</tool_call>"), Slip.MISSING_CLOSER),
        ("nemotron-json", CALLS["nemotron-json"].removesuffix("</TOOLCALL>"), Slip.MISSING_CLOSER),
        ("qwen-xml", CALLS["qwen-xml"].removeprefix("<tool_call>"), Slip.MISSING_WRAPPER),
        ("qwen-xml", CALLS["qwen-xml"].replace("</parameter>\n", "", 1), Slip.MISSING_CLOSER),
        ("glm", CALLS["glm"].replace("2</arg_value>", "2"), Slip.MISSING_CLOSER),
        ("glm", CALLS["glm"].replace("</arg_value>", "", 1), Slip.MISSING_CLOSER),
        ("hermes", "<think>" + CALLS["hermes"], Slip.CALL_IN_REASONING),
        ("hermes", CALLS["hermes"].replace("arguments", "parameters"), Slip.OTHER_NOTATION),
        ("hermes", CALLS["hermes"].replace(ARGUMENTS, json.dumps(ARGUMENTS)), Slip.WRAPPED_ARGUMENTS),
    ],
)
def test_the_commonest_slips_are_reported_and_need_recovery_too(name, text, kind):
    assert recovered(text, name) == ("", "", [OSLO], {kind})
    assert recovered(text, name, tools=None)[2] == [OSLO]
    assert recovered(text, name, recover=False)[2] == []


@pytest.mark.parametrize("arguments", [f'"parameters": {ARGUMENTS}', f'"arguments": {json.dumps(ARGUMENTS)}'])
def test_an_envelopes_commonest_slips_are_read_for_a_tool_that_was_not_offered(arguments):
    text = f'<tool_call>{{"name": "weather", {arguments}}}</tool_call>'
    assert recovered(text, "hermes", tools=[CLOCK])[2] == [OSLO]


@pytest.mark.parametrize(("name", "text", "kind"), some_of(DAMAGED))
def test_with_recovery_off_a_slip_in_a_call_never_passes_for_a_faultless_reply(name, text, kind):
    _, content, calls = summary(run([text], name, recover=False)[0])
    assert calls != [OSLO] or content.strip()


def test_a_closer_that_is_an_end_token_is_not_missed():
    text = CALLS["apertus"].removesuffix("<|tools_suffix|>")
    assert recovered(text, "apertus") == recovered(text, "apertus", recover=False) == ("", "", [OSLO], set())


@pytest.mark.parametrize(
    ("name", "text", "recover"),
    [
        ("qwen-xml", "<tool_call>\n<function=weather>\n<parameter city Paris", True),
        ("qwen-xml", "<function=weather>\n<parameter city Paris", True),
        ("hermes", '<tool_call>{"name": "weather" 2}</tool_call>', True),
        ("hermes", CALLS["hermes"].replace('"', "'"), False),
        ("harmony", " to=functions.weather<|message|>Oslo", True),
    ],
)
def test_a_call_that_breaks_before_its_first_argument_is_malformed(name, text, recover):
    events, _ = run(text, name, recover=recover, whole_calls=False)
    assert events.count(CallAbort(cut=False)) == 1
    assert text.endswith(summary(events)[1]) and summary(events)[1]


def test_an_opener_in_prose_is_no_malformed_call():
    assert run(["The <tool_call> tag opens a call."], "glm")[0] == [Text("The <tool_call> tag opens a call.")]


def test_the_manual_lists_every_kind():
    manual = (ROOT / "docs" / "recovery.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == set(Slip)
