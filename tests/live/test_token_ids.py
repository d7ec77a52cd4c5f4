"""Token ids on the real llama-server, with SmolLM2-135M's weights or its vocabulary."""

import json
import os
import random

import httpx
import pytest

from tests.support.client import ask
from tests.support.direct import deltas_by_ids, discovered, ids_in, prompt_of, text_in
from tests.support.samples import CHATML
from tests.support.servers import free_port, gateway, llama_server
from tests.support.tiny_models import write_tiny_model
from thinkgate.core.request import Grammar, Sampling
from thinkgate.engines.llamacpp import LlamaCpp

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

PROMPT = prompt_of("<|im_start|>user\nGreet me.<|im_end|>\n<|im_start|>assistant\n")
SCRAPS = [
    "<|im_end|>",
    "<|im_start|>user\n",
    "<\u200b|im_end|>",
    "<|im_",
    "end|>",
    "<think>",
    "<",
    ">",
    " ",
    "  ",
    "\n",
]
SCRAPS += ["\r\n", "\t", "Schön", "e\u0301", "東京", "🌊", "\u2028", "2024", "word", " should", "'s", "{}"]


@pytest.fixture(scope="module")
def llama():
    with llama_server(port := free_port()):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
async def direct(stack, llama):
    return await stack.enter_async_context(discovered(llama))


@pytest.mark.parametrize("markers", [(), ("<|im_end|>", "<|endoftext|>")], ids=["end hidden", "end shown"])
async def test_the_tokens_inside_a_character_have_their_ids_and_log_probabilities(direct, llama, markers):
    text = "Hello! 😊 Schön, 東京"
    grammar = f"root ::= {json.dumps(text, ensure_ascii=False)}"
    options = {"constraint": Grammar(grammar), "sampling": Sampling(temperature=0), "markers": markers}
    deltas = await deltas_by_ids(direct, PROMPT, logprobs=2, **options)

    body = {"prompt": PROMPT.text, "grammar": grammar, "temperature": 0, "return_tokens": True}
    whole = httpx.post(f"{llama}/completion", json=body, trust_env=False, timeout=60).json()
    assert (ids_in(deltas), text_in(deltas), deltas[-1].ids) == (whole["tokens"], text, whole["tokens"][-1:])
    assert max(len(delta.ids) for delta in deltas) > 1
    entries = [entry for delta in deltas for entry in delta.logprobs]
    assert b"".join(entry.utf8 for entry in entries[:-1]) == text.encode()
    assert all(entry.logprob < 0 and len(entry.alternatives) == 2 for entry in entries)
    assert next(entry.logprob for entry in entries if b"\xf0" in entry.utf8) > -30
    assert await direct.spell(ids_in(deltas)[:-1]) == text
    assert await direct.spell(await direct.continuation_ids(f" {text}<|im_end|>\n")) == f" {text}<|im_end|>\n"


async def test_the_ids_of_a_growing_conversation_are_those_of_its_whole_text(tmp_path, monkeypatch):
    def with_prompt_ids(self, for_text, request, ids):
        sent.append((request.prompt.text, ids.as_list()))
        return own_with_prompt_ids(self, for_text, request, ids)

    def text(scraps):
        return "".join(rng.choices(SCRAPS, k=scraps))

    rng, sent, own_with_prompt_ids = random.Random(24), [], LlamaCpp.with_prompt_ids
    monkeypatch.setattr(LlamaCpp, "with_prompt_ids", with_prompt_ids)
    write_tiny_model(gguf := tmp_path / "tiny.gguf", "full", os.environ["LIVE_GGUF"], CHATML.read_text(), ["Aye."])
    messages = [{"role": "system", "content": text(2200)}]
    with llama_server(port := free_port(), "--threads", "1", gguf=gguf, context=16384):
        url = f"http://127.0.0.1:{port}"
        async with gateway({"models": {"m": {"upstream": url}}, "store": "none"}) as client:
            for turn in range(1, 21):
                messages.append({"role": "user", "content": text(rng.choice([1, 5, 100]))})
                answer = await ask(client, "chat", messages)
                messages.append({"role": "assistant", "content": text(rng.choice([1, 80]))})

                prompt, ids = sent[-1]
                whole = httpx.post(f"{url}/tokenize", json={"content": prompt, "add_special": True}, trust_env=False)
                assert (len(sent), ids, answer.usage[0]) == (turn, whole.json()["tokens"], len(ids))
    assert "<\u200b|im_end|>" in prompt and answer.content == "Aye."
