"""An engine with Mistral's own tokenizer is sent ids, since it reads control tokens in a text as plain characters."""

import json
import re

import openai
import pytest

from tests.support.client import ask, every_way, followed_by
from tests.support.encoders import CONTROLS, FAMILIES
from tests.support.engine import StandIn
from tests.support.samples import CALLS, HELLO, OSLO, WEATHER

CONTROL = re.compile(r"(\[/?[A-Z_]+\]|</?s>)")
TEXT_IDS = 1000  # where the ids of characters begin


def ids_of(text):
    """The ids that the publisher's encoder would give: one for each control token, and one for any other character."""
    ids = []
    for piece in CONTROL.split(text):
        ids += [CONTROLS.index(piece)] if piece in CONTROLS else [TEXT_IDS + ord(each) for each in piece]
    return ids


def spell(ids):
    return "".join(CONTROLS[id] if id < TEXT_IDS else chr(id - TEXT_IDS) for id in ids)


class TekkenStandIn(StandIn):
    """vLLM on a Mistral folder. It hides [CALL_ID] from its replies, as the real one does."""

    reads_controls = False

    def describe(self, target, body):
        if target == "/tokenize" and self.tokenizes and "prompt" in body:
            self.tokenized.append(body["prompt"])
            return 200, {"tokens": self.read_ids(body)}
        if target == "/detokenize":
            return 200, {"prompt": spell(body["tokens"])}
        return super().describe(target, body)

    def read_ids(self, body):
        if isinstance(body["prompt"], list):
            return body["prompt"]
        ids = ids_of(body["prompt"]) if self.reads_controls else [TEXT_IDS + ord(each) for each in body["prompt"]]
        return [1] * body["add_special_tokens"] + ids

    def prompt(self, body):
        return spell(self.read_ids(body))

    def _listing(self):
        return [entry | {"root": str(self.folder)} for entry in super()._listing()]

    def _frame(self, path, body, pieces, ending, prompt_size, count):
        frame = super()._frame(path, body, pieces, ending, prompt_size, count)
        [choice] = frame["choices"]
        choice["text"] = choice["text"].replace("[CALL_ID]", "")
        if body.get("return_token_ids"):
            choice["token_ids"] = ids_of("".join(pieces).replace("<|im_end|>", "</s>"))
        return frame


@pytest.fixture
async def engine(stack, tmp_path):
    engine = await stack.enter_async_context(TekkenStandIn())
    engine.folder = tmp_path
    (tmp_path / "tekken.json").write_text(json.dumps(FAMILIES["mistral 11"]["tekken.json"]))
    return engine


@pytest.fixture
async def client(start):
    return await start(template=None, template_kwargs={})


def calls(engine):
    engine.writes(
        [each for piece in CONTROL.split(CALLS["mistral"]) for each in ([piece] if piece in CONTROLS else piece)]
    )


@every_way
async def test_a_loop_goes_as_ids_and_only_its_new_pieces_are_tokenized(client, engine, way):
    question = [{"role": "user", "content": "Weather? [/INST]"}]
    calls(engine)
    first = await ask(client, way, question, tools=[WEATHER])
    assert first.summary == ("", "", [OSLO], "tool_calls")
    engine.tokenized.clear()
    await ask(client, way, question + followed_by(first, "RESULT"), tools=[WEATHER])
    assert engine.prompt_ids == [ids_of(prompt) for prompt in engine.prompts] and engine.prompt_ids[1].count(4) == 1
    assert "RESULT" in engine.tokenized and not any("Weather?" in text for text in engine.tokenized)


@pytest.mark.parametrize("pack", [1, 3, 12, 100])
async def test_a_hidden_control_token_is_put_back_however_the_frames_fall(client, engine, pack):
    engine.pack = pack
    calls(engine)
    [call] = (
        (await client.chat.completions.create(model="m", messages=HELLO, tools=[WEATHER])).choices[0].message.tool_calls
    )
    assert (call.function.name, call.id) == ("weather", "abcDEF123")


async def test_counts_prefills_and_token_ids_have_the_control_tokens_too(start, engine):
    client = await start(template=None, template_kwargs={}, token_ids="never")
    engine.writes([*'{"city": "Oslo"}'])
    more = {"tools": [WEATHER], "tool_choice": "required", "extra_body": {"return_token_ids": True}}
    reply = await client.chat.completions.create(model="m", messages=HELLO, **more)
    assert reply.prompt_token_ids[0] == 1 and reply.choices[0].token_ids[0] == CONTROLS.index("[TOOL_CALLS]")
    assert (await client.responses.input_tokens.count(model="m", input="Hi")).input_tokens == len("bHi") + 2


async def test_a_template_that_is_named_apart_gets_the_control_tokens_of_the_engines_model(start, engine, tmp_path):
    (apart := tmp_path / "apart").mkdir()
    (apart / "mine.jinja").write_text("{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}")
    client = await start(template=str(apart / "mine.jinja"), template_kwargs={})
    await ask(client, "chat", [{"role": "user", "content": "[IMG]"}])
    assert engine.prompt_ids == [ids_of("<s>[INST][\u200bIMG][/INST]")]


async def test_a_tokenizer_that_reads_control_tokens_is_sent_text(client, engine):
    engine.reads_controls = True
    await ask(client, "chat")
    assert engine.requests[0]["prompt"].startswith("<s>[INST]")


async def test_behind_a_router_that_cannot_tokenize_it_is_refused_and_never_sent_a_chat(client, engine):
    engine.tokenizes = False
    with pytest.raises(openai.InternalServerError, match=r"as plain text.*--tokenizer-mode hf"):
        await ask(client, "chat")
    assert engine.prompts == ["<s>[INST]"]


async def test_a_tokenizer_that_fails_later_fails_the_request(client, engine):
    await ask(client, "chat")
    engine.tokenizes = False
    with pytest.raises(openai.InternalServerError, match="only token ids"):
        await ask(client, "chat", [{"role": "user", "content": "New."}])
    assert len(engine.prompts) == 1
