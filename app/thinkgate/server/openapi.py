"""The OpenAPI document of the gateway's own routes."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from ..core.json import Json
from ..dialects.base import Route
from .relay import RELAYED

_SCHEMAS = "#/components/schemas/{model}"
_RELAYED_BODY = {"type": "object", "properties": {"model": {"type": "string"}}}
_RESPONSES = {
    "200": {"description": "A JSON document, or server-sent events if the request has `stream`"},
    "default": {"description": "An error, in the shape of the route's API"},
}


def openapi_document(routes: Sequence[Route], status: APIRouter) -> Json:
    document = get_openapi(title="thinkgate", version=version("thinkgate"), routes=status.routes)
    bodies = dict.fromkeys(route.body for route in routes if route.body)
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_SCHEMAS)
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    for route in routes:
        schema = {"$ref": _SCHEMAS.format(model=route.body.__name__)} if route.body else None
        operation = _operation(route.path, route.summary, schema)
        document["paths"].setdefault(route.path, {})[route.method.lower()] = operation
    for path in RELAYED:
        document["paths"][path] = {"post": _operation(path, "Relayed to the model's engine", _RELAYED_BODY)}
    return document


def _operation(path: str, summary: str, body: Json | None) -> Json:
    names = re.findall(r"{(\w+)}", path)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    operation: Json = {"summary": summary, "parameters": parameters, "responses": _RESPONSES}
    if body:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return operation
