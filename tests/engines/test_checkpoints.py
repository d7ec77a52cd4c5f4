"""On llama.cpp, a model that needs checkpoints keeps its system text from one conversation to the next."""

import asyncio

import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.habits import tokens
from tests.support.pictures import RED, looking_at
from tests.support.samples import CHATML
from tests.support.servers import call, eventually
from tests.support.slots import SlottedStandIn

SYSTEM = {"role": "system", "content": "Keep to the rules. " * 40}
REPORT = "Here is a long report. " * 30


@pytest.fixture
async def engine(stack):
    return await stack.enter_async_context(SlottedStandIn(CHATML.read_text()))


def asking(question, system=SYSTEM):
    return [system, {"role": "user", "content": question}]


async def reads(client, engine, messages, way="chat", **options):
    """How many tokens the engine read for a request, which must be what its usage says."""
    before = engine.read
    answer = await ask(client, way, messages, **options)
    assert answer.content == "Hello."
    assert answer.usage[3] == max(answer.usage[0] - (engine.read - before), 0)
    return engine.read - before


def from_the_question(question):
    return len(tokens(f"\n{question}<|im_end|>\n<|im_start|>assistant\n"))


@every_way
async def test_a_new_conversation_reads_only_its_question(client, engine, way):
    assert await reads(client, engine, asking("Who are you?"), way) == len(tokens(engine.prompts[0]))
    for question in ("(What is the time?)", f"({REPORT})"):
        assert await reads(client, engine, asking(question), way) == from_the_question(question)


async def test_an_edited_question_keeps_the_conversation_before_it(client, engine):
    before = [*asking("Who are you?"), {"role": "assistant", "content": REPORT}]
    await ask(client, "chat", [*before, {"role": "user", "content": "(Why is that?)"}])
    edited = [*before, {"role": "user", "content": "(How so?)"}]
    assert await reads(client, engine, edited) == from_the_question("(How so?)")


async def test_a_slot_that_holds_more_is_not_cut_back(client, engine):
    await ask(client, "chat", asking(f"{REPORT} Yes"))
    assert await reads(client, engine, asking(f"{REPORT} Yes")) == 4
    await ask(client, "chat", asking(f"{REPORT} No"))
    assert len(engine.primers) == 1


async def test_choices_and_phases_share_one_primer(client, engine):
    engine.always_writes("<think>\n" + "Hm " * 9 + "</think>Hello.")
    await client.chat.completions.create(model="m", messages=asking(REPORT), n=3, extra_body={"thinking_budget": 3})
    assert len(engine.primers) == 1 and len(engine.requests) == 6


async def test_a_checkpoint_that_has_gone_is_set_again(client, engine):
    await ask(client, "chat", asking(f"({REPORT}) One, if you please?"))
    engine.restart()
    await ask(client, "chat", asking(f"({REPORT}) Two, if you please?"))
    assert await reads(client, engine, asking(f"({REPORT}) Two, if you please?")) == 4
    await ask(client, "chat", asking(f"({REPORT}) Three, if you please?"))
    assert await reads(client, engine, asking("(And now?)")) == from_the_question("(And now?)")


@pytest.mark.parametrize("first", [asking("Who are you?"), [{"role": "user", "content": "Who are you?"}]])
async def test_full_attention_is_found_out_by_the_first_request(client, engine, first):
    engine.is_hybrid = False
    await ask(client, "chat", first)
    engine.paths.clear()
    await ask(client, "chat", asking("What is the time?"))
    assert engine.paths == ["/v1/completions"] and "return_progress" not in engine.requests[-1]


async def test_a_server_that_loses_its_primers_gets_no_more(client, engine):
    engine.keeps_cache = False
    for number in range(5):
        await ask(client, "chat", asking(f"{number} is my number."))
    assert len(engine.primers) == 3


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (asking("Who are you?", {"role": "system", "content": "Be brief and exact. " * 5}), {}),
        ([*asking("Who are you?"), {"role": "assistant", "content": "I am"}], {}),
        (asking("Who are you?"), {"cache_prompt": False}),
        (asking("Who are you?"), {"n_cache_reuse": 256}),
        ([*looking_at(RED), {"role": "assistant", "content": REPORT}, {"role": "user", "content": "And now?"}], {}),
    ],
    ids=["short", "no question", "no cache", "shifted cache", "earlier image"],
)
async def test_no_primer_where_it_cannot_help(client, engine, messages, options):
    await ask(client, "chat", messages, **options)
    assert engine.requests and not engine.primers


async def test_no_primer_for_a_prompt_that_is_too_long(client, engine):
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await ask(client, "chat", asking("word " * 9000))
    assert not engine.primers


async def test_no_primer_that_would_not_draw_the_request_to_its_slot(start, engine):
    engine.slots = 4
    client = await start()
    await ask(client, "chat", asking(REPORT * 15))
    assert not engine.primers
    await ask(client, "chat", asking("Who are you?"))
    assert engine.primers


async def test_a_primer_has_the_fields_that_choose_the_cache(start, engine):
    client = await start(extra_body={"dry_multiplier": 1, "lora": [{"id": 0, "scale": 1}]})
    await ask(client, "chat", asking("Who are you?"))
    await ask(client, "chat", asking("Who are you?"), lora=[{"id": 1, "scale": 1}])
    assert [primer["lora"][0]["id"] for primer in engine.primers] == [0, 1]
    assert "dry_multiplier" not in engine.primers[0]


@pytest.mark.parametrize("status", [400, 404, 500, 503])
async def test_a_primer_that_fails_costs_only_the_saving(client, engine, status):
    engine.primer_status = status
    await reads(client, engine, asking("Who are you?"))
    assert len(engine.primers) == 1


async def test_a_stalled_engine_is_waited_for_once(start, engine):
    client = await start(timeouts={"first_token": 0.3})
    engine.primer_may_end.clear()
    with pytest.raises(openai.InternalServerError, match="The engine stalled"):
        await ask(client, "chat", asking("Who are you?"))
    assert not engine.requests


async def test_a_report_of_progress_is_no_token(start, engine):
    client = await start(timeouts={"idle": 0.05})
    engine.writes("Hello.", wait=0.2)
    assert (await ask(client, "chat-stream", asking("Who are you?"))).content == "Hello."


async def test_no_request_comes_between_a_primer_and_its_own(client, engine):
    engine.primer_may_end.clear()
    choices = asyncio.create_task(client.chat.completions.create(model="m", messages=asking(REPORT), n=2, seed=1))
    await engine.primer_begun.wait()
    assert not engine.requests
    engine.primer_may_end.set()
    await choices
    assert [request["seed"] for request in engine.requests] == [1, 2]


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_client_that_leaves_in_its_primer_harms_nobody(start, engine, is_old):
    async def has_left():
        return 'status="499"' in (await call(client, "GET", "/metrics")).text

    engine.is_old = is_old
    client = await start()
    engine.primer_may_end.clear()
    leaving = asyncio.create_task(ask(client, "chat-stream", asking("What is the time?")))
    await engine.primer_begun.wait()
    leaving.cancel()
    await eventually(has_left)
    engine.primer_may_end.set()
    assert await reads(client, engine, asking("What is the date?")) < 30
    assert len(engine.primers) == 2 and len(engine.requests) == 1 and not engine.has_aborted


async def test_a_trace_shows_its_own_primer_and_nothing_of_anothers(start, engine):
    async def listed():
        return (await call(client, "GET", "/traces", headers=headers)).json()["data"]

    client = await start({"traces": "all", "api_keys": [{"name": name, "key": name} for name in ("ann", "bob")]})
    for key in ("ann", "bob"):
        headers = {"authorization": f"Bearer {key}"}
        assert (await ask(client.with_options(api_key=key), "chat", asking("Who are you?"))).usage[3] == 0
        await eventually(listed)
        trace = (await call(client, "GET", f"/traces/{(await listed())[0]['id']}", headers=headers)).json()
        assert [request["path"] for request in trace["engine_requests"]] == ["/completion", "/v1/completions"]


async def test_a_question_with_an_image_keeps_the_system_text(client, engine):
    await ask(client, "chat", [SYSTEM, *looking_at(RED)])
    before = engine.read
    answer = await ask(client, "chat", [SYSTEM, *looking_at(RED, question="Is it round?")])
    assert answer.content == "Hello." and engine.read - before < 30
