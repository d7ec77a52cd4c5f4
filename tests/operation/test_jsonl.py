"""`render` and `parse` on JSONL, as people use them who prepare a training set or score rollouts."""

import io
import json
import os
import sys
from typing import NamedTuple

import pytest

from tests.support.command import ForkedCommand
from tests.support.prompts import template
from tests.support.samples import CALLS, CHATML, HELLO, WEATHER
from tests.support.servers import free_port, run
from thinkgate.cli import _arguments, offline

CALL = CALLS["hermes"]
ASKED = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
FINISHED = [*HELLO, {"role": "assistant", "content": "Hi."}]
RENDER = ("render", "--template", CHATML)
PARSE = ("parse", "--template", CHATML)


class Converted(NamedTuple):
    status: int
    lines: list
    said: str


def jsonl(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


@pytest.fixture
def convert(tmp_path, capsysbinary):
    """Runs a command in this process, on a file of these lines or bytes."""

    def convert(command, data):
        path = tmp_path / "lines.jsonl"
        path.write_bytes(data if isinstance(data, bytes) else jsonl(*data).encode())
        arguments = _arguments([*map(str, command), str(path)])
        status = getattr(offline, f"run_{command[0]}")(arguments)
        out, err = capsysbinary.readouterr()
        return Converted(status, [*map(json.loads, out.decode().splitlines())], err.decode())

    return convert


def kinds(line):
    return [problem["kind"] for problem in line["problems"]]


def test_each_body_gives_its_prompt_and_keeps_the_users_keys(convert):
    lines = [
        {"id": 1, "messages": HELLO, "prompt": "Hello", "seed": 3},
        {"id": 2, "input": "Hello"},
        {"messages": HELLO, "stop_sequences": []},
        {"custom_id": "a", "body": {"messages": HELLO}},
        {"input": "mine", "request": {"messages": HELLO}},
    ]
    kept = [
        {"id": 1, "prompt": "Hello", "seed": 3},
        {"id": 2},
        {"stop_sequences": []},
        {"custom_id": "a"},
        {"input": "mine"},
    ]
    assert convert(RENDER, lines) == (0, [keys | {"prompt_text": ASKED} for keys in kept], "")


@pytest.mark.parametrize(
    "body", [{"messages": FINISHED}, {"input": FINISHED}, {"messages": FINISHED, "stop_sequences": []}]
)
def test_a_finished_conversation_ends_with_its_last_turn(convert, body):
    by_key = convert(RENDER, [body | {"add_generation_prompt": False}])
    by_flag = convert((*RENDER, "--no-generation-prompt"), [body])
    assert by_key.lines[0]["prompt_text"] == by_flag.lines[0]["prompt_text"]
    assert by_flag.lines[0]["prompt_text"].endswith("Hi.<|im_end|>\n") and not by_flag.said
    assert convert(RENDER, [body, body]).said.count("--no-generation-prompt") == 1


def test_a_bad_line_fails_alone_and_keeps_its_place(convert):
    good = jsonl({"messages": HELLO}).encode()
    bad = [b'{"id": 7, "messages": 5}', b'{"id": 8,', b"[]", '{"input": "Tromsø"}'.encode("cp1252")]
    status, lines, said = convert(RENDER, good + b"\n" + b"\n".join(bad) + b"\n" + good)
    assert status == 1 and lines[0] == lines[-1] == {"prompt_text": ASKED} and lines[1]["id"] == 7
    causes = ["Invalid 'messages'", "at column 10", "must be a JSON object", "not UTF-8"]
    for number, line, cause in zip((3, 4, 5, 6), lines[1:-1], causes, strict=True):
        assert line["error"]["line"] == number and cause in line["error"]["message"]
        assert f"lines.jsonl, line {number}: {line['error']['message']}" in said
    assert "4 of 6 lines failed" in said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n", "\n\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(convert, encoding, newline):
    text = "Tromsø\u2028😀\x85\r\n"
    saved = jsonl({"text": text}, {"text": text}).rstrip().replace("\n", newline).encode(encoding)
    status, lines, _ = convert(("parse", "--parser", "hermes"), saved)
    assert (status, [line["message"]["content"] for line in lines]) == (0, [text, text])


def test_each_template_is_loaded_once_and_a_line_names_its_model(convert, tmp_path, monkeypatch):
    (tmp_path / "other.jinja").write_text(template())
    templates = {"a": str(CHATML), "b": "other.jinja"}
    models = {name: {"upstream": "http://127.0.0.1:1", "template": path} for name, path in templates.items()}
    (tmp_path / "config.yaml").write_text(json.dumps({"models": models}))
    loaded, load = [], offline.load_source
    monkeypatch.setattr(offline, "load_source", lambda path: loaded.append(path) or load(path))
    bodies = [{"model": name, "messages": HELLO} for name in "abcab"]
    _, lines, _ = convert(("render", "--config", tmp_path / "config.yaml"), bodies)
    other = "<|user|>Hello<|stop|><|assistant|>"
    assert [line.get("prompt_text") for line in lines] == [ASKED, other, None, ASKED, other] and len(loaded) == 2


def test_each_text_gives_its_message_and_its_problems(convert):
    slip = CALL.replace("}}", ",}}")
    samples = [
        ({"text": CALL, "tools": [WEATHER], "reward": 1}, []),
        ({"text": slip, "request": {"messages": HELLO, "tools": [WEATHER]}}, ["recovered"]),
        ({"text": CALL.replace('"Oslo"', "Os")}, ["malformed"]),
        ({"text": CALL[:-20], "cut": True}, ["cut"]),
        ({"text": CALL[:-20], "finish_reason": "length"}, ["cut"]),
        ({"text": CALL.replace("2}", '"two"}'), "tools": [WEATHER]}, ["off_schema"]),
        ({"text": CALL.replace("weather", "other"), "tools": [WEATHER]}, ["off_schema"]),
        ({"text": CALL.replace("weather", "other")}, []),
    ]
    status, lines, said = convert(PARSE, [line for line, _ in samples])
    assert (status, [*map(kinds, lines)], said) == (0, [expected for _, expected in samples], "")
    assert lines[0].keys() == {"reward", "message", "problems"}
    assert lines[1]["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Oslo", "days": 2}'


def test_tools_may_have_the_shape_of_any_api(convert):
    function = WEATHER["function"]
    shapes = [
        WEATHER,
        function,
        function | {"type": "function"},
        {"name": "weather", "input_schema": function["parameters"]},
    ]
    _, lines, _ = convert(PARSE, [{"text": CALL.replace("2}", '"two"}'), "tools": [tool]} for tool in shapes])
    assert ["does not fit its schema" in line["problems"][0]["message"] for line in lines] == [True] * 4


def test_a_rendered_line_needs_only_its_text_to_be_parsed(convert):
    bodies = [{"messages": HELLO, "tools": [WEATHER], "enable_thinking": on} for on in (True, False)]
    rendered = convert(RENDER, bodies).lines
    _, lines, _ = convert(("parse", "--parser", "hermes"), [line | {"text": "So", "cut": True} for line in rendered])
    assert [(line["message"]["reasoning_content"], line["message"]["content"]) for line in lines] == [
        ("So", None),
        (None, "So"),
    ]


def test_an_empty_file_is_remarked_on(convert):
    status, lines, said = convert(RENDER, b"")
    assert (status, lines) == (0, []) and "lines.jsonl is empty" in said


def test_a_line_with_no_text_is_an_error(convert):
    status, (line,), _ = convert(PARSE, [{"completion": "Hi."}])
    assert status == 1 and "'text'" in line["error"]["message"] and line["completion"] == "Hi."


async def test_standard_input_needs_the_flag_and_says_so():
    bodies, texts = jsonl(*[{"messages": HELLO}] * 2), jsonl(*[{"text": "Hi."}] * 2)
    assert (await run(*RENDER, "-", "--jsonl", stdin=bodies)).stdout == jsonl(*[{"prompt_text": ASKED}] * 2)
    refused, misread = await run(*RENDER, "-", stdin=bodies), await run(*PARSE, stdin=texts)
    assert refused.returncode == 1 and "--jsonl" in refused.stderr
    assert json.loads(misread.stdout)["content"] == texts and "--jsonl" in misread.stderr


async def test_an_engine_that_is_down_ends_the_run_at_once():
    lines = jsonl(*[{"messages": HELLO}] * 2)
    result = await run("render", "-", "--jsonl", "--upstream", f"http://127.0.0.1:{free_port()}", stdin=lines)
    assert (result.returncode, result.stdout, result.stderr.count("cannot be reached")) == (1, "", 1)


@pytest.mark.skipif(os.name == "nt", reason="it needs named pipes")
def test_a_result_comes_before_the_next_line_is_read_and_a_closed_pipe_ends_it_quietly(tmp_path):
    paths = [tmp_path / name for name in ("in", "out", "err")]
    for path in paths[:2]:
        os.mkfifo(path)
    command = ForkedCommand([*RENDER, "-", "--jsonl"], dict(os.environ), *paths)
    with paths[0].open("w", buffering=1) as lines:
        with paths[1].open() as results:
            lines.write(jsonl({"messages": HELLO}))
            assert json.loads(results.readline()) == {"prompt_text": ASKED}
        lines.write(jsonl({"messages": HELLO}))
        status = command.wait(60)
    command.kill()
    assert (status, paths[2].read_text()) == (141, "")


def test_a_terminal_is_shown_the_progress(convert, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert len(convert(RENDER, [{"messages": HELLO}] * 3).lines) == 3 and "100%" in terminal.getvalue()
