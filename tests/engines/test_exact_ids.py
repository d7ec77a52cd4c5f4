"""A request by ids gives the very ids that the engine read and sampled, or a 400 that says why not."""

import json

import pytest

from tests.support.direct import deltas_by_ids, discovered, ids_in, prompt_of, text_in
from tests.support.habits import BOS, CONTEXT, END, ids_of
from thinkgate.core.completion import EngineRequest
from thinkgate.core.context import enter_request
from thinkgate.core.errors import ApiError, EngineAborted
from thinkgate.core.request import Image, Request, TextPart, Turn

giving_engines = pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp", "lmdeploy"])
spelling_engines = pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
PROMPT = prompt_of(f"{BOS}Say it", bos=BOS)
PIECES = ["It", " sh", "ould", "<|x|>", " do", "."]


@pytest.fixture
async def direct(stack, engine):
    return await stack.enter_async_context(discovered(engine.url))


@giving_engines
@pytest.mark.parametrize("pack", [1, 4])
async def test_the_ids_go_in_and_come_out_as_they_are(direct, engine, pack):
    engine.pack = pack
    engine.writes(PIECES)
    ids = ids_of([BOS, "Say", " i", "t"])
    deltas = await deltas_by_ids(direct, PROMPT, ids=ids, markers=("<|x|>",))
    assert (engine.prompt_ids, ids_in(deltas), text_in(deltas)) == ([ids], ids_of([*PIECES, END]), "".join(PIECES))
    assert [delta.ids[-1:] for delta in deltas if delta.finish == "stop"] == [ids_of(END)]
    assert await direct.prompt_ids(PROMPT) == ids_of(PROMPT.text)


@spelling_engines
async def test_each_id_has_its_log_probability_in_its_own_delta(direct, engine):
    engine.pack = 2
    engine.writes(PIECES)
    deltas = await deltas_by_ids(direct, PROMPT, logprobs=1, markers=("<|x|>",))
    assert [ids_of([entry.token for entry in delta.logprobs or ()]) for delta in deltas] == [d.ids for d in deltas]


@giving_engines
async def test_a_limit_leaves_no_end_token(direct, engine):
    engine.writes(PIECES)
    deltas = await deltas_by_ids(direct, PROMPT, max_tokens=3)
    assert ids_in(deltas) == ids_of(PIECES[:3]) and "length" in [delta.finish for delta in deltas]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_the_room_for_a_reply_is_counted_from_the_ids(direct, engine, kind):
    engine.is_old = kind == "vllm"
    await deltas_by_ids(direct, PROMPT, ids=ids_of([*PROMPT.text]))
    assert engine.requests[0]["max_tokens"] + len(PROMPT.text) in (CONTEXT - 1, CONTEXT)


@spelling_engines
@pytest.mark.parametrize("text", ["word", " word", "\n</think>\n\n", "42", ";"])
async def test_text_in_the_middle_of_a_sequence_has_no_bos_and_keeps_its_space(direct, text):
    ids = await direct.continuation_ids(text)
    assert ids == ids_of(text) and await direct.spell(ids) == text


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_an_abort_comes_after_its_own_tokens(direct, engine):
    engine.writes(PIECES, finish="abort")
    deltas = []
    with pytest.raises(EngineAborted):
        async for read in direct.generate(EngineRequest(PROMPT, ids=ids_of(PROMPT.text))):
            deltas += read
    assert (ids_in(deltas), text_in(deltas)) == (ids_of(PIECES), "".join(PIECES))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_prompts_log_probabilities_have_one_shape_and_keep_owners_apart(direct, engine):
    enter_request("id", b"", "someone")
    first, *places = await direct.prompt_logprobs(PROMPT, 2, {"min_tokens": 5})
    (say,), (other,) = ids_of("Say"), ids_of("?")
    assert (first, len(places)) == (None, 2) and places[0] == {
        str(say): {"logprob": -0.5, "rank": 2, "decoded_token": "Say"},
        str(other): {"logprob": -0.1, "rank": 1, "decoded_token": "?"},
    }
    assert engine.scored[0]["cache_salt"] and "min_" not in str(engine.scored)


@pytest.mark.parametrize("kind", ["sglang"])
async def test_a_release_that_ignores_the_field_is_found_out(direct, engine):
    engine.is_old = True
    with pytest.raises(ApiError, match="does not say which tokens it samples") as refusal:
        await deltas_by_ids(direct, PROMPT)
    assert refusal.value.status == 400


async def test_a_router_with_no_tokenizer_gives_nothing_in_place_of_ids(direct, engine):
    engine.tokenizes = False
    assert await direct.prompt_ids(PROMPT) == []
    for question in (direct.continuation_ids("a"), direct.spell([1]), direct.prompt_logprobs(PROMPT, 0, {})):
        with pytest.raises(ApiError) as refusal:
            await question
        assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("kind", "wish", "words"),
    [
        ("trtllm", {"returns_ids": True}, "'return_token_ids'.*trtllm"),
        ("generic", {"returns_ids": True}, "'return_token_ids'.*generic"),
        ("llamacpp", {"prompt_logprobs": 0}, "'prompt_logprobs'.*llamacpp"),
        ("vllm", {"returns_ids": True, "other_fields": {"truncate_prompt_tokens": 9}}, "only a part"),
        ("vllm", {"returns_ids": True, "turns": [Turn("user", (Image("image/png", ""),))]}, "has an image"),
    ],
)
async def test_what_cannot_give_ids_is_refused_beforehand(direct, wish, words):
    with pytest.raises(ApiError, match=words):
        direct.check(Request(**{"model": "m", "turns": [Turn("user", (TextPart("Hi"),))]} | wish))


def frames(*documents):
    return b"".join(b"data: %s\n\n" % json.dumps(document).encode() for document in documents)


async def test_the_frames_of_one_character_are_joined_so_that_each_id_has_its_bytes(direct, engine):
    def frame(text, id, **ending):
        logprobs = {"tokens": [text], "token_logprobs": [-1]}
        return {"choices": [{"text": text, "token_ids": [id], "logprobs": logprobs} | ending]}

    engine.writes(then=frames(frame("", 7), frame("ö", 8), frame("!", 9, finish_reason="length")), finish=None)
    deltas = await deltas_by_ids(direct, PROMPT, logprobs=0)
    assert [(delta.ids, [entry.utf8 for entry in delta.logprobs]) for delta in deltas] == [
        ([7, 8], [b"\xc3", b"\xb6"]),
        ([9], [b"!"]),
    ]


@pytest.mark.parametrize("kind", ["llamacpp"])
@pytest.mark.parametrize("is_ambiguous", [False, True])
async def test_a_token_that_llama_server_hides_is_found_or_missed_aloud(direct, engine, is_ambiguous):
    ids = await direct.prompt_ids(PROMPT)
    fragments = [b"\x8a", b"\xf0\x9f", b"\x8c", b"\xf0", *[b"\x9f\x8c"] * is_ambiguous]
    engine.answers("/v1/models", {"data": [{"id": "m", "meta": {"n_vocab": len(fragments)}}]})
    engine.answers("/tokenize", {"tokens": [{"id": id, "piece": [*utf8]} for id, utf8 in enumerate(fragments)]})
    wave = {"content": "🌊", "tokens": [0], "tokens_predicted": 3}
    engine.writes(then=frames(wave, {"stop": True, "stop_type": "limit", "tokens_predicted": 3}), finish=None)
    if is_ambiguous:
        with pytest.raises(ApiError, match="cannot be told for sure"):
            await deltas_by_ids(direct, PROMPT, ids=ids)
    else:
        assert ids_in(await deltas_by_ids(direct, PROMPT, ids=ids)) == [1, 2, 0]
