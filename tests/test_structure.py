"""Rules of the tree that import-linter and ruff cannot state."""

import ast
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import thinkgate_parsers
from tests.support.samples import ROOT


def nodes(kinds, *folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kinds)]


def test_no_class_name_is_used_twice():
    names = Counter(node.name.lstrip("_") for node in nodes(ast.ClassDef, "app", "parsers", "tests", "benchmarks"))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_says_what_it_is():
    assert [node.name for node in nodes(ast.ClassDef, "app", "parsers") if not ast.get_docstring(node)] == []


def test_the_parsers_public_names_are_those_that_were_released():
    released = (
        "CallAbort CallArguments CallEnd CallStart Event Format Message Parser Reasoning Text ToolCall fold parse"
    )
    assert thinkgate_parsers.__all__ == released.split()


@pytest.mark.parametrize("folder", ["app", "parsers"])
def test_every_package_that_is_imported_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = (
        project["dependencies"] + project["optional-dependencies"]["local"] + project["optional-dependencies"]["redis"]
    )
    declared = {canonicalize_name(Requirement(line).name) for line in wanted}
    modules = [alias.name for node in nodes(ast.Import, folder) for alias in node.names]
    modules += [node.module for node in nodes(ast.ImportFrom, folder) if not node.level]
    outside = {module.partition(".")[0] for module in modules} - {
        *sys.stdlib_module_names,
        "thinkgate",
        "thinkgate_parsers",
    }
    owners = packages_distributions()
    assert [name for name in outside if canonicalize_name(owners[name][0]) not in declared] == []
