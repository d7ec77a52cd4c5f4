"""Images reach each engine beside a prompt that the gateway rendered, and a conversation is never stuck on one."""

import asyncio
import base64
import io

import openai
import PIL.Image
import pytest

from tests.support.client import ask, every_way
from tests.support.engine import StandIn
from tests.support.habits import IMAGE_TOKENS, tokens
from tests.support.pictures import BLUE, RED, data_url, disc, image, looking_at
from tests.support.prompts import past_call
from tests.support.samples import CALLS, CHATML, HELLO, OSLO, WEATHER
from tests.support.vllm import VllmStandIn
from thinkgate.engines import vllm as vllm_module
from thinkgate.pipeline import image_fetching, image_files

SEEING = ["vllm", "sglang", "lmdeploy", "trtllm", "llamacpp"]
THINKS = "<think>\nA disc.\n</think>\n\n"
PNG = disc((224, 0, 0))


def screenshots(**results):
    calls = [past_call(id, "weather") for id in sorted(results)]
    answers = [{"role": "tool", "tool_call_id": id, "content": [image(url)]} for id, url in results.items()]
    return [*HELLO, {"role": "assistant", "tool_calls": calls}, *answers]


@pytest.mark.parametrize("kind", [*SEEING, "transformers"])
@every_way
async def test_an_image_reaches_the_engine_and_the_reply_is_parsed(client, engine, way):
    engine.writes(THINKS + "Red.")
    answer = await ask(client, way, looking_at(RED, BLUE))
    assert answer.summary == ("A disc.", "Red.", [], "stop") and engine.requests[0]["images"] == [RED, BLUE]
    assert engine.prompts == ["<s><|im_start|>user\n<|image|><|image|>What is it?<|im_end|>\n<|im_start|>assistant\n"]
    assert answer.usage[0] == len(tokens(engine.prompts[0])) + 2 * IMAGE_TOKENS


@pytest.mark.parametrize("kind", SEEING)
async def test_a_budget_and_a_forced_call_work_with_an_image(client, engine):
    engine.writes(f"<think>\n{'Hm ' * 50}")
    engine.writes("Unwanted.")
    engine.writes(CALLS["hermes"].partition('"arguments":' if engine.kind != "lmdeploy" else ">")[2])
    options = {"tools": [WEATHER], "tool_choice": "required", "thinking_budget": 6}
    answer = await ask(client, "chat-stream", looking_at(RED), **options)
    assert answer.calls == [OSLO] and answer.reasoning.count("Hm") < 6 and answer.usage[0] > IMAGE_TOKENS
    assert len(engine.requests) >= 3 and all(body["images"] == [RED] for body in engine.requests)


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_logprobs_and_a_limit_with_an_image(client, engine):
    engine.writes("It is red.")
    options = {"max_tokens": 2, "logprobs": True, "extra_body": {"enable_thinking": False}}
    (choice,) = (await client.chat.completions.create(model="m", messages=looking_at(RED), **options)).choices
    assert ([entry.token for entry in choice.logprobs.content], choice.finish_reason) == (["It", " is"], "length")


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize("way", ["chat", "responses"])
async def test_images_follow_their_results_when_those_are_put_in_order(client, engine, way):
    await ask(client, way, screenshots(b=BLUE, a=RED), tools=[WEATHER])
    assert engine.requests[0]["images"] == [RED, BLUE] and "tool\n<|image|><|im_end|>" in engine.prompts[0]


async def test_a_stored_response_keeps_its_image(client, engine):
    content = [{"type": "input_image", "image_url": RED}]
    first = await client.responses.create(model="m", input=[{"role": "user", "content": content}])
    await client.responses.create(model="m", input="And its shape?", previous_response_id=first.id)
    (listed,) = (await client.responses.input_items.list(first.id)).data
    assert engine.requests[1]["images"] == [RED] and listed.to_dict()["content"] == [content[0] | {"detail": "auto"}]


async def test_a_placeholder_in_a_clients_text_stays_text(client, engine):
    await ask(client, "chat", looking_at(RED, question="Is <|image|> or <image> a tag?"))
    assert engine.prompts[0].count("<|image|>") == 1 and "<image>" not in engine.prompts[0]


@pytest.mark.parametrize(
    ("kind", "habit", "words"),
    [
        ("vllm", "trusts_templates", "--trust-request-chat-template"),
        ("trtllm", "trusts_templates", "--allow_request_chat_template"),
        ("llamacpp", "sees", "--mmproj"),
        ("sglang", "sees", "--enable-multimodal"),
        *((kind, "sees", "cannot be shown images") for kind in ("lmdeploy", "transformers", "generic")),
    ],
)
async def test_a_model_that_cannot_see_refuses_only_the_newest_image(client, engine, habit, words, caplog):
    setattr(engine, habit, False)
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        await ask(client, "chat", looking_at(RED))
    assert refusal.value.param == "messages[0].content[0]" and not engine.requests
    await ask(client, "chat", [*looking_at(RED), {"role": "assistant", "content": "No."}, *screenshots(a=BLUE)])
    assert engine.prompts[0].count("image data, which cannot be shown here.]") == 2 and words in caplog.text


async def test_an_engine_that_parses_replies_itself_is_found_out(client, engine):
    engine.has_reasoning_parser = True
    with pytest.raises(openai.BadRequestError, match="no reasoning parser"):
        await ask(client, "chat", looking_at(RED))


@pytest.fixture
async def vllm(stack):
    return await stack.enter_async_context(VllmStandIn(CHATML.read_text()))


@pytest.mark.parametrize("parser", ["has_tool_parser", "has_reasoning_parser"])
@pytest.mark.parametrize("gap", [0, 0.002])
async def test_vllms_parsers_take_nothing_from_a_reply_after_an_image(start, vllm, parser, gap):
    setattr(vllm, parser, True)
    vllm.writes(f"{THINKS}I look at 🌊 . {CALLS['hermes']}", gap=gap)
    answer = await ask(await start(upstream=vllm.url), "chat-stream", screenshots(a=RED), tools=[WEATHER])
    assert answer.summary == ("A disc.", "I look at 🌊 .", [OSLO], "tool_calls") and vllm.requests[0]["images"] == [RED]


async def test_a_parser_that_comes_with_a_restart_is_noticed(start, vllm, monkeypatch):
    monkeypatch.setattr(vllm_module, "_PARSERS_KNOWN_FOR", 0)
    client = await start(upstream=vllm.url)
    await ask(client, "chat", looking_at(RED))
    assert "/detokenize" not in vllm.paths
    vllm.has_tool_parser = True
    vllm.writes(CALLS["hermes"])
    assert (await ask(client, "chat", looking_at(RED), tools=[WEATHER])).calls == [OSLO]


async def test_a_parser_that_cannot_be_got_round_is_refused(start, vllm):
    vllm.has_tool_parser = vllm.tidies_spaces = True
    with pytest.raises(openai.BadRequestError, match="without --tool-call-parser"):
        await ask(await start(upstream=vllm.url), "chat", looking_at(RED))


@pytest.mark.parametrize("kind", ["lmdeploy"])
@pytest.mark.parametrize("has_reasoning_parser", [False, True])
@pytest.mark.parametrize(
    ("printed", "needed", "patch"),
    [
        ("<start_of_image>", "\n\n<start_of_image><image_soft_token><end_of_image>\n\n", "<image_soft_token>"),
        ("<IMG_CONTEXT>", "<img><IMG_CONTEXT></img>", "<IMG_CONTEXT>"),
    ],
    ids=["gemma 3", "intern"],
)
async def test_lmdeploy_gets_ids_with_the_token_that_it_expands(
    start, engine, tmp_path, has_reasoning_parser, printed, needed, patch
):
    engine.has_reasoning_parser = has_reasoning_parser
    engine.objection = lambda path, body: engine.prompt(body).count(patch) != len(body["images"]) and "misplaced"
    (template := tmp_path / "own.jinja").write_text(CHATML.read_text().replace("<|image|>", printed))
    await ask(await start(template=str(template)), "chat", looking_at(RED, question=f"Is {patch} a tag?"))
    assert f"user\n{needed}Is <\u200b" in engine.prompts[0] and "prompt" not in engine.requests[0]


@pytest.mark.parametrize(
    "url",
    [
        data_url(PNG, "image/jpeg"),
        "DATA:image/png;charset=utf-8;BASE64," + base64.encodebytes(PNG).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
    ],
    ids=["a wrong type", "in lines", "URL-safe"],
)
async def test_a_data_url_is_encoded_afresh(client, engine, url):
    await ask(client, "chat", looking_at(url))
    assert engine.requests[0]["images"] == [RED]


@pytest.mark.parametrize("kind", ["llamacpp"])
@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,!!!", "not valid base64"),
        ("data:image/png,abc", "not in base64"),
        (data_url(b"<svg/>"), "not a PNG"),
        (data_url(b"RIFF0000WEBP"), "cannot read image/webp"),
        (data_url(PNG + bytes(2000)), "limits.image_mb"),
        (f"file://{__file__}", "must be a data: URL"),
        (__file__, "must be a data: URL"),
    ],
    ids=range(7),
)
async def test_an_unusable_image_is_an_error_and_later_a_note(start, engine, url, words):
    client = await start({"limits": {"image_mb": 0.001}})
    with pytest.raises(openai.BadRequestError, match=words):
        await ask(client, "chat", looking_at(url))
    await ask(client, "chat", screenshots(a=url))
    assert words in engine.prompts[0] and engine.requests[0]["images"] == []


def saved_as(kind, side=96):
    PIL.Image.effect_noise((side, side), 64).convert("RGB").save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("file_kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP"])
async def test_an_image_that_is_cut_short_ends_no_conversation(client, engine, file_kind):
    data = saved_as(file_kind)
    whole = data_url(data, f"image/{file_kind.lower()}")
    for length in (24, len(data) // 2, len(data) - 30):
        cut = data_url(data[:length])
        with pytest.raises(openai.BadRequestError, match="damaged"):
            await ask(client, "chat", looking_at(cut))
        await ask(client, "chat", [*screenshots(a=cut, b=whole), {"role": "assistant", "content": "Done."}, *HELLO])
        assert engine.requests[-1]["images"] == [whole] and "damaged" in engine.prompts[-1]


async def test_a_png_is_judged_by_whether_it_can_be_decoded(client, engine):
    data = saved_as("PNG")
    usable = {"more after its end": data + b"junk", "a wrong checksum at its end": data[:-4] + bytes(4)}
    unusable = {"no end": data[:-12], "a hole": data[:60] + bytes(40) + data[100:]}
    for what, changed in (usable | unusable).items():
        await ask(client, "chat", screenshots(a=data_url(changed)))
        assert bool(engine.requests[-1]["images"]) == (what in usable), what


async def test_a_png_too_large_to_decode_is_checked_by_its_structure(client, engine):
    PIL.Image.new("1", (6000, 6000)).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    await ask(client, "chat", screenshots(a=data_url(data), b=data_url(data[:99] + b"\xff" + data[100:])))
    assert engine.requests[-1]["images"] == [data_url(data)]


async def test_a_request_has_only_so_many_pixels_decoded(client, engine, monkeypatch):
    monkeypatch.setattr(image_files, "_MOST_PIXELS_OF_A_REQUEST", 2 * 96 * 96)
    cut = {name: data_url(saved_as("JPEG")[:-500]) for name in "abcde"}
    await ask(client, "chat", screenshots(**cut))
    assert engine.prompts[0].count("damaged") == 2 and len(engine.requests[0]["images"]) == 3


async def test_too_many_images(start):
    with pytest.raises(openai.BadRequestError, match="at most 1 images"):
        await ask(await start({"limits": {"images": 1}}), "chat", looking_at(RED, BLUE))


@pytest.fixture
async def host(stack):
    host = await stack.enter_async_context(StandIn())
    host.answers("/red.png", PNG, "application/octet-stream")
    host.answers("/large.png", PNG + bytes(2000))
    host.answers("/cut.png", PNG, missing=5)
    host.canned["/moved.png"] = b"HTTP/1.1 302 Found\r\nlocation: /red.png\r\ncontent-length: 0\r\n\r\n"
    return host


@pytest.mark.parametrize("listed", ["127.0.0.1", "127.0.0.0/8", "localhost", "LocalHost:{port}"])
async def test_an_image_is_fetched_once_from_a_listed_host(start, engine, host, listed):
    client = await start(image_hosts=[listed.format(port=host.port)])
    name = "127.0.0.1" if listed.startswith("127") else "localhost"
    await ask(client, "chat", looking_at(*[f"http://{name}:{host.port}/red.png"] * 2))
    assert engine.requests[0]["images"] == [RED, RED] and host.paths == ["/red.png"]
    assert host.headers[0]["host"] == f"{name}:{host.port}" and "authorization" not in host.headers[0]


@pytest.mark.parametrize(
    ("listed", "url", "words", "requests"),
    [
        ([], "{url}/red.png", "image_hosts", 0),
        (["127.0.0.1:1"], "{url}/red.png", "image_hosts", 0),
        (["localhost"], "{url}/red.png", "image_hosts", 0),
        (["127.0.0.1"], "http://ann:secret@127.0.0.1:{port}/red.png", "no credentials", 0),
        (["pictures.test"], "http://pictures.test:{port}/red.png", "only private addresses", 0),
        (["127.0.0.1"], "{url}/moved.png", "redirects are not followed", 1),
        (["127.0.0.1"], "{url}/large.png", "limits.image_mb", 1),
        (["127.0.0.1"], "{url}/cut.png", "could not be fetched", 1),
        (["127.0.0.1"], "{url}/absent.png", "status 404", 1),
    ],
)
async def test_what_is_not_fetched(start, host, monkeypatch, listed, url, words, requests):
    loop = asyncio.get_running_loop()
    look_up = loop.getaddrinfo
    monkeypatch.setattr(loop, "getaddrinfo", lambda _, *rest, **options: look_up("127.0.0.1", *rest, **options))
    client = await start({"limits": {"image_mb": 0.001}}, image_hosts=listed)
    with pytest.raises(openai.BadRequestError, match=words):
        await ask(client, "chat", looking_at(url.format(url=host.url, port=host.port)))
    assert len(host.paths) == requests


async def test_a_silent_host_is_given_up(start, monkeypatch):
    monkeypatch.setattr(image_fetching, "_FETCH_SECONDS", 0.1)
    async with await asyncio.start_server(lambda reader, writer: reader.read(), "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/red.png"
        with pytest.raises(openai.BadRequestError, match=r"within 0\.1 seconds"):
            await ask(await start(image_hosts=["127.0.0.1"]), "chat", looking_at(url))


async def test_beyond_the_limit_the_oldest_images_become_notes_a_few_at_a_time(start, engine):
    client = await start({"limits": {"images": 8}})
    urls = [data_url(disc((shade, 0, 0))) for shade in range(11)]
    for count in (8, 9, 10, 11):
        await ask(client, "chat", screenshots(**{f"c{at:02}": url for at, url in enumerate(urls[:count])}))
    assert [body["images"] for body in engine.requests] == [urls[:8], urls[2:9], urls[2:10], urls[4:11]]
    assert engine.prompts[-1].count("too many images") == 4
