"""Reads a request body into a schema. Whatever is wrong with it becomes a 400 that names the place."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..core.deadline import check_time
from ..core.errors import ApiError, bad_request
from ..core.json import MAX_NESTING, Json, check_size, count_values

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")
Entries = Annotated[list[T], Field(fail_fast=True)]  # an error for each bad entry could take hundreds of megabytes
# pydantic would make a deep copy of a default of [] or {}, for every body.
NO_ENTRIES: Any = Field(default_factory=list)
NO_MEMBERS: Any = Field(default_factory=dict)

_ESCAPES = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]|(?P<lone>u[dD][89a-fA-F][\da-fA-F]{2})|\\)")


class Options(BaseModel):
    """An object of settings in a body. It is frozen, so that pydantic shares a default one and does not copy it."""

    model_config = ConfigDict(frozen=True)


def refused(advice: str) -> BeforeValidator:
    """The annotation of a field that only another API has, and whose content would be lost. An empty one is allowed."""

    def refuse(value: object) -> None:
        if value:
            raise ValueError(f"it belongs to another API; {advice}")

    return BeforeValidator(refuse)


def read_json(data: bytes) -> Json:
    return read_counted(data)[0]


def read_counted(data: bytes) -> tuple[Json, int]:
    """A JSON object, and how many values it holds."""
    check_size(data, "A body")
    try:
        document = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(
            400, f"The body is not valid UTF-8 JSON: {_lone_surrogate(data) or error}.", code="invalid_json"
        ) from None
    if not isinstance(document, dict):
        raise bad_request("The body must be a JSON object.")
    if (values := count_values(document)) is None:
        raise _too_deep()
    return document, values


def _too_deep() -> ApiError:
    return bad_request(f"The body is nested more than {MAX_NESTING} levels deep.")


def _lone_surrogate(data: bytes) -> str:
    """JavaScript writes one where it cuts a string inside an emoji, and the decoder's own error does not say so."""
    for escape in _ESCAPES.finditer(data):
        check_time()
        if escape["lone"]:
            return f"{escape[0].decode()} at byte {escape.start()} is half of a surrogate pair, so a character was cut"
    return ""


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def validated(schema: type[Schema], fields: object, place: str = "") -> Schema:
    """A null field is the same as an absent one."""
    check_time()
    if isinstance(fields, dict) and None in fields.values():
        fields = without_nulls(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as invalid:
        problem = max(
            invalid.errors(include_url=False, include_context=False, include_input=False),
            key=lambda problem: len(problem["loc"]),
        )
        steps = [step for step in problem["loc"] if isinstance(step, int) or _is_field(step)]
        param = (place + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)).lstrip(".")
        raise bad_request(f"Invalid '{param}': {problem['msg'].removeprefix('Value error, ')}.", param) from None


def _is_field(step: str) -> bool:
    """pydantic also puts the branches of a union in a location."""
    return step.isidentifier() and step not in ("str", "int", "bool", "float")
