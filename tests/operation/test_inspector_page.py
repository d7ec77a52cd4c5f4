"""The inspector's page, in Chromium."""

import asyncio
import json
import os
import re
import shutil
import time

import pytest

from tests.api.test_released_stores import fill
from tests.support.client import ask
from tests.support.command import ForkedCommand
from tests.support.engine import StandIn
from tests.support.samples import CHATML, HELLO, WEATHER, hermes
from tests.support.servers import call, eventually, free_port, gateway, llama_server, root_of, running, serving
from thinkgate.core.trace import PROBLEM_KINDS
from thinkgate.store.traces import _first_key_at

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
        page, errors = await browser.new_page(timezone_id="Asia/Kolkata"), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=20_000)
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
async def shown(page, client):
    await page.goto(root_of(client))
    return page


async def sends(page, expected="finish", button=".tab .starts:visible"):
    await page.click(button)
    await expect(page.locator("#status")).to_contain_text(expected)
    await expect(page.locator("#send")).to_have_attribute("aria-disabled", "false")


async def pastes(page, body, expected="finish"):
    await page.check("[value=paste]")
    await page.fill("#body", json.dumps(body))
    await sends(page, expected)


async def searches(page, text):
    await page.fill("#search", text)
    await page.press("#search", "Enter")


async def opens(page, text):
    await page.check("[value=traces]")
    await page.click(f".trace:has-text('{text}') a")
    await expect(page.locator("#badge")).to_have_text("Recorded trace")


async def traced(client, id, body, route="/v1/chat/completions"):
    """Makes a request with this id, and waits for its trace."""

    async def is_traced():
        return (await call(client, "GET", f"/traces/{id}", headers=headers)).is_success

    headers = {"x-request-id": id, "authorization": f"Bearer {client.api_key}"}
    reply = await call(client, "POST", route, json=body, headers=headers)
    await eventually(is_traced)
    return reply


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


async def focused(page):
    return await page.evaluate("document.activeElement.id")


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


needs_llama_server = pytest.mark.skipif(
    not (shutil.which("llama-server") and os.environ.get("LIVE_GGUF")), reason="it needs llama-server and LIVE_GGUF"
)


@pytest.mark.live
@needs_llama_server
async def test_a_real_engines_cut_reply_is_found_by_its_id_and_mended(page):
    port = free_port()
    body = asking("Name three fruits.", max_tokens=2, temperature=0)
    with llama_server(port):
        async with serving("--upstream", f"http://127.0.0.1:{port}", "--traces", "failures") as (_, client):
            reply = (await traced(client, "fruits", body)).json()
            start = reply["choices"][0]["message"]["content"]
            await page.goto(root_of(client))
            await searches(page, reply["id"])
            await expect(page.locator(".trace")).to_contain_text(["Name three fruits."])
            await expect(page.locator("#status")).to_contain_text(re.compile("llamacpp engine.*finish length"))
            await expect(page.locator("#title")).to_contain_text(f"Chat Completions · {reply['model']}")
            assert await page.text_content("#raw") == start
            prompt = await page.text_content("#prompt")

            await page.click("#edit")
            await pastes(page, body | {"max_tokens": 24})
            await expect(page.locator("#badge")).to_have_text("New run")
    assert await page.text_content("#prompt") == prompt and len(await page.text_content("#raw")) > len(start)


@pytest.mark.live
@needs_llama_server
async def test_a_real_engine_that_starts_after_the_page_has_opened(page):
    port = free_port()
    async with serving("--upstream", f"http://127.0.0.1:{port}") as (_, client):
        await page.goto(root_of(client))
        await sends(page, "cannot be reached")
        with llama_server(port):
            await page.fill("#tools", "")
            await page.fill("#limit", "8")
            await sends(page, re.compile("llamacpp engine.*finish"))
            await expect(page.locator("#notice")).to_be_hidden()
    assert await page.text_content("#raw") and await page.input_value("#model")


async def test_a_wrong_key_is_shown_at_its_field_and_enter_there_sends_nothing(page, start, engine):
    await page.goto(root_of(await start({"api_keys": ["sesame"]})))
    await expect(page.locator("#key-problem")).to_have_text("Enter an API key.")
    await page.fill("#key", "barley")
    await sends(page, "not accepted")
    await expect(page.locator("#key-problem")).to_contain_text("not accepted")
    await page.fill("#key", "sesame")
    await page.press("#key", "Enter")
    await expect(page.locator("#model")).to_have_value("m")
    await expect(page.locator("#key-problem")).to_be_empty()
    await sends(page)
    assert len(engine.prompts) == 1


async def test_the_chosen_model_stays_chosen_and_is_named(page, stack, engine):
    other = await stack.enter_async_context(StandIn())
    models = {name: {"upstream": each.url, "template": str(CHATML)} for name, each in (("one", engine), ("two", other))}
    await page.goto(root_of(await stack.enter_async_context(gateway({"models": models, "store": "none"}))))
    await page.select_option("#model", "two")
    await page.fill("#key", "anything")
    async with page.expect_response("**/v1/models"):
        await page.press("#key", "Tab")
    await sends(page)
    await expect(page.locator("#title")).to_contain_text("Chat Completions · two")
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
    await shown.select_option("#paste-model", "m")
    await sends(shown)
    await expect(shown.locator("#title")).to_contain_text("Messages · m, in place of other")
    assert engine.prompts == [engine.prompts[0]] * 3 and schema in engine.prompts[0]


async def test_the_prompt_is_shown_before_the_first_token_and_beside_an_overflow(shown, engine):
    engine.writes("Late.", wait=60)
    await shown.click("#send")
    await expect(shown.locator("#prompt")).to_contain_text("weather in Paris", timeout=5000)
    await expect(shown.locator("#status")).to_contain_text("Waiting for the first token")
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
    await shown.click("#send")
    await expect(shown.locator("#status, #compose-problem").filter(has_text=advice)).to_be_visible()


async def test_a_gateway_that_is_killed_gets_advice_which_goes_when_it_is_back(page, engine):
    flags = ("--upstream", engine.url, "--template", CHATML)
    async with serving(*flags) as (server, client):
        await page.goto(root_of(client))
        engine.writes("Half", hang=True)
        await page.click("#send")
        await expect(page.locator("#raw")).to_have_text("Half")
        server.kill()
        await expect(page.locator("#status")).to_contain_text("Check that it is running")
        await sends(page, "Check that it is running")
        await expect(page.locator("#notice")).to_be_visible()
    again = ForkedCommand(["serve", "--port", client.base_url.port, *flags], dict(os.environ))
    with running(again, root_of(client)):
        await expect(page.locator("#status")).to_contain_text("It is back")
        assert not await page.locator(".bad:not(:empty), .problem").count()
        await sends(page)


async def test_the_status_agrees_with_the_thinking_switch(page, start, tmp_path):
    # As with Qwen3, the prompt does not open the reasoning, and the model does.
    template = "{% for m in messages %}<|u|>{{ m.content }}{% endfor %}<|a|>"
    template += "{{ '<think></think>' if enable_thinking is false }}"
    (tmp_path / "own.jinja").write_text(template)
    await page.goto(root_of(await start(template=str(tmp_path / "own.jinja"))))
    for switch, words in ("on", "on"), ("off", "off"), ("default", "left to the model"):
        await page.select_option("#thinking", label=switch)
        await sends(page, f"thinking {words} · finish")


async def test_a_typing_error_and_a_reload_lose_nothing_and_mark_the_result_as_old(shown):
    await sends(shown)
    await expect(shown.locator("#badge")).to_have_text("New run")
    await shown.fill("#tools", "[{oops")
    await shown.click("#send")
    await expect(shown.locator("#compose-problem")).to_contain_text("line 1, column 3")
    for _ in range(2):
        await expect(shown.locator("#badge")).to_have_text("Earlier run")
        await expect(shown.locator("#raw")).to_have_text("Hello.")
        await shown.reload()
    await expect(shown.locator("#tools")).to_have_value("[{oops")


async def test_a_refusal_before_the_prompt_clears_the_panes(shown):
    await sends(shown)
    await pastes(shown, asking("Hi", temperature="hot"), "Invalid 'temperature'")
    assert await shown.locator("#prompt, #raw, .part").all_text_contents() == ["", ""]
    await expect(shown.locator("#title")).to_contain_text("Chat Completions")


async def test_a_fault_in_pasted_json_is_given_its_line(shown):
    await shown.check("[value=paste]")
    for body, place, character in [
        ('{\n  "a": 1\n  "b": 2\n}', "a comma or } was expected at line 3, column 3", '"'),
        ('{"a": [1, 2,\n]}', "a value was expected at line 2, column 1", "]"),
        ('{"a": "C:\\dir"}', "a valid escape was expected at line 1, column 10", "\\"),
        ('{"a": "one\ntwo"}', "a closing quote was expected at line 1, column 11", "\n"),
        ('{"a": -1.5e3, "b": null}\n\nx', "the end was expected at line 3, column 1", "x"),
    ]:
        await shown.fill("#body", body)
        await shown.click("#send-pasted")
        await expect(shown.locator("#paste-problem")).to_contain_text(place)
        assert body[await shown.evaluate("document.activeElement.selectionStart")] == character


async def test_the_page_says_which_api_it_took_an_ambiguous_body_for(shown):
    await pastes(shown, asking("Hi"))
    await expect(shown.locator("#api-note")).to_contain_text("read as Chat Completions. It would suit Messages too")
    await shown.select_option("#route", label="Messages")
    await sends(shown)
    await expect(shown.locator("#title")).to_contain_text("Messages · m")
    await expect(shown.locator("#api-note")).to_be_empty()


async def test_the_prompt_is_shown_while_the_engine_is_down(page, start):
    await page.goto(root_of(await start(upstream=f"http://127.0.0.1:{free_port()}")))
    await sends(page, "cannot be reached")
    await expect(page.locator("#prompt")).to_contain_text("weather in Paris")
    await expect(page.locator("#prompt-note")).to_contain_text("template alone")


async def test_the_focus_stays_through_send_and_stop(shown, engine):
    engine.writes("Half", hang=True)
    await shown.press("#send", "Enter")
    await expect(shown.locator("#raw")).to_have_text("Half")
    assert await focused(shown) == "send"
    for key in ("Tab", "Enter"):
        await shown.keyboard.press(key)
    await expect(shown.locator("#status")).to_contain_text("Stopped")
    assert await focused(shown) == "stop"


async def test_a_phone_scrolls_to_the_reply_and_a_long_error_hides_nothing(shown, engine):
    await shown.set_viewport_size(NARROW)
    await sends(shown)
    await expect(shown.locator("#raw")).to_be_in_viewport(ratio=1)
    engine.writes("", status=500, error={"message": "x" * 2000})
    await sends(shown, "xxx")
    assert (await shown.locator("#heading").bounding_box())["height"] < NARROW["height"] / 2
    assert await shown.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
    await sends(shown)


# Traces

BROKEN = '<think>Why.</think><tool_call>\n{"name": "weather", "arguments": {"city": Os}}\n</tool_call>'


@pytest.fixture
async def recording(start, engine):
    """A gateway that traces everything, and has the models `m` and `two`."""
    models = {name: {"upstream": engine.url, "template": str(CHATML)} for name in ("m", "two")}
    return await start({"traces": "all", "models": models})


@pytest.fixture
async def many(page, recording, engine):
    """The list of 121 traces. Only the oldest has a problem, and only that is of the model `two`."""
    engine.writes(BROKEN)
    await traced(recording, "oldest", asking("Is it raining?", model="two", tools=[WEATHER]))
    for number in range(119):
        await recording.chat.completions.create(model="m", **asking(f"Question {number}"))
    await traced(recording, "newest", asking("The last", model="m"))
    await page.goto(root_of(recording))
    await page.check("[value=traces]")
    await expect(page.locator(".trace")).to_have_count(50)
    return page


async def test_a_malformed_trace_shows_where_and_why_and_its_new_run_is_told_apart(page, recording, engine):
    engine.writes(BROKEN)
    body = {"model": "m", "input": "Rain?", "stream": True, "tools": [{"type": "function", **WEATHER["function"]}]}
    await traced(recording, "broken", body, "/v1/responses")
    await page.goto(root_of(recording))
    await opens(page, "has no quotes")
    await expect(page.locator(".part.call.malformed")).to_be_visible()
    await expect(page.locator("#raw .fault")).to_have_attribute("data-reason", re.compile("`Os` has no quotes"))
    assert (await spans(page, ".malformed"))[0].endswith('{"city": Os')
    assert engine.prompts[0].endswith(await page.text_content("#prompt"))

    await page.press("#key", "Enter")
    await page.select_option("#again-model", "two")
    await sends(page, "finish stop", "#again")
    assert engine.prompts == [engine.prompts[0]] * 2 and await page.text_content("#raw") == "Hello."
    await expect(page.locator("#heading")).to_contain_text(re.compile("New run.*Responses · two, in place of m"))
    assert not await page.locator("[aria-current]").count() and "#" not in page.url
    await page.click("text=Back to the trace")
    await expect(page.locator("#badge")).to_have_text("Recorded trace")
    await expect(page.locator(".trace[aria-current]")).to_contain_text("Rain?")


async def test_an_id_or_a_link_opens_its_trace(page, recording, engine):
    engine.writes("First.")
    reply = await traced(recording, "first", asking("Hi", model="m"))
    await traced(recording, "second", asking("Hi", model="m"))
    await page.goto(root_of(recording))
    for id, text in [("first", "First."), (" second ", "Hello."), (reply.json()["id"], "First.")]:
        await searches(page, id)
        await expect(page.locator("#raw")).to_have_text(text)
    link = await page.locator("text=Link to this trace").evaluate("(link) => link.href")
    await searches(page, "req_none")
    await expect(page.locator("#trace-note")).to_have_text("No trace matches.")

    await page.goto("about:blank")
    await page.goto(link)
    await expect(page.locator("#raw")).to_have_text("First.")
    await page.click(".trace code:has-text('second')")
    assert await page.evaluate("getSelection().toString()") == "second"
    await page.goto(f"{root_of(recording)}/#trace=gone")
    await expect(page.locator("#status")).to_contain_text("No trace has the id 'gone'")
    await expect(page.locator("#raw")).to_be_empty()


async def test_a_link_waits_for_its_key(page, start):
    client = await start({"traces": "all", "api_keys": ["unused"]})
    await traced(client, "linked", asking("Hi"))
    await page.goto(f"{root_of(client)}/#trace=linked")
    await expect(page.locator("#status")).to_contain_text("Enter the API key")
    await page.locator("#key").press_sequentially("unused\n")
    await expect(page.locator("#raw")).to_have_text("Hello.")


async def test_filters_find_a_trace_that_is_not_loaded(many, monkeypatch):
    monkeypatch.setattr("thinkgate.store.traces._SEARCH_BATCH", 2)  # so that a search takes several requests
    rows = many.locator(".trace")
    await expect(rows.nth(8)).to_be_in_viewport()
    for field, value in [("#filter-problem", "any"), ("#filter-problem", "malformed"), ("#filter-model", "two")]:
        await many.select_option(field, value)
        await expect(rows).to_have_text([re.compile(r"two.*Is it raining\?.*malformed.*oldest")])
        await many.select_option(field, "")
        await expect(rows).to_have_count(50)
    await searches(many, "it RAINING")
    await expect(rows).to_have_count(1)
    options = await many.locator("#filter-problem option").evaluate_all("(all) => all.map((each) => each.value)")
    assert options == ["", "any", *PROBLEM_KINDS]


async def test_what_went_wrong_an_hour_ago_is_found_by_its_time(page, recording, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("thinkgate.server.tracing.new_trace_key", lambda: _first_key_at(time.time() - 3700))
        patch.setattr("thinkgate.store.traces._LONGEST_WAIT", 7200)
        await traced(recording, "then", asking("Hi", model="m"))
    await traced(recording, "now", asking("Hi", model="m"))
    await page.goto(root_of(recording))
    await page.check("[value=traces]")
    for choice, ids in [("the last hour", ["now"]), ("the last 3 hours", ["now", "then"]), ("between…", ["then"])]:
        await page.select_option("#filter-time", label=choice)
        await expect(page.locator(".trace code")).to_have_text(ids)


async def test_older_rows_come_once_and_stay(many):
    held = asyncio.Queue()
    await many.route("**/traces?*", held.put_nowait, times=1)
    await many.dblclick("#older")
    await (await held.get()).continue_()
    await expect(many.locator(".trace")).to_have_count(100)
    await many.focus("#filter-model")
    await many.check("[value=compose]")
    await many.select_option("#model", "two")
    await many.check("[value=traces]")
    await many.click("#older")
    await expect(many.locator("#trace-note")).to_contain_text("121 traces")
    assert len(set(await many.locator(".trace code").all_text_contents())) == 121
    await expect(many.locator("#older")).to_be_hidden()


async def test_run_again_is_a_few_keys_from_a_row(many):
    await many.focus("#refresh")
    for key in ("Tab", "ArrowDown", "Enter"):
        await many.keyboard.press(key)
    await expect(many.locator("#prompt")).to_contain_text("Question 118")
    for _ in range(3):
        await many.keyboard.press("Tab")
    assert await focused(many) == "again"


async def test_the_last_click_wins_over_a_slow_trace_and_a_running_reply(page, recording, engine):
    for id in ("slow", "quick"):
        engine.writes(id)
        await traced(recording, id, asking("Hi", model="m"))
    script = engine.writes("Half", hang=True)
    await page.goto(root_of(recording))
    await page.click("#send")
    await expect(page.locator("#raw")).to_have_text("Half")
    held = asyncio.Queue()
    await page.route("**/traces/*", held.put_nowait, times=1)
    await page.check("[value=traces]")
    await page.click(".trace:has-text('slow') a")
    route = await held.get()
    await expect(page.locator("#raw")).to_be_empty()
    await opens(page, "quick")
    await lets_through(page, route)
    assert await page.text_content("#raw") == "quick" and "quick" in await page.text_content("[aria-current]")
    await asyncio.wait_for(script.hung_up.wait(), 20)


async def lets_through(page, route):
    await route.continue_()
    await route.request.response()
    await page.evaluate("fetch('health').then((reply) => reply.text())")  # by now the page has read whatever came


async def test_a_client_that_left_and_an_empty_reply_say_so(page, start, engine):
    client = await start({"traces": "failures"})
    script = engine.writes("Late.", wait=60)
    leaving = asyncio.create_task(ask(client, "chat"))
    await script.started.wait()
    leaving.cancel()
    await script.hung_up.wait()
    engine.writes("<think>Why.</think>")
    await traced(client, "silent", asking("Hi"))
    await page.goto(root_of(client))
    await opens(page, "The client left")
    await expect(page.locator("#parsed")).to_contain_text("closed because the client left")
    await opens(page, "only reasoning")
    await expect(page.locator(".problem.empty")).to_be_visible()


async def test_an_edited_refusal_runs_on_the_model_that_it_named(page, recording):
    await traced(recording, "refused", asking("Hi", model="two", temperature=9))
    await page.goto(root_of(recording))
    await page.check("[value=paste]")
    await page.select_option("#paste-model", "m")
    await opens(page, "refused")
    await page.click("#edit")
    await page.fill("#body", (await page.input_value("#body")).replace("9", "1"))
    await sends(page)
    await expect(page.locator("#title")).to_have_text(re.compile("Chat Completions · two$"))


async def test_editing_keeps_the_draft_and_pins_no_api(page, recording, engine):
    await traced(recording, "chat", asking("Hi", model="m"))
    await traced(recording, "anthropic", asking("Hi", model="m"), "/v1/messages")
    await page.goto(root_of(recording))
    await page.check("[value=paste]")
    await page.fill("#body", "A draft")
    await opens(page, "anthropic")
    await page.click("#edit")
    await pastes(page, asking("Edited", model="m"))
    await expect(page.locator("#title")).to_contain_text("Messages")

    await opens(page, "chat")
    await page.click("#edit")
    await pastes(page, asking("Hi", model="m", system="SYSTEM"))
    assert "SYSTEM" in engine.prompts[-1]
    await expect(page.locator("#api-note")).to_have_text("The body was read as Messages.")
    for draft in ("Edited", "A draft"):
        await page.click("#earlier-draft")
        assert draft in await page.input_value("#body")
    await expect(page.locator("#earlier-draft")).to_be_hidden()


async def test_a_trace_that_a_release_stored_is_listed_and_opened(page, start, tmp_path):
    fill(url := str(tmp_path / "old.db"), "traces_version_1", ".traces")
    traces = {"keep": "none", "retention_days": 1e6}
    client = await start({"store": url, "api_keys": [{"name": "ann", "key": "anns"}], "traces": traces})
    await page.goto(root_of(client))
    await enter_key(page, "anns")
    await opens(page, "recovered")
    await expect(page.locator("#raw .recovery")).to_be_attached()


# Keys

EVERYTHING = """() => JSON.stringify([
    document.body.innerHTML, location.href, {...sessionStorage}, {...localStorage},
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
    await traced(client, "PRIVATE", {"input": "PRIVATE request"}, "/v1/responses")
    await page.goto(root_of(client))
    await enter_key(page, "unused")
    return page


@pytest.mark.parametrize("then", ["another key", "no key", "a reload"])
async def test_nothing_of_a_keys_outlasts_it(anns, then):
    await anns.fill("#message", "PRIVATE draft")
    await anns.check("[value=paste]")
    await anns.fill("#body", "PRIVATE body")
    await searches(anns, "PRIVATE")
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
    assert await anns.is_hidden("#again") and await anns.get_attribute("#earlier-draft", "hidden") is not None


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
        await anns.click(".trace a")
    route = await asyncio.wait_for(held.get(), 20)
    await enter_key(anns, "bobs")
    await expect(anns.locator("#trace-note")).to_contain_text("no requests yet")
    await lets_through(anns, route)
    assert "PRIVATE" not in await anns.evaluate(EVERYTHING) and not await anns.text_content("#status")


async def test_a_draft_outlasts_a_mistyped_key(page, start, engine):
    await page.goto(root_of(await start({"api_keys": ["sesame"]})))
    await page.fill("#message", "A draft")
    await enter_key(page, "sesam")
    await page.locator("#key").fill("")
    await page.locator("#key").press_sequentially("sesame")
    await sends(page)
    assert "A draft" in engine.prompts[0] and await page.evaluate("sessionStorage.length") == 0
