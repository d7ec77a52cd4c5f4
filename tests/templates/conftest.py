"""Places where a template can be kept: a folder and a mock hub."""

import socket
from functools import partial

import pytest
from huggingface_hub import constants

from tests.support.hub import MODEL, as_bytes, running_hub


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(as_bytes(content))
        return str(tmp_path)

    return write


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub with `acme/model`, an empty cache and no token. No other host can be looked up."""

    def look_up(real, host, *rest, **options):
        assert host == "127.0.0.1"
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", partial(look_up, socket.getaddrinfo))
    monkeypatch.setenv("no_proxy", "*")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with running_hub() as hub:
        settings = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH")}
        settings |= {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        hub.publish("acme/model", MODEL)
        yield hub
