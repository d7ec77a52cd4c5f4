"""Reads config.yaml. Every complaint names the file and the line, and none repeats a secret.

Values stay text until the schema gives them a type, so YAML never turns `no` into false or `0123` into 83.
Where there is no schema, a number is read as JSON and YAML 1.2 write it: `1e-5` is one, and `12:30` is not.
"""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..core.errors import SetupError
from ..core.prompt import is_hub_id
from .schema import MAPPING, WORD, Config

# Reads the text of a file as editors and shells save it. Windows PowerShell's `>` writes UTF-16, for one.


def decode_saved(data: bytes, name: str) -> str:
    """The text without its byte order mark. `name` is the file's, for an error."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SetupError(f"{name}, line {line}: this is not UTF-8; save it as UTF-8") from None


Location = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PATH_KEYS = ("template", "upstream_ca", "store", "url")
_WITHOUT_SCHEMA = ("template_kwargs", "extra_body")  # so YAML's own types count
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9][0-9_]*")
_FRACTION = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?\Z")
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, whose floats need both a point and a sign in the exponent. This one takes any."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FRACTION, list("-+.0123456789"))


def read_config(path: Path) -> Config:
    reader = _Reader(path)
    try:
        return Config.model_validate(reader.read())
    except ValidationError as invalid:
        problems = sorted(invalid.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise SetupError("\n".join(map(reader.explain, problems))) from None


def describe(problem: ErrorDetails) -> str:
    location = _location(problem)
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(str(location[-1]), _keys_beside(location), n=1, cutoff=0)
        return "unknown key" + "".join(f"; the nearest valid one is '{key}'" for key in nearest)
    if problem["type"] in ("model_type", "dict_type"):
        return "expected keys and values"
    return problem["msg"].removeprefix("Value error, ")


def _location(problem: ErrorDetails) -> Location:
    return tuple(step for step in problem["loc"] if step not in (WORD, MAPPING))


def _keys_beside(location: Location) -> list[str]:
    schema: type[BaseModel] = Config
    for position, step in enumerate(location[:-1]):
        if isinstance(step, str) and (location[position - 1] != "models" or position != 1):
            schema = next(_schemas_in(schema.model_fields[step].annotation))
    return list(schema.model_fields)


def _schemas_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _schemas_in(argument)


def _hint(problem: str, text: str) -> str:
    if "escape" in problem:
        return "; put a Windows path in 'single quotes'"
    if "'\\t'" in problem:
        return "; indent with spaces, not tabs"
    if (at := text.find("\xa0")) >= 0:
        line = text.count("\n", 0, at) + 1
        return f"; line {line} has a no-break space, which YAML does not count as a space"
    return ""


def _typed(text: str) -> object:
    """A value that YAML takes for a number or a truth value."""
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FRACTION.match(text):
        return float(text)
    if ":" in text:  # YAML 1.1 counts in sixties
        return text
    return yaml.safe_load(text)


class _Reader:
    """The reader of one file. It remembers each value's line, for errors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Location, int] = {(): 1}

    def read(self) -> object:
        try:
            text = decode_saved(self._path.read_bytes(), str(self._path))
            root = yaml.compose(text, _Loader)
            return self._value(root, ()) if root else {}
        except OSError as error:
            raise SetupError(f"{self._path}: {error.strerror}") from None
        except yaml.reader.ReaderError as error:
            raise self._error(text.count("\n", 0, error.position) + 1, error.reason) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise self._error(line, f"{error.problem}{_hint(str(error.problem), text)}") from None

    def explain(self, problem: ErrorDetails) -> str:
        location = _location(problem)
        line = next(
            self._lines[location[:size]] for size in range(len(location), -1, -1) if location[:size] in self._lines
        )
        return str(self._error(line, f"{'.'.join(map(str, location)) or 'the file'}: {describe(problem)}"))

    def _error(self, line: int, message: str) -> SetupError:
        return SetupError(f"{self._path}, line {line}: {message}")

    def _value(self, node: yaml.Node, location: Location) -> object:
        line = node.start_mark.line + 1
        if len(location) > 32:
            raise self._error(line, "this value contains itself")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*location, at)) for at, item in enumerate(node.value)]
        self._lines.setdefault(location, line)
        if node.tag == _NULL:
            return None
        has_schema = not any(key in _WITHOUT_SCHEMA for key in location[2:3])
        if not has_schema and re.search("(bool|int|float)$", node.tag):
            return _typed(node.value)
        text = _VARIABLE.sub(lambda match: self._variable(match[1], line), node.value)
        is_path = location and location[-1] in _PATH_KEYS and has_schema
        return self._as_path(text, location, line) if is_path else text

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(merged := self._value(source, location), dict):
                        raise self._error(line, "<< needs a mapping to merge")
                    inherited = merged | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be text; put a value that has braces in quotes")
            elif key.value in own:
                raise self._error(line, f"'{key.value}' is given twice")
            else:
                self._lines[(*location, key.value)] = line
                own[key.value] = self._value(value, (*location, key.value))
        return inherited | own

    def _variable(self, name: str, line: int) -> str:
        if name not in os.environ:
            raise self._error(line, f"the environment variable {name} is not set")
        return os.environ[name]

    def _as_path(self, text: str, location: Location, line: int) -> str:
        if not text.isprintable():
            raise self._error(line, "double quotes read a backslash as an escape; put this path in 'single quotes'")
        is_store = location[0] == "store"
        if "://" in text or (is_store and text == "none"):
            return text
        if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", text):
            raise self._error(line, f"{text} is on a Windows drive, and this system has none; use a relative path")
        path = self._path.parent.absolute() / Path(text.replace("\\", "/")).expanduser()
        if is_store or path.exists():
            return str(path)
        if location[-1] == "template" and "/" in text and is_hub_id(text):
            return text
        raise self._error(line, f"{path} does not exist")
