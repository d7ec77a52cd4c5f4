"""A call's arguments are the ones that the model meant, or there is no call."""

import json
import re
from random import Random

import pytest

from tests.support.parsing import events_of, read, summary
from tests.support.samples import CALLS, CLOCK, EXHAUSTIVE, OSLO, WEATHER, some_of, tool
from thinkgate_parsers import CallArguments, CallEnd, Parser, parse
from thinkgate_parsers._format.description import KEY, builtin_formats, stripped
from thinkgate_parsers._format.writer import write_calls

FORMATS = builtin_formats()
TAG_FORMATS = [name for name, format in FORMATS.items() if format.arguments.tagged]
ESCAPING_FORMATS = [
    name for name, f in FORMATS.items() if not f.arguments.tagged and f.arguments.literal.escapes != "none"
]
ROUNDS = 200 if EXHAUSTIVE else 15
SAVE = tool("save", path="string", text="string", mode="integer")
TOOLS = (SAVE, WEATHER, CLOCK)


def calls_in(text, name, tools=TOOLS, **options):
    return [(call.name, json.loads(call.arguments)) for call in parse(text, name, tools=tools, **options).calls]


def saving(text):
    """Calls that have the text as their first argument, and as their last."""
    return [("save", {"text": text, "path": "a"})], [("save", {"path": "a", "text": text})]


def tag(format, key, value):
    """One argument's tags, as the format writes them."""
    without = write_calls(format, [("save", {})])
    text = write_calls(format, [("save", {key: value})])
    start = text.index(format.arguments.tagged.open + key)
    return text[start : start + len(text) - len(without)].strip()


def closer_of(format, key):
    return format.arguments.tagged.close.replace(KEY, key).strip()


def opening_of(format, key):
    return tag(format, key, "@").partition("@")[0]


# Any string


def may_hold_its_own_end(name, value):
    """Whether the string holds a marker that begins or ends a value, in a format that cannot escape it."""
    if name in ESCAPING_FORMATS:
        return False
    format = FORMATS[name]
    tags = format.arguments.tagged
    if tags is None:
        return format.arguments.literal.quotes[0] in value
    markers = stripped(tags.open, tags.value_open, closer_of(format, "text"), *format.call.close[:1])
    return any(marker in value for marker in markers) or bool(tags.verbatim and tags.verbatim.close[0] in value)


def continues_the_call(format, value, examples):
    """Whether the string closes what it never opened, and at once opens another argument or call.

    The text is then the very one that a model writes for other calls, at least up to there, so no reader can tell.
    """
    for example in examples:
        value = value.replace(example, f"{format.openers[0]}…")
    tags = format.arguments.tagged
    closers = stripped(*format.call.close, *format.section.close)
    closers += (closer_of(format, "text"),) if tags else (format.arguments.literal.quotes[0] + ",",)
    openers = stripped(*format.call.open, *format.section.open) + ((tags.open,) if tags else ("x:",))
    return any(closer + opener in re.sub(r"\s+(?=[<\]x])", "", value) for closer in closers for opener in openers)


@pytest.mark.parametrize("name", FORMATS)
def test_any_string_comes_back_exact_or_gives_no_call(name):
    format, random = FORMATS[name], Random(name)
    own = write_calls(format, [("save", {"path": "p", "text": "t", "mode": 1})])
    examples = [CALLS[name], own, write_calls(format, [OSLO, ("clock", {})])]
    markers = [marker.replace(KEY, "text") for marker in format.markers()] + re.findall("<[^<>]*>", own)
    words = ["a", " ", "\n", "word ", "`", '"', "'", "}", ")", ",", "x:", "\\", *format.end]
    kinds = [markers or words, markers or words, words, words, [*examples, CALLS["hermes"], CALLS["qwen-xml"]]]
    for _ in range(ROUNDS):
        value = "".join(random.choice(random.choice(kinds)) for _ in range(random.randint(1, 6)))
        members = [("path", "a"), ("mode", 3)]
        members.insert(random.randint(0, 2), ("text", value))
        calls = [("save", dict(members))]
        calls = random.choice([calls, [*calls, OSLO], [OSLO, *calls]])
        text = write_calls(format, calls)
        got = calls_in(text, name)
        if not may_hold_its_own_end(name, value):
            assert got == calls
        elif not continues_the_call(format, value, examples):
            assert all(call in calls for call in got), value
        pieces = re.findall(f"(?s).{{1,{random.randint(1, 9)}}}", text)
        assert summary(events_of(pieces, name, whole=False, tools=TOOLS))[2] == got


@pytest.mark.parametrize("name", some_of(TAG_FORMATS))
def test_tags_that_balance_are_a_part_of_the_value(name):
    format = FORMATS[name]
    own = write_calls(format, [("save", {"path": "p", "text": "t"})])
    values = [
        f"cat <<EOF\n{CALLS[name]}\nEOF",
        CALLS[name].strip(),
        f"Twice:\n{own}\n{own}\nin a row.",
        f"<job>\n  {tag(format, 'depth', '4')}\n  {tag(format, 'width', '9')}\n</job>",
        f"<job>\n  {tag(format, 'path', '/srv')}\n  {tag(format, 'mode', '1')}\n</job>",
        f"See {tag(format, 'text', 'x')}",
    ]
    if format.arguments.tagged.verbatim:
        values = [value for value in values if "]]>" not in value]
    for value in values:
        for calls in saving(value):
            assert read(write_calls(format, [*calls, OSLO]), name, tools=TOOLS) == ("", "", [*calls, OSLO])
            assert calls_in(write_calls(format, calls), name, recover=False) == calls


@pytest.mark.parametrize("name", some_of(TAG_FORMATS))
def test_a_tag_that_is_only_mentioned_is_a_part_of_the_value(name):
    format = FORMATS[name]
    opening, closer = opening_of(format, "path").strip(), closer_of(format, "text")
    for value in (f"a{opening}b", f"Write `{opening}` first", f"End with `{closer}`", f"End with {closer} and go on"):
        if format.arguments.tagged.unclosed == "line" or "\n" not in value:
            for calls in saving(value):
                assert read(write_calls(format, calls), name, tools=TOOLS) == ("", "", calls)


@pytest.mark.parametrize("name", ["qwen-xml", "minimax-m2"])
def test_a_file_may_end_in_the_closer_of_an_element_that_it_opened(name):
    for calls in saving("<parameter>\n  <depth>4</depth>\n</parameter>"):
        assert read(write_calls(FORMATS[name], calls), name, tools=TOOLS) == ("", "", calls)


@pytest.mark.parametrize("name", some_of([name for name in TAG_FORMATS if not FORMATS[name].arguments.tagged.verbatim]))
def test_a_value_with_two_readings_gives_no_call(name):
    format = FORMATS[name]
    padding, closer = format.arguments.tagged.padding, closer_of(format, "text")
    ending = write_calls(format, [("save", {"text": "@"})]).partition("@")[2]
    for value in (
        f"x{padding}{closer}",  # or the closer is written twice
        f"x{ending} and more",  # or text follows the call
        f"x{padding}{closer} oops {opening_of(format, 'mode')}1",  # or there is junk between two arguments
        f"x{padding}{closer}{opening_of(format, 'path')}b",  # or a key is repeated
        f'say("x{closer}{opening_of(format, "other")}")',  # or the model made a parameter up
    ):
        if "oops" in value and format.arguments.tagged.item:
            continue  # there each closer names its key
        assert read(write_calls(format, saving(value)[1]), name, tools=TOOLS)[2] == [], value


@pytest.mark.parametrize("name", ["gemma4", "functiongemma"])
def test_no_example_is_run_from_a_string_that_holds_its_own_delimiter(name):
    for calls in saving(f"First {CALLS[name]}, then {CALLS[name]}{CALLS[name]} and no more"):
        assert read(write_calls(FORMATS[name], calls), name, tools=TOOLS)[2] == []


def test_a_model_that_stops_inside_a_value_after_an_example_has_made_no_call():
    text = write_calls(FORMATS["qwen-xml"], saving(f"Example: {CALLS['qwen-xml']}@")[1]).partition("@")[0]
    assert read(text, "qwen-xml", tools=TOOLS) == ("", text, [])


def test_a_value_streams_through_the_tags_inside_it():
    value = '<a>\n<parameter name="x">1</parameter>\n<parameter name="y">2</parameter>\nand on'
    events = Parser("minimax-m2", tools=TOOLS).feed(f'<invoke name="save"><parameter name="text">{value}')
    assert events[-1] == CallArguments(json.dumps({"text": value})[:-2])


def test_a_call_is_complete_once_the_next_one_begins():
    text = CALLS["qwen-xml"] + CALLS["qwen-xml"].partition("Oslo")[0]
    assert CallEnd() in Parser("qwen-xml", tools=TOOLS).feed(text)


def test_looking_ahead_is_bounded():
    call = write_calls(FORMATS["glm"], saving("an <arg_value> tag" + "." * 1000)[1])
    parser = Parser("glm", tools=TOOLS)
    events = parser.feed(call * 300) + parser.finish()
    assert 0 < events.count(CallEnd()) < 300
    assert parser._cursor._reread < 10 * len(call) * 300


def test_failed_calls_do_not_each_read_all_those_after_them():
    # Each call opens a string that nothing later closes, so it fails only at the end of the text.
    broken = "".join(f">>>weather\n{{city: {quote}Os " for quote in ('"""', "'''", "'"))
    text = broken + "and so on " * 500
    parser = Parser("functionary-v32", tools=TOOLS, whole_calls=True)
    assert summary(parser.feed(text) + parser.finish()) == ("", text, [])
    assert parser._cursor._reread < 1.5 * len(text)


# One damaged character

STRINGS = ('print("hi")\nrun(["del", "C:\\temp\\data"], {"a": 1})', 'x = {"a": "b"}', 'say "b": "c"', 'f("x")]', "a\\")
DAMAGE = ("", "", "", *"x{}[]()\",:<>/=' \\")
_LIST = {"type": "array", "items": {"type": "string"}}
_OBJECT = tool("_", ZA="integer", ZB="string")["function"]["parameters"]
CAPITAL_TOOLS = (tool("ZS", ZP="string", ZT="string", ZL=_LIST, ZO=_OBJECT, ZM="integer"), tool("ZW", ZC="string"))


def places_of_syntax(name, calls, string):
    """The text of the calls, with the string for "@@", and the places in it that are no name, key or value."""
    sample = write_calls(FORMATS[name], calls)
    calls = json.loads(json.dumps(calls).replace('"@@"', json.dumps(string)))
    text = write_calls(FORMATS[name], calls)
    data = {at for word in re.finditer(r"Z[A-Z]|\b[OPQRU78]\b", text) for at in range(*word.span())}
    data.update(range(sample.index("@@"), sample.index("@@") + len(text) - len(sample) + 2))
    if name in ESCAPING_FORMATS:
        data -= {escape.start() for escape in re.finditer(r"\\.", text)}
    places = [at for at in range(len(text)) if at not in data and not text[at].isspace()]
    return [tuple(call) for call in calls], text, places


def is_well_formed(text, name, calls):
    """Whether the damaged text is itself a faultless way of writing these other calls."""
    if name not in ESCAPING_FORMATS:
        return "".join(write_calls(FORMATS[name], calls).split()) == "".join(text.split())
    is_all_read = not parse(text, name, tools=CAPITAL_TOOLS, recover=False).content.strip()
    return is_all_read and calls_in(text, name, CAPITAL_TOOLS, recover=False) == calls


@pytest.mark.parametrize("name", FORMATS)
def test_one_damaged_character_gives_the_original_arguments_or_no_call(name):
    random = Random(name)
    strings = [*STRINGS]
    if name in ESCAPING_FORMATS or (name in TAG_FORMATS and not FORMATS[name].arguments.tagged.verbatim):
        strings.append(f"Like so:\n{CALLS[name]}\nand no more")
    for _ in range(ROUNDS // 5):
        others = [("ZP", "P"), ("ZL", ["Q", "R"]), ("ZO", {"ZA": 7, "ZB": "U"}), ("ZM", 8)]
        members = random.sample(others, random.randint(0, 4))
        members.insert(random.randint(0, len(members)), ("ZT", "@@"))
        calls = [("ZS", dict(members)), ("ZW", {"ZC": "O"})][: random.randint(1, 2)]
        calls, text, places = places_of_syntax(name, calls, random.choice(strings))
        assert calls_in(text, name, CAPITAL_TOOLS) == calls
        for at in random.sample(places, min(len(places), 12)):
            damage = "" if text[at] == "\\" else random.choice(DAMAGE)
            damaged = text[:at] + damage + text[at + 1 :]
            got = calls_in(damaged, name, CAPITAL_TOOLS)
            assert all(call in calls for call in got) or is_well_formed(damaged, name, got), damaged


@pytest.mark.parametrize("name", some_of(ESCAPING_FORMATS))
@pytest.mark.parametrize(
    "written", [r"del C:\temp\data", r"\bfoo\d+", r"C:\new\docs", r"\\server\share", r"print(\"hi\") \d\r"]
)
def test_a_string_whose_backslashes_have_two_readings_gives_no_call(name, written):
    assert read(CALLS[name].replace("Oslo", written), name)[2] == []


@pytest.mark.parametrize("written", [r"caf\u00", r"caf\u00e", r"\u12 and on", r"\u00zz"])
def test_a_broken_unicode_escape_is_not_kept_as_text(written):
    assert read(CALLS["hermes"].replace("Oslo", written), "hermes")[2] == []


@pytest.mark.parametrize("name", ["harmony", "mistral", "functionary-v32", "llama3-json", "hermes"])
@pytest.mark.parametrize("written", [r'print(\"hi")', r'{\"a\": \"b"}', r'{\"a\": {\"b"}}'])
def test_a_quote_that_lost_its_backslash_does_not_cut_the_value_short(name, written):
    assert read(CALLS[name].replace('Oslo", "days": 2', f'{written}"'), name)[2] == []


@pytest.mark.parametrize("members", ['"city": "Oslo"', '"arguments": {"city": "Oslo"}, "days": 2', '"argumnts": {}'])
def test_an_argument_outside_the_arguments_is_not_dropped(members):
    assert read(f'<tool_call>{{"name": "weather", {members}}}</tool_call>', "hermes")[2] == []


@pytest.mark.parametrize("name", ["qwen-xml", "deepseek-v4", "gemma4", "pythonic", "minimax-m3"])
def test_a_repeated_key_loses_neither_value_in_silence(name):
    text = write_calls(FORMATS[name], [("weather", {"city": "Oslo", "town": "Bergen"})]).replace("town", "city")
    assert read(text, name) == ("", text, [])
