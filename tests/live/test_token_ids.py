"""Token ids on the real llama-server, with SmolLM2-135M."""

import json

import httpx
import pytest

from tests.support.direct import deltas_by_ids, discovered, ids_in, prompt_of, text_in
from tests.support.servers import free_port, llama_server
from thinkgate.core.request import Grammar, Sampling

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]

PROMPT = prompt_of("<|im_start|>user\nGreet me.<|im_end|>\n<|im_start|>assistant\n")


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
