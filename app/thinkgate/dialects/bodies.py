"""Reads a request's body, first as JSON and then into a pydantic schema.

Whatever is wrong with a body becomes a 400 that names the place, such as `messages[2].content`.
A null field means the same as an absent one.
"""

import codecs
import re
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ..core.deadline import check_time
from ..core.errors import ApiError, bad_request
from ..core.json import MAX_NESTING, Json, check_size, count_values

Schema = TypeVar("Schema", bound=BaseModel)
T = TypeVar("T")

# A list whose validation stops at the first bad entry. An error for each could take hundreds of megabytes.
Entries = Annotated[list[T], Field(fail_fast=True)]

# The defaults of a list and of an object. pydantic would make a deep copy of a plain [] or {}, for every body.
NO_ENTRIES: Any = Field(default_factory=list)
NO_MEMBERS: Any = Field(default_factory=dict)

# The escapes that matter when looking for half of a surrogate pair: a whole pair, a half, and an escaped backslash.
_ESCAPES = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]|(?P<lone>u[dD][89a-fA-F][\da-fA-F]{2})|\\)")

# Among the fields in an error's location, pydantic names the branches of unions: by a class, or by one of these types.
_FIELD_NAME = re.compile(r"[a-z_]\w*")
_BRANCHES_OF_UNIONS = ("str", "int", "bool", "float")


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
    """The JSON object in a body."""
    document, _ = read_counted(data)
    return document


def read_counted(data: bytes) -> tuple[Json, int]:
    """The JSON object in a body, and how many values it holds. That count is a measure of the memory that it takes."""
    data = data.removeprefix(codecs.BOM_UTF8)  # .NET and PowerShell write one
    check_size(data, "A body")
    try:
        document = msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        cause = _lone_surrogate(data) or error
        raise ApiError(400, f"The body is not valid UTF-8 JSON: {cause}.", code="invalid_json") from None
    if not isinstance(document, dict):
        raise bad_request("The body must be a JSON object.")
    values = count_values(document)
    if values is None:
        raise _too_deep()
    return document, values


def validated(schema: type[Schema], fields: object, place: str = "") -> Schema:
    """The fields as an instance of the schema. `place` is where they stand in the body, if not at its top."""
    check_time()
    if isinstance(fields, dict) and None in fields.values():
        fields = without_nulls(fields)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _invalid(error, place) from None


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _invalid(error: ValidationError, place: str) -> ApiError:
    """The 400 for the deepest of the problems. In a union, that is the problem of the branch that fitted best."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    deepest = max(problems, key=lambda problem: len(problem["loc"]))
    for step in deepest["loc"]:
        if isinstance(step, int):
            place += f"[{step}]"
        elif _FIELD_NAME.fullmatch(step) and step not in _BRANCHES_OF_UNIONS:
            place += f".{step}"
    param = place.lstrip(".")
    reason = deepest["msg"].removeprefix("Value error, ")
    if deepest["type"] == "model_type":  # Its message names a class of the gateway's.
        reason = "Input should be an object"
    return bad_request(f"Invalid '{param}': {reason}.", param)


def _too_deep() -> ApiError:
    return bad_request(f"The body is nested more than {MAX_NESTING} levels deep.")


def _lone_surrogate(data: bytes) -> str:
    """Says where the body has half of a surrogate pair, or gives "" if it has none.

    JavaScript writes one where it cuts a string inside an emoji, and the decoder's own error does not say so.
    """
    for escape in _ESCAPES.finditer(data):
        check_time()
        if escape["lone"]:
            return f"{escape[0].decode()} at byte {escape.start()} is half of a surrogate pair, so a character was cut"
    return ""
