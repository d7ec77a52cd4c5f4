"""A plain install in the virtual environment that INSTALLED names, used from outside the checkout."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.client import WAYS, ask
from tests.support.samples import CALLS, CHATML, OSLO, WEATHER

pytestmark = pytest.mark.installed


async def test_it_serves(engine, tmp_path, monkeypatch):
    programs = Path(os.environ["INSTALLED"], "bin")
    monkeypatch.setattr(servers, "COMMAND", [programs / "thinkgate"])
    async with servers.serving("--upstream", engine.url, "--template", CHATML, cwd=tmp_path) as (_, client):
        for way in WAYS:
            engine.writes(CALLS["hermes"])
            assert (await ask(client, way, tools=[WEATHER])).calls == [OSLO]
        assert "inspector" in (await servers.call(client, "GET", "/")).text
    installed = subprocess.run([programs / "pip", "freeze"], capture_output=True, text=True, check=True).stdout
    assert "fastapi" in installed and "torch" not in installed and "transformers" not in installed
