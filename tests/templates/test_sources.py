"""Finding a template, and the facts that ship beside it."""

import io
import struct

import pytest

from tests.support.gguf import gguf_file
from tests.support.hub import ADDED, MODEL, as_bytes, fetched
from tests.support.prompts import prompt_of
from tests.support.samples import CHATML, ROOT
from thinkgate.config.schema import ModelConfig
from thinkgate.core.errors import SetupError
from thinkgate.sources.files import COLLECTION, PUBLIC_TEMPLATES, SUPPLY_ONE, load_source
from thinkgate.sources.gguf import read_metadata
from thinkgate.sources.tokenizer import source_from_tokenizer_config
from thinkgate.templates.profile import build_profile
from thinkgate.templates.template import Template

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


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
        ("mine.jinja", "é".encode("cp1252"), "line 1: this is not UTF-8"),
    ],
)
def test_a_named_file_is_never_passed_over(folder, name, content, message):
    with pytest.raises(SetupError, match=f"{name},? {message}"):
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
