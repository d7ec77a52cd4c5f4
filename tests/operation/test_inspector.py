import json
import os
import shutil

import pytest

from tests.support.samples import HELLO, WEATHER, hermes
from tests.support.servers import call, root_of


async def test_it_streams_the_prompt_the_raw_text_and_the_events(client, engine):
    engine.writes(text := "<think>Why.</think>So." + hermes("weather"))
    reply = await call(client, "POST", "/inspect", json={"model": "m", "messages": HELLO, "tools": [WEATHER]})
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line]
    assert events[0]["text"] == engine.prompts[0]
    assert "".join(event["text"] for event in events if event["type"] == "Raw") == text
    assert {"Reasoning", "Text", "CallStart", "CallEnd", "Finish", "Usage"} <= {event["type"] for event in events}


async def test_it_can_be_turned_off(start):
    client = await start({"inspector": False})
    assert [(await call(client, *route)).status_code for route in [("GET", "/"), ("POST", "/inspect")]] == [404, 404]


@pytest.mark.browser
async def test_the_page_in_a_browser(start, engine):
    from playwright.async_api import async_playwright, expect

    url, markup, requested = (
        root_of(await start({"api_keys": ["sesame"]})),
        "<img src=x onerror=alert(1)><b>bold</b>",
        [],
    )
    engine.writes(f"<think>Why.</think>{markup}{hermes('get_weather', city='Paris')}", gap=0.005)
    async with async_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])
        page = await browser.new_page()
        page.on("request", lambda request: requested.append(request.url))
        await page.goto(url)
        await expect(page.locator("#status")).to_contain_text("API key")
        await page.fill("#key", "sesame")
        await page.press("#key", "Tab")
        await expect(page.locator("#model")).to_have_value("m")
        await page.click("#send")
        await expect(page.locator("#status")).to_contain_text("finish tool_calls")
        assert await page.text_content("#prompt") == engine.prompts[0]
        assert await page.locator("#parsed pre").all_text_contents() == ["Why.", markup, '{"city": "Paris"}']
        assert markup in await page.text_content("#raw") and not await page.locator("main img, main b").count()
        await browser.close()
    assert all(address.startswith(url) for address in requested)
