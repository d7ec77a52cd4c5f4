"""SmolVLM-256M on llama-server, through `--local`. LIVE_VISION_GGUF names its file, with its projector beside it."""

import json
import os
import sys

import pytest

from tests.support.client import ask
from tests.support.pictures import data_url, disc, looking_at
from tests.support.samples import tool
from tests.support.servers import program, serving

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]


async def test_it_names_the_colour_of_a_picture():
    red, blue = (
        looking_at(data_url(disc(rgb, 128)), question="What colour is the circle?")
        for rgb in ((224, 0, 0), (0, 0, 224))
    )
    options = {"model": "default", "temperature": 0, "max_tokens": 40}
    command = program(sys.executable, "-m", "thinkgate")
    async with serving("--local", os.environ["LIVE_VISION_GGUF"], launch=command) as (_, client):
        assert "red" in (await ask(client, "chat-stream", red, **options)).content.lower()
        assert "blue" in (await ask(client, "responses", blue, **options)).content.lower()
        schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["Red", "Blue"]}}}
        assert json.loads((await ask(client, "chat", blue, response_format=schema, **options)).content) in (
            "Red",
            "Blue",
        )
        paint = tool("paint", strict=True, colour={"enum": ["red", "blue"]})
        forced = await ask(
            client, "chat", blue, tools=[paint], tool_choice="required", parallel_tool_calls=False, **options
        )
        assert forced.calls[0][1]["colour"] in ("red", "blue")
