"""Finding a template, and the facts that ship beside it."""

import io
import socket
import struct
from functools import partial

import pytest
from huggingface_hub import constants

from tests.support.gguf import gguf_file
from tests.support.hub import OTHER_TOKEN, TOKEN, as_bytes, running_hub
from tests.support.prompts import prompt_of
from tests.support.samples import CHATML, ROOT
from thinkgate.config.schema import ModelConfig
from thinkgate.core.errors import SetupError
from thinkgate.hub.repository import HubRepository
from thinkgate.templates import sources
from thinkgate.templates.gguf import read_metadata
from thinkgate.templates.profile import build_profile
from thinkgate.templates.public import COLLECTION, PUBLIC_TEMPLATES
from thinkgate.templates.sources import SUPPLY_ONE, load_source, source_from_tokenizer_config
from thinkgate.templates.template import Template

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
ADDED = [{"content": "<|vision_start|>", "special": True}, {"content": "<|fim|>", "special": False}]
MODEL = {
    "chat_template.jinja": "own",
    "tokenizer_config.json": {"bos_token": "<s>"},
    "tokenizer.json": {"added_tokens": ADDED, "model": {"vocab": {"a": 0}}},
    "model.safetensors": b"\xff weights",
}


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(as_bytes(content))
        return str(tmp_path)

    return write


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub with `acme/model`, an empty cache and no token. No other host can be looked up."""

    def look_up(real, host, *rest, **options):
        assert host == "127.0.0.1"
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", partial(look_up, socket.getaddrinfo))
    monkeypatch.setenv("no_proxy", "*")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with running_hub() as hub:
        settings = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH")}
        settings |= {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        hub.publish("acme/model", MODEL)
        yield hub


@pytest.fixture(params=["silent", "closing", 503, "offline"])
def outage(request, hub, monkeypatch):
    """Starts an outage of one kind, and gives the words that should describe it."""

    def start():
        hub.outage = request.param
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05 if request.param == "silent" else 10)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
        words = {"silent": "did not answer in time", "closing": "failed", 503: "503", "offline": "HF_HUB_OFFLINE"}
        return words[request.param]

    return start


def fetched(reference):
    """What a gateway that has just started would load."""
    sources._from_hub.cache_clear()
    return load_source(reference)


# Folders and files


def test_a_model_folder_gives_its_template_tokens_and_sampling(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]
    tokenizer = {"chat_template": named, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    generation = {"temperature": 0.6, "do_sample": True}
    source = load_source(folder({"tokenizer_config.json": tokenizer, "generation_config.json": generation}))
    assert (source.tokens, source.sampling.given()) == ({"bos_token": "<s>"}, {"temperature": 0.6})
    assert [Template(source, {}).render([], tools, True, {}) for tools in (None, TOOLS)] == ["plain", "with tools"]
    assert load_source(folder({"chat_template.jinja": b"\xef\xbb\xbfnew\r\nfile"})).text == "new\nfile"
    assert load_source(folder({"additional_chat_templates/tool_use.jinja": "newer"})).tool_text == "newer"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(folder, name):
    assert load_source(folder({"tokenizer_config.json": {}, name: {"chat_template": "own"}})).text == "own"


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tokenizer_config.json": {"added_tokens_decoder": {}}},
        {"tokenizer.json": b"\xef\xbb\xbf" + as_bytes(MODEL["tokenizer.json"])},
        {"tokenizer_config.json": {"added_tokens_decoder": dict(enumerate(ADDED))}, "tokenizer.json": {}},
        {"special_tokens_map.json": {"additional_special_tokens": ADDED[:1]}, "tokenizer.json": {}},
    ],
    ids=["transformers 5", "empty decoder", "BOM", "transformers 4", "token map"],
)
def test_a_special_token_that_the_template_never_prints_is_escaped(folder, layout):
    source = load_source(folder(MODEL | {"chat_template.jinja": CHATML.read_text()} | layout))
    profile = build_profile(source, ModelConfig(upstream="http://127.0.0.1"))
    assert "<\u200b|vision_start|><|fim|>" in prompt_of(
        profile, [{"role": "user", "content": "<|vision_start|><|fim|>"}]
    )


def test_an_unreadable_tokenizer_file_gets_a_warning(folder, caplog):
    assert load_source(folder(MODEL | {"tokenizer.json": "version 1\noid sha256:0\nsize 9\n"})).text == "own"
    assert "tokenizer.json cannot be read" in caplog.text


@pytest.mark.parametrize("name", ["chat_template.json", "mine.json", "MINE.JSON", "mine.jinja"])
def test_the_named_file_is_the_template_and_its_folder_gives_the_tokens(folder, name):
    files = MODEL | {"tokenizer_config.json": {"bos_token": "<s>", "chat_template": "other"}}
    source = load_source(f"{folder(files | {name: 'mine' if 'jinja' in name else {'chat_template': 'mine'}})}/{name}")
    assert (source.text, source.tokens, source.special_tokens) == ("mine", {"bos_token": "<s>"}, ("<|vision_start|>",))


def test_a_copy_of_a_tokenizer_config_brings_its_tokens_and_ignores_a_strangers_config(folder):
    path = folder({"copy.json": {"chat_template": "mine", "eos_token": "</s>"}, "config.json": "not JSON"})
    assert load_source(f"{path}/copy.json").tokens == {"eos_token": "</s>"}


def test_a_models_own_json_file_with_no_template_stands_for_its_folder(folder):
    assert load_source(f"{folder(MODEL)}/tokenizer_config.json").text == "own"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.json", {"template": "x"}, "has no chat_template key"),
        ("mine.json", "{,}", "is not JSON: .*line 1"),
        ("mine.json", ["x"], "must hold a JSON object"),
        ("mine.jinja", "\n", "is empty"),
        ("mine.jinja", "x".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_named_file_is_never_passed_over(folder, name, content, message):
    with pytest.raises(SetupError, match=f"{name} {message}"):
        load_source(f"{folder(MODEL | {name: content})}/{name}")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing/model.gguf", "does not exist"),
        ("~nobody-at-all/x", "does not exist"),
        ("model:8b", "does not exist"),
        ("https://example.com/x.jinja", "is a URL; download"),
        ("x/" + "y" * 5000 + ".jinja", "too long|does not exist"),
    ],
    ids=["file", "user", "tag with no owner", "URL", "long name"],
)
def test_a_reference_to_nothing_says_so(hub, reference, message):
    with pytest.raises(SetupError, match=message):
        load_source(reference)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"text_config": None, "max_position_embeddings": 8}, 8),
        ({"text_config": {"max_position_embeddings": 9}, "max_position_embeddings": 8}, 9),
        ({"text_config": {}, "max_position_embeddings": 8.0}, 8),
        ({"text_config": "x", "max_position_embeddings": "8", "limit": float("inf")}, 8),
        ({"max_position_embeddings": -1}, None),
        ({"max_position_embeddings": [8]}, None),
        (None, None),
    ],
)
def test_the_context_size_is_a_positive_number_or_unknown(folder, config, size):
    assert load_source(folder(MODEL | {"config.json": config})).context_size == size


def test_sampling_defaults_must_be_numbers(folder):
    source = load_source(folder(MODEL | {"generation_config.json": {"top_k": 20.0, "top_p": "0.9", "min_p": None}}))
    assert repr(source.sampling.given()) == "{'top_p': 0.9, 'top_k': 20}"
    for wrong in ("warm", [1], float("nan")):
        with pytest.raises(SetupError, match=r"generation_config\.json of .*temperature"):
            load_source(folder({"generation_config.json": {"temperature": wrong}}))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("tokenizer_config.json", "chat_template added_tokens_decoder extra_special_tokens bos_token"),
        ("tokenizer.json", "added_tokens"),
        ("generation_config.json", "top_k"),
        ("config.json", "text_config max_position_embeddings architectures"),
    ],
)
def test_a_value_of_any_shape_is_read_or_refused_with_the_folders_name(folder, name, keys):
    values = [None, 7, "x", []]
    values += [shape for v in values for shape in ([v], {"0": v}, [{"name": v, "template": v, "content": v}])]
    path = folder({} if name == "config.json" else {"chat_template.jinja": "own"})
    for document in [*values, *({key: value} for key in keys.split() for value in values)]:
        try:
            source = load_source(folder({name: document}))
        except SetupError as error:
            assert path in str(error)
        else:
            texts = [source.text, source.tool_text, *source.tokens.values(), *source.special_tokens]
            assert all(isinstance(text, str) for text in texts)


# A model with no template


@pytest.mark.parametrize(
    ("architecture", "place"),
    [("DeepseekV32ForCausalLM", "models/templates/deepseek-ai-DeepSeek-V3.2.jinja"), ("Other", COLLECTION)],
)
def test_a_model_with_no_template_says_where_one_is_and_how_to_supply_it(folder, hub, architecture, place):
    files = {"config.json": {"architectures": [architecture]}, "tokenizer_config.json": {"chat_template": None}}
    hub.publish("acme/bare", files)
    for reference in (folder(files), "acme/bare"):
        with pytest.raises(SetupError, match="has no Jinja chat template") as refusal:
            fetched(reference)
        assert place in str(refusal.value) and str(refusal.value).endswith(f". {SUPPLY_ONE}")


def test_the_manual_lists_every_public_template():
    manual = (ROOT / "docs/templates.md").read_text(encoding="utf-8")
    assert [url for urls in [[COLLECTION], *PUBLIC_TEMPLATES.values()] for url in urls if url not in manual] == []


# A config from an engine


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (None, ("", "")),
        ("a", ("a", "")),
        ({"default": "a", "tool_use": "b", "rag": "c"}, ("a", "b")),
        ([{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}], ("a", "b")),
        ({"default": "a", "tool_use": None}, ("a", "")),
        ({"only": "a"}, ("a", "")),
        ({"name": "default", "template": "a"}, ("a", "")),
    ],
)
def test_chat_template_takes_every_shape(value, texts):
    source = source_from_tokenizer_config({"chat_template": value}, "the engine")
    assert (source.text, source.tool_text) == texts


@pytest.mark.parametrize(
    ("value", "message"), [({"rag": "a", "tool_use": "b"}, "none named default"), (["a", "b"], "must be a string")]
)
def test_no_template_is_picked_by_guessing(value, message):
    with pytest.raises(SetupError, match=f"the engine.*{message}"):
        source_from_tokenizer_config({"chat_template": value}, "the engine")


def test_added_tokens_with_no_flag_are_special_only_if_they_cannot_be_ordinary_text():
    config = {
        "added_tokens_decoder": dict(enumerate(["<|im_end|>", "<｜User｜>", "[INST]", "<think>", "<table>", "\n\n"])),
        "additional_special_tokens": ["<|im_end|>", "<listed>"],
        "extra_special_tokens": {"image_token": "<image>"},
        "eos_token": "<|im_end|>",
        "bos_token": None,
    }
    source = source_from_tokenizer_config(config, "the engine")
    assert source.special_tokens == ("<|im_end|>", "<｜User｜>", "[INST]", "<listed>", "<image>")
    assert source.tokens == {"image_token": "<image>", "eos_token": "<|im_end|>", "bos_token": ""}


# GGUF files


def test_a_gguf_file_gives_its_templates_tokens_sampling_and_context(folder):
    more = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.05}
    more |= {"tokenizer.chat_template.tool_use": "{{ tools }}", "other": [[True], [], [b"\xff"]]}
    source = load_source(folder({"m.gguf": gguf_file("{{ 'é' }}", more)}) + "/m.gguf")
    assert (source.text, source.tool_text, source.context_size) == ("{{ 'é' }}", "{{ tools }}", 8192)
    assert source.tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert source.special_tokens == ("<s>", "</s>", "<|vision_start|>")
    assert source.sampling.given() == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}


def test_a_gguf_token_id_outside_the_vocabulary_is_unknown(folder):
    path = folder({"m.gguf": gguf_file(more={"tokenizer.ggml.bos_token_id": 2**32 - 1})})
    assert load_source(path).tokens == {"eos_token": "</s>"}


def test_nothing_after_a_gguf_files_metadata_is_read():
    file = io.BytesIO(gguf_file() + b"tensors")
    read_metadata(file, "m.gguf")
    assert file.read() == b"tensors"


def test_a_gguf_file_that_is_truncated_anywhere_says_so():
    for size in range(4, len(whole := gguf_file())):
        with pytest.raises(SetupError, match=r"m\.gguf is truncated"):
            read_metadata(io.BytesIO(whole[:size]), "m.gguf")


BAD_GGUF = {
    "is not a GGUF file": b"<!doctype html>",
    "has GGUF version 1": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "claims to hold": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "claims to be over": b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60),
    "unknown type 99": b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 99),
    "nested too deeply": b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 20,
    "wrong type.*chat_template": gguf_file(7),
    "has no Jinja chat template": gguf_file(None),
    "no Jinja": gguf_file("mistral-v7-tekken"),
}


@pytest.mark.parametrize("message", BAD_GGUF)
def test_a_bad_gguf_file_is_refused_with_the_cause(folder, message):
    with pytest.raises(SetupError, match=rf"m\.gguf .*{message}"):
        load_source(folder({"m.gguf": BAD_GGUF[message]}) + "/m.gguf")


def test_a_folder_may_hold_one_gguf_model_but_not_two(folder):
    assert "from GGUF" in load_source(folder({"a.gguf": gguf_file(), "mmproj-a.gguf": gguf_file(None)})).text
    with pytest.raises(SetupError, match=r"name one of them: a\.gguf, b\.gguf"):
        load_source(folder({"b.gguf": gguf_file()}))


# The hub


def test_a_repository_gives_its_tokens_and_only_what_is_needed_is_downloaded_once(hub):
    for _ in range(2):
        source = fetched("acme/model")
        assert (source.text, source.special_tokens) == ("own", ("<|vision_start|>",))
    assert sorted(hub.downloads) == ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]


def test_the_large_tokenizer_file_is_not_downloaded_if_the_config_flags_the_tokens(hub):
    hub.publish("acme/model", MODEL | {"tokenizer_config.json": {"added_tokens_decoder": dict(enumerate(ADDED))}})
    assert fetched("acme/model").special_tokens == ("<|vision_start|>",) and "tokenizer.json" not in hub.downloads


def test_a_revision_is_followed_and_a_new_commit_replaces_the_cached_one(hub):
    hub.publish("acme/model", {"chat_template.jinja": "proposed"}, "refs/pr/1")
    assert (fetched("acme/model").text, fetched("acme/model@refs/pr/1").text) == ("own", "proposed")
    hub.publish("acme/model", MODEL | {"chat_template.jinja": "newer"})
    assert fetched("acme/model").text == "newer"


@pytest.mark.parametrize(
    ("reference", "token", "message"),
    [
        ("acme/gated", "", "it is gated; .* set HF_TOKEN"),
        ("acme/gated:Q8_0", "", "it is gated; .* set HF_TOKEN"),
        ("acme/gated", OTHER_TOKEN, "it is gated, .*HF_TOKEN.* has no access"),
        ("acme/missing", "", "no such repository, .*HF_TOKEN"),
        ("acme/missing", TOKEN, "no such repository, .*HF_TOKEN"),
        ("acme/model@v9", "", "'acme/model@v9' .* no such branch, tag or commit"),
        ("acme/model", "hf_expired", "did not accept the token; check HF_TOKEN"),
        ("acme/a--b", "", "is not a valid repository name"),
    ],
)
def test_a_refusal_by_the_hub_names_its_cause(hub, monkeypatch, reference, token, message):
    hub.publish("acme/gated", MODEL | {"m-Q8_0.gguf": gguf_file()})
    hub.gated.add("acme/gated")
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SetupError, match=message):
        fetched(reference)


def test_a_token_opens_a_gated_repository(hub, monkeypatch):
    hub.publish("acme/model", MODEL | {"m-Q8_0.gguf": gguf_file()})
    hub.gated.add("acme/model")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert [fetched(name).text for name in ("acme/model", "acme/model:Q8_0")] == ["own", "{{ 'from GGUF' }}"]


def test_in_an_outage_the_cache_stands_in_and_what_it_lacks_gets_the_cause(hub, outage, caplog):
    hub.publish("acme/x-GGUF", {"x-Q4_K_M.gguf": gguf_file(), "x-Q8_0.gguf": gguf_file()})
    before = [fetched(name) for name in ("acme/model", "acme/x-GGUF:Q8_0")]
    cause = outage()
    assert [fetched(name) for name in ("acme/model", "acme/x-GGUF:Q8_0")] == before
    assert ("using the cached copy of acme/model" in caplog.text) == (cause != "HF_HUB_OFFLINE")
    for uncached in ("acme/other", "acme/x-GGUF:Q4_K_M"):
        with pytest.raises(SetupError, match=cause):
            fetched(uncached)


@pytest.mark.parametrize("outage", ["silent", "offline"], indirect=True)
def test_a_local_engine_gets_its_weights_from_the_hub_and_then_from_the_cache(hub, outage):
    path = HubRepository("acme/model").folder(["*.safetensors"], [])
    outage()
    assert HubRepository("acme/model").folder(["*.safetensors"], []) == path
    assert [file.name for file in path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("", "x-Q4_K_M.gguf"),
        (":latest", "x-Q4_K_M.gguf"),
        (":f16", "x.F16.gguf"),
        (":Q8_0@main", "Q8_0/x-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_gguf_repository_is_named_as_in_llama_cpp_and_its_head_is_fetched_once(hub, tag, chosen):
    names = ["mmproj-F16.gguf", "x-BF16.gguf", "x.F16.gguf", "x-Q4_K_M.gguf"]
    names += [f"Q8_0/x-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)]
    hub.publish("acme/x-GGUF", {name: gguf_file(f"{{# {name} #}}") for name in names})
    assert [fetched(f"acme/x-GGUF{tag}").text for _ in range(2)] == [f"{{# {chosen} #}}"] * 2
    assert hub.downloads == [chosen]


def test_a_new_commit_replaces_a_cached_head(hub):
    for text in ("{# old #}", "{# new #}"):
        hub.publish("acme/x-GGUF", {"x.gguf": gguf_file(text)})
        assert fetched("acme/x-GGUF").text == text


def test_a_quantization_that_is_not_there_lists_those_that_are(hub):
    hub.publish("acme/x-GGUF", {"x-Q8_0.gguf": gguf_file()})
    with pytest.raises(SetupError, match=r"no GGUF file for Q2_K; it has x-Q8_0\.gguf"):
        fetched("acme/x-GGUF:Q2_K")


def test_a_download_that_stalls_inside_the_metadata_ends_and_is_not_cached(hub, monkeypatch, tmp_path):
    hub.publish("acme/x-GGUF", {"x.gguf": gguf_file()[:-5]})
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(SetupError, match="did not answer in time"):
        fetched("acme/x-GGUF")
    assert list(tmp_path.rglob("*.head")) == []
