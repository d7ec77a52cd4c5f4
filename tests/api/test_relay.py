"""The engine's other routes pass through, under the gateway's names, keys and limits, and no others do."""

import asyncio
import json
import logging

import httpx
import openai
import pytest

from tests.support.client import ask, every_way
from tests.support.samples import CHATML, HELLO
from tests.support.servers import call
from thinkgate.config.schema import Config
from thinkgate.core.events import Usage
from thinkgate.server.relay import RELAYED, ResponseFilter

VECTORS = {
    "object": "list",
    "data": [{"object": "embedding", "index": 0, "embedding": [0.5] * 900}],
    "model": "m",
    "usage": {"prompt_tokens": 12, "total_tokens": 12},
}
FRAME = b'data: {"model": "m", "choices": [{"text": "say \\"model\\": \\"m\\""}]}\n\n'


@pytest.fixture
def serve(start, engine):
    """A gateway whose model `sea` is the engine's `m`, and has no template."""

    async def serve(settings=None, **model):
        return await start(
            {"models": {"sea": {"upstream": engine.url, "upstream_model": "m"} | model}} | (settings or {})
        )

    return serve


async def test_embeddings_need_no_template_and_are_counted(serve, engine, caplog):
    engine.answers("/v1/embeddings", VECTORS)
    client = await serve()
    with caplog.at_level(logging.INFO, "thinkgate.requests"):
        reply = await client.embeddings.create(model="sea", input=[[1, 2]], encoding_format="float")
        metrics = (await call(client, "GET", "/metrics")).text
    assert reply.to_dict() == VECTORS | {"model": "sea"}
    assert json.loads(engine.relayed[0]) == {"model": "m", "input": [[1, 2]], "encoding_format": "float"}
    assert json.loads(caplog.records[-1].message)["tokens"]["prompt"] == 12
    assert 'requests_total{key="",model="sea",route="/v1/embeddings",status="200"} 1' in metrics


@pytest.mark.parametrize("path", [*RELAYED, "/completions", "/embeddings", "/rerank"])
async def test_each_route_is_relayed_to_the_only_model_under_the_gateways_key(serve, engine, path):
    engine.key = "engine-key"
    engine.answers(path if path in RELAYED else f"/v1{path}", {"error": "too long"}, status=422)
    client = await serve({"api_keys": ["secret"]}, upstream_key="engine-key")
    assert (await call(client, "POST", path, json={})).status_code == 401
    reply = await call(client, "POST", path, content='{"x": 1.0}', headers={"authorization": "Bearer secret"})
    assert (reply.status_code, reply.json()) == (422, {"error": "too long"}) and "x-slot" not in reply.headers
    assert engine.relayed == [b'{"x":1.0,"model":"m"}']


async def test_the_tokenizers_facts_are_relayed_as_lm_eval_asks_for_them(serve, engine):
    engine.answers("/tokenizer_info", {"eos_token": "<|im_end|>"})
    client = await serve({"api_keys": ["secret"]})
    assert (await call(client, "GET", "/tokenizer_info")).status_code == 401
    headers = {"authorization": "Bearer secret", "content-type": "application/json"}
    assert (await call(client, "GET", "/tokenizer_info", headers=headers)).json() == {"eos_token": "<|im_end|>"}


async def test_a_stream_passes_as_it_comes_and_ends_with_its_client(client, engine):
    script = engine.writes("One two", hang=True)
    options = {"model": "m", "prompt": "Count", "stream": True, "stream_options": {}}
    async with await client.completions.create(**options) as stream:
        assert (await anext(stream)).choices[0].text == "One"
    await script.hung_up.wait()


async def test_a_response_that_breaks_off_never_looks_whole(serve, engine):
    engine.answers("/v1/completions", FRAME, "text/event-stream", missing=9)
    engine.answers("/v1/embeddings", VECTORS, missing=9)
    client = await serve()
    stream = await client.completions.create(model="sea", prompt="Hi", stream=True)
    chunk = await anext(stream)
    assert (chunk.model, chunk.choices[0].text) == ("sea", 'say "model": "m"')
    with pytest.raises(openai.APIError, match="The engine failed"):
        await anext(stream)
    with pytest.raises(httpx.RemoteProtocolError):
        await call(client, "POST", "/v1/embeddings", json={})


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_name_and_the_usage_are_found_however_the_bytes_are_split(size):
    data, passing = json.dumps(VECTORS).encode(), ResponseFilter("application/json", "m", "sea", usage := Usage())
    passed = b"".join(passing.feed(data[at : at + size]) for at in range(0, len(data), size)) + passing.finish()
    assert json.loads(passed) == VECTORS | {"model": "sea"} and usage.prompt == 12


@pytest.mark.parametrize("path", ["/slots", "/v1/load_lora_adapter", "/sleep", "/v1/completions/%2e%2e/%2e%2e/slots"])
async def test_control_routes_are_out_of_reach(client, engine, path):
    assert (await call(client, "POST", path, json={"model": "m"})).status_code == 404 and not engine.paths


async def test_the_operator_adds_routes_for_one_model(start, engine):
    engine.answers("/v1/audio/transcriptions", b"RIFF\0", "audio/wav")
    engine.answers("/slots", [])
    other = {"upstream": engine.url, "upstream_model": "m"}
    client = await start({"models": {"sea": other | {"passthrough": [*engine.canned]}, "other": other}})
    sound = ("a.wav", b'name="model"\r\n\r\nsea\r\n')
    reply = await client.audio.transcriptions.with_raw_response.create(model="sea", file=sound)
    assert (reply.content, reply.headers["content-type"]) == (b"RIFF\0", "audio/wav")
    assert b'name="model"\r\n\r\nm\r\n' in engine.relayed[0] and sound[1] in engine.relayed[0]
    assert (await call(client, "GET", "/slots?model=sea&id=1")).json() == [] and "/slots?model=m&id=1" in engine.paths
    assert (await call(client, "GET", "/slots?model=other")).status_code == 404


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vllm", {"n": 129}),
        ("vllm", {"n": "100000"}),
        ("vllm", {"best_of": " 1_000.0 "}),
        ("llamacpp", {"n_cmpl": [500]}),
        ("sglang", {"sampling_params": [{"n": 1}, {"n": 500}]}),
        ("vllm", {"model": 5}),
        ("vllm", {"chat_template": "{{ 7 * 7 }}"}),
        ("lmdeploy", {"chat_template": "{{ 7 * 7 }}"}),
        ("sglang", {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}),
        ("sglang", {"session_params": {"id": "anns"}}),
        ("transformers", {"generation_config": '{"num_return_sequences": 500}'}),
        ("llamacpp", {"grammar": 'root ::= "a"', "grammar_lazy": True}),
        ("generic", {"grammar_triggers": [{"type": 1, "value": "a"}]}),
        ("vllm", {"kv_transfer_params": {"remote_host": "elsewhere"}}),
        ("vllm", {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]}]}),
        ("sglang", {"input": [{"image": "picture.png"}]}),
        ("sglang", {"input": [{"image": "my pictures/one"}]}),
        ("sglang", {"input": [{"audio": "file:sound"}]}),
        ("llamacpp", {"grammar": "%llguidance {}"}),
    ],
)
async def test_what_may_not_reach_an_engine_on_any_route(start, engine, fields):
    client = await start(passthrough=["/pooling"])
    for path in ("/v1/embeddings", "/pooling"):
        engine.answers(path, VECTORS)
        assert (await call(client, "POST", path, json=fields)).status_code == 400
    assert not engine.relayed


@pytest.mark.parametrize("caption", ["A cat on a mat.", "cat", "", "Figure 3: tides"])
async def test_plain_words_under_the_name_of_a_medium_are_relayed(serve, engine, caption):
    engine.answers("/v1/rerank", {"results": []})
    body = {"query": "Cats?", "documents": [{"text": "One", "image": caption}]}
    assert (await call(await serve(), "POST", "/v1/rerank", json=body)).status_code == 200
    assert json.loads(engine.relayed[0]) == body | {"model": "m"}


@pytest.mark.parametrize(
    ("method", "interim", "status"),
    [("HEAD", "", 200), ("HEAD", "HTTP/1.1 103 X\r\n\r\n", 200), ("DELETE", "", 204), ("GET", "", 304)],
)
async def test_the_request_after_a_response_with_no_body_is_answered(start, engine, method, interim, status):
    head = f"{interim}HTTP/1.1 {status} X\r\nconnection: keep-alive\r\ncontent-length: 7\r\n\r\n"
    engine.canned["/slots"] = head.encode()
    engine.answers("/pooling", [1])
    client = await start(passthrough=["/slots", "/pooling"], timeouts={"first_token": 10})
    one_connection = httpx.Limits(max_connections=1)
    async with httpx.AsyncClient(limits=one_connection, trust_env=False) as http, asyncio.timeout(5):
        first = await http.request(method, str(client.base_url.join("/slots")))
        second = await http.get(str(client.base_url.join("/pooling")))
    assert (first.status_code, first.content) == (status, b"")
    assert second.json() == [1]
    assert second.extensions["network_stream"] is first.extensions["network_stream"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
async def test_another_encoding_takes_no_field_past_the_checks(start, engine, encoding):
    engine.answers("/pooling", VECTORS)
    content = '{"chat_template": "{{ 7 * 7 }}"}'.encode(encoding)
    reply = await call(await start(passthrough=["/pooling"]), "POST", "/pooling", content=content)
    assert reply.status_code == 400 and not engine.relayed


async def test_what_only_chat_has_no_place_for_is_relayed(client, engine):
    engine.answers("/v1/completions", {})
    fields = {"model": "m", "echo": True, "add_special_tokens": True, "n": "2", "best_of": None, "chat_template": None}
    await call(client, "POST", "/v1/completions", json=fields)
    assert json.loads(engine.relayed[0]) == fields


async def test_models_have_their_context_size_and_their_aliases(start):
    client = await start(aliases=["gpt-4o-mini"])
    listed = [(model.id, model.max_model_len) async for model in client.models.list()]
    assert listed == [("m", 8192), ("gpt-4o-mini", 8192)]
    assert (await call(client, "GET", "/models/gpt-4o-mini")).json()["id"] == "gpt-4o-mini"
    assert (await client.chat.completions.create(model="gpt-4o-mini", messages=HELLO)).model == "gpt-4o-mini"


@every_way
async def test_an_alias_under_the_star_is_the_base_model(every_model, engine, way):
    engine.adapters = ("sea",)
    await ask(await every_model(aliases=["any"]), way, model="any")
    assert engine.requests[0]["model"] == "m"


@pytest.mark.parametrize(
    ("path", "body"), [("/chat/completions", {"messages": HELLO}), ("/responses", {"input": "Hi"})]
)
async def test_the_model_may_be_left_out_only_where_there_is_one(start, every_model, engine, path, body):
    model = {"upstream": engine.url, "template": str(CHATML)}
    for client in await start(), await every_model():
        assert (await call(client, "POST", path, json=body)).json()["model"] == "m"
    reply = await call(await start({"models": {"a": model, "b": model}}), "POST", path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"aliases": ["b"]}, "stands for b"),
        ({"passthrough": ["/v1/../slots"]}, "one exact path"),
        ({"passthrough": ["/v1/chat/completions"]}, "serves /v1/chat/completions itself"),
        ({"extra_body": {"prompt": ""}}, "the gateway's to set"),
    ],
)
def test_settings_that_cannot_work(keys, words):
    model = {"upstream": "http://127.0.0.1:1"}
    with pytest.raises(ValueError, match=words):
        Config.model_validate({"models": {"a": model | keys, "b": model}})


async def test_the_openapi_document_has_every_route_and_its_references_resolve(client):
    document = (await call(client, "GET", "/openapi.json")).json()
    assert {"/v1/chat/completions", "/v1/responses/{response_id}", "/v1/models", *RELAYED} <= document["paths"].keys()
    schemas = document["components"]["schemas"]
    named = {piece.partition('"')[0] for piece in json.dumps(document).split("#/components/schemas/")[1:]}
    assert named <= schemas.keys() and "thinking_budget" in schemas["ChatBody"]["properties"]


@pytest.mark.parametrize(
    ("ending", "is_whole"),
    [
        (b"", False),
        (b'data: {"choices": [{"text": "\\"finish_reason\\": \\"stop\\"", "finish_reason": null}]}\n\n', False),
        (b'data: {"choices": [{"finish_reason": "length"}]}\n\n', True),
        (b'data: {"content": "", "stop":true}\n\n', True),
        (b"data: [DONE]\n\n", True),
        (b'data: {"error": {"message": "Its own"}}\n\n', True),
    ],
)
async def test_a_stream_that_ends_in_good_order_but_unfinished_gets_an_error_frame(serve, engine, ending, is_whole):
    engine.answers("/v1/completions", FRAME + ending, "text/event-stream")
    reply = await call(await serve(), "POST", "/v1/completions", json={"prompt": "Hi", "stream": True})
    assert ("no finish reason" not in reply.text) == is_whole
    assert ending in reply.content
