"""No union makes a check exponential in the depth of its value. One that did would run into the limit on CPU time."""

import json
from functools import partial

from thinkgate.core.isolation import isolated
from thinkgate.pipeline.schemas import json_error

KINDS = "abcde"
DEPTH = 60
CLOSED = {"unevaluatedProperties": False}


def to(name):
    return {"$ref": f"#/$defs/{name}"}


def node(kind, child):
    """Its children come before its kind, so a check looks at them in every option of a union."""
    return {"properties": {"children": {"items": child}, "type": {"const": kind}}, "required": ["type"]}


def options(child):
    return [node(kind, child) for kind in KINDS]


def conditions():
    schema = False
    for option in options(to(0)):
        schema = {"if": option, "then": option, "else": schema}
    return schema


def levels(level):
    """Each level has a definition of its own, so no reference is recursive."""
    return {at: level(to(at + 1)) for at in range(DEPTH)} | {DEPTH: {}}


NAMED = {"oneOf": [to(kind) for kind in KINDS]}
# Each: the definitions, of which the root is 0.
UNIONS = {
    "anyOf": {0: {"anyOf": options(to(0))}},
    "oneOf": {0: {"oneOf": options(to(0))}},
    "allOf": {0: {"allOf": [{"anyOf": options(to(0))}] * 2}},
    "if": {0: conditions()},
    "not": {0: {"not": {"allOf": [{"not": option} for option in options(to(0))]}}},
    "pydantic": {0: NAMED} | {kind: node(kind, NAMED) for kind in KINDS},
    "chain": {at: to(at + 1) for at in range(10)} | {10: {"anyOf": options(to(0))}},
    "closed": {0: NAMED | CLOSED} | {kind: node(kind, to(0)) for kind in KINDS},
    "closed at each use": {0: {"anyOf": options(to(0) | CLOSED)}},
    "levels": levels(lambda child: {"anyOf": options(child)}),
    "closed levels": levels(lambda child: {"anyOf": options(child | CLOSED)}),
    "ring": {at: {"anyOf": options(to((at + 1) % 150))} for at in range(150)},
    "web": {at: {"anyOf": [node(kind, to((at * 7 + ord(kind)) % 100)) for kind in KINDS]} for at in range(100)},
}


def tree(depth, width, last="e"):
    if depth == 1:
        return {"children": [], "type": last}
    others = [tree(depth - 1, width) for _ in range(width - 1)]
    return {"children": [*others, tree(depth - 1, width, last)], "type": "e"}


async def error_of(value, definitions):
    schema = json.loads(json.dumps(to(0) | {"$defs": definitions}))
    return await isolated(partial(json_error, json.dumps(value), schema), "Checking")


async def test_a_deep_value_gets_its_verdict():
    for name, definitions in UNIONS.items():
        assert await error_of(tree(DEPTH, 1), definitions) == "", name
        assert await error_of(tree(7, 2), definitions) == "", name
        assert "does not fit" in await error_of(tree(DEPTH, 1, last="z"), definitions), name


async def test_a_deep_misfit_is_named_by_its_place():
    for name in ("anyOf", "oneOf", "pydantic", "closed", "levels"):
        assert f"at ${'.children[0]' * 19}.type: " in await error_of(tree(20, 1, last="z"), UNIONS[name]), name


async def test_definitions_that_meet_again_on_one_value_are_applied_once():
    assert await error_of(1, levels(lambda other: {"allOf": [other, other]})) == ""
