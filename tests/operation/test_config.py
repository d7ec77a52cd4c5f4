import pytest

from tests.support.samples import ROOT
from thinkgate.config.file import read_config
from thinkgate.core.errors import SetupError

GOOD = "models:\n  m:\n    upstream: http://127.0.0.1:8000/v1\n    template: templates/own.jinja\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "own.jinja").touch()

    def read(text):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(tmp_path / "config.yaml")

    return read


def test_the_sample_file_is_valid():
    assert read_config(ROOT / "config.yaml").models


def test_paths_start_at_the_file(read, tmp_path):
    config = read(GOOD + "store: data/own.db\n")
    assert (config.models["m"].template, config.store.url) == (
        str(tmp_path / "templates/own.jinja"),
        str(tmp_path / "data/own.db"),
    )
    assert config.models["m"].upstream == "http://127.0.0.1:8000"


@pytest.mark.parametrize(
    "hub_id", ["Qwen/Qwen3-8B", "Qwen/Qwen3-8B@main", "Qwen/Qwen3-8B@refs/pr/1", "Qwen/Qwen3-8B-GGUF:Q4_K_M"]
)
def test_a_template_may_be_a_hub_id_with_a_revision_or_a_quantization(read, hub_id):
    assert read(GOOD.replace("templates/own.jinja", hub_id)).models["m"].template == hub_id


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("templates/", ".\\templates\\"),
        "---\n" + GOOD.rstrip(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "backslashes", "document marker"],
)
def test_it_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(GOOD)


def test_yaml_guesses_no_types_except_in_template_kwargs(read, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "from-outside")
    text = "api_keys: [0123, '${OWN_KEY}']\nmodels:\n  1.10: &base\n    upstream: http://a\n"
    text += "    template_kwargs: {a: false, b: 2, c: '2'}\n"
    config = read(text + "  no: {<<: *base, upstream_model: off}\n")
    assert [key.key.get_secret_value() for key in config.api_keys] == ["0123", "from-outside"]
    assert list(config.models) == ["1.10", "no"] and config.models["no"].upstream_model == "off"
    assert config.models["no"].template_kwargs == {"a": False, "b": 2, "c": "2"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("    tool_call: whole", r"line 5: models.m.tool_call: unknown key; the nearest valid one is 'tool_calls'"),
        ("apikeys: []", "line 5: apikeys: unknown key; the nearest valid one is 'api_keys'"),
        ("    timeouts:\n      idel: 3", "line 6: .*nearest valid one is 'idle'"),
        ("    parser:\n      call: {opne: x}", "line 6: .*nearest valid one is 'open'"),
        ("    parser: hermez", "line 5: .*the nearest name is 'hermes'"),
        ("    reasoning: off", "line 5: models.m.reasoning"),
        ("    max_tokens: 1,000", "line 5: models.m.max_tokens"),
        ("    template: other", "line 5: 'template' is given twice"),
        ("    upstream_key: ${NOT_SET_ANYWHERE}", "line 5: the environment variable NOT_SET_ANYWHERE is not set"),
        ("    upstream_ca: missing.pem", "line 5: .*missing.pem does not exist"),
        ('    upstream_ca: "certs\\new.pem"', "line 5: .*'single quotes'"),
        ('    upstream_ca: "C:\\Users\\ca.pem"', "line 5: .*'single quotes'"),
        ("\tparser: glm", "line 5: .*spaces, not tabs"),
        ("    parser:\xa0glm\n    engine: vllm", ".*line 5 has a no-break space"),
        ("api_keys: ['']", "line 5: api_keys.0"),
        ("api_keys: [{name: ann, key: ' '}]", "line 5: api_keys.0.key"),
        ("api_keys:", "line 5: api_keys"),
        ("  n:\n    upstream: localhost:8000", "line 6: .*expected a URL"),
        ("  n:\n    upstream: [http://a, http://b]", "line 6: .*give that of a router"),
        ("api_keys: [{name: ann, key: k, models: [n]}]", "line 5: api_keys: ann may use 'n'"),
        ("api_keys:\n  - key: k\n    models:\n    # - m", "line 7: api_keys.0.models: it has no value"),
        ("metrics_key:", "line 5: metrics_key: it has no value"),
        ("  n: {}", "line 5: models.n.upstream: Field required"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(read, more, message):
    with pytest.raises(SetupError, match=f"config.yaml, {message}"):
        read(GOOD + more)


def test_another_encoding_is_reported_with_its_line(read):
    with pytest.raises(SetupError, match="line 5: this is not UTF-8"):
        read((GOOD + "# é").encode("cp1252"))
