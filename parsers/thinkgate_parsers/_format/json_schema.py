"""What a tool's JSON Schema says about one value: the types it may have, and the schemas of its parts."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_BRANCHES = ("anyOf", "oneOf", "allOf")
_LOOSE_NAMES = {
    "string": "str text char varchar",
    "integer": "int uint long short bigint",
    "number": "float double decimal real numeric",
    "boolean": "bool",
    "array": "list tuple set arraylist",
    "object": "dict map hashmap",
    "null": "none nonetype",
}
_MEANT_TYPES = {name: meant for meant, names in _LOOSE_NAMES.items() for name in (meant, *names.split())}
_TYPE_STEM = re.compile(r"[a-z]*")  # `list` in `List[int]`, and `int` in `int64`


def json_type(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
    return names.get(type(value), "null")


def meant_types(names: frozenset[str]) -> frozenset[str]:
    """JSON's names for types that a schema names as a programming language would, such as `float`."""
    stems = {name: _TYPE_STEM.findall(name.lower())[0] for name in names}
    found = {"array" if name.endswith("[]") else _MEANT_TYPES.get(stem, name) for name, stem in stems.items()}
    return frozenset(found | {"integer"} if "number" in found else found)


def resolve_reference(root: object, reference: str) -> object:
    """What a local `$ref` points at, or None."""
    anchor, *path = unquote(reference).split("/")
    node = root if anchor == "#" else None
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list) and key.isdecimal() and len(key) < 10 and int(key) < len(node):
            node = node[int(key)]
        else:
            node = node.get(key) if isinstance(node, Mapping) else None
    return node


class ValueSchema:
    """The schemas that one value may fit. They come from clients, so any part may be missing or wrong."""

    def __init__(self, root: object, schemas: list[Any] | None = None) -> None:
        self._root = root
        self._options = list(self._expand([root] if schemas is None else schemas))

    @property
    def types(self) -> frozenset[str]:
        """The JSON types that the value may have. Empty when the schema does not say."""
        found: set[str] = set()
        for option in self._options:
            declared = option.get("type")
            if declared is not None:
                found.update(str(name) for name in (declared if isinstance(declared, list) else [declared]))
            elif isinstance(option.get("enum"), list):
                found.update(map(json_type, option["enum"]))
            elif "const" in option:
                found.add(json_type(option["const"]))
            elif "properties" in option or "items" in option:
                found.add("object" if "properties" in option else "array")
            if option.get("nullable") is True:
                found.add("null")
        return frozenset(found | {"integer"} if "number" in found else found)

    @property
    def keys(self) -> tuple[str, ...]:
        """The members that the schema names."""
        declared = (option.get("properties") for option in self._options)
        return tuple(str(key) for members in declared if isinstance(members, Mapping) for key in members if key)

    @property
    def required(self) -> frozenset[str]:
        """The members that the value must have, as far as the schema says so outside any branch."""
        names = self._options[0].get("required") if self._options else None
        if not isinstance(names, list):
            return frozenset()
        return frozenset(map(str, names))

    def describes(self, key: str) -> bool:
        """Whether the schema has a place for this member: by name, as an extra one, or by naming no members at all."""
        if key in self.keys or not any("properties" in option for option in self._options):
            return True
        return any(option.get("additionalProperties") or option.get("patternProperties") for option in self._options)

    def member(self, key: str) -> "ValueSchema":
        declared = [o["properties"].get(key) for o in self._options if isinstance(o.get("properties"), Mapping)]
        others = [option.get("additionalProperties") for option in self._options]
        return ValueSchema(self._root, declared if any(schema is not None for schema in declared) else others)

    def item(self) -> "ValueSchema":
        return ValueSchema(self._root, [option.get("items") for option in self._options])

    def _expand(self, pending: list[Any]) -> Iterator[Mapping[str, Any]]:
        seen: set[int] = set()  # references may form a loop
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                if isinstance(schema.get("$ref"), str):
                    pending.append(resolve_reference(self._root, schema["$ref"]))
                for keyword in _BRANCHES:
                    if isinstance(schema.get(keyword), list):
                        pending += schema[keyword]


# Flattens a JSON Schema into the shapes that a value may take: plain schemas of one type each.
#
# Schemas come from clients, so any part may be missing or wrong. What cannot be understood allows any value.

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
