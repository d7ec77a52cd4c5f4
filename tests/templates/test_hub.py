"""Templates and weights from the Hugging Face hub, played by a mock."""

import pytest
from huggingface_hub import constants

from tests.support.gguf import gguf_file
from tests.support.hub import ADDED, MODEL, OTHER_TOKEN, TOKEN, fetched
from thinkgate.core.errors import SetupError
from thinkgate.sources.hub import HubRepository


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
def test_a_mirror_whose_listing_is_stale_gives_its_files_and_spoils_no_cached_copy(hub, outage):
    hub.publish("acme/packed", {"m-Q4_K_M.gguf": gguf_file()})
    hub.listed_commit = "f" * 40
    paths = [HubRepository("acme/model").folder(["*.safetensors", "*.json"], []) for _ in range(2)]
    assert "from GGUF" in fetched("acme/packed").text and hub.downloads.count("model.safetensors") == 1
    outage()
    paths.append(HubRepository("acme/model").folder(["*.safetensors", "*.json"], []))
    assert len(set(paths)) == 1 and (paths[0] / "model.safetensors").read_bytes() == MODEL["model.safetensors"]


def test_a_download_that_fails_half_way_leaves_the_whole_earlier_copy_in_use(hub, caplog):
    earlier = HubRepository("acme/model").folder(["*"], [])
    hub.publish("acme/model", MODEL | {"model.safetensors": b"newer"})
    hub.broken_files = {"model.safetensors"}
    assert HubRepository("acme/model").folder(["*"], []) == earlier and "using the cached copy" in caplog.text
    hub.outage = 503
    assert HubRepository("acme/model").folder(["*"], []) == earlier
    hub.outage, hub.broken_files = None, set()
    assert (HubRepository("acme/model").folder(["*"], []) / "model.safetensors").read_bytes() == b"newer"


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
