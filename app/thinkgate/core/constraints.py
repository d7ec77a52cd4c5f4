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


Constraint = JsonSchema | Grammar
