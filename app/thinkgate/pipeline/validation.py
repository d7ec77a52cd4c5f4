"""Checks a client's JSON Schemas, and finished JSON against them."""

from collections.abc import Iterator
from typing import Any

import msgspec
import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from thinkgate_parsers.integration import resolve_reference

from ..core.errors import bad_output, bad_request
from ..core.json import Json

_PATTERN_SECONDS = 1.0
_SAME_VALUE = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_DATA = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def check_schema(schema: Json, param: str) -> None:
    """Refuses a schema that cannot be applied, before an engine is asked to."""
    try:
        draft: Any = validators.validator_for(schema, Draft202012Validator)
        draft.check_schema(schema, format_checker=None)
    except (SchemaError, RecursionError, TypeError) as error:
        reason = error.message[:300] if isinstance(error, SchemaError) else "it cannot be read"
        raise bad_request(f"'{param}' is not a valid JSON Schema: {reason}.", param) from None
    finished: set[int] = set()
    for node in _subschemas(schema):
        reference = node.get("$ref", "#")
        if not isinstance(reference, str) or resolve_reference(schema, reference) is None:
            raise bad_request(f"'{param}' has a $ref that points to nothing inside it: {str(reference)[:200]}", param)
        if _loops(schema, node, (), finished):
            raise bad_request(f"'{param}' is recursive without end: a $ref leads back to itself.", param)


def check_json(text: str, schema: Json, what: str) -> None:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise bad_output(f"The model's {what} is not valid JSON: {error}.") from None
    draft = validators.validator_for(schema, Draft202012Validator)
    kind = validators.extend(draft, {"pattern": _timed_pattern})  # type: ignore[no-untyped-call]
    try:
        # The empty registry keeps a $ref from ever being fetched.
        problem = best_match(kind(schema, registry=Registry()).iter_errors(value))
    except (TimeoutError, RecursionError, Unresolvable, regex.error, ValueError) as error:
        raise bad_request(f"The schema could not be applied to the model's {what} ({type(error).__name__}).") from None
    if problem:
        raise bad_output(f"The model's {what} does not fit its schema at {problem.json_path}: {problem.message[:300]}")


def _timed_pattern(_: Any, pattern: str, value: object, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS, concurrent=True):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _subschemas(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key not in _DATA:
                yield from _subschemas(
                    [*value.values()] if key in _NAMED_SCHEMAS and isinstance(value, dict) else value
                )


def _loops(root: Json, node: object, path: tuple[int, ...], finished: set[int]) -> bool:
    """Recursion through a property or an item ends with the data. Recursion on the same value never does."""
    if not isinstance(node, dict | list) or id(node) in finished:
        return False
    if id(node) in path or len(path) > 128:
        return True
    if isinstance(node, list):
        following = node
    else:
        following = [node.get(keyword) for keyword in _SAME_VALUE]
        following.append(resolve_reference(root, node["$ref"]) if isinstance(node.get("$ref"), str) else None)
    looped = any(_loops(root, other, (*path, id(node)), finished) for other in following)
    finished.add(id(node))
    return looped
