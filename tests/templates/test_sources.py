"""Finding a template, and the facts that ship beside it."""

import json

import pytest

from thinkgate.core.errors import SetupError
from thinkgate.templates.sources import load_source
from thinkgate.templates.template import Template

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def test_a_model_folder_gives_its_template_tokens_and_sampling(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}]
    tokenizer = {"chat_template": named, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    source = load_source(str(tmp_path))
    assert (source.tokens, source.sampling.given()) == ({"bos_token": "<s>"}, {"temperature": 0.6})
    assert [Template(source, {}).render([], tools, True, {}) for tools in (None, TOOLS)] == ["plain", "with tools"]
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfnew\r\nfile")
    assert load_source(str(tmp_path)).text == "new\nfile"


def test_a_model_with_no_template_says_to_supply_one(tmp_path):
    with pytest.raises(SetupError, match=r"no Jinja chat template\. Supply one with `template:`"):
        load_source(str(tmp_path))
