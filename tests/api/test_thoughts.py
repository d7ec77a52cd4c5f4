"""A client that drops reasoning gets the prompts of one that keeps it, and nobody else gets its thoughts."""

import asyncio
import json
import signal
import sqlite3
from contextlib import closing

import pytest
import redis

from tests.support.client import as_items, ask, every_way, followed_by
from tests.support.habits import CONTEXT
from tests.support.loops import step
from tests.support.messages import WEATHER_TOOL, Asker, sdk_for, user
from tests.support.samples import CALLS, CHATML, HELLO, WEATHER, hermes, tool
from tests.support.servers import call, eventually, serving
from thinkgate.server import memory
from thinkgate.store import thoughts
from thinkgate.store.sqlite import SqliteThoughts

OSLO = hermes("weather", city="Oslo")
NOTE = tool("note", text="string", depth="number", tags="object")
KEYS = [{"name": "ann", "key": "unused"}, {"name": "bob", "key": "bobs"}]


def dropped(answer):
    turn, *results = followed_by(answer, "RESULT")
    return [turn | {"reasoning_content": None}, *results]


async def first_step(client, engine, thought="THOUGHT", question=HELLO, way="chat", **options):
    """The conversation that a forgetful client goes on with, after one call."""
    engine.writes([f"<think>{thought}</think>", OSLO])  # two tokens, however long the thought
    return [*question, *dropped(await ask(client, way, question, tools=[WEATHER], **options))]


async def prompt_for(client, engine, messages, way="chat", **options):
    await ask(client, way, messages, tools=[WEATHER], **options)
    return engine.prompts[-1]


async def remembers(client, engine):
    return "THOUGHT" in await prompt_for(client, engine, await first_step(client, engine))


def stored(url):
    """Each sealed thought, by its id."""
    if "://" in url:
        with redis.Redis.from_url(url) as server:
            return server.hgetall("thinkgate:thoughts:sealed")
    with closing(sqlite3.connect(f"{url}.thoughts")) as db:
        return dict(db.execute("SELECT id, sealed FROM thoughts"))


@pytest.fixture
def asked(monkeypatch):
    """The operations that reach the store's thoughts."""
    names = []

    def spy(name, operation):
        monkeypatch.setattr(SqliteThoughts, name, lambda *args, **kw: names.append(name) or operation(*args, **kw))

    for name in ("find", "save", "renew"):
        spy(name, getattr(SqliteThoughts, name))
    return names


# What comes back.


@every_way
async def test_a_loop_and_its_answer_get_the_prompt_of_a_client_that_keeps_reasoning(client, engine, way, asked):
    careful, forgetful = [*HELLO], [*HELLO]
    for text in (
        f"<think>A <|im_start|>.</think>I look.{OSLO}{OSLO}",
        f"<think>B.</think>{OSLO}",
        "<think>C.</think>So.",
    ):
        engine.writes(text)
        answer = await ask(client, way, forgetful, tools=[WEATHER])
        careful += followed_by(answer, "RESULT")
        forgetful += dropped(answer)
    asked.clear()
    prompt = await prompt_for(client, engine, forgetful + HELLO, way)
    assert prompt == await prompt_for(client, engine, careful + HELLO, way) and "C." in prompt
    assert asked == ["find"]
    metrics = (await call(client, "GET", "/metrics")).text
    for outcome, count in {"saved": 3, "restored": 6, "missed": 0}.items():
        assert f'thinkgate_thoughts_total{{model="m",outcome="{outcome}"}} {count}.0' in metrics


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("format", ["hermes", "kimi-k2"])  # Messages gives Kimi's calls other ids
async def test_on_messages_and_in_its_count(start, stack, engine, format, streams):
    anthropic = await stack.enter_async_context(sdk_for(await start(parser=format)))
    asker = Asker(anthropic, streams)
    engine.writes(f"<think>A long THOUGHT indeed.</think>I look.{CALLS[format]}")
    thought, *blocks = [block.to_dict() for block in (await asker(tools=[WEATHER_TOOL])).content]
    result = user({"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "RESULT"})
    counts = []
    for content in (blocks, [thought, *blocks]):
        messages = [*HELLO, {"role": "assistant", "content": content}, result]
        await asker(messages, tools=[WEATHER_TOOL])
        counts.append(await anthropic.messages.count_tokens(model="m", messages=messages, tools=[WEATHER_TOOL]))
    assert engine.prompts[1] == engine.prompts[2] and counts[0] == counts[1]


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        ("I look.\n", '{"tags":{"b":100,"a":[2]},"depth":1,"text":"\\u6f6e \\ud83c\\udf0a"}'),
        ([{"type": "text", "text": "I"}, {"type": "text", "text": "look."}], None),
        ("I look.", {"text": "潮 🌊", "depth": 1.0, "tags": {"a": [2], "b": 100}}),
    ],
)
async def test_a_reply_that_was_respelt(client, engine, content, arguments):
    written = '{"text": "潮 🌊", "depth": 1.0, "tags": {"a": [2.0], "b": 1e2}}'
    engine.writes(f'<think>THOUGHT</think>I look.<tool_call>{{"name": "note", "arguments": {written}}}</tool_call>')
    turn, result = dropped(await ask(client, "chat", tools=[NOTE]))
    turn["tool_calls"][0]["function"]["arguments"] = arguments or written
    question = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    assert "THOUGHT" in await prompt_for(client, engine, [question, turn | {"content": content}, result])


@pytest.mark.parametrize("stream", [False, True])
async def test_each_kind_of_tool_on_responses(start, engine, stream):
    client = await start(strict_tools="none")
    weather = {"type": "function", **WEATHER["function"]}
    tools = [{"type": "custom", "name": "sql"}, {"type": "local_shell"}]
    tools.append({"type": "namespace", "name": "sky", "description": "Above.", "tools": [weather]})
    calls = hermes("sql", query="SELECT 1"), hermes("local_shell", command=["ls"]), OSLO
    engine.writes("<think>THOUGHT</think>First." + "Then.".join(calls))
    response = await client.responses.create(model="m", input=HELLO, tools=tools, stream=stream)
    if stream:
        response = [event async for event in response][-1].response
    items = [item.to_dict() for item in response.output if item.type != "reasoning"]
    assert [item["type"] for item in items[1::2]] == ["custom_tool_call", "local_shell_call", "function_call"]
    items += [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "RESULT"} for item in items[1::2]
    ]
    await client.responses.create(model="m", input=HELLO + items, tools=tools, store=False)
    assert "THOUGHT" in engine.prompts[1]


async def test_a_stored_response_that_left_its_reasoning_out(client, engine):
    options = {"model": "m", "tools": [{"type": "function", **WEATHER["function"]}]}
    engine.writes(f"<think>THOUGHT</think>{OSLO}")
    first = await client.responses.create(input="Hi", extra_body={"include_reasoning": False}, **options)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "RESULT"}
    await client.responses.create(input=[result], previous_response_id=first.id, **options)
    assert "THOUGHT" in engine.prompts[1]


@pytest.mark.parametrize(
    "offer", [{"functions": [WEATHER["function"]]}, {"tools": [{"type": "custom", "custom": {"name": "weather"}}]}]
)
async def test_the_older_functions_and_custom_tools_on_chat(client, engine, offer):
    engine.writes(f"<think>THOUGHT</think>{OSLO}")
    reply = await client.chat.completions.create(model="m", messages=HELLO, **offer)
    turn = reply.choices[0].message.to_dict() | {"reasoning_content": None}
    result = {"role": "function", "name": "weather", "content": "RESULT"}
    await client.chat.completions.create(model="m", messages=[*HELLO, turn, result], **offer)
    assert "THOUGHT" in engine.prompts[1]


async def test_each_choice_is_saved_before_its_end_is_sent(client, engine, monkeypatch):
    save = SqliteThoughts.save

    async def slowly(*arguments):
        await asyncio.sleep(0.05)
        await save(*arguments)

    monkeypatch.setattr(SqliteThoughts, "save", slowly)
    for number in range(2):
        engine.writes(f"<think>THOUGHT {number}</think>{OSLO}")
    turns = [{"role": "assistant"}, {"role": "assistant"}]
    own_thoughts = ["", ""]
    async for chunk in await client.chat.completions.create(
        model="m", messages=HELLO, tools=[WEATHER], n=2, stream=True
    ):
        [choice] = chunk.choices
        own_thoughts[choice.index] += getattr(choice.delta, "reasoning_content", "")
        if choice.delta.tool_calls and choice.delta.tool_calls[0].id:
            function = {"name": "weather", "arguments": {"city": "Oslo"}}
            turns[choice.index]["tool_calls"] = [{"id": choice.delta.tool_calls[0].id, "function": function}]
        if choice.finish_reason:
            assert own_thoughts[choice.index] in await prompt_for(client, engine, [*HELLO, turns[choice.index], *HELLO])
    assert sorted(own_thoughts) == ["THOUGHT 0", "THOUGHT 1"] and len(engine.prompts) == 4


async def test_no_heartbeat_overtakes_the_events_that_wait_for_a_save(start, engine, monkeypatch):
    monkeypatch.setattr(SqliteThoughts, "save", lambda *_: asyncio.sleep(0.1))
    client = await start({"heartbeat": 0.01})
    messages = await first_step(client, engine)
    engine.writes("<think>Known.</think>Sunny.")
    assert (await ask(client, "responses-stream", messages)).content == "Sunny."  # it checks the events' numbers


@pytest.mark.parametrize(("thinks", "saves"), [([True], 1), ([True, True], 0), ([False, True, True], 1)])
async def test_nothing_is_saved_once_a_client_has_shown_that_it_keeps_reasoning(client, engine, asked, thinks, saves):
    engine.writes(f"<think>THOUGHT</think>{OSLO}")
    loop = [turn for number, kept in enumerate(thinks) for turn in step(number, thinks=kept)]
    await ask(client, "chat", [*HELLO, *loop], tools=[WEATHER])
    assert asked.count("save") == saves


async def test_an_alias_at_another_replica(start, engine, url):
    messages = await first_step(await start({"store": url}), engine)
    assert "THOUGHT" in await prompt_for(
        await start({"store": url}, aliases=["other"]), engine, messages, model="other"
    )


@pytest.fixture
def under_load(monkeypatch):
    """No write is left in the ration once one has been made."""
    monkeypatch.setattr(thoughts, "_WRITES_IN_A_BURST", 0)
    monkeypatch.setattr(thoughts, "_BETWEEN_WRITES", 2)


async def test_under_load_a_lone_process_finds_what_it_has_not_written_and_writes_it_together(
    start, stack, engine, tmp_path, asked, under_load
):
    client = await start()
    loops = [await first_step(client, engine, f"THOUGHT {number}") for number in range(4)]
    assert len(stored(str(tmp_path / "responses.db"))) == 1
    for number, messages in enumerate(loops):
        assert f"THOUGHT {number}" in await prompt_for(client, engine, messages)
    await stack.aclose()
    assert len(stored(str(tmp_path / "responses.db"))) == 4 and asked.count("save") == 2


async def test_under_load_processes_that_share_a_store_find_each_others_thoughts_at_once(
    start, engine, url, monkeypatch
):
    one, other = await start({"store": url}), await start({"store": url})
    for client in (one, other, one):
        await first_step(client, engine)
    monkeypatch.setattr(thoughts, "_WRITES_IN_A_BURST", 0)
    for _ in range(5):
        assert "THOUGHT" in await prompt_for(other, engine, await first_step(one, engine))


async def test_the_inspector_restores_and_saves_nothing(client, engine, asked):
    body = {"model": "m", "messages": await first_step(client, engine), "tools": [WEATHER]}
    engine.writes(f"<think>More.</think>{OSLO}")
    assert "THOUGHT" in (await call(client, "POST", "/inspect", json=body)).text
    assert asked == ["save", "find"]


async def test_a_trace_says_that_its_prompt_has_restored_reasoning(start, engine):
    client = await start({"traces": "all"})
    reply_id = (await ask(client, "chat", await first_step(client, engine))).events[0].id

    async def is_traced():
        return (await call(client, "GET", f"/traces/{reply_id}")).is_success

    await eventually(is_traced)
    trace = (await call(client, "GET", f"/traces/{reply_id}")).json()
    assert trace["restored_thoughts"] == 1 and "THOUGHT" in trace["prompt"] and "THOUGHT" not in trace["request_text"]


async def test_compaction_restores_and_saves_nothing(client, engine, asked):
    items = as_items(await first_step(client, engine))
    engine.writes("<think>More.</think>A summary.")
    await client.responses.compact(model="m", input=items)
    assert "THOUGHT" in engine.prompts[-1] and asked == ["save", "find"]


# What does not.


async def test_an_edit_another_owner_or_another_model_finds_nothing(start, engine):
    ann = await start({"api_keys": KEYS})
    question = [{"role": "system", "content": "Be brief."}, *HELLO]
    messages = await first_step(ann, engine, question=question)
    call_id = messages[-1]["tool_call_id"]
    edits = {"Be brief": "Be  brief", "Hello": "Hullo", '"system"': '"user"', "Oslo": "Os lo", call_id: "call_1"}
    edits |= {'"weather"': '"clock"', '"content": ""': '"content": "So."'}
    for old, new in edits.items():
        assert old in json.dumps(messages)
        assert "THOUGHT" not in await prompt_for(ann, engine, json.loads(json.dumps(messages).replace(old, new)))
    assert "THOUGHT" not in await prompt_for(ann.with_options(api_key="bobs"), engine, messages)
    other = await start(
        {"api_keys": KEYS, "models": {"m2": {"upstream": engine.url, "upstream_model": "m", "template": str(CHATML)}}}
    )
    assert "THOUGHT" not in await prompt_for(other, engine, messages, model="m2")
    assert "THOUGHT" in await prompt_for(ann, engine, messages)


async def test_a_clients_own_reasoning_stays_and_needs_no_read(client, engine, asked):
    question, turn, result = await first_step(client, engine)
    prompt = await prompt_for(client, engine, [question, turn | {"reasoning_content": "OWN"}, result])
    assert "OWN" in prompt and "THOUGHT" not in prompt and asked == ["save"]


async def test_plain_chat_and_a_model_that_does_not_think_never_ask_the_store(start, client, engine, asked, tmp_path):
    plain = tmp_path / "plain.jinja"
    plain.write_text("".join(line for line in CHATML.read_text().splitlines(True) if "<think>" not in line))
    engine.writes("<think>THOUGHT</think>Hi.")
    turns = dropped(await ask(client, "chat", tools=[WEATHER]))
    assert "THOUGHT" not in await prompt_for(client, engine, HELLO + turns + HELLO)
    await remembers(await start(template=str(plain)), engine)
    assert asked == []


@pytest.mark.parametrize(
    ("text", "ending"),
    [(OSLO, {"finish": "length"}), (OSLO, {"drop": True}), (OSLO + OSLO.replace("Oslo", 'Os"old" lo'), {})],
    ids=["cut", "failed", "malformed"],
)
async def test_a_reply_that_is_not_whole_is_not_saved(client, engine, asked, text, ending):
    script = engine.writes(f"<think>THOUGHT</think>{text}", **ending)
    body = {"model": "m", "messages": HELLO, "tools": [WEATHER], "stream": True}
    assert "THOUGHT" in (await call(client, "POST", "/v1/chat/completions", json=body)).text
    assert script.sent and asked == []


@pytest.mark.parametrize("way", ["chat", "responses-stream"])
async def test_store_false_saves_nothing_and_still_restores(client, engine, asked, way):
    await first_step(client, engine, way=way, store=False)
    assert asked == []
    assert "THOUGHT" in await prompt_for(client, engine, await first_step(client, engine, way=way), way, store=False)


@pytest.mark.parametrize("settings", [{"remember_reasoning": False}, {"store": "none"}])
async def test_it_can_be_turned_off(start, engine, tmp_path, settings):
    assert not await remembers(await start(settings), engine)
    assert [*tmp_path.glob("*.thoughts")] == []


@pytest.mark.parametrize(
    ("flags", "variable", "is_on"), [(["--no-remember-reasoning"], "", False), ([], "1", False), ([], "false", True)]
)
async def test_a_flag_or_its_variable_overrules_the_file(engine, tmp_path, flags, variable, is_on):
    path = tmp_path / "config.yaml"
    models = {"m": {"upstream": engine.url, "template": str(CHATML)}}
    path.write_text(json.dumps({"models": models, "remember_reasoning": not is_on}))
    async with serving("--config", path, *flags, env={"THINKGATE_NO_REMEMBER_REASONING": variable}) as (_, client):
        assert await remembers(client, engine) == is_on


async def test_a_conversation_that_fits_the_context_only_without_its_thoughts(client, engine):
    messages = await first_step(client, engine, "THOUGHT " * (CONTEXT // 2))
    assert "THOUGHT" in await prompt_for(client, engine, messages)
    messages[-1]["content"] = "word " * (CONTEXT // 2)
    assert "THOUGHT" not in await prompt_for(client, engine, messages, "chat-stream")


# The store.


async def test_the_store_holds_no_text_and_a_damaged_thought_is_a_miss(client, engine, tmp_path):
    messages = await first_step(client, engine)
    data = b"".join(file.read_bytes() for file in tmp_path.glob("responses.db*"))
    assert not any(word.encode() in data for word in ("THOUGHT", "Hello", "Oslo", messages[-1]["tool_call_id"]))
    for damaged in (b"x" * 35, b""):
        with closing(sqlite3.connect(tmp_path / "responses.db.thoughts")) as db, db:
            assert db.execute("UPDATE thoughts SET sealed = ?", (damaged,)).rowcount == 1
        assert "<think>\n\n</think>" in await prompt_for(client, engine, messages)


async def test_a_thought_lasts_for_hours_after_its_last_use_and_is_then_removed(start, engine, url, monkeypatch):
    class Later:
        hours = 0
        monotonic = thoughts.time.monotonic
        now = thoughts.time.time

        def time():
            return Later.now() + Later.hours * 3600

    monkeypatch.setattr(thoughts, "time", Later)
    client = await start({"store": url})
    used, unused = [await first_step(client, engine) for _ in range(2)]
    for Later.hours in (11, 22):
        assert "THOUGHT" in await prompt_for(client, engine, used)
    assert "THOUGHT" not in await prompt_for(client, engine, unused)

    async def is_swept():
        return len(stored(url)) == 1

    await start({"store": url, "remember_reasoning": False})
    await eventually(is_swept)
    assert "THOUGHT" in await prompt_for(client, engine, used)


async def test_one_owners_thoughts_push_out_only_its_own(start, engine, url, caplog):
    ann = await start({"store": {"url": url, "max_mb": 0.25, "reasoning_mb": 0.25}, "api_keys": KEYS})
    bob = ann.with_options(api_key="bobs")
    response = await bob.responses.create(model="m", input="Hi")
    anns = await first_step(ann, engine)
    bobs = [await first_step(bob, engine, "THOUGHT" + "x" * 40_000) for _ in range(10)]

    async def fits():
        return sum(map(len, stored(url).values())) <= 0.25 * 2**20

    await eventually(fits)
    found = ["THOUGHT" in await prompt_for(*each) for each in ((ann, engine, anns), (bob, engine, bobs[0]))]
    assert found == [True, False] and "THOUGHT" in await prompt_for(bob, engine, bobs[-1])
    assert await bob.responses.retrieve(response.id)
    assert "oldest thoughts of bob were removed" in caplog.text and "of ann" not in caplog.text


async def test_a_request_gets_back_only_so_much_and_the_latest_first(start, engine, url, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_BYTES", 3000)
    client = await start({"store": url})
    messages = await first_step(client, engine, "EARLY" + "x" * 2000)
    messages = await first_step(client, engine, "LATE" + "x" * 2000, question=messages)
    prompt = await prompt_for(client, engine, messages)
    assert "LATE" in prompt and "EARLY" not in prompt


async def test_a_request_with_no_room_in_memory_goes_on_without_its_thoughts(start, client, engine):
    messages = await first_step(client, engine, "THOUGHT" + "x" * 60_000)
    assert "THOUGHT" not in await prompt_for(await start({"limits": {"in_flight_mb": 0.1}}), engine, messages)
    assert "THOUGHT" in await prompt_for(client, engine, messages)


def warnings(caplog):
    return caplog.text.count("reasoning is not remembered")


async def test_a_folder_that_cannot_be_written(start, engine, tmp_path, caplog):
    (tmp_path / "file").touch()
    client = await start({"store": str(tmp_path / "file" / "responses.db")})
    assert [await remembers(client, engine) for _ in range(2)] == [False, False] and warnings(caplog) == 1


async def test_a_store_that_is_down_costs_only_the_memory(start, engine, redis_server, caplog):
    client = await start({"store": redis_server.url})
    redis_server.stop()
    assert [await remembers(client, engine) for _ in range(2)] == [False, False] and warnings(caplog) == 1
    redis_server.start()
    assert await remembers(client, engine)


async def test_a_store_that_hangs(start, engine, redis_server, caplog):
    client = await start({"store": redis_server.url})
    redis_server.process.send_signal(signal.SIGSTOP)
    assert [await remembers(client, engine) for _ in range(2)] == [False, False] and warnings(caplog) == 1
    redis_server.process.send_signal(signal.SIGCONT)
    await eventually(lambda: remembers(client, engine))


async def test_a_locked_store_is_still_read_and_only_one_request_waits_for_it(client, engine, tmp_path, asked, caplog):
    before = await first_step(client, engine)
    with closing(sqlite3.connect(tmp_path / "responses.db.thoughts", isolation_level=None)) as backup:
        backup.execute("BEGIN IMMEDIATE")
        asked.clear()
        for _ in range(3):
            await first_step(client, engine)
        assert "THOUGHT" in await prompt_for(client, engine, before)
        assert asked.count("save") == 1 and warnings(caplog) == 1
    await eventually(lambda: remembers(client, engine))
