"""Decides what to send after an engine has refused a request. The choice rests on counts, not on the error's words.

Two things that the gateway chose itself can be the cause: a token limit that does not fit beside the prompt, which
some releases refuse where others lower it, and a constraint that the engine cannot compile.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ..core.completion import EngineRequest
from ..core.deadline import check_time
from ..core.errors import OVERFLOW, ApiError
from ..core.json import Json
from ..core.request import Grammar, JsonSchema
from . import failures

# Loosens a JSON Schema to what an engine's grammar can compile.
#
# A loosened schema allows every value that the client's does. What it leaves out, the gateway checks on the finished
# JSON, against the client's own schema.

_ONE_SCHEMA = ("items", "additionalProperties")
_SCHEMA_LISTS = ("items", "prefixItems", "anyOf", "allOf")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_STRUCTURE = {"type", "enum", "const", "required", "$ref", *_ONE_SCHEMA, *_SCHEMA_LISTS, *_NAMED_SCHEMAS}

# xgrammar, which vLLM, SGLang, TRT-LLM and LMDeploy use, refuses or ignores these, and so does llama.cpp.
_NO_GRAMMAR = {
    *("multipleOf", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "patternProperties", "unevaluatedProperties", "dependentRequired", "dependentSchemas"),
    *("dependencies", "not", "if", "then", "else"),
}
_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
# Lookaround, flags, back-references, word boundaries and Unicode classes.
_BEYOND_A_GRAMMAR = re.compile(r"\(\?(?!:)|\\[1-9bBkpPAZz]")


def loosenings(schema: Json, *, merges_all_of: bool = False) -> list[Json]:
    """What to try on an engine, in order: all that grammars are known to take, and then the structure alone."""
    portable = _rewritten(schema, lambda node: _portable(node, merges_all_of))
    structure = _rewritten(portable, lambda node: {key: node[key] for key in node if key in _STRUCTURE})
    return [portable] if structure == portable else [portable, structure]


def _rewritten(schema: Any, rewrite: Callable[[Json], Json]) -> Any:
    """Applies `rewrite` to the schema and to each one inside it. It must give a new dict."""
    if not isinstance(schema, dict):
        return schema
    check_time()
    node = rewrite(schema)
    for key, value in node.items():
        if key in _SCHEMA_LISTS and isinstance(value, list):
            node[key] = [_rewritten(member, rewrite) for member in value]
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: _rewritten(member, rewrite) for name, member in value.items()}
        elif key in _ONE_SCHEMA:
            node[key] = _rewritten(value, rewrite)
    return node


def _portable(schema: Json, merges_all_of: bool) -> Json:
    node = {key: value for key, value in schema.items() if key not in _NO_GRAMMAR}
    if "patternProperties" in schema:  # the keys that it matched now count as additional ones
        node["additionalProperties"] = True
    if "oneOf" in node:  # loosened branches may overlap
        node.setdefault("anyOf", node.pop("oneOf"))
    if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1 and not merges_all_of:
        del node["allOf"]
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if "pattern" in node and not _is_whole_and_regular(str(node["pattern"])):
        del node["pattern"]
    if "pattern" in node or "format" in node:  # a grammar takes the shape or the length, but not both
        node.pop("minLength", None)
        node.pop("maxLength", None)
    return node


def _is_whole_and_regular(pattern: str) -> bool:
    """Whether a grammar means the same by the pattern. JSON Schema searches for one, where a grammar matches it all."""
    return pattern.startswith("^") and pattern.endswith("$") and not _BEYOND_A_GRAMMAR.search(pattern)


_NEARLY_FULL = 8  # tokens; engines keep up to this much of the context from the prompt


class Attempts:
    """The forms in which an engine request is tried. `request` is the current one, and each later one asks less."""

    def __init__(self, request: EngineRequest, *, merges_all_of: bool) -> None:
        self.request = request
        self.lowered_limit = False  # that was the last change
        self._constraints: list[JsonSchema | None] = [None] if type(request.constraint) is Grammar else []
        if isinstance(request.constraint, JsonSchema):
            schemas = loosenings(request.constraint.schema, merges_all_of=merges_all_of)
            self._constraints = [*map(JsonSchema, schemas), None]
            self._loosen()

    def advance(self, refusal: ApiError, sent_limit: int | None, room: int | None, reserve: int) -> bool:
        """Moves to the next form, if one may help. It raises for an overflow that the engine did not call one.

        `room` is how many tokens the context has beyond the prompt, where that is known. `reserve` is how many of
        those the engine may be keeping for itself.
        """
        if room is not None and sent_limit is not None:
            lower = [limit for limit in (room, room - reserve) if 0 < limit < sent_limit]
            if lower:
                self.request, self.lowered_limit = replace(self.request, max_tokens=lower[0]), True
                return True
        if refusal.code == OVERFLOW:
            return False
        if room is not None and room <= _NEARLY_FULL:
            raise failures.overflow("the prompt leaves no room for a reply in the model's context")
        if not self._constraints:
            return False
        self._loosen()
        return True

    def _loosen(self) -> None:
        self.request, self.lowered_limit = replace(self.request, constraint=self._constraints.pop(0)), False
