"""Reads a request body into a schema. Whatever is wrong with it becomes a 400 that names the place."""

from typing import TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError

from ..core.errors import ApiError, bad_request
from ..core.json import MAX_NESTING, Json, is_too_deep

Schema = TypeVar("Schema", bound=BaseModel)


class Options(BaseModel):
    """An object of settings in a body. It is frozen, so that pydantic shares a default one and does not copy it."""

    model_config = ConfigDict(frozen=True)


def read_json(data: bytes) -> Json:
    too_deep = bad_request(f"The body is nested more than {MAX_NESTING} levels deep.")
    try:
        document = msgspec.json.decode(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid UTF-8 JSON: {error}.", code="invalid_json") from None
    if not isinstance(document, dict):
        raise bad_request("The body must be a JSON object.")
    if is_too_deep(document):
        raise too_deep
    return document


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def validated(schema: type[Schema], fields: object, place: str = "") -> Schema:
    """A null field is the same as an absent one."""
    if isinstance(fields, dict):
        fields = without_nulls(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        problem = max(invalid.errors(), key=lambda problem: len(problem["loc"]))
        steps = [step for step in problem["loc"] if isinstance(step, int) or _is_field(step)]
        param = (place + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)).lstrip(".")
        raise bad_request(f"Invalid '{param}': {problem['msg'].removeprefix('Value error, ')}.", param) from None


def _is_field(step: str) -> bool:
    """pydantic also puts the branches of a union in a location."""
    return step.isidentifier() and step not in ("str", "int", "bool", "float")
