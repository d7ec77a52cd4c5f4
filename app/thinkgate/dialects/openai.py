"""What OpenAI's two APIs have in common: errors, and the fields that mean the same in both."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, field_validator

from ..core.completion import TokenLogprob
from ..core.deadline import check_time
from ..core.errors import ApiError, bad_request, unsupported
from ..core.json import Json
from ..core.request import MediaPart, Part, TextPart
from .base import Dialect
from .bodies import NO_ENTRIES, Entries
from .fields import ExtensionFields

Content = str | Entries[Json | str] | None

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")


class OpenAIDialect(Dialect):
    """The base of Chat Completions and Responses."""

    def error_body(self, error: ApiError) -> Json:
        return {"error": error_fields(error)}


class SharedFields(ExtensionFields):
    """The fields of a body that mean the same in both APIs."""

    tools: Entries[Json] = NO_ENTRIES
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    moderation: Any = None

    @field_validator("moderation")
    @classmethod
    def _refuse(cls, _: object) -> None:
        raise ValueError("the gateway has no moderation model, and so could block nothing")


def error_fields(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.token, "logprob": token.logprob, "bytes": [*token.utf8]}

    return [entry(token) | {"top_logprobs": [*map(entry, token.alternatives)]} for token in tokens]


def parts_of(content: Content, place: str) -> tuple[Part, ...]:
    if isinstance(content, list):
        return tuple(_part(part, f"{place}[{at}]") for at, part in enumerate(content))
    return (TextPart(content),) if content else ()


def _part(part: Any, place: str) -> Part:
    check_time()
    if isinstance(part, str):
        return TextPart(part)
    kind = str(part.get("type", "image_url" if "image_url" in part else "text"))
    if kind in _TEXT_PARTS:
        if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
            raise bad_request(f"'{place}' needs a '{_TEXT_PARTS[kind]}' string.", place)
        return TextPart(text)
    if medium := next((medium for medium in _MEDIA if medium in kind), None):
        match part:
            case {"image_url": {"url": str(url)} | str(url)} if medium == "image":
                return MediaPart(medium, place, url)
        return MediaPart(medium, place)
    raise unsupported(place, f"it is a part of type {kind[:40]}, and a model can be shown only text and images")
