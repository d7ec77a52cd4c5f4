"""What an engine can be told to hold its output to. Each engine lists the kinds that it takes, and spells them."""

from dataclasses import dataclass
from typing import TypeAlias

from .json import Json


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """The output is one JSON value that fits the schema."""

    schema: Json


Constraint: TypeAlias = JsonSchema
