"""Decides what to send after an engine has refused a request.

Two things that the gateway chose itself can be the cause:

- a token limit that does not fit beside the prompt, which some releases refuse where others lower it;
- a JSON Schema that the engine cannot compile. For the grammar of a call, see grammars.py.

The choice between them rests on counts of tokens, and not on the error's words. Each attempt asks for less than the one
before, so the attempts come to an end.

A JSON Schema is loosened in steps: to what grammars are known to take, then to its structure alone, and then to no
constraint. A loosened schema allows every value that the client's does. The gateway checks the finished JSON against
the client's own schema, so nothing that was left out goes unchecked.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import OVERFLOW, ApiError
from ..core.json import Json
from ..core.request import JsonSchema
from . import failures

_NEARLY_FULL = 8  # tokens; engines keep up to this much of the context from the prompt

# The keywords that hold further schemas, by the shape in which they do
_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "allOf")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
STRUCTURE = {"type", "enum", "const", "required", "$ref", *_ONE_SCHEMA, *_SCHEMA_LISTS, *_NAMED_SCHEMAS}

# xgrammar, which vLLM, SGLang, TRT-LLM and LMDeploy use, refuses or ignores these keywords, and so does llama.cpp.
_NOT_IN_GRAMMARS = {
    *("multipleOf", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "patternProperties", "unevaluatedProperties", "dependentRequired", "dependentSchemas"),
    *("dependencies", "not", "if", "then", "else"),
}
_FORMATS_IN_GRAMMARS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
# In a pattern: lookaround, flags, back-references, word boundaries and Unicode classes.
_BEYOND_A_GRAMMAR = re.compile(r"\(\?(?!:)|\\[1-9bBkpPAZz]")
_PLAIN_KEY = re.compile(r"[\w .-]+")  # It is the same in JSON, and in a pattern once its dots are escaped.


class Attempts:
    """The forms in which one engine request is tried. `request` is the current one."""

    def __init__(self, request: EngineRequest, *, merges_all_of: bool) -> None:
        self.request = request
        self.lowered_limit = False  # the last change was to the token limit
        self._constraints: list[JsonSchema | None] = []  # those still to try, in order
        if isinstance(request.constraint, JsonSchema):
            schemas = loosenings(request.constraint.schema, merges_all_of=merges_all_of)
            if request.constraint.any_order:
                unordered = rewritten(schemas[0], _in_any_order)
                if unordered != schemas[0]:
                    schemas.insert(0, unordered)
            self._constraints = [*map(JsonSchema, schemas), None]
            self._take_next_constraint()

    def advance(self, refusal: ApiError, sent_limit: int | None, room: int | None, reserve: int) -> bool:
        """Moves to the next form, if one may help. It raises for an overflow that the engine did not call one.

        `room` is how many tokens the context has beyond the prompt, where that is known. `reserve` is how many of
        those the engine may be keeping for itself.
        """
        if room is not None and sent_limit is not None:
            for limit in (room, room - reserve):
                if 0 < limit < sent_limit:
                    self.request = replace(self.request, max_tokens=limit)
                    self.lowered_limit = True
                    return True
        if refusal.code == OVERFLOW:
            return False
        if room is not None and room <= _NEARLY_FULL:
            raise failures.overflow("the prompt leaves no room for a reply in the model's context")
        if not self._constraints:
            return False
        self._take_next_constraint()
        return True

    def _take_next_constraint(self) -> None:
        self.request = replace(self.request, constraint=self._constraints.pop(0))
        self.lowered_limit = False


def loosenings(schema: Json, *, merges_all_of: bool = False) -> list[Json]:
    """What to try on an engine, in order: all that grammars are known to take, and then the structure alone."""
    portable = rewritten(schema, partial(_portable, merges_all_of=merges_all_of))
    structure = rewritten(portable, _structure)
    if structure == portable:
        return [portable]
    return [portable, structure]


def rewritten(schema: Any, rewrite: Callable[[Json], Json]) -> Any:
    """Applies `rewrite` to the schema and to each one inside it. `rewrite` must give a new dict."""
    if not isinstance(schema, dict):
        return schema
    check_time()
    node = rewrite(schema)
    for key, value in node.items():
        if key in _SCHEMA_LISTS and isinstance(value, list):
            node[key] = [rewritten(member, rewrite) for member in value]
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: rewritten(member, rewrite) for name, member in value.items()}
        elif key in _ONE_SCHEMA:
            node[key] = rewritten(value, rewrite)
    return node


def _structure(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key in STRUCTURE}


def _in_any_order(schema: Json) -> Json:
    """One level of a schema, in which xgrammar lets the keys come in any order.

    It holds `properties` to their order, so a model cannot go back for an optional key that it has passed. It has no
    order for `patternProperties`, but then it can only count the keys, and not see which are required.
    """
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return dict(schema)
    may_lose_a_key = len(properties) > max(len(required), 1)
    lists_every_key = not any(schema.get(keyword) for keyword in ("additionalProperties", "anyOf", "allOf", "$ref"))
    has_plain_keys = all(map(_PLAIN_KEY.fullmatch, properties)) and all(str(key) in properties for key in required)
    if not (may_lose_a_key and lists_every_key and has_plain_keys):
        return dict(schema)
    node = {keyword: value for keyword, value in schema.items() if keyword not in ("properties", "required")}
    node["patternProperties"] = {"^" + key.replace(".", r"\.") + "$": member for key, member in properties.items()}
    return node | {"type": schema.get("type", "object"), "additionalProperties": False, "minProperties": len(required)}


def _portable(schema: Json, merges_all_of: bool) -> Json:
    """One level of a schema, without what a grammar would refuse or misread."""
    node = {key: value for key, value in schema.items() if key not in _NOT_IN_GRAMMARS}
    if "patternProperties" in schema:  # the keys that it matched now count as additional ones
        node["additionalProperties"] = True
    if "oneOf" in node:  # loosened branches may overlap
        node.setdefault("anyOf", node.pop("oneOf"))
    branches = node.get("allOf")
    if isinstance(branches, list) and len(branches) > 1 and not merges_all_of:
        del node["allOf"]
    if node.get("format") not in _FORMATS_IN_GRAMMARS:
        node.pop("format", None)
    if "pattern" in node and not _means_the_same_in_a_grammar(str(node["pattern"])):
        del node["pattern"]
    if "pattern" in node or "format" in node:  # a grammar takes the shape or the length, but not both
        node.pop("minLength", None)
        node.pop("maxLength", None)
    return node


def _means_the_same_in_a_grammar(pattern: str) -> bool:
    """JSON Schema searches a string for its pattern, where a grammar matches the whole string."""
    is_anchored = pattern.startswith("^") and pattern.endswith("$")
    return is_anchored and not _BEYOND_A_GRAMMAR.search(pattern)
