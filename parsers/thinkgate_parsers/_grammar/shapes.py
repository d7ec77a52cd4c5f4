"""Flattens a JSON Schema into the shapes that a value may take: plain schemas of one type each.

Schemas come from clients, so any part may be missing or wrong. What cannot be understood allows any value.
"""

import math
from collections.abc import Mapping
from typing import Any

from .._format.json_schema import json_type, resolve_reference

Shape = Mapping[str, Any]

_TYPES = ("string", "number", "boolean", "null", "object", "array")
_MOST_SHAPES = 256
ANY: Shape = {}


class Shapes:
    """The shapes of each part of one tool's schema."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._flattened: dict[int, list[Shape]] = {}

    def of(self, schema: object) -> list[Shape]:
        """Each has one `type`, and a `const` if the value is fixed. There is at least one."""
        return [typed for shape in self._flat(schema) for typed in _typed(shape)] or _typed(ANY)

    def _flat(self, schema: object) -> list[Shape]:
        """The alternatives, with references followed and `allOf` merged."""
        if not isinstance(schema, Mapping):
            return [ANY]
        if id(schema) not in self._flattened:
            self._flattened[id(schema)] = [ANY]  # for a reference that leads back here
            shapes: list[Shape] = [schema]
            parts = [self._flat(part) for part in _listed(schema, "allOf")]
            if isinstance(reference := schema.get("$ref"), str):
                parts.append(self._flat(resolve_reference(self._root, reference)))
            for keyword in ("anyOf", "oneOf"):
                if branches := _listed(schema, keyword):
                    parts.append([shape for branch in branches for shape in self._flat(branch)])
            for part in parts:
                fits = len(shapes) * len(part) <= _MOST_SHAPES
                shapes = [_merged(shape, other) for shape in shapes for other in part] if fits else shapes
            self._flattened[id(schema)] = shapes
        return self._flattened[id(schema)]


def members_of(shape: Shape) -> list[tuple[str, object, bool]]:
    """An object's keys in order, each with its schema and whether it is required."""
    required = dict.fromkeys((key for key in _listed(shape, "required") if isinstance(key, str)), ANY)
    declared = {key: schema for key, schema in _properties(shape).items() if schema is not False}
    return [(key, schema, key in required) for key, schema in (declared | required | declared).items()]


def extras_of(shape: Shape) -> object | None:
    """The schema of an object's further keys, or None if it takes none. By default, one that lists keys does not."""
    if "patternProperties" in shape:
        return ANY
    extras = shape.get("additionalProperties", not _properties(shape))
    return extras if isinstance(extras, Mapping) else ANY if extras else None


def items_of(shape: Shape) -> tuple[list[object], object | None]:
    """The schemas of an array's first items, and that of the rest, or None if it takes no more."""
    items = shape.get("items", ANY)
    first = _listed(shape, "prefixItems") or _listed(shape, "items")
    return first, None if items is False or (first and count_of(shape, "maxItems") == len(first)) else items


def count_of(shape: Shape, keyword: str) -> int | None:
    count = shape.get(keyword)
    return count if type(count) is int and count >= 0 else None


def bounds_of(shape: Shape) -> tuple[float, float]:
    """A number's least and greatest value. Only an integer's exclusive bounds are exact."""

    def bound(keyword: str, default: float) -> float:
        value: Any = shape.get(keyword)
        return value if type(value) in (int, float) and abs(value) < 1e20 else default

    above, below = bound("exclusiveMinimum", -math.inf), bound("exclusiveMaximum", math.inf)
    low, high = max(bound("minimum", -math.inf), above), min(bound("maximum", math.inf), below)
    if shape["type"] == "integer":
        low = low if math.isinf(low) else math.floor(low) + 1 if low == above else math.ceil(low)
        high = high if math.isinf(high) else math.ceil(high) - 1 if high == below else math.floor(high)
    return (low, high) if low <= high else (-math.inf, math.inf)


def _typed(shape: Shape) -> list[Shape]:
    declared = shape.get("type")
    types = [kind for kind in (declared if isinstance(declared, list) else [declared]) if kind in (*_TYPES, "integer")]
    if values := [shape["const"]] if "const" in shape else _listed(shape, "enum"):
        return [{"type": json_type(value), "const": value} for value in values]
    implied = ["object"] if "properties" in shape else ["array"] if "items" in shape else _TYPES
    return [{**shape, "type": kind} for kind in (*(types or implied), *["null"] * (shape.get("nullable") is True))]


def _merged(first: Shape, second: Shape) -> Shape:
    required = (key for key in _listed(first, "required") + _listed(second, "required") if isinstance(key, str))
    merged = {**first, **second, "required": [*dict.fromkeys(required)]}
    return merged | {"properties": {**_properties(first), **_properties(second)}} if "properties" in merged else merged


def _properties(shape: Shape) -> Mapping[str, object]:
    return properties if isinstance(properties := shape.get("properties"), Mapping) else {}


def _listed(shape: Shape, keyword: str) -> list[Any]:
    return value if isinstance(value := shape.get(keyword), list) else []
