"""What a tool's JSON Schema says about a value. No other module of the parser walks a schema.

Schemas come from clients, so any part may be missing or wrong. That never raises an error here: what cannot be
understood allows any value. There are two views of a schema.

- A reader asks a `ValueSchema` which types and keys a value may have. It answers for all the branches at once.
- A grammar has to write each branch out, so `Shapes` flattens a schema into shapes: plain schemas of one type each.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

Shape = Mapping[str, Any]
ANY: Shape = {}

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_ALL_TYPES = ("string", "number", "boolean", "null", "object", "array")  # "number" covers "integer"

# The names that programming languages have for JSON's types.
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

_ANCHOR = re.compile(r"#[A-Za-z_][^/]*")
_NAMING_ID = re.compile(r"#[^/]+")  # an id that is a name, and not an address

_LONGEST_INDEX = 9  # digits, in a step of a reference
_MOST_SHAPES = 256  # of one value, since each `anyOf` under an `allOf` multiplies them
_LARGEST_BOUND = 1e20  # a bound beyond this counts as none

_CONDITIONS = ("$ref", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "discriminator", "$comment", "$schema")
_DEFINITIONS = ("$defs", "definitions")
_SAY_NOTHING_THEMSELVES = frozenset(_CONDITIONS + _ANNOTATIONS + _DEFINITIONS)
# These may name or demand keys that `properties` does not list.
_ADD_KEYS = ("then", "else", "dependentSchemas", "dependentRequired", "dependencies", "unevaluatedProperties")
_ANY_SHAPES: list[Shape] = [{"type": name} for name in _ALL_TYPES]


@dataclass(frozen=True, slots=True)
class Bound:
    """The least or the greatest value of a number. An exclusive one is not allowed itself."""

    value: Decimal
    is_exclusive: bool = False


class Member(NamedTuple):
    """One key of an object, with the schema of its value."""

    key: str
    schema: object
    is_required: bool


def json_type(value: object) -> str:
    """JSON Schema's name for the type of a decoded value."""
    return _JSON_TYPES.get(type(value), "null")


def meant_types(names: frozenset[str]) -> frozenset[str]:
    """JSON's names for types that a schema names as a programming language would, such as `float`."""
    found = set()
    for name in names:
        if name.endswith("[]"):
            found.add("array")
        else:
            stem = _TYPE_STEM.findall(name.lower())[0]
            found.add(_MEANT_TYPES.get(stem, name))
    return _with_integers(found)


def _with_integers(types: set[str]) -> frozenset[str]:
    """The types, with "integer" added wherever any number is allowed."""
    if "number" in types:
        return frozenset(types | {"integer"})
    return frozenset(types)


def resolve_reference(root: object, reference: str) -> object:
    """What a `$ref` such as `#/$defs/city` points at, or None."""
    start, *path = unquote(reference).split("/")
    if start != "#":
        return None
    node = root
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        is_index = key.isdecimal() and len(key) <= _LONGEST_INDEX
        if isinstance(node, Mapping):
            node = node.get(key)
        elif isinstance(node, list) and is_index and int(key) < len(node):
            node = node[int(key)]
        else:
            return None
    return node


class _Resolver:
    """Follows the `$ref`s of one schema: paths, and anchors such as `#city`."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._anchors: dict[str, object] | None = None  # found at their first use, since few schemas have any

    def resolve(self, reference: str) -> object:
        if not is_anchor(reference):
            return resolve_reference(self._root, reference)
        if self._anchors is None:
            self._anchors = _anchors_in(self._root)
        return self._anchors.get(reference)


def is_anchor(reference: str) -> bool:
    """Whether a `$ref` gives a schema's name, and not its path."""
    return bool(_ANCHOR.fullmatch(reference))


def anchors_of(node: Mapping[str, object]) -> list[str]:
    """The references, such as "#name", that lead to a schema by name. Up to draft 7, its id gave that name."""
    anchors = []
    for keyword in ("$anchor", "$dynamicAnchor"):
        name = node.get(keyword)
        if isinstance(name, str):
            anchors.append(f"#{name}")
    for keyword in ("$id", "id"):
        identifier = node.get(keyword)
        if isinstance(identifier, str) and _NAMING_ID.fullmatch(identifier):
            anchors.append(identifier)
    return anchors


def _anchors_in(root: object) -> dict[str, object]:
    """Each schema that has a name, by the reference that leads to it."""
    anchors: dict[str, object] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, Mapping):
            pending += node.values()
            for anchor in anchors_of(node):
                anchors[anchor] = node
    return anchors


class ValueSchema:
    """The schemas that one value may fit, with references followed and all branches side by side."""

    def __init__(self, *schemas: object, references: _Resolver | None = None) -> None:
        """Takes a tool's whole schema, or else the schemas of one of its parts with the whole one's `references`."""
        if references is None:
            references = _Resolver(schemas[0])
        self._references = references
        self._options = list(self._expand(list(schemas)))

    @property
    def types(self) -> frozenset[str]:
        """The JSON types that the value may have. It is empty when the schema does not say."""
        found: set[str] = set()
        for option in self._options:
            declared = option.get("type")
            if isinstance(declared, list):
                found.update(map(str, declared))
            elif declared is not None:
                found.add(str(declared))
            elif isinstance(option.get("enum"), list):
                found.update(map(json_type, option["enum"]))
            elif "const" in option:
                found.add(json_type(option["const"]))
            elif "properties" in option:
                found.add("object")
            elif "items" in option:
                found.add("array")
            if option.get("nullable") is True:
                found.add("null")
        return _with_integers(found)

    @property
    def keys(self) -> tuple[str, ...]:
        """The members that the schema names."""
        keys: list[str] = []
        for option in self._options:
            keys += [str(key) for key in _properties(option) if key]
        return tuple(keys)

    @property
    def required(self) -> frozenset[str]:
        """The members that the value must have, as far as the schema says so outside any branch."""
        if not self._options:
            return frozenset()
        return frozenset(map(str, _list_at(self._options[0], "required")))

    def describes(self, key: str) -> bool:
        """Whether the schema has a place for this member: by name, as an extra one, or by naming no members at all."""
        if key in self.keys:
            return True
        if not any("properties" in option for option in self._options):
            return True
        return any(option.get("additionalProperties") or option.get("patternProperties") for option in self._options)

    def member(self, key: str) -> "ValueSchema":
        """The schema of an object's member."""
        schemas = [_properties(option).get(key) for option in self._options]
        if all(schema is None for schema in schemas):
            schemas = [option.get("additionalProperties") for option in self._options]
        return ValueSchema(*schemas, references=self._references)

    def item(self) -> "ValueSchema":
        """The schema of an array's items."""
        schemas = [option.get("items") for option in self._options]
        return ValueSchema(*schemas, references=self._references)

    def _expand(self, pending: list[Any]) -> Iterator[Mapping[str, Any]]:
        seen: set[int] = set()  # references may form a loop
        while pending:
            schema = pending.pop()
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            reference = schema.get("$ref")
            if isinstance(reference, str):
                pending.append(self._references.resolve(reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if keyword in schema:
                    pending += _list_at(schema, keyword)


class Shapes:
    """The shapes of each part of one tool's schema.

    A schema has the same shape objects however it is reached, so that a grammar can write each once.
    """

    def __init__(self, root: object) -> None:
        self._references = _Resolver(root)
        self._flattened: dict[int, list[Shape]] = {}  # by the id of the schema
        self._by_type: dict[int, list[Shape]] = {id(ANY): _ANY_SHAPES}  # by the id of the alternative
        self._pairs: dict[tuple[int, int], Shape] = {}  # the schemas that say "both of these", by the ids of the two
        self._pair_ids: set[int] = set()

    def of(self, schema: object) -> list[Shape]:
        """The shapes of a value. There is at least one. Each has one `type`, and an `enum` if its values are listed."""
        shapes = []
        for alternative in self._alternatives(schema):
            if id(alternative) not in self._by_type:
                self._by_type[id(alternative)] = _one_for_each_type(alternative)
            shapes += self._by_type[id(alternative)]
        return shapes

    def _alternatives(self, schema: object) -> list[Shape]:
        """The schemas of which a value has to fit one, with references followed and `allOf` merged."""
        if not isinstance(schema, Mapping):
            return [ANY]
        if id(schema) in self._flattened:
            return self._flattened[id(schema)]
        self._flattened[id(schema)] = [ANY]  # for a reference that leads back here
        alternatives: list[Shape] = [schema]
        if schema.keys() <= _SAY_NOTHING_THEMSELVES:
            alternatives = [ANY]
        for condition in self._conditions(schema):
            if alternatives == [ANY]:
                alternatives = condition
            elif len(alternatives) * len(condition) <= _MOST_SHAPES:
                alternatives = [self._merged(first, second) for first in alternatives for second in condition]
            else:  # The condition is left out, so the keys that it lists have to count as further ones.
                alternatives = [{**first, "additionalProperties": True} for first in alternatives]
        self._flattened[id(schema)] = alternatives
        return alternatives

    def _conditions(self, schema: Shape) -> Iterator[list[Shape]]:
        """What a value has to fit besides the schema's own keywords. Each condition is a list of alternatives."""
        for part in _list_at(schema, "allOf"):
            yield self._alternatives(part)
        reference = schema.get("$ref")
        if isinstance(reference, str):
            yield self._alternatives(self._references.resolve(reference))
        for keyword in ("anyOf", "oneOf"):
            alternatives: dict[int, Shape] = {}  # several branches may lead to one
            for branch in _list_at(schema, keyword):
                for alternative in self._alternatives(branch):
                    alternatives[id(alternative)] = alternative
            if alternatives:
                yield list(alternatives.values())

    def _merged(self, first: Shape, second: Shape) -> Shape:
        """One schema for two that both apply. Their members add up, and for any other keyword the second wins."""
        merged = {**first, **second}
        merged["required"] = list(dict.fromkeys(_required(first) + _required(second)))
        if "properties" in merged:
            properties = dict(_properties(first))
            for key, schema in _properties(second).items():
                properties[key] = self._both(properties.get(key), schema)
            merged["properties"] = properties
        return merged

    def _both(self, first: object, second: object) -> object:
        """The schema of a member that has two. A pair is never paired again, or a recursive schema would not end."""
        if first is None or first is second or id(second) in self._pair_ids:
            return second
        if id(first) in self._pair_ids:
            return first
        pair = self._pairs.setdefault((id(first), id(second)), {"allOf": [first, second]})
        self._pair_ids.add(id(pair))
        return pair


def _one_for_each_type(shape: Shape) -> list[Shape]:
    values = _list_at(shape, "enum")
    if "const" in shape:
        values = [shape["const"]]
    if values:
        by_type: dict[str, list[object]] = {}
        for value in values:
            by_type.setdefault(json_type(value), []).append(value)
        return [{"type": name, "enum": of_type} for name, of_type in by_type.items()]
    types = _types_of(shape)
    if shape.get("nullable") is True:
        types.append("null")
    keywords = {keyword: value for keyword, value in shape.items() if keyword != "enum"}
    return [{**keywords, "type": name} for name in types]


def _types_of(shape: Shape) -> list[str]:
    """The types that a shape declares, or else those that its keywords imply."""
    declared = shape.get("type")
    if not isinstance(declared, list):
        declared = [declared]
    known = [name for name in declared if name in (*_ALL_TYPES, "integer")]
    if known:
        return known
    if "properties" in shape:
        return ["object"]
    if "items" in shape:
        return ["array"]
    return list(_ALL_TYPES)


# The parts of a shape


def members_of(shape: Shape) -> list[Member]:
    """The members that an object lists or requires."""
    schemas = {key: schema for key, schema in _properties(shape).items() if schema is not False}
    required = dict.fromkeys(_required(shape))
    for key in required:
        schemas.setdefault(key, ANY)
    return [Member(key, schema, key in required) for key, schema in schemas.items()]


def extras_of(shape: Shape) -> object | None:
    """The schema of an object's further keys, or None if it takes none. By default, one that lists keys does not."""
    if "patternProperties" in shape:
        return ANY
    lists_every_key = bool(_properties(shape)) and not any(shape.get(keyword) for keyword in _ADD_KEYS)
    extras = shape.get("additionalProperties", not lists_every_key)
    if isinstance(extras, Mapping):
        return extras
    if extras:
        return ANY
    return None


def items_of(shape: Shape) -> tuple[list[object], object | None]:
    """The schemas of an array's first items, and that of the rest, or None if it takes no more."""
    first = _list_at(shape, "prefixItems")
    rest = shape.get("items", ANY)
    if isinstance(rest, list):  # as up to draft 2019-09
        first = rest
        rest = shape.get("additionalItems", ANY)
    if rest is False:
        return first, None
    return first, rest


def count_of(shape: Shape, keyword: str) -> int | None:
    """The value of a keyword such as `maxItems`, or None if it is missing or is no count."""
    count = shape.get(keyword)
    if type(count) is int and count >= 0:
        return count
    return None


def bounds_of(shape: Shape) -> tuple[Bound | None, Bound | None]:
    """A number's least and greatest value, where it has them."""
    lows = _bounds(shape, "minimum", "exclusiveMinimum")
    highs = _bounds(shape, "maximum", "exclusiveMaximum")
    low = max(lows, key=lambda bound: (bound.value, bound.is_exclusive), default=None)
    high = min(highs, key=lambda bound: (bound.value, not bound.is_exclusive), default=None)
    return low, high


def _bounds(shape: Shape, keyword: str, exclusive_keyword: str) -> list[Bound]:
    """Those of one side. In draft 4, the second keyword only says whether the first is exclusive."""
    bounds = []
    for name, is_exclusive in ((keyword, shape.get(exclusive_keyword) is True), (exclusive_keyword, True)):
        value: Any = shape.get(name)
        if type(value) in (int, float) and abs(value) < _LARGEST_BOUND:
            bounds.append(Bound(Decimal(repr(value)), is_exclusive))
    return bounds


def _required(shape: Shape) -> list[str]:
    return [key for key in _list_at(shape, "required") if isinstance(key, str)]


def _properties(shape: Shape) -> Mapping[str, object]:
    properties = shape.get("properties")
    if isinstance(properties, Mapping):
        return properties
    return {}


def _list_at(shape: Shape, keyword: str) -> list[Any]:
    value = shape.get(keyword)
    if isinstance(value, list):
        return value
    return []
