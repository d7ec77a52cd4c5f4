"""A file as people really save or type it reads the same as a clean one, and an error names the file and the line."""

import io
import json
import sys

import pytest

from tests.support.samples import CALLS, CHATML, HELLO, WEATHER
from thinkgate.cli import _arguments
from thinkgate.cli.offline import read_case, read_request, run_parse
from thinkgate.config.file import read_config
from thinkgate.core.errors import SetupError
from thinkgate.sources.files import load_source

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.fixture
def parsed(monkeypatch, capsysbinary):
    def parsed(data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        run_parse(_arguments(["parse", *map(str, flags)]))
        return json.loads(capsysbinary.readouterr().out)

    return parsed


@pytest.fixture
def saved(tmp_path):
    def saved(text, encoding="utf-8", name="saved.json"):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return tmp_path / name

    return saved


def arguments_of(message):
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls") or ()]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_completion_that_was_saved_on_windows(parsed, encoding):
    text = CALLS["qwen-xml"].replace("Oslo", "Tromsø\nharbour").replace("\n", "\r\n")
    message = parsed(text.encode(encoding), "--parser", "qwen-xml")
    assert arguments_of(message)[0]["city"] == "Tromsø\nharbour"


def test_a_carriage_return_that_the_model_wrote_stays(parsed):
    message = parsed(CALLS["qwen-xml"].replace("Oslo", "a\r\nb\rc").encode(), "--parser", "qwen-xml")
    assert arguments_of(message)[0]["city"] == "a\r\nb\rc"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_requests_cases_and_templates_that_were_saved_on_windows(saved, encoding):
    request = json.dumps({"messages": [{"role": "user", "content": "Tromsø"}]}, indent=2, ensure_ascii=False)
    assert read_request(str(saved(request, encoding))).turns[0].content[0].text == "Tromsø"
    case = {"text": "Tromsø\r\n", "format": {"call": {"open": "<call>"}, "envelope": {}}}
    assert read_case(str(saved(json.dumps(case, indent=2, ensure_ascii=False), encoding))).text == "Tromsø\r\n"
    assert load_source(str(saved(CHATML.read_text(), encoding, "mine.jinja"))).text == CHATML.read_text()


@pytest.mark.parametrize("read", [read_request, read_case])
@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ('{\n"a": 1\n"b": 2}', "utf-16", r"saved\.json, line 3, column 1: this is not JSON"),
        ('{\n"a": "Tromsø"}', "cp1252", r"saved\.json, line 2: this is not UTF-8"),
        ('{"messages": 5}', "utf-8", r"saved\.json: Invalid '"),
    ],
    ids=["syntax", "encoding", "schema"],
)
def test_an_error_names_the_file(saved, read, text, encoding, words):
    with pytest.raises(SetupError, match=words):
        read(str(saved(text, encoding)))


def test_numbers_with_no_schema_are_read_as_they_are_typed(saved):
    typed = "[1e-5, 1E3, -.5, 1.0e5, 0123, 089, 1_000, 0x10, 12:30, '1e-5', !!str 1e-5, 1e, 1.2.3, no]"
    path = saved(f"models:\n  m:\n    upstream: http://127.0.0.1:1\n    extra_body: {{a: {typed}}}", name="c.yaml")
    expected = [1e-5, 1000.0, -0.5, 100000.0, 123, 89, 1000, 16, "12:30", "1e-5", "1e-5", "1e", "1.2.3", False]
    assert repr(read_config(path).models["m"].extra_body["a"]) == repr(expected)


@pytest.mark.parametrize(("recover", "expected"), [(True, [{"city": "Oslo"}]), (False, [])])
def test_parse_recovers_a_slip_only_if_the_config_does(parsed, saved, recover, expected):
    model = {"upstream": "http://127.0.0.1:1", "template": str(CHATML), "recover": recover}
    config = saved(json.dumps({"models": {"m": model}}), name="config.yaml")
    request = saved(json.dumps({"messages": HELLO, "tools": [WEATHER]}))
    slip = b'<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo",}}\n</tool_call>'
    assert arguments_of(parsed(slip, "--config", config, "--request", request)) == expected
