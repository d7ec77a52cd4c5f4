"""No schema can run for ever, cause a 500, or put a conversation in the log."""

import asyncio
import json
import logging
import sys
from functools import partial

import openai
import psutil
import pytest

from tests.support.client import ask
from tests.support.servers import eventually
from thinkgate.cli.logs import LogFormatter
from thinkgate.core import isolation
from thinkgate.core.errors import ApiError

LETTERS = r"^\p{L}+$"
RECURSIVE = {"$schema": "https://json-schema.org/draft/2020-12/schema", "properties": {"child": {"$ref": "#"}}}
BACKTRACKING = {"patternProperties": {"^(a|a)+$": {}}}, {"a" * 50 + "!": 1}
KINDS = {"anyOf": [{"properties": {"child": {"$ref": "#"}, "kind": {"const": kind}}} for kind in "ab"]}
# Each: a schema, the model's answer, and the status.
CASES = [
    ({"patternProperties": {LETTERS: {"type": "integer"}}, "additionalProperties": False}, {"é": 1}, 200),
    ({"patternProperties": {LETTERS: {"type": "integer"}}}, {"é": "one"}, 502),
    (RECURSIVE | {"propertyNames": {"pattern": LETTERS}}, {"child": {"é": 1}}, 200),
    ({"uniqueItems": True}, [1, True, {"a": [0]}, {"a": [False]}, *({"id": n} for n in range(40))], 200),
    ({"uniqueItems": True}, [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}], 502),
    ({"required": ["a"], "properties": {"a": {"$ref": "#/required"}}}, {"a": 1}, 400),
    ({"kept": {"type": "text"}, "properties": {"a": {"$ref": "#/kept"}}}, {"a": "PRIVATE"}, 400),
    ({"anyOf": [{}], "properties": {"a": {"$ref": "#/anyOf/" + "1" * 5000}}}, {}, 400),
    ({"$schema": 5}, {}, 400),
    ({"$schema": "http://["}, {}, 200),
    ({"pattern": "("}, "PRIVATE", 400),
    ({"multipleOf": 0.5}, 10**400, 200),
    ({"$defs": {"a": {"$anchor": "a", "type": "array"}}, "$ref": "#a"}, [], 200),
    (KINDS, json.loads('{"kind": "b", "child":' * 40 + '{"kind": "b"}' + "}" * 40), 200),
    (KINDS, json.loads('{"kind": "b", "child":' * 40 + '{"kind": "c"}' + "}" * 40), 502),
]


async def status_of(client, engine, schema, answer):
    engine.drops_constraints = True
    engine.always_writes(json.dumps(answer))
    try:
        await ask(
            client,
            "chat",
            response_format={"type": "json_schema", "json_schema": {"schema": schema}},
            enable_thinking=False,
        )
    except openai.APIStatusError as error:
        return error.status_code
    return 200


async def test_odd_schemas_are_applied_or_refused(client, engine, caplog):
    caplog.set_level(logging.DEBUG, "thinkgate")
    assert [await status_of(client, engine, *case[:2]) for case in CASES] == [case[2] for case in CASES]
    assert "PRIVATE" not in caplog.text


@pytest.mark.parametrize(
    ("schema", "answer"),
    [({"pattern": "^(a|aa)+$"}, "a" * 60 + "!"), BACKTRACKING],
    ids=["pattern", "key pattern"],
)
async def test_an_endless_check_is_ended(client, engine, monkeypatch, schema, answer):
    monkeypatch.setattr(isolation, "_SLOW_SECONDS", 0.1)
    monkeypatch.setattr(isolation, "_QUICK_SECONDS", 0.1)
    assert await status_of(client, engine, schema, answer) == 400


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a limit on the address space")
async def test_the_child_process_may_use_a_gigabyte_and_no_more():
    with pytest.raises(ApiError, match="MemoryError"):
        await isolation.isolated(partial(eval, "len(bytes(2**30))"), "Work")
    assert await isolation.isolated(partial(eval, "len(bytes(2**28))"), "Work") == 2**28


async def test_a_long_ordinary_schema_earns_the_time_to_check_it(client, engine, monkeypatch):
    monkeypatch.setattr(isolation, "_SLOW_SECONDS", 0.001)
    monkeypatch.setattr(isolation, "_QUICK_SECONDS", 0.001)
    monkeypatch.setattr(isolation, "_SECONDS_PER_MB", 10_000)
    properties = {f"p{at}": {} for at in range(300)}
    assert await status_of(client, engine, {"properties": properties}, {"p0": "a"}) == 200


async def test_a_check_ends_when_its_client_leaves(client, engine, monkeypatch):
    monkeypatch.setattr(isolation, "_QUICK_SECONDS", 100)
    before = set(psutil.Process().children())
    asking = asyncio.create_task(status_of(client, engine, *BACKTRACKING))

    async def is_checking():
        return engine.prompts and any(
            child.status() == "running" for child in set(psutil.Process().children()) - before
        )

    async def has_ended():
        return set(psutil.Process().children()) <= before

    await eventually(is_checking)
    assert (await ask(client, "chat")).finish == "stop"
    asking.cancel()
    await eventually(has_ended)


def test_a_traceback_holds_no_errors_message():
    secret = "PRIVATE"
    try:
        try:
            raise KeyError(secret)
        except KeyError as error:
            raise ValueError(secret) from error
    except ValueError as error:
        text = LogFormatter().format(logging.makeLogRecord({"exc_info": (ValueError, error, error.__traceback__)}))
    assert secret not in text and all(word in text for word in ("KeyError", "ValueError", "test_hard_schemas.py"))
