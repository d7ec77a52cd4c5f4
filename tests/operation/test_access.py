"""Whom a gateway lets in when it has no key, and that it never has none by accident."""

import json

import pytest

from tests.support.samples import CHATML, HELLO
from tests.support.servers import call, root_of, run, serving
from thinkgate.config.schema import Config
from thinkgate.server.app import GatewayApp
from thinkgate.server.gateway import Gateway

LISTED = {"cors_origins": ["https://app.example"]}
SERVED = [
    {},
    *({"host": host} for host in ("localhost", "LOCALHOST.:80", "[::1]:80", "192.0.2.7:80", "llm.localhost")),
    {"host": "host.docker.internal:8080"},
    {"host": "app.example"},
    {"host": "localhost:8080", "origin": "http://localhost:8080"},
    {"origin": "https://app.example"},
    {"origin": "vscode-file://vscode-app"},
    {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
]
FOREIGN_ORIGINS = [
    *({"origin": origin} for origin in ("https://site.example", "null", "http://app.example")),
    {"host": "localhost:8080", "origin": "http://localhost:3000", "sec-fetch-site": "same-site"},
]
FOREIGN_HOSTS = [
    *({"host": host} for host in ("site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", "llm")),
    {"host": "site.example", "origin": "http://site.example", "sec-fetch-site": "same-origin"},
]


async def statuses(client, cases, **more):
    body = json.dumps({"messages": HELLO})  # with no content type, for which a browser asks no leave
    replies = [await call(client, "POST", "/v1/chat/completions", content=body, headers=case | more) for case in cases]
    return {reply.status_code for reply in replies}


async def test_with_no_key_other_sites_are_refused(start, engine):
    client = await start(LISTED)
    assert await statuses(client, FOREIGN_ORIGINS + FOREIGN_HOSTS) == {403} and not engine.paths
    assert await statuses(client, SERVED) == {200}


async def test_under_a_foreign_name_only_the_probes_answer_and_they_tell_nothing(client):
    async def get(path):
        return await call(client, "GET", path, headers={"host": "site.example"})

    for path in ("/traces", "/v1/responses/resp_1", "/v1/models", "/metrics", "/openapi.json"):
        assert (await get(path)).json()["error"]["code"] == "host_not_allowed"
    assert [(await get(path)).json() for path in ("/health", "/ready")] == [{"status": "ok"}, {"ready": True}]


async def test_no_auth_takes_any_name_but_only_listed_pages(start):
    client = await start({"no_auth": True})
    assert [await statuses(client, cases) for cases in (FOREIGN_HOSTS, FOREIGN_ORIGINS)] == [{200}, {403}]
    assert await statuses(await start({"cors_origins": ["*"]}), FOREIGN_ORIGINS) == {200}


async def test_a_key_works_from_any_site(start):
    client = await start({"api_keys": ["sesame"]})
    assert await statuses(client, FOREIGN_ORIGINS + FOREIGN_HOSTS, authorization="Bearer sesame") == {200}


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--host", "0.0.0.0"], {}, "needs an API key"),
        (["--host", ""], {}, "needs an API key"),
        ([], {"THINKGATE_HOST": "0.0.0.0", "THINKGATE_NO_AUTH": "false"}, "needs an API key"),
        ([], {"THINKGATE_NO_AUTH": "maybe"}, "--no-auth: Input should be a valid boolean"),
        (["--api-key", ""], {}, "is empty"),
        (["--api-key", " "], {}, "is empty"),
        (["--no-auth"], {"THINKGATE_API_KEY": ""}, "is empty"),
        (["--no-auth", "--api-key", "sesame"], {}, "does not go with an API key"),
    ],
)
async def test_it_does_not_start_open_by_accident_and_says_why_in_one_line(engine, flags, env, words):
    result = await run("serve", "--port", 0, "--upstream", engine.url, "--upstream-key", "k", *flags, env=env)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and words in line and not engine.paths


async def test_the_missing_key_is_reported_before_a_local_model_is_looked_for():
    assert "needs an API key" in (await run("serve", "--port", 0, "--host", "0.0.0.0", "--local", "gone.gguf")).stderr


@pytest.mark.parametrize(
    ("flags", "env", "settings"),
    [(["--no-auth"], {}, {}), ([], {"THINKGATE_NO_AUTH": "1"}, {}), ([], {}, {"no_auth": True})],
)
async def test_no_auth_may_be_a_flag_a_variable_or_in_the_file(engine, tmp_path, flags, env, settings):
    path, log = tmp_path / "config.yaml", tmp_path / "log"
    path.write_text(json.dumps({"models": {"m": {"upstream": engine.url, "template": str(CHATML)}}} | settings))
    async with serving("--config", path, "--host", "0.0.0.0", *flags, env=env, stderr=log) as (_, client):
        assert await statuses(client, FOREIGN_HOSTS[:1]) == {200}
    assert "anyone who can reach it" in log.read_text() and f"{root_of(client)}/v1" in log.read_text()


async def test_nothing_but_http_reaches_a_route():
    gateway = Gateway(Config.model_validate({"models": {"m": {"upstream": "http://127.0.0.1:1"}}, "store": "none"}))
    with pytest.raises(NotImplementedError, match="only HTTP"):
        await GatewayApp(gateway)({"type": "websocket", "path": "/v1/responses", "headers": []}, None, None)
    await gateway.close()
