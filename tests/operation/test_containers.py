"""The manual's Docker, Compose and Kubernetes examples.

Each runs as the Dockerfile's entry point, with the image's environment and the example's own, but with no container.
So only the port, the folders and the engine's address are this test's. tests/live/test_image.py uses the image itself.
"""

import asyncio
import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.client import ask
from tests.support.command import ForkedCommand
from tests.support.containers import MANUAL, DockerRun, blocks, docker_scripts, read_script
from tests.support.samples import ROOT
from tests.support.servers import call, free_port, run, running, sdk
from thinkgate.config.schema import Config

DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGES_VARIABLES = dict(re.findall(r"(THINKGATE_\w+)=(\S+)", re.search("^ENV .*", DOCKERFILE, re.MULTILINE)[0]))
KEY = "what-the-shell-made"


@pytest.fixture
def kind():
    return "llamacpp"  # it hands out its template


def instruction(start):
    return json.loads(re.search(rf"^{start} (\[.*\])", DOCKERFILE, re.MULTILINE)[1])


def documents(start):
    return [
        yaml.safe_load(re.sub(r"\$\{\w+:\?.*?\}", KEY, block)) for block in blocks("yaml") if block.startswith(start)
    ]


async def assert_serves_only_its_key(stack, example):
    port = str(free_port())
    url = f"http://127.0.0.1:{port}"
    env = os.environ | IMAGES_VARIABLES | example.variables | {"THINKGATE_PORT": port}
    server = running(ForkedCommand(example.arguments or instruction("CMD"), env), url)
    await asyncio.to_thread(server.__enter__)
    stack.push_async_callback(asyncio.to_thread, server.__exit__, None, None, None)
    async with sdk(url, example.variables["THINKGATE_API_KEY"]) as client:
        assert (await call(client, "GET", "/v1/models")).status_code == 401
        (model,) = (await client.models.list()).data
        assert (await ask(client, "chat", model=model.id)).content == "Hello."
    _, *health_check = instruction(" +CMD")
    subprocess.run([sys.executable, *health_check], env={"THINKGATE_PORT": port}, check=True)
    assert example.ports == ["127.0.0.1:8080:8080"]


def test_no_example_is_overlooked():
    assert len([*docker_scripts()]) == len(re.findall(r"^\s*docker run", MANUAL, re.MULTILINE)) > 0
    assert instruction("ENTRYPOINT") == ["thinkgate"]


@pytest.mark.parametrize("script", [*docker_scripts()])
async def test_a_docker_run_does_as_the_manual_says(stack, engine, tmp_path, monkeypatch, script):
    example = read_script(script, tmp_path, engine.url)
    monkeypatch.chdir(tmp_path)
    for source, target, *_ in (mount.split(":") for mount in example.mounts):
        if f"WORKDIR {target}\n" in DOCKERFILE:
            monkeypatch.chdir(source)
    if example.arguments[:1] == ["check"]:
        engine.writes('<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>')
        assert "No problems found." in (await run(*example.arguments, env=IMAGES_VARIABLES)).stdout
    else:
        await assert_serves_only_its_key(stack, example)


async def test_the_compose_example_serves_only_its_key(stack, engine):
    (document,) = documents("services:")
    service = document["services"]["gateway"]
    assert service["environment"]["THINKGATE_UPSTREAM"] == "http://engine:8000" and "engine" in document["services"]
    variables = service["environment"] | {"THINKGATE_UPSTREAM": engine.url}
    await assert_serves_only_its_key(stack, DockerRun([], variables, ports=service["ports"]))


def test_kubernetes_waits_for_the_pause_and_then_for_the_grace():
    ((settings, deployment),) = [
        yaml.safe_load_all(block) for block in blocks("yaml") if block.startswith("apiVersion")
    ]
    config = Config.model_validate(yaml.safe_load(settings["data"]["config.yaml"]))
    pod = deployment["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + config.shutdown_grace


@pytest.mark.parametrize(("flag", "answer"), [("--help", "usage: thinkgate [-h]"), ("--version", "0.")])
async def test_the_commands_own_flags_do_not_go_to_serve(flag, answer):
    assert (await run(flag)).stdout.startswith(answer)
