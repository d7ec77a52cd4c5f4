"""The built-in formats, under their own names and under those that engines use."""

import difflib
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from .description import Format


@cache
def _entries() -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = yaml.safe_load(files(__package__).joinpath("formats.yaml").read_bytes())
    return entries


@cache
def builtin_formats() -> dict[str, Format]:
    return {
        name: Format.model_validate({key: value for key, value in entry.items() if key != "aliases"})
        for name, entry in _entries().items()
    }


def aliases(name: str) -> list[str]:
    return list(_entries()[name].get("aliases", ()))


def format_name(name: str) -> str:
    """The built-in name for a name or an alias. Case does not matter, and `_` is the same as `-`."""
    known = {alias.replace("_", "-"): own for own in _entries() for alias in (own, *aliases(own))}
    wanted = name.lower().replace("_", "-")
    if wanted not in known:
        nearest = difflib.get_close_matches(wanted, known, n=1, cutoff=0)[0]
        raise ValueError(f"no format is called {name!r}; the nearest name is {nearest!r}")
    return known[wanted]


def find_format(name: str) -> Format:
    return builtin_formats()[format_name(name)]
