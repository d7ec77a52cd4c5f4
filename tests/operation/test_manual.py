"""The manual's examples work, and it leaves no key out."""

import re

import pytest
import yaml

from tests.support.parsing import read
from tests.support.samples import ROOT
from thinkgate.config.schema import Config, Limits, ModelConfig, StoreConfig, Timeouts


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def example(name, language):
    return re.search(f"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


def test_the_parser_example_runs():
    names = {}
    exec(example("parser-api.md", "python"), names)
    assert names["message"].calls


def test_the_format_example_reads_its_call():
    format = Config.model_validate(yaml.safe_load(example("adding-a-format.md", "yaml"))).models["mine"].parser
    text = re.search("writes `(.*?)`", page("adding-a-format.md"))[1]
    assert read(text, format) == ("", "", [("f", {"city": "Oslo"})])


@pytest.mark.parametrize(
    ("schema", "prefix"),
    [(Config, ""), (ModelConfig, ""), (Limits, "limits."), (StoreConfig, "store."), (Timeouts, "timeouts.")],
)
def test_every_key_is_described(schema, prefix):
    """A key counts only where a row of a table names it first."""
    described = re.findall(r"^\| `([\w.]+)` \|.*\|.+\|$", page("configuration.md"), re.MULTILINE)
    sections = {name.partition(".")[0] for name in described}
    assert {prefix + key for key in schema.model_fields} - {*described, *sections, "models"} == set()
