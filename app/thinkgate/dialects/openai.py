"""What OpenAI's two APIs have in common: some fields of a body, a message's content, log probabilities and errors."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Raw
from msgspec.json import encode
from pydantic import Field, field_validator

from ..core.completion import TokenLogprob
from ..core.deadline import check_time
from ..core.errors import ApiError, bad_request, unsupported
from ..core.json import Json
from ..core.request import MediaPart, Part, TextPart
from .bodies import NO_ENTRIES, Entries
from .fields import BodyFields

Content = str | Entries[Json | str] | None

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type
_MEDIA = ("image", "audio", "video", "file")


class OpenAIFields(BodyFields):
    """The fields of a body that mean the same in both APIs."""

    tools: Entries[Json] = NO_ENTRIES
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    moderation: Any = None

    @field_validator("moderation")
    @classmethod
    def _refuse(cls, moderation: object) -> None:
        if moderation:
            raise ValueError("the gateway has no moderation model, and so could block nothing")

    def logprob_alternatives(self, *, are_asked_for: bool) -> int | None:
        """How many alternatives to give for each token, or None for no log probabilities at all."""
        if self.top_logprobs:
            return self.top_logprobs
        if are_asked_for:
            return 0
        return None


def parts_of(content: Content, place: str) -> tuple[Part, ...]:
    """A message's content, which is a string or a list of parts."""
    if isinstance(content, list):
        return tuple(_part(part, f"{place}[{at}]") for at, part in enumerate(content))
    if content:
        return (TextPart(content),)
    return ()


def _part(part: Json | str, place: str) -> Part:
    check_time()
    if isinstance(part, str):
        return TextPart(part)
    kind = _type_of(part)
    if kind in _TEXT_KEYS:
        key = _TEXT_KEYS[kind]
        text = part.get(key)
        if not isinstance(text, str):
            raise bad_request(f"'{place}' needs a '{key}' string.", place)
        return TextPart(text)
    for medium in _MEDIA:
        if medium in kind:  # as in image_url and input_image
            return _media_part(part, medium, place)
    raise unsupported(place, f"it is a part of type {kind[:40]}, and a model can be shown only text and images")


def _type_of(part: Json) -> str:
    """A part's type, which some clients leave out."""
    if "type" in part:
        return str(part["type"])
    if "image_url" in part:
        return "image_url"
    return "text"


def _media_part(part: Json, medium: str, place: str) -> MediaPart:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} if medium == "image":
            return MediaPart(medium, place, url)
    return MediaPart(medium, place)


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Raw]:
    """Each token's entry, already as JSON. As objects, a long reply's entries would take six times the memory."""
    entries = []
    for token in tokens:
        alternatives = [_logprob_entry(alternative) for alternative in token.alternatives]
        entries.append(Raw(encode(_logprob_entry(token) | {"top_logprobs": alternatives})))
    return entries


def _logprob_entry(token: TokenLogprob) -> Json:
    return {"token": token.token, "logprob": token.logprob, "bytes": [*token.utf8]}


def error_document(error: ApiError) -> Json:
    """An error in OpenAI's shape, which is also that of the gateway's own routes."""
    if error.status >= 500:
        kind = "server_error"
    else:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
