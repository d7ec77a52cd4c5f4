"""Checks a client's JSON Schemas, and finished JSON against them, with jsonschema-rs.

A schema is a program that a client wrote, so these functions are called only through `isolated`, in a child process.
Nothing is ever fetched: a `$ref` must point inside its own schema, and the library is kept offline.

The library keeps to the letter of the specification, and schemas in real use often do not. So it is given a copy that
means the same, with four kinds of change:

- References are resolved here. The library would refuse `#/$defs/Page[Item]`, which is not a valid URI.
- Patterns are matched here, by the `regex` package. The library would refuse the common `[\\w-.]`, and its `\\w`
  does not match "é", as that of a schema from Python or Rust is meant to.
- Keywords that only annotate are left out, since the library would enforce some of them.
- OpenAPI's `nullable` becomes a type.

References are also followed here, so that each target is applied to each part of a value only once. The options of a
union often lead to the same children, and the library may check those anew for each option, and anew again to explain
a failure. That takes a time that is exponential in the value's depth.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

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
_DYNAMIC_REFERENCES: dict[type[Validator], str] = {
    jsonschema_rs.Draft201909Validator: "$recursiveRef",
    jsonschema_rs.Draft202012Validator: "$dynamicRef",
}

_DATA_KEYWORDS = ("const", "enum", "default", "examples")  # These hold values, and never schemas.
_NAMING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SAME_VALUE_KEYWORDS = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_LEFT_OUT_KEYWORDS = ("$id", "id", "$anchor", "$dynamicAnchor", "contentEncoding", "contentMediaType")
_UNEVALUATED_KEYWORDS = ("unevaluatedProperties", "unevaluatedItems")
_TARGET_KEYWORD = "x-thinkgate-target"  # This stands in for `$ref`, and holds the name of a target.

_LONGEST_CHAIN = 128  # steps from schema to schema on one value; a longer chain counts as a loop
_MOST_NESTED_TARGETS = 1500  # references on the way to one part of a value; more might overflow the stack
_MOST_FRAMES = 6 * _MOST_NESTED_TARGETS  # Python's recursion limit, which has to leave room for those
_MOST_MISFITS = 500  # that are compared, in the search for the one that says most
_LONGEST_QUOTE = 300  # characters of a reference, a path or the library's message


class _InvalidSchema(Exception):
    """A schema that cannot be applied. The message completes a sentence that begins with the schema's name."""


class _RepeatedKey(Exception):
    """An object has one key twice. The message is that key."""


def schema_error(schemas: list[Json]) -> str:
    """Why one of the schemas cannot be applied, or "" if all can."""
    try:
        for schema in schemas:
            _Check(schema, None).close()
    except _InvalidSchema as error:
        return str(error)
    return ""


def json_error(text: str, schema: Json) -> str:
    """How a text fails to fit a schema that `schema_error` has passed, or "" if it fits."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON: {error}."
    usual_frames = sys.getrecursionlimit()
    check = _Check(schema, value)
    try:
        sys.setrecursionlimit(_MOST_FRAMES)
        misfit = check.misfit()
    finally:
        sys.setrecursionlimit(usual_frames)
        check.close()
    if misfit is None:
        return ""
    if isinstance(misfit.pattern_error, regex.error):
        raise misfit.pattern_error  # The pattern is at fault, and not the text.
    return f"does not fit its schema at {_json_path(misfit.path)}: {misfit.message}"


def arguments_error(text: str, schema: Json) -> str:
    """As `json_error`, for a tool's schema. That may be one that is not valid, and then any values pass.

    No key may come twice, since the tool would be given only one of its values.
    """
    try:
        json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    except _RepeatedKey as error:
        return f"gives the key {error} twice."
    except (ValueError, RecursionError):
        pass  # `json_error` says what is wrong.
    try:
        return json_error(text, schema)
    except _InvalidSchema:
        return ""


def _refuse_repeated_keys(members: list[tuple[str, object]]) -> None:
    for key, count in Counter(key for key, _ in members).items():
        if count > 1:
            raise _RepeatedKey(repr(key[:_LONGEST_QUOTE]))


class _Misfit(NamedTuple):
    """Where and how a value fails to fit."""

    path: list[str | int]
    message: str
    pattern_error: BaseException | None  # if a pattern did not match, or could not be applied


class _Verdict(NamedTuple):
    """Whether a part of the value fits a target. It holds on to the part, so that no other gets the same id."""

    name: str
    part: object
    fits: bool


class _Check:
    """One schema, applied to one value. What it learns of a part of the value is kept by that part's identity.

    The library compiles all the targets as the properties of one schema. So `{name: part}` fits that schema if the part
    fits the target of that name.
    """

    def __init__(self, schema: Json, value: object) -> None:
        self._value = value
        self._verdicts: dict[str, _Verdict] = {}  # by a key that is made of the target's name and the part's id
        self._misfits: dict[str, _Misfit] = {}  # by the same key
        self._depth = 0  # how many targets are being applied, one within another
        self._patterns: dict[str, regex.Pattern[str]] = {}
        self._interruption: BaseException | None = None

        references = _prepared(schema, value)
        self._root_name = references.name_of(references.root)
        keywords: dict[str, Any] = {
            "pattern": partial(_Keyword, self._apply_pattern),
            _TARGET_KEYWORD: partial(_Keyword, self._apply_target),
        }
        try:
            self._validator = references.draft(
                references.rewritten(), offline=True, validate_formats=False, keywords=keywords
            )
        except ValidationError as error:
            raise _InvalidSchema(f"is not a valid JSON Schema: {error.message[:_LONGEST_QUOTE]}.") from None
        except (ValueError, jsonschema_rs.ReferencingError):
            raise _InvalidSchema("is not a valid JSON Schema: it cannot be read.") from None

    def misfit(self) -> _Misfit | None:
        """How the value fails to fit, or None if it fits."""
        key = self._judge(self._root_name, self._value)
        self._raise_if_interrupted()
        if self._verdicts[key].fits:
            return None
        return self._explain(key)

    def close(self) -> None:
        """The validator refers back to this check, in a cycle that the garbage collector cannot see."""
        del self._validator

    def _apply_pattern(self, pattern: str, part: object) -> None:
        if not isinstance(part, str):
            return
        self._raise_if_interrupted()
        try:
            if pattern not in self._patterns:
                self._patterns[pattern] = regex.compile(pattern)
            match = self._patterns[pattern].search(part)
        except regex.error:
            raise
        except BaseException as error:
            self._interruption = error
            raise
        if not match:
            raise ValueError(f"{part!r} does not match {pattern!r}")

    def _apply_target(self, name: str, part: object) -> None:
        self._raise_if_interrupted()
        try:
            key = self._judge(name, part)
        except BaseException as error:
            self._interruption = error
            raise
        if not self._verdicts[key].fits:
            raise ValueError(key)  # This becomes the message of the library's error, where `_deepest` finds it.

    def _judge(self, name: str, part: object) -> str:
        """Applies a target to a part, unless that has been done, and gives the key of the verdict."""
        key = f"{name} at {id(part)}"
        if key not in self._verdicts:
            if self._depth == _MOST_NESTED_TARGETS:
                raise RecursionError
            self._depth += 1
            self._verdicts[key] = _Verdict(name, part, self._validator.is_valid({name: part}))
            self._depth -= 1
        return key

    def _raise_if_interrupted(self) -> None:
        """The library takes any error in a keyword for a misfit, even a lack of time, memory or stack."""
        if self._interruption:
            raise self._interruption.with_traceback(None)

    def _explain(self, key: str) -> _Misfit:
        """How a part fails to fit a target, with a path that starts at that part."""
        if key not in self._misfits:
            if len(self._misfits) >= _MOST_MISFITS:
                return _Misfit([], "the value there is not valid under the schema that is referred to", None)
            name, part, _ = self._verdicts[key]
            try:
                self._validator.validate({name: part})
            except ValidationError as error:
                self._raise_if_interrupted()
                self._misfits[key] = self._deepest(error)
        return self._misfits[key]

    def _deepest(self, error: ValidationError) -> _Misfit:
        """What says most. If no option of an `anyOf` or `oneOf` fits, it is the misfit of the one that got furthest."""
        _, *path = error.instance_path  # The first step is the target's name.
        if error.message in self._verdicts:
            inner = self._explain(error.message)
            return inner._replace(path=path + inner.path)
        misfits = [_Misfit(path, error.message[:_LONGEST_QUOTE], error.__cause__)]
        if isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
            for option in error.kind.context:
                misfits += map(self._deepest, option)
        return max(misfits, key=lambda misfit: (len(misfit.path), misfit.pattern_error is not None))


class _Keyword:
    """A custom keyword, in the form that the library takes one in. `apply` raises if a part does not fit."""

    def __init__(self, apply: Callable[[str, object], None], schema: Json, value: str, path: object) -> None:
        self._apply = apply
        self._value = value

    def validate(self, part: object) -> None:
        self._apply(self._value, part)


def _prepared(schema: Json, value: object) -> "_References":
    """A copy of a schema with all the changes made but those to its references. It is good for this one value."""
    root: Json = msgspec.json.decode(msgspec.json.encode(schema))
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
        if node.get("nullable") is True:
            _allow_null(node)
    _expand_key_patterns(references, value)
    return references


def _allow_null(node: Json) -> None:
    """OpenAPI 3.0 says `nullable` for a further type. The model is shown that word, and a grammar honours it."""
    types = node.get("type")
    if isinstance(types, str):
        types = [types]
    if isinstance(types, list) and "null" not in types:
        node["type"] = [*types, "null"]


class _References:
    """All the subschemas of one schema, and what each `$ref` among them points at."""

    def __init__(self, root: Json, draft: type[Validator]) -> None:
        self.root = root
        self.draft = draft
        self._definitions: Json = {}  # every target, under a plain name
        self.nodes: list[Json] = []
        self._resources: dict[int, Json] = {}  # what "#" means in each node, by the node's id
        self._anchors: dict[tuple[int, str], Json] = {}  # by the id of their resource, and "#name"
        self._targets: dict[int, object] = {}  # by the id of the node that has the `$ref`
        self._dynamic: set[int] = set()  # the ids of the nodes whose `$ref` was a dynamic one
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

    def name_of(self, target: object) -> str:
        """The plain name under which `rewritten` lists a target."""
        name = f"target-{id(target)}"
        self._definitions[name] = target
        return name

    def reference_to(self, target: object) -> str:
        """A `$ref` that the library follows by itself."""
        return f"#/definitions/{self.name_of(target)}"

    def rewritten(self) -> Json:
        """A schema that has each target as a property, and in which the target keyword stands for `$ref`.

        A keyword such as `unevaluatedProperties` has to know which keys its neighbours have checked, which a custom
        keyword cannot tell it. So the references that it sees are left to the library, and its own node is a target.
        """
        watchers = [node for node in self.nodes if any(keyword in node for keyword in _UNEVALUATED_KEYWORDS)]
        watched = self._reached_on_same_value(watchers)
        left_to_library = watched | {id(node) for node in watchers}
        for node in self.nodes:
            if "$ref" not in node:
                continue
            target = self._targets[id(node)]
            if id(node) in left_to_library:
                node["$ref"] = self.reference_to(target)
                continue
            del node["$ref"]
            if self.draft in _DRAFTS_UP_TO_7:
                node.clear()  # These drafts ignore all that stands beside a `$ref`.
            node[_TARGET_KEYWORD] = self.name_of(target)
        self._share_unions([node for node in self.nodes if id(node) not in left_to_library])
        for node in watchers:
            if id(node) not in watched:
                name = self.name_of(node.copy())
                node.clear()
                node[_TARGET_KEYWORD] = name
        properties = {name: {"$ref": f"#/definitions/{name}"} for name in self._definitions}
        return {"properties": properties, "definitions": self._definitions}

    def _share_unions(self, nodes: list[Json]) -> None:
        """Makes one target of all the copies of a union of references.

        Pydantic writes a union out in each of its own options, so a value would meet it once for each of them.
        """
        unions: dict[bytes, Json] = {}  # by their text
        for node in nodes:
            for keyword in ("anyOf", "oneOf"):
                options = node.get(keyword)
                if _TARGET_KEYWORD in node or not isinstance(options, list):
                    continue
                references = [option for option in options if isinstance(option, dict) and _TARGET_KEYWORD in option]
                if len(references) > 1:
                    union = {keyword: node.pop(keyword)}
                    shared = unions.setdefault(msgspec.json.encode(union), union)
                    node[_TARGET_KEYWORD] = self.name_of(shared)

    def _on_same_value(self, node: Json) -> list[Json]:
        """The schemas that a node applies to its own value, and not to a property or an item."""
        members = [node[keyword] for keyword in _SAME_VALUE_KEYWORDS if keyword in node]
        members.append(self._targets.get(id(node)))
        if isinstance(node.get("dependentSchemas"), dict):
            members += node["dependentSchemas"].values()
        schemas = []
        for member in members:
            if isinstance(member, list):
                schemas += member
            else:
                schemas.append(member)
        return [schema for schema in schemas if isinstance(schema, dict)]

    def _reached_on_same_value(self, starts: list[Json]) -> set[int]:
        """The ids of all the schemas that lie one or more such steps from any of these."""
        reached: set[int] = set()
        pending = list(starts)
        while pending:
            for node in self._on_same_value(pending.pop()):
                if id(node) not in reached:
                    reached.add(id(node))
                    pending.append(node)
        return reached

    def _collect(self, node: object, resource: Json) -> None:
        if isinstance(node, list):
            for item in node:
                self._collect(item, resource)
        if not isinstance(node, dict) or id(node) in self._resources:
            return
        if self._is_resource(node):
            resource = node
        self._make_reference_plain(node)
        self.nodes.append(node)
        self._resources[id(node)] = resource
        for anchor in anchors_of(node):
            self._anchors[id(resource), anchor] = node
        for keyword, member in node.items():
            if keyword in _NAMING_KEYWORDS and isinstance(member, dict):
                self._collect(list(member.values()), resource)
            elif keyword not in _DATA_KEYWORDS:
                self._collect(member, resource)

    def _make_reference_plain(self, node: Json) -> None:
        """Turns a dynamic reference into a `$ref`. That goes into `allOf`, since the node may have one already."""
        keyword = _DYNAMIC_REFERENCES.get(self.draft)
        if keyword and isinstance(node.get(keyword), str) and isinstance(node.get("allOf", []), list):
            plain = {"$ref": node.pop(keyword)}
            node.setdefault("allOf", []).append(plain)
            self._dynamic.add(id(plain))

    def _is_resource(self, node: Json) -> bool:
        """Whether a node has an address of its own, so that "#" inside it means this node and not the root."""
        if "$ref" in node and self.draft in _DRAFTS_UP_TO_7:
            return False  # These drafts ignore all that stands beside a `$ref`.
        identifier = node.get("$id")
        if self.draft is jsonschema_rs.Draft4Validator:
            identifier = node.get("id")
        return isinstance(identifier, str) and identifier.partition("#")[0] != ""

    def _resolve(self, node: Json) -> object:
        """Looks inside the nearest schema that has an `$id`, and then inside the whole, as a grammar does.

        A dynamic reference prefers the outermost schema.
        """
        reference = node["$ref"]
        resources = [self._resources[id(node)], self.root]
        if id(node) in self._dynamic:
            resources.reverse()
        if isinstance(reference, str):
            for resource in resources:
                if (id(resource), reference) in self._anchors:
                    return self._anchors[id(resource), reference]
                target = resolve_reference(resource, reference)
                if target is not None:
                    return target
        raise _InvalidSchema(f"has a $ref that points to nothing inside it: {str(reference)[:200]}")

    def _loops(self, node: Json, chain: tuple[int, ...], cleared: set[int]) -> bool:
        """`chain` has the ids of the nodes that led here, and `cleared` those from which no loop can be reached."""
        if id(node) in cleared:
            return False
        if id(node) in chain or len(chain) > _LONGEST_CHAIN:
            return True
        for other in self._on_same_value(node):
            if self._loops(other, (*chain, id(node)), cleared):
                return True
        cleared.add(id(node))
        return False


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


def _json_path(steps: list[str | int]) -> str:
    """A place in a value, such as `$.cities[0]['post code']`. A long one loses its middle."""
    path = "$"
    for step in steps:
        if isinstance(step, str) and step.isidentifier():
            path += f".{step}"
        else:
            path += f"[{step!r}]"
    if len(path) > _LONGEST_QUOTE:
        half = _LONGEST_QUOTE // 2
        return f"{path[:half]} ... {path[-half:]}"
    return path
