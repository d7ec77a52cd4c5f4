"""What an engine can be told to hold its output to. Each engine lists the kinds that it takes, and spells them."""

from dataclasses import dataclass

from .json import Json


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """The output is one JSON value that fits the schema."""

    schema: Json


@dataclass(frozen=True, slots=True)
class Grammar:
    """The output is a text that the grammar accepts."""

    gbnf: str


@dataclass(frozen=True, slots=True)
class ClientGrammar(Grammar):
    """A grammar that a client wrote. The gateway cannot check a reply against it, so it is never left out."""


@dataclass(frozen=True, slots=True)
class Regex:
    """The output is a text that a client's regular expression matches whole. It is never left out either."""

    pattern: str


Constraint = JsonSchema | Grammar | Regex
