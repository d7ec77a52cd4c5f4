"""The schema of a format's description, and the catalog of built-in formats.

A format is data. Built-in, hand-written and learned formats are all instances of `Format`, and one description serves
the readers, the writer and the grammars. No code branches on a format's name. The built-in ones are in formats.yaml.

A marker is a literal, spelt as the model writes it. Whitespace at its ends is layout: it is written into prompts, and
a reader accepts any amount of it, or none. Where a marker has several spellings, the first is the canonical one.

Traces and case files store descriptions, so the names and the defaults of these fields must not change.
"""

import difflib
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

# The placeholders that may stand in a call's head.
NAME = "$name"
ID = "$id"
INDEX = "$index"  # counts from 0, over the whole conversation
NUMBER = "$number"  # counts from 1, within the turn
PLACEHOLDERS = (NAME, ID, INDEX, NUMBER)

KEY = "$key"  # stands for an argument's key, in the closer of its value


def _as_spellings(value: object) -> object:
    """Lets a marker with one spelling be given without a list around it."""
    if isinstance(value, str):
        return (value,)
    return value


Marker = Annotated[str, StringConstraints(pattern=r"\S")]
Spellings = Annotated[tuple[Marker, ...], BeforeValidator(_as_spellings)]
Required = Annotated[Spellings, Field(min_length=1)]
Head = tuple[str | Annotated[tuple[str, ...], Field(min_length=1)], ...]
IdStyle = Literal["openai", "nine", "indexed"]


@lru_cache(maxsize=4096)
def stripped(*markers: str) -> tuple[str, ...]:
    """The markers without the whitespace at their ends."""
    return tuple(marker.strip() for marker in markers if marker.strip())


def canonical(spellings: tuple[str, ...]) -> str:
    """The spelling that is written, or nothing if there is none."""
    if not spellings:
        return ""
    return spellings[0]


class Description(BaseModel):
    """A part of a format's description. It is frozen, so that all requests can share it."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class MarkerPair(Description):
    """The markers that open and close a block."""

    open: Required
    close: Required


class AnswerMarkers(Description):
    """Markers around the answer that belong to no field. They are matched exactly, whitespace included."""

    open: Spellings = ()
    close: Spellings = ()


class Section(Description):
    """What surrounds a run of calls."""

    open: Spellings = ()
    close: Spellings = ()
    listed: bool | Literal["maybe"] = False  # the calls stand in [brackets, with commas]
    optional: bool = False  # models often leave it out, so a call without it counts in the middle of a line too
    per_call: bool = False  # each call is written in a section of its own
    atomic: bool = False  # no call counts until the list has closed
    drops_text: bool = False  # text between its calls is dropped


class Call(Description):
    """What stands around one call's arguments."""

    open: Spellings = ()
    head: Head = ()  # literals and placeholders before the arguments; an inner list is optional
    close: Spellings = ()
    separator: str = ""
    wildcard: bool = False  # the prompt lists a tool as `name.*`, and the model may fill the star


class Envelope(Description):
    """The call is one JSON object that holds its name and its arguments."""

    name: Required = ("name",)
    arguments: Required = ("arguments",)
    keyed: bool = False  # the name is the only key, and the arguments are its value
    index: str = ""  # a key that numbers the call


class Notation(Description):
    """The punctuation of an object literal. The defaults are JSON's."""

    open: Marker = "{"
    close: Marker = "}"
    assign: Marker = ":"
    quotes: Required = ('"',)
    escapes: Literal["json", "python", "none"] = "json"
    bare_keys: bool = False


JSON = Notation()
PYTHON = Notation(quotes=('"', "'", '"""', "'''"), escapes="python")


class TypeLabel(Description):
    """A word after the key that says whether the value is raw text or JSON."""

    string: Marker
    other: str = ""  # by default, the name of the value's JSON type
    end: Marker


class Tags(Description):
    """Arguments written as a pair of tags each, such as `<parameter=city>Oslo</parameter>`."""

    open: Marker
    key_end: Annotated[str, StringConstraints(min_length=1)]
    type: TypeLabel | None = None
    annotation: MarkerPair | None = None  # a remark that may stand between the key and the value
    value_open: str = ""
    close: str = ""  # may hold $key; with none, a value runs to the next opener
    padding: str = ""  # whitespace that stands once on each side of a value, and is no part of it
    unclosed: Literal["never", "line", "call"] = "never"  # where models often leave a value's closer out
    verbatim: MarkerPair | None = None  # a wrapper such as CDATA, in which no other marker counts
    escaped_keys: bool = False  # a key writes & and " as XML does
    item: str = ""  # values nest, and this key marks a list's entries

    def closer(self, key: str) -> str:
        """The marker that ends the value of this key, without its layout."""
        return self.close.replace(KEY, key).strip()


class Arguments(Description):
    """How arguments are written: as tags if `tagged` is set, and otherwise as one object literal."""

    literal: Notation = Notation()
    tagged: Tags | None = None


class Channels(Description):
    """The markers of a turn that is a series of messages, where each one's header says where its body goes."""

    start: Marker
    body: Required  # what ends a header
    close: Required
    reasoning: Spellings = ()  # these three are words of a header
    answer: Spellings = ()
    calls: Spellings = ()
    tool: str = ""  # a word that begins so names a tool
    foreign: str = ""  # any other word that begins so addresses something the client does not have
    answer_header: str
    call_header: str  # may hold $name
    preamble_header: str = ""  # for text before a call, if that is not an answer's


class Format(Description):
    """How a model writes its reasoning, its answer and its tool calls. docs/adding-a-format.md explains each key."""

    reasoning: MarkerPair | None = None
    answer: AnswerMarkers = AnswerMarkers()
    channels: Channels | None = None
    section: Section = Section()
    call: Call = Call()
    envelope: Envelope | None = None
    arguments: Arguments = Arguments()
    unmarked: bool = False  # a turn may begin with a call that has no opener
    trim: bool = True  # whitespace between text and a call is dropped
    ids: IdStyle = "openai"
    end: Spellings = ()  # end-of-turn tokens, dropped if an engine shows them
    misspellings: tuple[tuple[Marker, Marker], ...] = ()  # a marker, and what the model may write in its place
    hints: Spellings = ()  # text that gives the format away in a template that prints no calls
    suffix: str = ""  # the part of its tags that differs by checkpoint, which the template then gives

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if not (self.envelope or NAME in self.call.head or self.channels):
            raise ValueError("a call needs a name: put $name in call.head, or give an envelope")
        if not (self.openers or self.unmarked or self.channels):
            raise ValueError("a call needs an opener: give call.open or section.open, or set unmarked")
        if self.arguments.tagged and not self.call.close:
            raise ValueError("tagged arguments need call.close")
        return self

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers at which prose gives way to calls."""
        if self.section.open and not self.section.optional:
            return stripped(*self.section.open)
        return stripped(*self.section.open, *self.call.open)

    @property
    def writes_json(self) -> bool:
        """Whether a call's arguments are a JSON object."""
        return self.arguments.tagged is None and self.arguments.literal == JSON

    @property
    def may_end_early(self) -> bool:
        """Whether a call may seem to end in the middle of a value.

        That happens where values are not escaped. Where calls have no closer, one forgotten backslash is enough.
        """
        is_escaped = self.arguments.tagged is None and self.arguments.literal.escapes != "none"
        return not (is_escaped and self.call.close)

    def markers(self) -> list[str]:
        """Every literal that a reader looks for, apart from the end tokens."""
        others = {"end", "misspellings", "hints", "suffix", "ids", "envelope"}
        parts = self.model_dump(exclude=others, exclude_defaults=True)
        return list(dict.fromkeys(stripped(*_strings(parts))))


def _strings(value: object) -> Iterator[str]:
    """Every string in a dumped description."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _strings(part)


# The catalog


def find_format(name: str) -> Format:
    """The built-in format that has this name or alias."""
    return builtin_formats()[format_name(name)]


def format_name(name: str) -> str:
    """The built-in name for a name or an alias. Case does not matter, and `_` is the same as `-`."""
    known = _names_by_alias()
    wanted = name.lower().replace("_", "-")
    if wanted not in known:
        nearest = difflib.get_close_matches(wanted, known, n=1, cutoff=0)[0]
        raise ValueError(f"no format is called {name!r}; the nearest name is {nearest!r}")
    return known[wanted]


@cache
def builtin_formats() -> dict[str, Format]:
    """The built-in formats by name, in the order in which detection prefers them."""
    formats = {}
    for name, entry in _entries().items():
        fields = {key: value for key, value in entry.items() if key != "aliases"}
        formats[name] = Format.model_validate(fields)
    return formats


def aliases(name: str) -> list[str]:
    """The names that engines use for a built-in format."""
    return list(_entries()[name].get("aliases", ()))


@cache
def _names_by_alias() -> dict[str, str]:
    names = {}
    for name in _entries():
        for alias in (name, *aliases(name)):
            names[alias.replace("_", "-")] = name
    return names


@cache
def _entries() -> dict[str, dict[str, Any]]:
    catalog = files(__package__).joinpath("formats.yaml").read_bytes()
    entries: dict[str, dict[str, Any]] = yaml.safe_load(catalog)
    return entries
