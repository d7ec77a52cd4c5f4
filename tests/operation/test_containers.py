"""The manual's Docker and Compose examples.

Each runs as the Dockerfile's entry point, with the image's environment and the example's own, but with no container.
So only the port, the folders and the engine's address are this test's.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.support.client import ask
from tests.support.samples import ROOT
from tests.support.servers import call, root_of, sdk, serving

DOCKERFILE = (ROOT / "Dockerfile").read_text()
MANUAL = "".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
KEY = "what-the-shell-made"


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def docker_runs():
    """Each one's variables and arguments. A bare `-e NAME` has a value only if its own block has exported one."""
    for block in blocks("sh"):
        for line in re.findall(r"^docker run (.*)", block.replace("\\\n", ""), re.MULTILINE):
            words = shlex.split(line, comments=True)
            image = words.index("thinkgate")
            variables = {}
            for option, value in zip(words[:image:2], words[1:image:2], strict=True):
                if option == "-e" and "=" in value:
                    variables.update([value.split("=", 1)])
                elif option == "-e" and f"export {value}=" in block:
                    variables[value] = KEY
            yield variables, words[image + 1 :]


def compose_services():
    for block in blocks("yaml"):
        if block.startswith("services:"):
            service = yaml.safe_load(re.sub(r"\$\{\w+:\?.*?\}", KEY, block))["services"]["gateway"]
            yield service["environment"], shlex.split(service.get("command", ""))


def test_no_example_is_overlooked():
    assert len([*docker_runs()]) == len(re.findall(r"^\s*docker run", MANUAL, re.MULTILINE)) > 0
    assert [*compose_services()] and 'ENTRYPOINT ["thinkgate", "serve"]' in DOCKERFILE


@pytest.mark.parametrize(("variables", "arguments"), [*docker_runs(), *compose_services()])
@pytest.mark.parametrize("kind", ["llamacpp"])  # it hands out its template
async def test_an_example_serves_only_its_key_and_is_healthy(engine, tmp_path, monkeypatch, variables, arguments):
    def for_this_engine(text):
        return re.sub(r"http://[\w.]+:8000", engine.url, text)

    monkeypatch.chdir(tmp_path)
    if not (arguments or "THINKGATE_UPSTREAM" in variables):
        (tmp_path / "config.yaml").write_text(for_this_engine((ROOT / "config.yaml").read_text()))
    env = dict(re.findall(r"(THINKGATE_\w+)=(\S+)", re.search("^ENV .*", DOCKERFILE, re.MULTILINE)[0]))
    env |= {name: for_this_engine(value) for name, value in variables.items()}
    async with serving(*map(for_this_engine, arguments), env=env) as (_, stranger):
        assert (await call(stranger, "GET", "/v1/models")).status_code == 401
        async with sdk(root_of(stranger), KEY) as client:
            (model,) = (await client.models.list()).data
            assert (await ask(client, "chat", model=model.id)).content == "Hello."
        _, *check = json.loads(re.search(r"CMD (\[.*\])", DOCKERFILE)[1])
        subprocess.run([sys.executable, *check], env={"THINKGATE_PORT": str(stranger.base_url.port)}, check=True)
