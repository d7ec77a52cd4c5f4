"""Reasoning that goes round in an exact circle is closed, and all else that repeats is left alone."""

from random import Random

import pytest

from tests.support.client import ask, every_way
from tests.support.samples import CALLS, OSLO, WEATHER

ROUND = "Wait, let me check the table once more. It says noon, but is that right?\n\n"


def in_frames(text):
    return [text[at : at + 150] for at in range(0, len(text), 150)]


def paragraph(length):
    return "".join(Random(length).choices("abcdefgh \n", k=length - 1)) + "."


@every_way
async def test_a_circle_is_closed_and_the_model_answers(client, engine, way):
    circling = engine.writes(in_frames("<think>First this. " + ROUND * 200), hang=True)
    engine.writes("\n\nAt noon.")
    answer = await ask(client, way)
    assert (answer.content, answer.finish) == ("At noon.", "stop") and 50 < answer.reasoning.count(ROUND) < 80
    assert engine.prompts[1].startswith(f"{engine.prompts[0]}<think>{answer.reasoning}")
    assert engine.prompts[1].endswith("\n</think>")
    await circling.hung_up.wait()


@pytest.mark.parametrize("circle", ["ha", "no, ", "等等。", "x = 2. Wait, ", paragraph(700), paragraph(5000)], ids=len)
async def test_a_round_may_be_short_or_long(client, engine, circle):
    engine.writes(in_frames("<think>" + circle * (50_000 // len(circle))), finish="length")
    assert len((await ask(client, "chat")).reasoning) < 42_000


@pytest.mark.parametrize(
    "thought",
    [
        "".join(f"Row {number}: the tide is at noon.\n" for number in range(400)),
        ("0 " * 64 + "\n") * 200,
        "| x | o | 0xff |\n" * 400,
        paragraph(1500) * 7,
        (ROUND * 40).join("123456"),
    ],
    ids=["table", "grid", "board", "a few repeats", "circles that end"],
)
async def test_work_that_only_looks_alike_goes_on(client, engine, thought):
    engine.writes(in_frames(f"<think>{thought}Done.</think>Yes."))
    assert (await ask(client, "chat-stream")).summary == (thought + "Done.", "Yes.", [], "stop")


async def test_an_answer_or_an_argument_may_repeat_itself(client, engine):
    said = (ROUND * 100).strip()
    engine.writes(in_frames(f"<think>Hm.</think>{said}\n" + CALLS["hermes"].replace("Oslo", "la " * 3000)))
    answer = await ask(client, "chat", tools=[WEATHER])
    assert (answer.content, answer.calls[0][1]["city"], len(engine.prompts)) == (said, "la " * 3000, 1)


async def test_it_can_be_turned_off(start, engine):
    engine.writes(in_frames("<think>" + ROUND * 100), finish="length")
    assert (await ask(await start(break_loops=False), "chat")).summary == ((ROUND * 100).strip(), "", [], "length")


async def test_a_required_call_follows_a_circle(client, engine):
    engine.writes(in_frames("<think>" + ROUND * 100), hang=True)
    engine.writes("\n\nWell")
    engine.writes('{"city": "Oslo", "days": 2}}\n</tool_call>')
    assert (await ask(client, "chat-stream", tools=[WEATHER], tool_choice="required")).calls == [OSLO]


async def test_with_channels_a_second_circle_leads_straight_to_the_answer(start, engine):
    for _ in range(2):
        engine.writes(in_frames("<|channel|>analysis<|message|>" + ROUND * 100), hang=True)
    answer = await ask(await start(parser="harmony"), "chat", tools=[WEATHER])
    assert answer.content == "Hello." and engine.prompts[1].endswith("<|end|><|start|>assistant")
    assert engine.prompts[2].endswith("<|end|><|start|>assistant<|channel|>final<|message|>")
