"""What must hold for every built-in format."""

import json
import re
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.parsing import events_of, read, summary
from tests.support.samples import CALLS, OSLO, ROOT, some_of, tool
from thinkgate_parsers import CallArguments, CallEnd, CallStart, Format, Parser
from thinkgate_parsers._events import merged
from thinkgate_parsers._format.description import aliases, builtin_formats, format_name
from thinkgate_parsers._format.writer import write_calls

FORMATS = builtin_formats()
every_format = pytest.mark.parametrize("name", FORMATS)
some_formats = pytest.mark.parametrize("name", some_of(list(FORMATS)))

TEXT = st.text("ab <>/\"'\\{}[],:=\n\t&é潮🌊", max_size=12)
VALUES = st.recursive(
    TEXT | st.integers(-(10**20), 10**20) | st.booleans() | st.sampled_from([0.5, -1.25e-7]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "name"]), inner, max_size=2),
    max_leaves=4,
)


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(member) for key, member in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [*map(schema_of, value)]}}
    return {"const": value}


@st.composite
def written_calls(draw):
    arguments = draw(st.lists(st.dictionaries(st.sampled_from(["a", "name", "b_2"]), VALUES), min_size=1, max_size=3))
    calls = [(f"tool-{at}.x", members) for at, members in enumerate(arguments)]
    return calls, [tool(name, **schema_of(members)["properties"]) for name, members in calls]


def has_ambiguous_lists(value):
    """Nested tags do not show whether an entry is empty text, an empty list or an empty object."""
    if isinstance(value, list):
        return (
            len({type(item) for item in value}) > 1
            or any(map(has_ambiguous_lists, value))
            or (len(value) > 1 and isinstance(value[0], list | dict))
        )
    return isinstance(value, dict) and any(map(has_ambiguous_lists, value.values()))


def split(text, cuts):
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


def without_ids(events):
    return [event.name if isinstance(event, CallStart) else event for event in merged(events)]


def test_every_format_has_a_sample():
    assert CALLS.keys() == FORMATS.keys()


@every_format
def test_reads_a_call(name):
    assert read(CALLS[name], name) == ("", "", [OSLO])


@every_format
@pytest.mark.parametrize("odd", ["files@read", "@scope/get:v2", "a+b(c)"])
def test_reads_a_call_to_an_offered_name_with_punctuation(name, odd):
    tools = [tool(offered, city="string", days="integer") for offered in ("files", odd, odd + "@")]
    assert read(CALLS[name].replace("weather", odd), name, tools=tools) == ("", "", [(odd, OSLO[1])])


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.end])
def test_drops_an_end_token_that_the_engine_shows(name):
    assert read(CALLS[name] + FORMATS[name].end[0], name) == ("", "", [OSLO])


@every_format
def test_a_call_is_text_when_no_tools_are_offered(name):
    _, content, calls = read(CALLS[name], name, tools=[])
    assert not calls and "Oslo" in content


@every_format
def test_arguments_stream_before_the_call_ends(name):
    text = CALLS[name].replace("Oslo", "Oslo and a long way beyond it")
    events = Parser(name, tools=[tool("weather", city="string")]).feed(text[: text.index("beyond")])
    assert "Oslo and a long way" in "".join(event.text for event in events if isinstance(event, CallArguments))


@some_formats
@given(written=written_calls())
def test_reads_back_what_it_writes(name, written):
    calls, tools = written
    tags = FORMATS[name].arguments.tagged
    assume(not (tags and tags.item and any(has_ambiguous_lists(arguments) for _, arguments in calls)))
    assert json.dumps(read(write_calls(FORMATS[name], calls), name, tools=tools)) == json.dumps(("", "", calls))


@every_format
@given(data=st.data(), cuts=st.lists(st.integers(0, 999), max_size=12), cut=st.booleans(), whole=st.booleans())
def test_any_split_of_any_text_gives_the_same_events(name, data, cuts, cut, whole):
    format, sample = FORMATS[name], CALLS[name]
    part_of_sample = st.builds(
        lambda a, b: sample[a:][:b], st.integers(0, 9) | st.integers(0, 200), st.integers(0, 200)
    )
    words = st.sampled_from([*format.markers(), *format.end, sample, "\n", "```", "weather"])
    text = "".join(data.draw(st.lists(words | part_of_sample | TEXT, max_size=8)))
    prompt = data.draw(st.sampled_from(["", *(format.reasoning.open if format.reasoning else ())]))
    results = [
        events_of(pieces, name, cut=cut, whole=whole, prompt=prompt) for pieces in ([text], text, split(text, cuts))
    ]
    assert without_ids(results[0]) == without_ids(results[1]) == without_ids(results[2])


@some_formats
@given(written=written_calls(), data=st.data(), by_limit=st.booleans(), whole=st.booleans())
def test_no_cut_yields_a_call_that_the_model_did_not_write(name, written, data, by_limit, whole):
    calls, tools = written
    text = write_calls(FORMATS[name], calls)
    everything = summary(events_of([text], name, tools=tools))[2]
    events = events_of([text[: data.draw(st.integers(0, len(text)))]], name, cut=by_limit, whole=whole, tools=tools)
    finished = summary(events)[2]
    assert finished == everything[: len(finished)]


@every_format
def test_a_call_cut_at_any_character_is_left_open_and_leaves_no_text(name):
    text = CALLS[name]
    for end in some_of(range(text.index("Oslo"), len(text))):
        streamed = events_of([text[:end]], name, cut=True, whole=False)
        assert summary(streamed) == read(text[:end], name, cut=True)
        if CallEnd() in streamed:
            assert summary(streamed)[2] == [OSLO]
        else:
            assert summary(streamed) == ("", "", [])
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(event.text for event in streamed if isinstance(event, CallArguments)))


@pytest.mark.parametrize(
    ("alias", "name"),
    [("qwen3_coder", "qwen-xml"), ("deepseek_v31", "deepseek-v31"), ("poolside_v1", "glm"), ("OpenAI", "harmony")],
)
def test_engines_names_are_aliases(alias, name):
    assert format_name(alias) == name


def test_no_alias_names_two_formats():
    assert all(format_name(alias) == name for name in FORMATS for alias in (name, *aliases(name)))


def test_an_unknown_name_is_answered_with_the_nearest():
    with pytest.raises(ValueError, match="'hermes'"):
        Parser("hermez")


def test_a_format_that_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="needs a name"):
        Format.model_validate({"call": {"open": "<a>"}})


@every_format
def test_the_manual_lists_the_format_and_its_aliases(name):
    rows = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8").splitlines()
    row = next(row for row in rows if row.startswith(f"| `{name}` "))
    assert all(f"`{alias}`" in row for alias in aliases(name))


def test_the_manual_counts_the_formats_and_those_that_were_never_checked():
    manual = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    unchecked = re.findall(r"^\| `[\w-]+` \| [^|†]+ † \|", manual, re.MULTILINE)
    assert f"There are {len(FORMATS)}. Of these, {len(unchecked)} were never checked" in manual


def test_the_package_stands_alone():
    code = "import sys, thinkgate_parsers.integration; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"thinkgate", "fastapi", "starlette", "httpx", "uvicorn", "jinja2"} & set(loaded)
