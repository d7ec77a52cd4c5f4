"""What an engine's grammar does with a schema: which ones it refuses, and what it lets a scripted model write."""

import json
import re

import jsonschema
from llguidance import LLMatcher, grammar_from

from thinkgate_parsers.integration import resolve_reference

from .compiler import Judge, rules_in
from .gbnf import shortest_text

_UNCOMPILABLE = re.compile(
    r'"(uniqueItems|multipleOf|contains|propertyNames|patternProperties)": |\(\?[!=]|"format": "path"'
)
_SIMPLEST = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "null": None}


def schema_in(body):
    """The schema in a request, however its engine spells it."""
    wanted = body.get("response_format", {})
    schema = body.get("json_schema") or wanted.get("schema") or wanted.get("json_schema", {}).get("schema")
    return json.loads(schema) if isinstance(schema, str) else schema


def grammar_in(body):
    """The grammar in a request, however its engine spells it."""
    outputs, wanted = body.get("structured_outputs", {}), body.get("response_format", {})
    if wanted.get("type") == "structural_tag":
        return json.dumps(wanted)
    tag = outputs.get("structural_tag") or body.get("structural_tag")
    return tag or body.get("grammar") or body.get("ebnf") or outputs.get("grammar") or wanted.get("ebnf")


def is_constrained(body):
    return bool(schema_in(body) or grammar_in(body))


def compiles(schema, kind="vllm"):
    text = json.dumps(schema)
    if kind == "lmdeploy":  # It has no list of its own of what xgrammar may get wrong.
        text = text.replace("patternProperties", "")
    return not _UNCOMPILABLE.search(text)


def backend_takes(backend, grammar):
    """Only xgrammar from 0.1.33 on takes our structural tags. llguidance says for itself which GBNF it takes."""
    if backend == "xgrammar":
        return True
    if grammar.startswith("{"):
        return False
    try:
        return backend != "llguidance" or not LLMatcher.validate_grammar(grammar_from("gbnf", grammar))
    except Exception:  # Its converter raises a plain one.
        return False


def constrained(text, body):
    """As much of the text as completes the request's constraint. If none does, the constraint has its way."""
    if grammar := grammar_in(body):
        end = Judge(grammar).longest_match(text)
        return shortest_text(rules_in(grammar)) if end is None else text[:end]
    schema = schema_in(body)
    start = len(text) - len(text.lstrip())
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        jsonschema.validate(value, schema)
    except (ValueError, jsonschema.ValidationError):
        return json.dumps(_simplest(schema, schema))
    return text[:end]


def _simplest(schema, root):
    if "$ref" in schema:
        return _simplest(resolve_reference(root, schema["$ref"]), root)
    if "anyOf" in schema:
        return _simplest(schema["anyOf"][0], root)
    if "enum" in schema or "const" in schema:
        return schema["enum"][0] if "enum" in schema else schema["const"]
    if "patternProperties" in schema:
        members = [*schema["patternProperties"].items()][: schema["minProperties"]]
        return {pattern.strip("^$"): _simplest(member, root) for pattern, member in members}
    if schema.get("type", "object") == "object":
        return {key: _simplest(schema["properties"][key], root) for key in schema.get("required", ())}
    return _SIMPLEST[schema["type"]]
