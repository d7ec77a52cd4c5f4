"""Checks that a reply holds what its request demands. Engines drop constraints without a word."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import msgspec
import regex
from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import best_match
from msgspec.json import encode
from referencing import Registry

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Text
from thinkgate_parsers.integration import resolve_reference

from ..core.errors import BAD_OUTPUT, AnswerOffSchema, ApiError, bad_output, bad_request
from ..core.events import Event, Finish
from ..core.json import Json
from ..core.limits import isolated
from ..core.request import Tool
from .planner import Goal

# Checks a client's JSON Schemas, and finished JSON against them. This runs in a child process: see checks.py.

_SAME_VALUE = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_DATA = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_REMEMBERED = 20_000
_sound: set[bytes] = set()  # the hashes of schemas that have no fault; an agent sends the same ones every time


def schema_fault(schemas: list[Json]) -> str:
    """Why one of the schemas cannot be applied, or nothing."""
    _mend_jsonschema()
    for schema in schemas:
        if (key := hashlib.sha256(msgspec.json.encode(schema)).digest()) not in _sound:
            if fault := _fault(schema):
                return fault
            if len(_sound) >= _REMEMBERED:
                _sound.clear()
            _sound.add(key)
    return ""


def json_miss(text: str, schema: Json) -> str:
    """How a text misses a schema, or nothing."""
    _mend_jsonschema()
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON: {error}."
    # The empty registry keeps a $ref from ever being fetched.
    problem = best_match(_draft(schema)(schema, registry=Registry()).iter_errors(value))
    return f"does not fit its schema at {problem.json_path[:300]}: {problem.message[:300]}" if problem else ""


def arguments_miss(text: str, schema: Json) -> str:
    """As `json_miss`, for a tool's schema, which may be one that is not valid. Such a one cannot be missed."""
    return "" if schema_fault([schema]) else json_miss(text, schema)


def _mend_jsonschema() -> None:
    """Gives the library JSON Schema's `\\p{L}` in every keyword, and a `uniqueItems` that takes linear time.

    It has no setting for either, and forgets a subclass's keywords wherever a schema names its draft.
    """
    for name in ("_keywords", "_legacy_keywords", "_utils"):
        vars(import_module(f"jsonschema.{name}")).update(re=regex, uniq=_are_distinct)


def _are_distinct(items: list[Any]) -> bool:
    return len(set(map(_hashable, items))) == len(items)


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _draft(schema: Json) -> Any:
    is_named = isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema, Draft202012Validator) if is_named else Draft202012Validator


def _fault(schema: Json) -> str:
    references: dict[str, object] = {"#": schema}
    for node in _subschemas(schema):
        reference = node.get("$ref", "#")
        if not isinstance(reference, str) or (target := resolve_reference(schema, reference)) is None:
            return f"has a $ref that points to nothing inside it: {str(reference)[:200]}"
        references[reference] = target
    try:
        for target in references.values():  # a $ref may lead to a place where the draft expects no schema
            _draft(schema).check_schema(target, format_checker=None)
    except (SchemaError, RecursionError, TypeError, ValueError) as error:
        reason = error.message[:300] if isinstance(error, SchemaError) else "it cannot be read"
        return f"is not a valid JSON Schema: {reason}."
    finished: set[int] = set()
    if any(_loops(schema, node, (), finished) for node in _subschemas(schema)):
        return "is recursive without end: a $ref leads back to itself."
    return ""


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


class ReplyChecker:
    """Sees each batch of one choice's events before the client does, and raises if the reply misses its goal.

    A call that misses its schema is added to `failed_calls`.
    """

    def __init__(self, goal: Goal, failed_calls: list[str]) -> None:
        self._goal, self._failed_calls = goal, failed_calls
        self._tools = {tool.name: tool for tool in goal.unshown_tools if tool.strict}
        self._tools |= {tool.name: tool for tool in goal.tools if tool.strict or goal.is_strict(tool)}
        self._answer: list[str] = []
        self._arguments: list[str] = []
        self._tool: Tool | None = None  # that of the call being read, if it is to be checked
        self._has_tried_call = self._has_call = False

    @property
    def has_work(self) -> bool:
        return bool(self._tools) or self._goal.must_call or self._goal.answer_schema is not None

    async def check(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Text(text) if self._goal.answer_schema is not None:
                    self._answer.append(text)
                case CallArguments(text) if self._tool:
                    self._arguments.append(text)
                case CallStart(name=name):
                    self._tool, self._arguments, self._has_tried_call = self._tools.get(name), [], True
                case CallAbort():
                    self._has_tried_call = True
                case CallEnd():
                    self._has_call = True
                    if self._tool:
                        await self._check_call(self._tool, "".join(self._arguments))
                case Finish(reason) if reason != "length" and not self._has_call:
                    await self._check_reply()

    async def _check_call(self, tool: Tool, arguments: str) -> None:
        """Checks a call before its closing brace is sent, since clients run whatever looks complete."""
        try:
            await _check_json(arguments_miss, arguments, tool.parameters, f"call to {tool.name}")
        except ApiError:
            self._failed_calls.append("off_schema")
            is_waived = self._goal.strict_tools == "none" and not self._goal.constrains_calls
            if tool.strict and not is_waived:
                raise

    async def _check_reply(self) -> None:
        """Checks a reply that has no call."""
        if self._goal.must_call:
            what = "its call was malformed" if self._has_tried_call else "it named no offered tool"
            raise bad_output(f"tool_choice requires a call, but the model did not make one: {what}.")
        if self._goal.answer_schema is not None:
            await self._check_answer(self._goal.answer_schema)

    async def _check_answer(self, schema: Json) -> None:
        try:
            await _check_json(json_miss, "".join(self._answer), schema, "answer")
        except ApiError as error:
            if error.code != BAD_OUTPUT:  # the schema could not be applied
                raise
            raise AnswerOffSchema(error) from None


async def check_schemas(schemas: list[Json], param: str) -> None:
    """Refuses a schema that cannot be applied, before an engine is asked to."""
    if fault := await isolated(partial(schema_fault, schemas), f"Checking '{param}'", len(encode(schemas))):
        raise bad_request(f"'{param}' {fault}", param)


async def _check_json(miss_of: Callable[[str, Json], str], text: str, schema: Json, what: str) -> None:
    size = len(text) + len(encode(schema))
    if miss := await isolated(partial(miss_of, text, schema), f"Applying the schema to the model's {what}", size):
        raise bad_output(f"The model's {what} {miss}")
