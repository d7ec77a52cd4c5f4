"""The types of fields whose values clients write in several ways.

A value is taken if it asks for nothing, or has one plain meaning. Any other is left as it is, for pydantic to refuse.
"""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ..core.errors import ApiError
from ..core.json import Json
from ..core.request import Effort
from .bodies import Entries, read_json

_MOST_CONVERTED = 10_000  # entries of a list; those of a longer one would take more memory than they count for
_BANNED = -100  # OpenAI's bias for a token that must not appear


def _as_unset(number: Any) -> Any:
    """llama.cpp leaves a number open with -1."""
    if number == -1:
        return None
    return number


def _as_no_budget(budget: Any) -> Any:
    """Clients say with various negative numbers, or with "auto", that the model is to decide."""
    if budget == "auto" or (isinstance(budget, int) and budget < 0):
        return None
    return budget


def _as_no_limit(number: Any) -> Any:
    """llama.cpp's `n_predict` also takes -2, for "until the context is full"."""
    if number == -2:
        return None
    return number


def _as_undecided(switch: Any) -> Any:
    if switch in ("auto", ""):
        return None
    return switch


def _as_absent(value: Any) -> Any:
    """Some clients send each of their fields, with an empty value for those that are not in use."""
    if value is False or value in ("", []):
        return None
    return value


def _as_texts(choices: Any) -> Any:
    """A number among the choices is written as the model has to write it."""
    if not isinstance(choices, list) or len(choices) > _MOST_CONVERTED:
        return choices
    return [str(choice) if type(choice) in (int, float) else choice for choice in choices]


def _as_documents(documents: Any) -> Any:
    """A document may be only its text."""
    if not isinstance(documents, list) or len(documents) > _MOST_CONVERTED:
        return documents
    return [{"text": document} if isinstance(document, str) else document for document in documents]


def _as_switch(thinking: Any) -> Any:
    """`thinking` may be one word in place of its object, or only the budget."""
    if thinking in ("enabled", "disabled", "adaptive"):
        return {"type": thinking}
    if thinking in ("auto", ""):
        return {}
    if type(thinking) is int and thinking not in (0, 1):
        return {"budget_tokens": thinking}
    return thinking


def _as_options(options: Any) -> Any:
    """A bare switch in place of an object of settings sets none of them."""
    if isinstance(options, bool) or options == "":
        return {}
    return options


def _as_list(stop: Any) -> Any:
    """One stop string may stand alone."""
    if isinstance(stop, str):
        return [stop]
    return stop


def _as_object(schema: Any) -> Any:
    """A schema may be given as JSON text. `true` is the schema that any value fits."""
    if schema is True:
        return {}
    if not isinstance(schema, str):
        return schema
    try:
        return read_json(schema.encode())
    except ApiError:
        raise ValueError("expected a schema, as an object or as the JSON text of one") from None


def _as_biases(biases: Any) -> Any:
    """llama.cpp also takes a list of pairs, and `false` as a ban."""
    if isinstance(biases, dict):
        biases = biases.items()
    elif not isinstance(biases, list):
        return biases
    elif not all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        raise ValueError("expected an object, or a list of [token, bias] pairs")
    by_token = {}
    for token, bias in biases:
        if bias is None:
            continue
        if bias is False:
            bias = _BANNED
        try:  # this stops at the first bad one, where pydantic would make an error for each
            by_token[str(token)] = float(bias)
        except (TypeError, ValueError, OverflowError):
            raise ValueError("each bias must be a number") from None
    return by_token


TokenLimit = Annotated[Annotated[int, Field(gt=0, lt=2**31)] | None, BeforeValidator(_as_unset)]
Budget = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_as_no_budget)]
Switch = Annotated[bool | None, BeforeValidator(_as_undecided)]
Seed = Annotated[Annotated[int, Field(ge=-(2**63), lt=2**63)] | None, BeforeValidator(_as_unset)]
Stops = Annotated[Entries[Annotated[str, Field(max_length=1024)]], BeforeValidator(_as_list), Field(max_length=64)]
Schema = Annotated[Annotated[Json, BeforeValidator(_as_object)] | None, BeforeValidator(_as_absent)]
Choices = Annotated[Entries[str] | None, BeforeValidator(_as_texts), BeforeValidator(_as_absent)]
Pattern = Annotated[str | None, BeforeValidator(_as_absent)]  # a grammar, or a regular expression
LogitBias = Annotated[dict[str, float] | None, BeforeValidator(_as_biases), AfterValidator(lambda bias: bias or None)]
PredictLimit = Annotated[TokenLimit, BeforeValidator(_as_no_limit)]
Documents = Annotated[Entries[Json] | None, BeforeValidator(_as_documents)]
SwitchOrEffort = Annotated[bool | Effort | None, BeforeValidator(_as_undecided)]

# The annotations of a field whose type is an object of settings
MAY_BE_A_SWITCH = BeforeValidator(_as_options)
MAY_BE_A_THINKING_WORD = BeforeValidator(_as_switch)
