"""The manual's examples work, and it leaves no key out."""

import asyncio
import re
from pkgutil import resolve_name

import pytest
import yaml

from tests.support.parsing import read
from tests.support.samples import ROOT
from tests.support.servers import root_of
from thinkgate.config.schema import Config, Limits, ModelConfig, StoreConfig, Timeouts, TraceConfig
from thinkgate.core.completion import EngineRequest
from thinkgate.core.prompt import Prompt, Rendered
from thinkgate.core.request import JsonSchema, Sampling
from thinkgate.engines.listing import ListedModel


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def example(name, language):
    return re.search(f"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


async def test_the_readmes_example_prints_a_call(every_model, engine, capsys):
    client = await every_model()
    engine.writes('<think>Ask.</think><tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>')
    code = example("../README.md", "python").replace("http://127.0.0.1:8080", root_of(client))
    await asyncio.to_thread(exec, code, {})
    promised = code.rpartition("# ")[2]
    assert capsys.readouterr().out == f"Ask.\n{promised}"


def test_the_walk_along_a_request_names_files_and_functions_that_exist():
    walk = page("development.md").partition("## One request")[2].partition("\n## ")[0]
    steps = re.findall(r"^\| \d+ \| `([\w/]+\.py)`<br>`([\w.]+)` \|", walk, re.MULTILINE)
    assert len(steps) == len(re.findall(r"^\| \d+ ", walk, re.MULTILINE)) > 0
    for path, name in steps:
        package = "thinkgate_parsers" if path.startswith("_") else "thinkgate"
        assert resolve_name(f"{package}.{path.removesuffix('.py').removesuffix('/__init__').replace('/', '.')}:{name}")


def test_the_parser_example_runs():
    names = {}
    for code in re.findall("```python\n(.*?)```", page("parser-api.md"), re.DOTALL):
        exec(code, names)
    assert names["message"].problems


def test_the_format_example_reads_its_call():
    format = Config.model_validate(yaml.safe_load(example("adding-a-format.md", "yaml"))).models["mine"].parser
    text = re.search("writes `(.*?)`", page("adding-a-format.md"))[1]
    assert read(text, format) == ("", "", [("f", {"city": "Oslo"})])


@pytest.mark.parametrize(
    ("schema", "prefix"),
    [
        (Config, ""),
        (ModelConfig, ""),
        (Limits, "limits."),
        (StoreConfig, "store."),
        (TraceConfig, "traces."),
        (Timeouts, "timeouts."),
    ],
)
def test_every_key_is_described(schema, prefix):
    """A key counts only where a row of a table names it first."""
    described = re.findall(r"^\| `([\w.]+)` \|.*\|.+\|$", page("configuration.md"), re.MULTILINE)
    sections = {name.partition(".")[0] for name in described}
    assert {prefix + key for key in schema.model_fields} - {*described, *sections, "models"} == set()


async def test_the_engine_example_builds_its_body():
    names = {}
    exec(example("adding-an-engine.md", "python"), names)
    engine = names["Acme"](None, ListedModel("m"))
    body = await engine.body(EngineRequest(Prompt((Rendered("Hi"),)), Sampling(top_k=5), 9, JsonSchema({})))
    assert {"prompt": "Hi", "k": 5, "max_tokens": 9, "schema": {}, "keep_special_tokens": True}.items() <= body.items()


@pytest.mark.parametrize(("opening", "source"), [("- Accuracy", "accuracy.md"), ("- Cost", "performance.md")])
def test_the_readmes_figures_are_those_of_the_page_that_gives_their_method(opening, source):
    claim = re.search(f"^{opening}.*?(?=^- )", page("../README.md"), re.DOTALL | re.MULTILINE)[0]
    figures, known = (set(re.findall(r"\d+(?:[.,]\d+)?", text)) for text in (claim, page(source)))
    assert figures and figures <= known


def test_every_page_is_in_the_readmes_index_and_every_link_leads_somewhere():
    pages = [*(ROOT / "docs").glob("*.md")]
    assert [path.name for path in pages if f"(docs/{path.name})" not in page("../README.md")] == []
    for path in [*pages, ROOT / "README.md", ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name} links to {file}"
            assert not anchor or anchor in anchors_of(target), f"{path.name} links to {file}#{anchor}"


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
