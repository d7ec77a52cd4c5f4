"""What a tool's JSON Schema says about one value: the types it may have, and the schemas of its parts."""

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
