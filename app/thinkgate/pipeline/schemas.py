"""Checks a client's JSON Schemas, and finished JSON against them, with jsonschema-rs.

A schema is a program that a client wrote, so these functions are called only through `isolated`, in a child process.
Nothing is ever fetched: a `$ref` must point inside its own schema, and the library is kept offline.

The library keeps to the letter of the specification, and schemas in real use often do not. So it is given a copy that
means the same, with three kinds of change:

- References are resolved here. The library would refuse `#/$defs/Page[Item]`, which is not a valid URI.
- Patterns are matched here, by the `regex` package. The library would refuse the common `[\\w-.]`, and its `\\w`
  does not match "é", as that of a schema from Python or Rust is meant to.
- Keywords that only annotate are left out, since the library would enforce some of them.
"""

from collections.abc import Iterator
from typing import Any

import jsonschema_rs
import msgspec
import regex
from jsonschema_rs import ValidationError, ValidationErrorKind, Validator

from thinkgate_parsers.integration import anchors_of, resolve_reference

from ..core.json import Json

# The library has no draft 3, so the nearest stands in for it. Any other `$schema`, or none, means draft 2020-12.
_DRAFTS: dict[str, type[Validator]] = {
    "http://json-schema.org/draft-03/schema": jsonschema_rs.Draft4Validator,
    "http://json-schema.org/draft-04/schema": jsonschema_rs.Draft4Validator,
    "http://json-schema.org/draft-06/schema": jsonschema_rs.Draft6Validator,
    "http://json-schema.org/draft-07/schema": jsonschema_rs.Draft7Validator,
    "https://json-schema.org/draft/2019-09/schema": jsonschema_rs.Draft201909Validator,
}
_DRAFTS_UP_TO_7 = (jsonschema_rs.Draft4Validator, jsonschema_rs.Draft6Validator, jsonschema_rs.Draft7Validator)

_DATA_KEYWORDS = ("const", "enum", "default", "examples")  # These hold values, and never schemas.
_NAMING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SAME_VALUE_KEYWORDS = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_LEFT_OUT_KEYWORDS = ("$id", "id", "$anchor", "contentEncoding", "contentMediaType")

_LONGEST_CHAIN = 128  # steps from schema to schema on one value; a longer chain counts as a loop
_LONGEST_QUOTE = 300  # characters of a reference, a path or the library's message


class _InvalidSchema(Exception):
    """A schema that cannot be applied. The message completes a sentence that begins with the schema's name."""


def schema_error(schemas: list[Json]) -> str:
    """Why one of the schemas cannot be applied, or "" if all can."""
    try:
        for schema in schemas:
            _validator(schema, None)
    except _InvalidSchema as error:
        return str(error)
    return ""


def json_error(text: str, schema: Json) -> str:
    """How a text fails to fit a schema that `schema_error` has passed, or "" if it fits."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON: {error}."
    try:
        _validator(schema, value).validate(value)
    except ValidationError as error:
        cause = _deepest(error)
        if isinstance(cause.__cause__, regex.error | MemoryError):
            raise cause.__cause__ from None  # The pattern is at fault, and not the text.
        path = _json_path(cause.instance_path)
        return f"does not fit its schema at {path[:_LONGEST_QUOTE]}: {cause.message[:_LONGEST_QUOTE]}"
    return ""


def arguments_error(text: str, schema: Json) -> str:
    """As `json_error`, for a tool's schema. That may be one that is not valid, and then any arguments pass."""
    if schema_error([schema]):
        return ""
    return json_error(text, schema)


def _validator(schema: Json, value: object) -> Validator:
    """A validator that is good for this one value."""
    root: Json = msgspec.json.decode(msgspec.json.encode(schema))  # a copy, which is changed below
    draft: type[Validator] = jsonschema_rs.Draft202012Validator
    if isinstance(root.get("$schema"), str):
        draft = _DRAFTS.get(root.pop("$schema").removesuffix("#"), draft)

    references = _References(root, draft)
    if references.has_loop():
        raise _InvalidSchema("is recursive without end: a $ref leads back to itself.")
    for node in references.nodes:
        for keyword in _LEFT_OUT_KEYWORDS:
            if isinstance(node.get(keyword), str):
                del node[keyword]
        if draft not in _DRAFTS_UP_TO_7:
            node.pop("dependencies", None)
    _expand_key_patterns(references, value)
    references.rewrite()

    try:
        return draft(root, offline=True, validate_formats=False, keywords={"pattern": _Pattern})
    except ValidationError as error:
        raise _InvalidSchema(f"is not a valid JSON Schema: {error.message[:_LONGEST_QUOTE]}.") from None
    except (ValueError, jsonschema_rs.ReferencingError):
        raise _InvalidSchema("is not a valid JSON Schema: it cannot be read.") from None


class _References:
    """All the subschemas of one schema, and what each `$ref` among them points at."""

    def __init__(self, root: Json, draft: type[Validator]) -> None:
        self._root = root
        self._draft = draft
        self._definitions: Json = {}  # every target, under a plain name
        self.nodes: list[Json] = []
        self._resources: dict[int, Json] = {}  # what "#" means in each node, by the node's id
        self._anchors: dict[tuple[int, str], Json] = {}  # by the id of their resource, and "#name"
        self._targets: dict[int, object] = {}  # by the id of the node that has the `$ref`
        self._collect(root, root)
        for node in self.nodes:  # The list grows if a target lies where no schema was expected.
            if "$ref" in node:
                target = self._resolve(node)
                self._targets[id(node)] = target
                self._collect(target, self._resources[id(node)])

    def has_loop(self) -> bool:
        """Recursion through a property or an item ends with the data. Recursion on the same value never does."""
        cleared: set[int] = set()
        return any(self._loops(node, (), cleared) for node in self.nodes)

    def reference_to(self, target: object) -> str:
        """A plain reference, which is good once `rewrite` has run."""
        if target is self._root:
            return "#"
        name = f"target-{id(target)}"
        self._definitions[name] = target
        return f"#/definitions/{name}"

    def rewrite(self) -> None:
        """Lists every target among the root's definitions, and points each `$ref` there."""
        for node in self.nodes:
            if "$ref" in node:
                node["$ref"] = self.reference_to(self._targets[id(node)])
        existing = self._root.get("definitions", {})
        if isinstance(existing, dict):  # The library refuses anything else.
            self._root["definitions"] = existing | self._definitions

    def _collect(self, node: object, resource: Json) -> None:
        if isinstance(node, list):
            for item in node:
                self._collect(item, resource)
        if not isinstance(node, dict) or id(node) in self._resources:
            return
        if self._is_resource(node):
            resource = node
        self.nodes.append(node)
        self._resources[id(node)] = resource
        for anchor in anchors_of(node):
            self._anchors[id(resource), anchor] = node
        for keyword, member in node.items():
            if keyword in _NAMING_KEYWORDS and isinstance(member, dict):
                self._collect(list(member.values()), resource)
            elif keyword not in _DATA_KEYWORDS:
                self._collect(member, resource)

    def _is_resource(self, node: Json) -> bool:
        """Whether a node has an address of its own, so that "#" inside it means this node and not the root."""
        if "$ref" in node and self._draft in _DRAFTS_UP_TO_7:
            return False  # These drafts ignore all that stands beside a `$ref`.
        identifier = node.get("$id")
        if self._draft is jsonschema_rs.Draft4Validator:
            identifier = node.get("id")
        return isinstance(identifier, str) and identifier.partition("#")[0] != ""

    def _resolve(self, node: Json) -> object:
        """Looks inside the nearest schema that has an `$id`, and then inside the whole, as a grammar does."""
        reference = node["$ref"]
        if isinstance(reference, str):
            for resource in (self._resources[id(node)], self._root):
                if (id(resource), reference) in self._anchors:
                    return self._anchors[id(resource), reference]
                target = resolve_reference(resource, reference)
                if target is not None:
                    return target
        raise _InvalidSchema(f"has a $ref that points to nothing inside it: {str(reference)[:200]}")

    def _loops(self, node: object, chain: tuple[int, ...], cleared: set[int]) -> bool:
        """`chain` has the ids of the nodes that led here, and `cleared` those from which no loop can be reached."""
        if not isinstance(node, dict | list) or id(node) in cleared:
            return False
        if id(node) in chain or len(chain) > _LONGEST_CHAIN:
            return True
        if isinstance(node, list):
            following = node
        else:
            following = [node[keyword] for keyword in _SAME_VALUE_KEYWORDS if keyword in node]
            following.append(self._targets.get(id(node)))
        for other in following:
            if self._loops(other, (*chain, id(node)), cleared):
                return True
        cleared.add(id(node))
        return False


class _Pattern:
    """The keyword `pattern`, in the form that the library takes a custom keyword in."""

    def __init__(self, parent_schema: Json, value: Any, schema_path: list[str | int]) -> None:
        self._pattern = value

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not regex.search(self._pattern, instance):
            raise ValueError(f"{instance!r} does not match {self._pattern!r}")


def _expand_key_patterns(references: _References, value: object) -> None:
    """Replaces `patternProperties` with `properties` that name those of the value's keys which the patterns match.

    A custom keyword would not do here, since `additionalProperties` has to know which keys were matched.
    """
    nodes = [node for node in references.nodes if isinstance(node.get("patternProperties"), dict)]
    if not nodes:
        return
    keys = set(_keys_in(value))
    for node in nodes:
        properties = node.setdefault("properties", {})
        for pattern, subschema in node.pop("patternProperties").items():
            reference = {"$ref": references.reference_to(subschema)}
            for key in keys:
                if regex.search(pattern, key):
                    properties[key] = {"allOf": [properties.get(key, {}), reference]}


def _keys_in(value: object) -> Iterator[str]:
    """The keys of every object in a value."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield from item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _deepest(error: ValidationError) -> ValidationError:
    """The error that says most. If no option of an `anyOf` or `oneOf` fits, it is that of the one that got furthest."""
    if not isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        return error
    causes = [_deepest(cause) for option in error.kind.context for cause in option]
    return max([error, *causes], key=lambda cause: (len(cause.instance_path), cause.__cause__ is not None))


def _json_path(steps: list[str | int]) -> str:
    """A place in a value, such as `$.cities[0]['post code']`."""
    path = "$"
    for step in steps:
        if isinstance(step, str) and step.isidentifier():
            path += f".{step}"
        else:
            path += f"[{step!r}]"
    return path
