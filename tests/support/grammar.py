"""What an engine's grammar does with a schema: which ones it refuses, and what it lets a scripted model write."""

import json
import re

import jsonschema

_UNCOMPILABLE = re.compile(
    r'"(uniqueItems|multipleOf|contains|propertyNames|patternProperties)": |\(\?[!=]|"format": "path"'
)
_SIMPLEST = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "null": None}


def schema_in(body):
    """The schema in a request, however its engine spells it."""
    wanted = body.get("response_format", {})
    schema = body.get("json_schema") or wanted.get("schema") or wanted.get("json_schema", {}).get("schema")
    return json.loads(schema) if isinstance(schema, str) else schema


def compiles(schema):
    return not _UNCOMPILABLE.search(json.dumps(schema))


def constrained(text, schema):
    """The JSON value that the text begins with, if it fits. Otherwise the grammar has its way."""
    start = len(text) - len(text.lstrip())
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        jsonschema.validate(value, schema)
    except (ValueError, jsonschema.ValidationError):
        return json.dumps(_simplest(schema))
    return text[:end]


def _simplest(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type", "object") == "object":
        return {key: _simplest(schema["properties"][key]) for key in schema.get("required", ())}
    return _SIMPLEST[schema["type"]]
