"""Reads the texts in a publisher's encoder. The script is parsed, and never run."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from string import Formatter
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

Around = tuple[str, str]  # the two parts of a text that has one gap


class Unreadable(Exception):
    """An encoder lacks what is looked for. The message is a clause that says what."""


class EncoderScript:
    """One Python file."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        try:
            self._tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise Unreadable(f"{name} is not Python ({error})") from None
        self.constants = dict(_constants(self._tree))

    def constant(self, name: str, kind: type[T]) -> T:
        """The value that a name is given at the top of the script."""
        if name not in self.constants:
            raise Unreadable(f"{self.name} has no constant {name}")
        try:
            return msgspec.convert(self.constants[name], kind)
        except msgspec.ValidationError as error:
            raise Unreadable(f"{name} in {self.name} has another shape: {error}") from None

    def around_field(self, name: str, gap: str, values: Mapping[str, str]) -> Around:
        """A constant that is meant for `str.format`, with `values` in all its fields but `gap`."""
        parts = [""]
        try:
            pieces = list(Formatter().parse(self.constant(name, str)))
        except ValueError as error:
            raise Unreadable(f"{name} in {self.name} is no format string: {error}") from None
        for literal, field, specification, conversion in pieces:
            parts[-1] += literal
            if field is None:
                continue
            if specification or conversion or (field != gap and field not in values):
                raise Unreadable(f"{name} in {self.name} has the unknown field {field!r}")
            if field == gap:
                parts.append("")
            else:
                parts[-1] += values[field]
        if len(parts) != 2:
            raise Unreadable(f"{name} in {self.name} does not have the field {gap!r} once")
        return parts[0], parts[1]

    def around_expression(self, start: str) -> Around:
        """The one f-string, anywhere in the script, that begins so and has one expression in it."""
        found = set()
        for node in ast.walk(self._tree):
            match node:
                case ast.JoinedStr([ast.Constant(str(before)), ast.FormattedValue(), ast.Constant(str(after))]):
                    if before.startswith(start):
                        found.add((before, after))
        if len(found) != 1:
            raise Unreadable(f"{self.name} does not have exactly one text that begins with {start!r}")
        return found.pop()


def _constants(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    """Each name that is given a literal at the top of a module, with its value."""
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):  # It is no literal.
                    yield name, ast.literal_eval(value)
