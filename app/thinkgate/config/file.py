"""Reads config.yaml, or a file of one format. Every complaint names the file and the line, and none repeats a secret.

Values stay text until the schema gives them a type, so YAML never turns `no` into false or `0123` into 83.
Where there is no schema, a number is read as JSON and YAML 1.2 write it: `1e-5` is one, and `12:30` is not.
"""

import difflib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from thinkgate_parsers import Format

from ..core.errors import SetupError
from ..core.prompt import is_hub_id
from .schema import MAPPING, WORD, Config, Settings

Location = tuple[str | int, ...]  # the keys and indexes that lead to a value
_Root = TypeVar("_Root", bound=BaseModel)  # the schema of a whole file

_DEEPEST = 32  # levels; only a value that contains itself has more
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PATH_KEYS = ("template", "upstream_ca", "store", "url")
_WITHOUT_SCHEMA = ("template_kwargs", "extra_body")  # In these keys of a model, YAML's own types count.
_WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9][0-9_]*")
_FRACTION = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?\Z")
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"


def read_config(path: Path) -> Config:
    reader = _ConfigReader(path)
    return reader.validated(Config, reader.read())


class _PrintedFormat(Settings):
    """A format as `thinkgate check` prints it."""

    parser: Format


def read_format(path: Path) -> Format:
    """A format's description. It is the whole file, or stands under `parser:`."""
    reader = _ConfigReader(path)
    values = reader.read()
    if isinstance(values, dict) and "parser" in values:
        return reader.validated(_PrintedFormat, values).parser
    return reader.validated(Format, values)


def decode_saved(data: bytes, name: str) -> str:
    """The text of a file as editors and shells save it, without its byte order mark. `name` is the file's, for errors.

    Windows PowerShell's `>` writes UTF-16, for one.
    """
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        line = _line_at(before, len(before))
        raise SetupError(f"{name}, line {line}: this is not UTF-8; save it as UTF-8") from None


def describe(problem: ErrorDetails, root: type[BaseModel] = Config) -> str:
    """What is wrong with a value, in words for the operator."""
    if problem["type"] == "extra_forbidden":
        location = _location(problem)
        nearest = difflib.get_close_matches(str(location[-1]), _keys_beside(location, root), n=1, cutoff=0)
        if not nearest:
            return "unknown key"
        return f"unknown key; the nearest valid one is '{nearest[0]}'"
    if problem["type"] in ("model_type", "dict_type"):
        return "expected keys and values"
    return problem["msg"].removeprefix("Value error, ")


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, whose floats need both a point and a sign in the exponent. This one takes any."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FRACTION, list("-+.0123456789"))


class _ConfigReader:
    """The reader of one file. It remembers each value's line, for errors."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Location, int] = {(): 1}

    def read(self) -> object:
        """The file's values, with its variables filled in and its paths made absolute."""
        try:
            text = decode_saved(self._path.read_bytes(), str(self._path))
            root = yaml.compose(text, _Loader)
            if not root:
                return {}
            return self._value(root, ())
        except OSError as error:
            raise SetupError(f"{self._path}: {error.strerror}") from None
        except yaml.reader.ReaderError as error:
            raise self._error(_line_at(text, error.position), error.reason) from None
        except yaml.MarkedYAMLError as error:
            line = 1
            if error.problem_mark:
                line = error.problem_mark.line + 1
            hint = _hint(str(error.problem), text)
            raise self._error(line, f"{error.problem}{hint}") from None

    def validated(self, root: type[_Root], values: object) -> _Root:
        """The values that were read, as an instance of the file's schema."""
        try:
            return root.model_validate(values)
        except ValidationError as invalid:
            # Unknown keys come first, since a misspelt key is often why another is missing.
            problems = sorted(invalid.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise SetupError("\n".join(self._explain(problem, root) for problem in problems)) from None

    def _explain(self, problem: ErrorDetails, root: type[BaseModel]) -> str:
        """One of the schema's complaints, with its line. That of a missing key is the line of what should hold it."""
        location = _location(problem)
        present = location
        while present not in self._lines:
            present = present[:-1]
        name = ".".join(str(step) for step in location) or "the file"
        return str(self._error(self._lines[present], f"{name}: {describe(problem, root)}"))

    def _error(self, line: int, message: str) -> SetupError:
        return SetupError(f"{self._path}, line {line}: {message}")

    def _value(self, node: yaml.Node, location: Location) -> object:
        line = node.start_mark.line + 1
        if len(location) > _DEEPEST:
            raise self._error(line, "this value contains itself")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*location, index)) for index, item in enumerate(node.value)]
        self._lines.setdefault(location, line)
        return self._scalar(node, location, line)

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == _MERGE_TAG:
                inherited = self._merged(value, location, line) | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(line, "a key must be text; put a value that has braces in quotes")
            elif key.value in own:
                raise self._error(line, f"'{key.value}' is given twice")
            else:
                self._lines[(*location, key.value)] = line
                own[key.value] = self._value(value, (*location, key.value))
        return inherited | own

    def _merged(self, node: yaml.Node, location: Location, line: int) -> dict[str, Any]:
        """What the key `<<` brings in: one mapping, or a list of them in which the earlier ones win."""
        sources = [node]
        if isinstance(node, yaml.SequenceNode):
            sources = node.value
        merged: dict[str, Any] = {}
        for source in sources:
            mapping = self._value(source, location)
            if not isinstance(mapping, dict):
                raise self._error(line, "<< needs a mapping to merge")
            merged = mapping | merged
        return merged

    def _scalar(self, node: yaml.Node, location: Location, line: int) -> object:
        if node.tag == _NULL_TAG:
            return None
        has_schema = _key_of_model(location) not in _WITHOUT_SCHEMA
        if not has_schema and node.tag.endswith(("bool", "int", "float")):
            return _typed(node.value)
        text = _VARIABLE.sub(lambda match: self._variable(match[1], line), node.value)
        if has_schema and location and location[-1] in _PATH_KEYS:
            return self._as_path(text, location, line)
        return text

    def _variable(self, name: str, line: int) -> str:
        if name not in os.environ:
            raise self._error(line, f"the environment variable {name} is not set")
        return os.environ[name]

    def _as_path(self, text: str, location: Location, line: int) -> str:
        """A path is relative to the file, and may have either kind of slash. A URL or a hub id is left as it is."""
        if not text.isprintable():
            raise self._error(line, "double quotes read a backslash as an escape; put this path in 'single quotes'")
        is_store = location[0] == "store"
        if "://" in text or (is_store and text == "none"):
            return text
        if os.name != "nt" and _WINDOWS_DRIVE.match(text):
            raise self._error(line, f"{text} is on a Windows drive, and this system has none; use a relative path")
        written = Path(text.replace("\\", "/")).expanduser()
        path = self._path.parent.absolute() / written
        if is_store or path.exists():
            return str(path)
        if location[-1] == "template" and "/" in text and is_hub_id(text):
            return text
        raise self._error(line, f"{path} does not exist")


def _key_of_model(location: Location) -> str | int | None:
    """The key of a model under which a value lies, as in models.NAME.KEY."""
    match location:
        case (_, _, key, *_):
            return key
    return None


def _typed(text: str) -> object:
    """A value that YAML takes for a number or a truth value."""
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text.replace("_", ""))
    if _FRACTION.match(text):
        return float(text)
    if ":" in text:  # YAML 1.1 would read this as a number in base 60.
        return text
    return yaml.safe_load(text)


def _hint(problem: str, text: str) -> str:
    """Advice to add to PyYAML's complaint, for the mistakes that are hard to see."""
    if "escape" in problem:
        return "; put a Windows path in 'single quotes'"
    if "'\\t'" in problem:
        return "; indent with spaces, not tabs"
    if "\xa0" in text:
        line = _line_at(text, text.index("\xa0"))
        return f"; line {line} has a no-break space, which YAML does not count as a space"
    return ""


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _location(problem: ErrorDetails) -> Location:
    return tuple(step for step in problem["loc"] if step not in (WORD, MAPPING))


def _keys_beside(location: Location, root: type[BaseModel]) -> list[str]:
    """The valid keys of the section in which an unknown one stands."""
    steps = list(location[:-1])
    if steps[:1] == ["models"]:
        del steps[1:2]  # This is a model's name, and no key of the schema.
    section = root
    for step in steps:
        if isinstance(step, str):
            section = next(_sections_in(section.model_fields[step].annotation))
    return list(section.model_fields)


def _sections_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
