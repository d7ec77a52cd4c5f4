"""Rules of the tree that import-linter and ruff cannot state."""

import ast
import re
import sys
import tomllib
from collections import Counter
from functools import cache
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import thinkgate_parsers
from tests.support.samples import ROOT


@cache
def all_nodes(folder):
    return [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def nodes(kinds, *folders):
    return [node for folder in folders for node in all_nodes(folder) if isinstance(node, kinds)]


def imported_names(*folders):
    """Each absolute import, as a dotted name."""
    names = [alias.name for node in nodes(ast.Import, *folders) for alias in node.names]
    for node in nodes(ast.ImportFrom, *folders):
        names += [f"{node.module}.{alias.name}" for alias in node.names if not node.level]
    return names


def test_no_class_name_is_used_twice():
    names = Counter(node.name.lstrip("_") for node in nodes(ast.ClassDef, "app", "parsers", "tests", "benchmarks"))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_says_what_it_is():
    assert [node.name for node in nodes(ast.ClassDef, "app", "parsers") if not ast.get_docstring(node)] == []


def test_every_module_says_what_it_is_for():
    paths = [path for folder in ("app", "parsers") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in paths if not path.read_bytes().startswith((b'"""', b'r"""'))] == []


def test_dialects_never_wait():
    assert nodes((ast.Await, ast.AsyncFunctionDef), "app/thinkgate/dialects") == []


def test_nothing_private_is_imported_from_a_library():
    assert [name for name in imported_names("app", "parsers") if re.search(r"\._[a-z]", name)] == []


def test_the_parsers_public_names_are_those_that_its_page_describes():
    page = (ROOT / "docs" / "parser-api.md").read_text(encoding="utf-8")
    assert [name for name in thinkgate_parsers.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = (
        project["dependencies"] + project["optional-dependencies"]["local"] + project["optional-dependencies"]["redis"]
    )
    declared = {canonicalize_name(Requirement(line).name) for line in wanted}
    outside = {name.partition(".")[0] for name in imported_names("app", "parsers")} - {
        *sys.stdlib_module_names,
        "thinkgate",
        "thinkgate_parsers",
    }
    owners = packages_distributions()
    assert [name for name in outside if canonicalize_name(owners[name][0]) not in declared] == []
