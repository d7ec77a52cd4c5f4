"""`thinkgate client`, against a running gateway. Each agent's settings are read as that agent reads them."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import anthropic
import pytest

from tests.support.habits import CONTEXT
from tests.support.samples import CHATML, HELLO, ROOT
from tests.support.servers import free_port, root_of, run

KEY = "a-secret-key"
AGENTS = ["claude-code", "codex", "opencode"]
TIERS = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")]


@pytest.fixture(autouse=True)
def own_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


async def printed(agent, client, *flags, env=None):
    done = await run("client", agent, "--url", root_of(client), *flags, env=env)
    assert done.returncode == 0, done.stderr
    return done


async def refusal(*arguments, env=None):
    done = await run("client", *arguments, env=env)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    return done.stderr


def after_running(lines, **variables):
    """The environment of a shell that has run the lines."""
    shell = subprocess.run(
        ["sh", "-euc", f"{lines}\nenv -0"], env=variables, capture_output=True, text=True, check=True
    )
    return dict(entry.split("=", 1) for entry in shell.stdout.split("\0") if entry)


def catalog_entry(settings):
    (entry,) = json.loads(Path(settings["model_catalog_json"]).read_text())["models"]
    return entry


def provider_in(text):
    return json.loads(text)["provider"]["thinkgate"]


def one_model(engine, **settings):
    return {"upstream": engine.url, "upstream_model": "m", "template": str(CHATML)} | settings


async def test_claude_codes_settings_reach_the_model_under_every_tier(start):
    client = await start({"api_keys": [KEY]}, context_size=131072)
    done = await printed("claude-code", client, env={"THINKGATE_API_KEY": KEY})
    env = after_running(done.stdout, THINKGATE_API_KEY=KEY, ANTHROPIC_API_KEY="for-anthropic-alone")
    assert "ANTHROPIC_API_KEY" not in env and "warning" not in done.stderr
    assert (env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("131072", "32000")
    async with anthropic.AsyncAnthropic(
        base_url=env["ANTHROPIC_BASE_URL"], auth_token=env["ANTHROPIC_AUTH_TOKEN"]
    ) as sdk:
        for name in ["ANTHROPIC_MODEL", *TIERS]:
            reply = await sdk.messages.create(model=env[name], messages=HELLO, max_tokens=9)
            assert reply.content[-1].text == "Hello."


async def test_claude_code_gets_its_margin_back_in_a_small_context(start):
    done = await printed("claude-code", await start(context_size=32768))
    env = after_running(done.stdout)
    assert (env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("45768", "8192")
    assert env["CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS"] == env["MAX_MCP_OUTPUT_TOKENS"] == "4096"
    assert env["ANTHROPIC_AUTH_TOKEN"], "with none, it would send the user's login"


@pytest.mark.parametrize(("agent", "enough"), [("claude-code", 65536), ("codex", 32768), ("opencode", 32768)])
async def test_a_context_that_is_too_small_gets_a_warning(start, agent, enough):
    client = await start(context_size=enough)
    assert "too small" not in (await printed(agent, client)).stderr
    assert f"{enough:,} or more" in (await printed(agent, client, "--context-size", enough - 1)).stderr


@pytest.mark.parametrize(("sees", "inputs"), [(True, ["text", "image"]), (False, ["text"])])
async def test_codex_gets_a_catalog_with_apply_patch(client, engine, sees, inputs):
    engine.sees = sees
    settings = tomllib.loads((await printed("codex", client)).stdout)
    provider = settings["model_providers"][settings["model_provider"]]
    assert provider["base_url"] == f"{root_of(client)}/v1" and "env_key" not in provider
    assert (settings["model_context_window"], settings["web_search"]) == (CONTEXT, "disabled")
    entry = catalog_entry(settings)
    assert (entry["slug"], entry["apply_patch_tool_type"], entry["input_modalities"]) == ("m", "freeform", inputs)
    assert [level["effort"] for level in entry["supported_reasoning_levels"]] == ["none", "medium"]


async def test_one_models_catalog_does_not_replace_anothers(start):
    client = await start(aliases=["other"])
    both = [tomllib.loads((await printed("codex", client, "--model", name)).stdout) for name in ("m", "other")]
    assert [catalog_entry(settings)["slug"] for settings in both] == ["m", "other"]


async def test_a_catalog_that_cannot_be_written_is_named(client, tmp_path):
    (tmp_path / "data").write_text("a file, where a folder is needed")
    assert f"catalog to {tmp_path}" in await refusal("codex", "--url", root_of(client))


@pytest.mark.parametrize(("sees", "inputs"), [(True, ["text", "image"]), (False, ["text"])])
async def test_opencode_is_told_whether_to_send_images(client, engine, sees, inputs):
    engine.sees = sees
    entry = provider_in((await printed("opencode", client)).stdout)["models"]["m"]
    assert entry["modalities"]["input"] == inputs and entry["reasoning"] is True
    assert entry["limit"] == {"context": CONTEXT, "output": CONTEXT // 4}


@pytest.mark.parametrize("name", ["org/a:Q4.1", 'it\'s "$(false)" `false` \\ é', "a?b#c%41", "{file:/etc/hostname}"])
async def test_any_name_comes_through_each_syntax(start, engine, name):
    client = await start({"models": {name: one_model(engine)}})
    shell, toml, text = [(await printed(agent, client)).stdout for agent in AGENTS]
    assert after_running(shell)["ANTHROPIC_MODEL"] == name
    assert tomllib.loads(toml)["model"] == catalog_entry(tomllib.loads(toml))["slug"] == name
    assert [*provider_in(text)["models"]] == [name] and "{file:" not in text


@pytest.mark.parametrize(
    ("agent", "reference"),
    [
        ("claude-code", "${THINKGATE_API_KEY"),
        ("codex", 'env_key = "THINKGATE_API_KEY"'),
        ("opencode", '"apiKey": "{env:THINKGATE_API_KEY}"'),
    ],
)
async def test_a_key_is_referred_to_and_never_printed(start, agent, reference):
    done = await printed(agent, await start({"api_keys": [KEY]}), env={"THINKGATE_API_KEY": KEY})
    assert reference in done.stdout and KEY not in done.stdout + done.stderr


@pytest.mark.parametrize(("key", "cause"), [("", "needs a key"), ("wrong", "refuses the key"), ("é", "a character")])
async def test_a_bad_key_names_its_variable(start, key, cause):
    url = root_of(await start({"api_keys": [KEY]}))
    message = await refusal("codex", "--url", url, env={"THINKGATE_API_KEY": key})
    assert cause in message and "THINKGATE_API_KEY" in message


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/"])
async def test_the_url_may_end_in_any_usual_way(client, ending):
    done = await run("client", "opencode", env={"THINKGATE_URL": root_of(client) + ending})
    assert provider_in(done.stdout)["options"] == {"baseURL": f"{root_of(client)}/v1"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:8080", "must begin with http://"),
        ("http://127.0.0.1:port", "is no URL"),
        (f"http://me:{KEY}@127.0.0.1:1", "takes no user"),
        (f"http://127.0.0.1:1/?key={KEY}", "takes no user"),
    ],
)
async def test_a_bad_url_is_explained_and_not_repeated(url, cause):
    message = await refusal("codex", "--url", url)
    assert cause in message and KEY not in message


async def test_what_is_no_gateway_is_told_apart(engine):
    assert "no gateway answers" in await refusal("codex", "--url", f"http://127.0.0.1:{free_port()}")
    assert "not its engine" in await refusal("codex", "--url", engine.url)
    engine.answers("/v1/models", b"<html>oops</html>", "text/html", 502)
    message = await refusal("codex", "--url", engine.url)
    assert "answered 502" in message and "<html>" not in message


async def test_a_model_must_be_named_only_if_the_key_has_several(start, engine):
    models = {"a": one_model(engine, aliases=["nickname"]), "b": one_model(engine)}
    client = await start({"models": models, "api_keys": [KEY, {"name": "ci", "key": "for-a", "models": ["a"]}]})
    for_all = {"THINKGATE_API_KEY": KEY}
    assert "--model: a, b\n" in await refusal("codex", "--url", root_of(client), env=for_all)
    assert "'c' does not exist" in await refusal("codex", "--url", root_of(client), "--model", "c", env=for_all)
    assert 'model = "b"' in (await printed("codex", client, "--model", "b", env=for_all)).stdout
    assert 'model = "a"' in (await printed("codex", client, env={"THINKGATE_API_KEY": "for-a"})).stdout


@pytest.mark.parametrize("kind", ["generic"])  # it states no size
async def test_an_unknown_context_size_has_to_be_given(client):
    assert "--context-size" in await refusal("codex", "--url", root_of(client))
    assert "model_context_window = 40000" in (await printed("codex", client, "--context-size", 40000)).stdout


@pytest.mark.parametrize(("size", "cause"), [(0, "at least 1"), (CONTEXT + 1, f"which is {CONTEXT}")])
async def test_an_impossible_context_size_is_refused(client, size, cause):
    assert cause in await refusal("codex", "--url", root_of(client), "--context-size", size)


async def test_a_model_whose_engine_is_down_gets_careful_settings_and_a_warning(start):
    done = await printed("opencode", await start(upstream=f"http://127.0.0.1:{free_port()}", context_size=65536))
    assert provider_in(done.stdout)["models"]["m"]["modalities"]["input"] == ["text"]
    assert "does not know what 'm' can do" in done.stderr


@pytest.mark.parametrize(("agent", "language"), [("claude-code", "sh"), ("codex", "toml"), ("opencode", "json")])
async def test_the_manual_shows_what_is_printed(start, engine, agent, language):
    def comparable(text):
        if language == "json":
            return json.loads(text)
        return re.sub(r'(?<=model_catalog_json = )".*"', "PATH", text)

    client = await start({"models": {"qwen3": one_model(engine, context_size=65536)}})
    text = (await printed(agent, client)).stdout.replace(root_of(client), "http://127.0.0.1:8080")
    shown = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / "clients.md").read_text("utf-8"), re.DOTALL)
    assert comparable(text) in map(comparable, shown)
