"""The fuzzer's targets for what clients send: each dialect's body, and the schemas that grammars are written from."""

import asyncio
import copy
import json
import re

from tests.support.compiler import Judge
from thinkgate.config.schema import ModelConfig
from thinkgate.core.errors import ApiError
from thinkgate.core.events import Finish, Usage
from thinkgate.core.prompt import TemplateSource
from thinkgate.dialects import dialects_by_path
from thinkgate.dialects.base import StoredItems
from thinkgate.engines.attempts import loosenings
from thinkgate.pipeline.media import replace_media
from thinkgate.templates.profile import build_profile
from thinkgate.templates.rendering import render
from thinkgate_parsers import Parser
from thinkgate_parsers._format.description import builtin_formats
from thinkgate_parsers.integration import GrammarForm, Place, Signature, calls_grammar, envelope_schema, json_grammar

from .rig import TEMPLATE

SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": ["string", "null"], "pattern": "^(a|[b-d]{1,3})\\d+$", "maxLength": 9},
        "n": {"type": "integer", "minimum": -5, "exclusiveMaximum": 120},
        "l": {"items": {"$ref": "#/$defs/d"}, "prefixItems": [{"enum": [1, "a", None]}], "minItems": 2, "maxItems": 4},
    },
    "required": ["s"],
    "additionalProperties": {"oneOf": [{"format": "date"}, {"type": "number", "maximum": 2.5}]},
    "$defs": {"d": {"allOf": [{"$ref": "#"}, {"anyOf": [{"const": {"a": 1}}, {"nullable": True}]}]}},
}
FUNCTION, TEXT = (
    {"name": "f", "description": "a", "parameters": {"properties": {"s": {"type": "string"}}}},
    "a <|im_end|>",
)
CALL = {"name": "f", "arguments": '{"s": "a"}'}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "text", "text": TEXT}, {"type": "image_url", "image_url": {"url": "a"}}],
            },
            {"role": "assistant", "reasoning_content": TEXT, "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": TEXT},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": TEXT}, TEXT]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}, {"type": "custom", "custom": {"name": "g"}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "continue_final_message": True,
        "stop": ["a"],
        "logit_bias": [[1, False]],
        "chat_template_kwargs": {"a": TEXT},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": TEXT}]},
            {"type": "reasoning", "summary": [{"text": TEXT}], "encrypted_content": "tg1.YQ=="},
            {"type": "function_call", "call_id": "c", "namespace": "n", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": TEXT},
            {"type": "shell_call", "call_id": "d", "action": {"commands": ["ls"]}},
            {"type": "tool_search_output", "call_id": "d", "tools": [{"name": "h"}]},
            {"type": "configuration_update", "tools": {"remove": [{"reference": {"name": "h"}}]}},
            {"type": "compaction", "encrypted_content": "tgc1.YQ=="},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [FUNCTION]},
            {"type": "shell"},
            {"type": "custom", "name": "g"},
        ],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "text"}},
        "metadata": {"a": 1},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": TEXT}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": TEXT}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "tgs1.YQ=="}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"s": TEXT}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
        ],
        "tools": [{"name": "f", "input_schema": FUNCTION["parameters"], "defer_loading": True}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "max_tokens": 9,
    },
}
BODIES["/v1/responses/compact"] = BODIES["/v1/responses"]
REPLY = '<think>a</think>b<tool_call>{"name": "%s", "arguments": {"s": "a"}}</tool_call>'
DIALECTS = dialects_by_path(reasoning_field="both", reasoning_as_text=True)
PROFILE = build_profile(TemplateSource("fuzz", TEMPLATE.read_text()), ModelConfig(upstream="http://engine.invalid"))
FORMATS = [*builtin_formats().values()]
ODD = [None, True, False, 0, -1, 2.5, 1e300, 10**30, "", "\0", [], {}, [[]], [{}], [None], {"": ""}]
LOOP = asyncio.new_event_loop()


def places(node):
    """Each container in a document, with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutated(source, sample):
    """The sample with a few values removed, made odd, edited, or copied from elsewhere in it."""
    document = copy.deepcopy(sample)
    for _ in range(source.ConsumeIntInRange(0, 5)):
        if not (found := [*places(document)]):
            break
        (node, key), (other, other_key) = source.PickValueInList(found), source.PickValueInList(found)
        match source.ConsumeIntInRange(0, 4):
            case 0:
                del node[key]
            case 1:
                node[key] = copy.deepcopy(source.PickValueInList(ODD))
            case 2:
                text, at = str(node[key])[:60], source.ConsumeIntInRange(0, 30)
                node[key] = text[:at] + source.ConsumeUnicodeNoSurrogates(3) + text[at + 1 :]
            case kind:
                node[other_key if kind == 3 and type(node) is type(other) is dict else key] = copy.deepcopy(
                    other[other_key]
                )
    return document


def fuzz_grammars(source):
    format, place, schema = source.PickValueInList(FORMATS), source.PickValueInList([*Place]), mutated(source, SCHEMA)
    tools, name = [Signature("f", schema, source.ConsumeBool()), Signature("g", {})], "f" * (place is Place.NAMED)
    form, parallel = source.PickValueInList([*GrammarForm]), source.ConsumeBool()
    for grammar in json_grammar(form, schema), calls_grammar(form, format, tools, place, name=name, parallel=parallel):
        Judge(grammar)  # xgrammar refuses one that is not well formed
    loosenings(envelope_schema(format, tools) or schema)


def fuzz_dialects(source):
    path = source.PickValueInList([*BODIES])
    body = mutated(source, BODIES[path]) | {"model": "m", "stream": source.ConsumeBool()}
    reply = REPLY % source.PickValueInList(["f", "g", "shell", "n__f"])
    try:
        LOOP.run_until_complete(exchange(path, json.dumps(body).encode(), reply[: source.ConsumeIntInRange(0, 200)]))
    except ApiError as error:
        assert error.status < 500 or error.code == "invalid_model_output", body


async def exchange(path, body, reply):
    dialect = DIALECTS[path]
    fields, _ = dialect.read(body)
    dialect.references(fields)
    answer = dialect.decode(fields, StoredItems(), len(body))
    request, encoder = answer.request, answer.encoder
    render(PROFILE, await replace_media(request, "it is blind", None))
    parser = Parser("hermes", tools=[tool.definition for tool in request.tools], whole_calls=not request.stream)
    events = [*parser.feed(reply), *parser.finish(cut=True), Finish("length")]
    data = b"".join([encoder.encode(index, events) for index in range(request.n)]) + encoder.close(Usage())
    for document in re.findall(rb"^data: ({.*)", data, re.MULTILINE) if request.stream else [data]:
        json.loads(document)
