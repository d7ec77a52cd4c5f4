"""The inspector's page, in Chromium."""

import asyncio
import json
import os
import re
import shutil

import pytest

from tests.support.client import ask
from tests.support.engine import StandIn
from tests.support.samples import CHATML, HELLO, WEATHER, hermes
from tests.support.servers import call, eventually, free_port, gateway, llama_server, root_of, serving

playwright = pytest.importorskip("playwright.async_api", reason="Playwright is not installed")
expect = playwright.expect
pytestmark = pytest.mark.browser
CALL = hermes("get_weather", city="Paris")
NARROW = {"width": 390, "height": 700}


@pytest.fixture
async def page():
    async with playwright.async_playwright() as driver:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = await driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])
        page, errors = await browser.new_page(), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=20_000)
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
async def shown(page, client):
    await page.goto(root_of(client))
    return page


async def sends(page, expected="finish"):
    await page.click("#send")
    await expect(page.locator("#status")).to_contain_text(expected)
    await expect(page.locator("#send")).to_be_enabled()


async def spans(page, selector):
    return await page.locator(f"#raw {selector}").all_text_contents()


async def test_it_shows_a_reply_as_text_marks_its_spans_and_asks_nobody_else(page, client, engine):
    markup, requested = "<img src=x onerror=alert(1)><b>bold</b>", []
    engine.writes(f"<think>Why.</think>{markup}{CALL.replace('}}', ',}}')}", gap=0.005)
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(root_of(client))
    await sends(page, "finish tool_calls")
    assert await page.text_content("#prompt") == engine.prompts[0]
    assert await page.locator(".part pre").all_text_contents() == ["Why.", markup, '{"city": "Paris"}']
    assert [await spans(page, ".reasoning"), await spans(page, ".content")] == [["Why."], [markup]]
    assert "".join(await spans(page, ".call")) == CALL.replace("}}", ",}}")
    await expect(page.locator("#raw .recovery")).to_have_attribute("data-slip", "recovered: comma")
    assert not await page.locator("main img, main b").count()
    assert all(address.startswith(root_of(client)) for address in requested)


async def test_what_the_gateway_wrote_for_the_model_is_marked(shown, engine):
    engine.always_writes(f"<think>Why.</think>{CALL}")
    await shown.select_option("#choice", "required")
    await sends(shown)
    assert "get_weather" in "".join(await spans(shown, ".prefill"))
    assert await shown.locator("details").count() == engine.paths.count("/v1/completions") > 1


@pytest.mark.live
async def test_a_real_engine_that_starts_after_the_page_has_opened(page):
    port = free_port()
    async with serving("--upstream", f"http://127.0.0.1:{port}") as (_, client):
        await page.goto(root_of(client))
        await sends(page, "cannot be reached")
        with llama_server(port):
            await page.fill("#tools", "")
            await page.fill("#limit", "8")
            await sends(page, re.compile("llamacpp engine.*finish"))
    assert await page.text_content("#raw") and await page.input_value("#model")


async def test_a_wrong_key_is_shown_at_its_field_and_the_right_one_sends_at_once(page, start):
    await page.goto(root_of(await start({"api_keys": ["sesame"]})))
    await expect(page.locator("#key-problem")).to_have_text("Enter an API key.")
    await page.fill("#key", "barley")
    await sends(page, "not accepted")
    await expect(page.locator("#key-problem")).to_contain_text("not accepted")
    await page.fill("#key", "sesame")
    await page.press("#key", "Enter")
    await expect(page.locator("#status")).to_contain_text("finish stop")
    await expect(page.locator("#key-problem")).to_be_empty()


async def test_the_chosen_model_stays_chosen_and_is_named(page, stack, engine):
    other = await stack.enter_async_context(StandIn())
    models = {name: {"upstream": each.url, "template": str(CHATML)} for name, each in (("one", engine), ("two", other))}
    await page.goto(root_of(await stack.enter_async_context(gateway({"models": models, "store": "none"}))))
    await page.select_option("#model", "two")
    await page.fill("#key", "anything")
    async with page.expect_response("**/v1/models"):
        await page.press("#key", "Tab")
    await sends(page, re.compile("^two · .*finish"))
    assert (len(engine.prompts), len(other.prompts)) == (0, 1)


@pytest.mark.parametrize(
    ("text", "place"),
    [('<tool_call>\n{"na', "a call"), (CALL[:-20], "a call"), ("<think>Wh", "its reasoning"), ("So", "its answer")],
)
async def test_a_cut_gets_a_sentence(shown, engine, text, place):
    engine.writes(text, finish="length")
    await sends(shown)
    await expect(shown.locator(".problem")).to_contain_text(f"cut the reply inside {place}")


async def test_a_call_that_the_engine_broke_off_is_marked_and_the_error_is_in_view(shown, engine):
    engine.writes(CALL[:-20], drop=True, gap=0.005)
    await shown.set_viewport_size(NARROW)
    await sends(shown, "The engine failed")
    await expect(shown.locator(".part.call.unfinished h3")).to_contain_text("never finished")
    await shown.locator("#parsed").scroll_into_view_if_needed()
    await expect(shown.locator("#status")).to_be_in_viewport()
    assert await shown.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


async def test_a_pane_that_was_scrolled_up_stays_there(shown, engine):
    engine.writes([f"line {at}\n" for at in range(300)], gap=0.005)
    await shown.click("#send")
    await expect(shown.locator("#raw")).to_contain_text("line 80")
    await shown.evaluate("document.getElementById('raw').scrollTop = 40")
    await expect(shown.locator("#status")).to_contain_text("finish")
    tops = await shown.evaluate("['raw', 'parsed'].map(id => document.getElementById(id).scrollTop)")
    assert tops[0] == 40 and tops[1] > 1000


async def test_a_double_click_does_not_cancel_and_stop_needs_no_valid_form(shown, engine):
    script = engine.writes(CALL[:-20], hang=True)
    await shown.dblclick("#send")
    await expect(shown.locator(".part.call")).to_be_visible()
    assert not script.hung_up.is_set() and len(engine.prompts) == 1
    await shown.fill("#message", "")
    await shown.click("#stop")
    await asyncio.wait_for(script.hung_up.wait(), 20)
    await expect(shown.locator(".part.call.unfinished")).to_be_visible()


async def test_tools_and_pasted_requests_go_exactly_as_written(shown, client, engine):
    schema = '{"properties": {"b": {"maximum": 1.0}, "2": {"const": 1234567890123456789}}}'
    tools = '[{"type": "function", "function": {"name": "f", "parameters": %s}}]' % schema  # noqa: UP031
    await call(client, "POST", "/v1/chat/completions", content=f'{{"messages": {json.dumps(HELLO)}, "tools": {tools}}}')
    await shown.fill("#message", HELLO[0]["content"])
    await shown.fill("#tools", tools)
    await sends(shown)
    await shown.check("[value=paste]")
    anthropic = (
        f'{{"model": "other", "messages": {json.dumps(HELLO)}, "tools": [{{"name": "f", "input_schema": {schema}}}]}}'
    )
    await shown.fill("#body", anthropic)
    await sends(shown)
    assert engine.prompts == [engine.prompts[0]] * 3 and schema in engine.prompts[0]


async def test_the_prompt_is_shown_before_the_first_token_and_beside_an_overflow(shown, engine):
    engine.writes("Late.", wait=60)
    await shown.click("#send")
    await expect(shown.locator("#prompt")).to_contain_text("weather in Paris", timeout=5000)
    await shown.click("#stop")
    await shown.fill("#message", "OVERFLOW " * 20_000)
    await sends(shown, "context_length_exceeded")
    await expect(shown.locator("#prompt")).to_contain_text("OVERFLOW")


@pytest.mark.parametrize(
    ("tools", "advice"),
    [
        ('[{"type": "function", "name": "f"}]', 'as {"type": "function", "function": {"name"'),
        ('[{"function": {"name": "get weather"}}]', "with no spaces"),
        ('{"function": {"name": "f"}}', "Put them between"),
    ],
)
async def test_a_wrong_tool_gets_advice(shown, tools, advice):
    await shown.fill("#tools", tools)
    await sends(shown, advice)


async def test_a_gateway_that_is_killed_gets_advice(page, engine):
    async with serving("--upstream", engine.url, "--template", CHATML) as (server, client):
        await page.goto(root_of(client))
        engine.writes("Half", hang=True)
        await page.click("#send")
        await expect(page.locator("#raw")).to_have_text("Half")
        server.kill()
        await expect(page.locator("#status")).to_contain_text("Check that it is running")
        await sends(page, "Check that it is running")


async def test_the_status_agrees_with_the_thinking_switch(page, start, tmp_path):
    # As with Qwen3, the prompt does not open the reasoning, and the model does.
    template = "{% for m in messages %}<|u|>{{ m.content }}{% endfor %}<|a|>"
    template += "{{ '<think></think>' if enable_thinking is false }}"
    (tmp_path / "own.jinja").write_text(template)
    await page.goto(root_of(await start(template=str(tmp_path / "own.jinja"))))
    for switch, words in ("on", "on"), ("off", "off"), ("default", "left to the model"):
        await page.select_option("#thinking", label=switch)
        await sends(page, f"thinking {words} · finish")


async def test_a_typing_error_and_a_reload_lose_nothing(shown):
    await sends(shown)
    await shown.fill("#tools", "[{oops")
    await sends(shown, "not valid JSON")
    await expect(shown.locator("#raw")).to_have_text("Hello.")
    await shown.reload()
    await expect(shown.locator("#raw")).to_have_text("Hello.")
    await expect(shown.locator("#tools")).to_have_value("[{oops")


async def test_a_trace_is_listed_opened_and_run_again(page, start, engine):
    client = await start({"traces": "failures"})
    engine.writes('<think>Why.</think><tool_call>\n{"name": "weather", "arguments": {"city": Os\n</tool_call>')
    await ask(client, "responses-stream", tools=[WEATHER])

    async def is_traced():
        return (await call(client, "GET", "/traces")).json()["data"]

    await eventually(is_traced)
    await page.goto(root_of(client))
    await page.check("[value=traces]")
    await page.click(".trace:has-text('malformed')")
    await expect(page.locator(".part.call.malformed")).to_be_visible()
    assert await page.text_content("#prompt") == engine.prompts[0] and "Os" in "".join(await spans(page, ".malformed"))
    await sends(page, "finish stop")
    assert engine.prompts[1] == engine.prompts[0] and await page.text_content("#raw") == "Hello."
    await page.click("#edit")
    assert json.loads(await page.input_value("#body"))["tools"][0]["name"] == "weather"


EVERYTHING = """() => JSON.stringify([
    document.body.innerHTML, {...sessionStorage}, {...localStorage},
    [...document.querySelectorAll("textarea, input")].map((field) => field.value),
])"""


async def enter_key(page, key):
    await page.fill("#key", key)
    async with page.expect_response("**/v1/models"):
        await page.press("#key", "Tab")


@pytest.fixture
async def anns(page, start, engine):
    """The page under Ann's key. She has one trace, whose id, request and reply all have the word PRIVATE."""
    client = await start({"traces": "all", "api_keys": ["unused", "bobs"]})
    engine.writes("PRIVATE reply")
    await client.responses.create(model="m", input="PRIVATE request", extra_headers={"x-request-id": "PRIVATE"})

    async def is_traced():
        return (await call(client, "GET", "/traces/PRIVATE", headers={"authorization": "Bearer unused"})).is_success

    await eventually(is_traced)
    await page.goto(root_of(client))
    await enter_key(page, "unused")
    return page


@pytest.mark.parametrize("then", ["another key", "no key", "a reload"])
async def test_nothing_of_a_keys_outlasts_it(anns, engine, then):
    await anns.fill("#message", "PRIVATE draft")
    await anns.check("[value=traces]")
    await anns.click(".trace")
    await anns.click("#edit")
    await anns.check("[value=traces]")
    await expect(anns.locator("#raw")).to_have_text("PRIVATE reply")
    assert await anns.evaluate("sessionStorage.length + localStorage.length") == 0
    if then == "a reload":
        await anns.reload()
    else:
        await anns.fill("#key", {"another key": "bobs", "no key": ""}[then])
    assert "PRIVATE" not in await anns.evaluate(EVERYTHING)
    await enter_key(anns, " bobs")
    await anns.check("[value=traces]")
    await expect(anns.locator("#trace-note")).to_contain_text("no requests yet")
    await sends(anns, "Open a trace first")
    assert len(engine.prompts) == 1 and await anns.is_disabled("#edit")


async def test_a_running_stream_ends_with_its_key(anns, engine):
    script = engine.writes(["PRIVATE "] * 5000, gap=0.002)
    await anns.click("#send")
    await expect(anns.locator("#raw")).to_contain_text("PRIVATE")
    await anns.fill("#key", "bobs")
    await asyncio.wait_for(script.hung_up.wait(), 20)
    await expect(anns.locator("#send")).to_be_enabled()
    assert await anns.locator(".pane, #status").all_text_contents() == [""] * 4
    await sends(anns)


@pytest.mark.parametrize("late", ["**/traces?*", "**/traces/*"], ids=["the list", "a trace"])
async def test_a_late_answer_to_the_old_key_is_dropped(anns, late):
    held = asyncio.Queue()
    await anns.route(late, held.put_nowait, times=1)
    await anns.check("[value=traces]")
    if late.endswith("/*"):
        await anns.click(".trace")
    route = await asyncio.wait_for(held.get(), 20)
    await enter_key(anns, "bobs")
    await expect(anns.locator("#trace-note")).to_contain_text("no requests yet")
    await route.continue_()
    await route.request.response()
    await anns.evaluate("fetch('health').then((reply) => reply.text())")  # by now the page has read whatever came
    assert "PRIVATE" not in await anns.evaluate(EVERYTHING) and not await anns.text_content("#status")


async def test_a_draft_outlasts_a_mistyped_key(page, start, engine):
    await page.goto(root_of(await start({"api_keys": ["sesame"]})))
    await page.fill("#message", "A draft")
    await enter_key(page, "sesam")
    await page.locator("#key").fill("")
    await page.locator("#key").press_sequentially("sesame")
    await sends(page)
    assert "A draft" in engine.prompts[0] and await page.evaluate("sessionStorage.length") == 0
