import json
import sys

import psutil
import pytest

from tests.support.client import ask
from tests.support.prompts import template
from tests.support.samples import CALLS, CHATML, HELLO, ROOT, WEATHER, hermes
from tests.support.servers import call, eventually, free_port, run, serving


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.mark.parametrize(("finish", "remark"), [("length", "cut, and is dropped"), ("stop", "malformed, and stays")])
async def test_a_case_replays_an_unfinished_call_as_it_ended(start, engine, tmp_path, finish, remark):
    store = str(tmp_path / "store.db")
    client = await start({"store": store, "traces": "failures"})
    engine.writes(CALLS["hermes"][:-20], finish=finish)
    reply = await ask(client, "chat", tools=[WEATHER], enable_thinking=False)
    name = reply.events[0].id

    async def is_traced():
        return (await call(client, "GET", f"/traces/{name}")).is_success

    await eventually(is_traced)
    await run("trace", name, "--store", store, "--case", tmp_path / "case.json")
    assert remark in (await run("parse", "--case", tmp_path / "case.json")).stderr


async def test_check_describes_a_template():
    result = await run("check", "--template", CHATML)
    assert result.returncode == 0
    assert all(
        text in result.stdout
        for text in ("hermes: it reads back", "thinking on   open", "thinking off  closed", "none needed")
    )


async def test_check_says_whether_a_loops_prompts_only_grow(write):
    calls = "{% for call in calls %}<tool_call>{{ call | tojson }}</tool_call>{% endfor %}"
    asks_last = template(calls).replace("<|assistant|>", "<|system|>Go on.<|stop|><|assistant|>")
    sound, broken = [await run("check", "--template", write("t.jinja", text)) for text in (template(calls), asks_last)]
    assert "tool loop     each prompt begins with the one before" in sound.stdout
    assert "does not begin with the one before" in broken.stdout and "Go on." in broken.stdout


async def test_check_prints_a_learned_format_that_can_be_pasted(write, engine):
    own = write("own.jinja", template("{% for c in calls %}<do>{{ c | tojson }}</do>{% endfor %}"))
    printed = (await run("check", "--template", own)).stdout
    pasted = printed[printed.index("    parser:") :].partition("\n\n")[0]
    config = write("config.yaml", f"models:\n  m:\n    upstream: {engine.url}\n    template: own.jinja\n{pasted}\n")
    engine.writes('<do>{"name": "get_weather", "arguments": {"city": "Paris"}}</do>')
    result = await run("check", "--config", config)
    assert (
        result.returncode == 0
        and 'live call     get_weather {"city": "Paris"}' in result.stdout
        and "vllm" in result.stdout
    )


async def test_check_fails_on_a_problem(write, engine):
    unreadable = write("odd.jinja", template("{{ calls[0].arguments.values() | join }}"))
    for flags, words in [
        (["--template", unreadable], "under `parser:`"),
        (["--template", CHATML, "--parser", "glm"], "does not read back"),
        (["--template", CHATML, "--upstream", engine.url], "none was found in what it wrote: 'Hello.'"),
        (["--template", CHATML, "--upstream", f"http://127.0.0.1:{free_port()}"], "cannot be reached"),
    ]:
        result = await run("check", *flags)
        assert result.returncode == 1 and words in result.stdout
        assert ("add --no-engine" in result.stdout) == (words == "cannot be reached")


async def test_a_config_can_be_checked_with_no_engine(write, engine):
    models = {"a": {"upstream": engine.url, "template": str(CHATML)}, "b": {"upstream": engine.url}}
    result = await run("check", "--config", write("config.yaml", {"models": models}), "--no-engine")
    assert (result.returncode, result.stdout.count("not checked"), engine.paths) == (0, 2, [])
    assert "hermes: it reads back" in result.stdout
    models["a"]["parser"] = "glm"
    assert (await run("check", "--config", write("config.yaml", {"models": models}), "--no-engine")).returncode == 1


@pytest.mark.parametrize("call", ["<do>{}</do>", "<tool_call>{}</tool_call>"], ids=["learned", "built in"])
async def test_parse_drops_the_end_token_of_a_bare_template(write, call):
    own = write("own.jinja", template("{% for c in calls %}" + call.format("{{ c | tojson }}") + "{% endfor %}"))
    assert json.loads((await run("parse", "--template", own, stdin="Hi.<|stop|>")).stdout)["content"] == "Hi."


@pytest.mark.parametrize(
    "text",
    ["call: {open: <do>, close: </do>}\nenvelope: {}", "    parser:\n      call: {open: <do>}\n      envelope: {}"],
)
async def test_a_format_can_be_given_as_a_file(write, text):
    output = write("output.txt", '<do>{"name": "f", "arguments": {}}</do>')
    result = await run("parse", output, "--parser", write("mine.yaml", text))
    assert json.loads(result.stdout)["tool_calls"][0]["function"]["name"] == "f"
    result = await run("parse", output, "--parser", write("mine.yaml", text.replace("envelope", "envelop")))
    assert "mine.yaml, line" in result.stderr and "the nearest valid one is 'envelope'" in result.stderr


@pytest.mark.parametrize("request_body", [{"messages": HELLO}, {"input": "Hello"}])
async def test_render_prints_the_exact_prompt(write, request_body):
    result = await run("render", write("request.json", request_body), "--template", CHATML)
    assert result.stdout == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


async def test_parse_needs_only_a_formats_name():
    result = await run(
        "parse", "--parser", "qwen3_coder", "--thinking", "open", stdin="Why.</think>" + CALLS["qwen-xml"]
    )
    message = json.loads(result.stdout)
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["arguments"]) == (
        "Why.",
        '{"city": "Oslo", "days": 2}',
    )


async def test_parse_takes_its_mode_and_tools_from_a_request(write):
    request = write("request.json", {"messages": HELLO, "tools": [WEATHER], "reasoning_effort": "high"})
    result = await run(
        "parse", "--template", CHATML, "--request", request, "--cut", stdin="Why.</think>" + hermes("weather")[:-15]
    )
    assert json.loads(result.stdout)["reasoning_content"] == "Why." and "a call was cut" in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--upstream", "localhost"], "--upstream: expected a URL"),
        (["--upstream", "http://127.0.0.1:1", "--parser", "hermez"], "--parser: no format"),
        (["--upstream", "http://127.0.0.1:1", "--template", "gone.jinja"], "gone.jinja does not exist"),
        (["--config", "gone.yaml"], "gone.yaml: No such file"),
        (["--config", "a", "--upstream", "b"], "cannot be used together"),
        (["--local", "gone.gguf"], "gone.gguf does not exist"),
    ],
)
async def test_a_wrong_flag_is_explained(flags, words):
    result = await run("serve", "--port", 0, *flags)
    assert result.returncode and words in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("signal", ["terminate", "kill"] if sys.platform == "linux" else ["terminate"])
async def test_a_local_engine_has_a_key_and_starts_and_stops_with_the_gateway(write, tmp_path, signal):
    program = write(
        "llama-server",
        f"#!{sys.executable}\nimport asyncio, os, sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.support.engine import StandIn\n"
        "async def main():\n"
        f"    engine = StandIn('llamacpp', {CHATML.read_text()!r}, [sys.argv[sys.argv.index('--alias') + 1]])\n"
        "    engine.key = os.environ['LLAMA_API_KEY']\n"
        "    engine.port = int(sys.argv[-1])\n"
        "    async with engine:\n        await asyncio.sleep(120)\n"
        "asyncio.run(main())\n",
    )
    program.chmod(0o755)
    async with serving("--local", write("tiny.gguf", ""), env={"PATH": str(tmp_path)}) as (gateway, client):
        assert (await ask(client, "chat", model="tiny")).content == "Hello."
        (child,) = psutil.Process(gateway.pid).children()
        key = child.environ()["LLAMA_API_KEY"]
        assert len(key) >= 32 and key not in " ".join(child.cmdline())
        getattr(gateway, signal)()

        async def is_gone():
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        await eventually(is_gone)


async def test_the_port_variable_that_kubernetes_sets_is_ignored_with_a_warning():
    result = await run("serve", "--config", "gone.yaml", "--port", 0, env={"THINKGATE_PORT": "tcp://127.0.0.1:80"})
    assert (
        "THINKGATE_PORT=tcp://127.0.0.1:80 is ignored" in result.stderr and "gone.yaml: No such file" in result.stderr
    )
