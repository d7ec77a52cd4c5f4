"""Finds out whether a template's listing of a tool shows all of the tool's schema.

Some templates turn a schema into a signature of their own, and drop what they did not foresee. What they drop depends
on the schema, even on its length, so each tool is tried once: every name and value in it is replaced by a tag of the
same length, and the tags are looked for in the prompt. A template acts on types, so those cannot be tagged. They are
changed instead, and the prompt has to change with them.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ..core.json import Json

_TAGS = range(0xE000, 0xF900)  # characters for private use
_SPELT_OUT = re.compile(r"\\u([ef][0-9a-f]{3})")
_REMEMBERED = 4096

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")  # each holds schemas by name
_NESTED = ("items", "prefixItems", "contains", "additionalProperties", "propertyNames")
_COMBINED = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_STRUCTURE = ("type", "nullable", "required", "$ref")
_NOTES = ("title", "$schema", "$id", "$comment", "strict")  # these say nothing about the arguments

_PART: Json = {"type": "object", "properties": {"inner": {"type": "string", "description": "A.", "pattern": "a"}}}
_PROPERTIES: Json = {
    "number": {"type": "integer", "description": "A.", "minimum": 1, "enum": [1], "default": 1},
    "text": {"type": "string", "format": "date", "maxLength": 10, "examples": ["a"]},
    "referred": {"$ref": "#/$defs/Part"},
    "nested": _PART | {"additionalProperties": _PART},
    "listed": {"type": "array", "items": _PART, "minItems": 1},
    **{keyword: {keyword: [_PART, {"type": "string", "const": "a"}]} for keyword in ("anyOf", "oneOf", "allOf")},
}
_INTRICATE: Json = {"type": "object", "properties": _PROPERTIES, "required": ["text"], "$defs": {"Part": _PART}}


class ToolListing:
    """Tries schemas on one template, and remembers the answers, since an agent sends the same tools every time."""

    def __init__(self, show: Callable[[Json], str]) -> None:
        """`show` gives the prompt for one tool with these parameters, or an empty text if the template refuses."""
        self._show = show
        self._answers: dict[int, bool] = {}

    def prints_every_schema(self) -> bool:
        return bool(self._show(_INTRICATE)) and not self._drops_part_of(_INTRICATE)

    def drops_part_of(self, schema: Json) -> bool:
        key = hash(json.dumps(schema))
        if (answer := self._answers.get(key)) is None:
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            answer = self._answers[key] = self._drops_part_of(schema)
        return answer

    def _drops_part_of(self, schema: Json) -> bool:
        tagger = SchemaTagger()
        tagged = tagger.schema(schema)
        printed = self._show(tagged)
        shown = set(_SPELT_OUT.sub(lambda found: chr(int(found[1], 16)), printed))
        if tagger.count > len(_TAGS) or not shown.issuperset(map(chr, _TAGS[: tagger.count])):
            return True
        changed = [_retyped(tagged, keyword) for keyword in tagger.keywords - {"properties"}]
        return any(other != tagged and self._show(other) == printed for other in changed)


class SchemaTagger:
    """Makes a copy of one schema in which each name and value is a tag of its own."""

    def __init__(self) -> None:
        self.count = 0
        self.keywords: set[str] = set()  # those met that hold further schemas

    def schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [*map(self.schema, schema)]
        if not isinstance(schema, dict):
            return schema
        tagged = {keyword: self._member(keyword, value) for keyword, value in schema.items()}
        if isinstance(properties := tagged.get("properties"), dict):
            names = {name: self._value(name) for name in properties}
            tagged["properties"] = {names[name]: member for name, member in properties.items()}
            if isinstance(required := tagged.get("required"), list):
                tagged["required"] = [names.get(str(name), name) for name in required]
        return tagged

    def _member(self, keyword: str, value: Any) -> Any:
        if keyword in _NAMED and isinstance(value, dict):
            self.keywords.add(keyword)
            return {name: self.schema(member) for name, member in value.items()}
        if keyword in _NESTED + _COMBINED:
            self.keywords.add(keyword)
            return self.schema(value)
        return value if keyword in _STRUCTURE + _NOTES else self._value(value)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [*map(self._value, value)]
        if value is None or value == "":
            return value
        self.count += 1
        return chr(_TAGS[(self.count - 1) % len(_TAGS)]).ljust(len(str(value)), "x")


def _retyped(value: Any, keyword: str, *, is_below: bool = False) -> Any:
    """A copy of a schema with another type for each plain value that stands below the keyword."""
    if isinstance(value, list):
        return [_retyped(item, keyword, is_below=is_below) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _retyped(member, keyword, is_below=is_below or key == keyword) for key, member in value.items()}
    if is_below and value.get("type") in ("string", "number", "integer", "boolean"):
        copy["type"] = "string" if value["type"] == "boolean" else "boolean"
    return copy
