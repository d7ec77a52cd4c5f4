"""What a client and an operator see of a model's slip. tests/parsers/test_recovery.py has the slips themselves."""

import json
import logging

from tests.support.client import ask, every_way
from tests.support.samples import CALLS, OSLO, WEATHER, split
from tests.support.servers import call

SLIP = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2,}}}\n</tool_call>'


@every_way
async def test_a_slip_arrives_as_a_good_call_and_is_counted_by_kind(client, engine, caplog, way):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    engine.writes(split(SLIP))
    assert (await ask(client, way, tools=[WEATHER])).summary == ("", "", [OSLO], "tool_calls")
    assert 'thinkgate_recoveries_total{kind="comma",model="m"} 1' in (await call(client, "GET", "/metrics")).text
    assert json.loads(caplog.records[0].message)["recoveries"] == {"comma": 1, "bracket": 1}


async def test_reasoning_that_was_closed_for_circling_is_counted(client, engine, caplog):
    caplog.set_level(logging.INFO, "thinkgate.requests")
    engine.writes(["<think>", *["Wait, let me check that whole sum once again. "] * 400])
    assert (await ask(client, "chat")).content == "Hello."
    assert 'thinkgate_broken_loops_total{model="m"} 1' in (await call(client, "GET", "/metrics")).text
    assert json.loads(caplog.records[0].message)["broken_loops"] == 1


async def test_with_recovery_off_it_is_text(start, engine):
    engine.writes(SLIP)
    assert (await ask(await start(recover=False), "chat", tools=[WEATHER])).summary == ("", SLIP, [], "stop")


@every_way
async def test_a_command_that_holds_an_example_call_arrives_whole(start, engine, way):
    command = f"cat <<EOF\n{CALLS['qwen-xml']}\nEOF"
    engine.writes(split(CALLS["qwen-xml"].replace("Oslo", command)))
    reply = await ask(await start(parser="qwen-xml"), way, tools=[WEATHER])
    assert reply.summary == ("", "", [("weather", {"city": command, "days": 2})], "tool_calls")


async def test_a_call_that_breaks_before_its_first_argument_is_counted(start, engine):
    text = "<tool_call>\n<function=weather>\n<parameter city Paris"
    engine.writes(text)
    client = await start(parser="qwen-xml")
    assert (await ask(client, "chat", tools=[WEATHER])).summary == ("", text, [], "stop")
    metrics = (await call(client, "GET", "/metrics")).text
    assert 'thinkgate_failed_tool_calls_total{model="m",reason="malformed"} 1' in metrics
