"""What OpenAI's two APIs have in common: errors, keys, and the fields that mean the same in both."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from ..core.completion import TokenLogprob
from ..core.errors import ApiError, bad_request, unsupported
from ..core.json import Json
from ..core.request import MediaPart, Part, TextPart, Tool, ToolChoice
from .base import Dialect
from .bodies import validated
from .extensions import ExtensionFields

Content = str | list[Json | str] | None

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")


class OpenAIDialect(Dialect):
    """The base of Chat Completions and Responses."""

    key_hint = "'Authorization: Bearer KEY'"

    def error_body(self, error: ApiError) -> Json:
        return {"error": error_fields(error)}

    def api_key(self, headers: Mapping[bytes, bytes]) -> bytes:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        return key.strip() if scheme.lower() == b"bearer" else b""


class FunctionDefinition(BaseModel):
    """A function in a body's `tools`."""

    name: str = Field(pattern=r'^[^\s<>"]{1,256}$')
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class SharedFields(ExtensionFields):
    """The fields of a body that mean the same in both APIs."""

    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(default=None, ge=0, le=20)


def error_fields(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.token, "logprob": token.logprob, "bytes": [*token.utf8]}

    return [entry(token) | {"top_logprobs": [*map(entry, token.alternatives)]} for token in tokens]


def function_tool(fields: object, place: str) -> Tool:
    validated(FunctionDefinition, fields, place)
    assert isinstance(fields, dict)
    known = FunctionDefinition.model_fields
    return Tool({key: value for key, value in fields.items() if key in known and value is not None})


def offer_tools(
    tools: list[Tool], mode: object, names: Iterable[object] | None, *, parallel: bool
) -> tuple[tuple[Tool, ...], ToolChoice]:
    """The tools to show the model, and the choice among them. `names` are those that `allowed_tools` lists."""
    if mode not in ("none", "auto", "required"):
        raise bad_request("The mode of 'tool_choice' must be none, auto or required.", "tool_choice")
    allowed = _offered(tools, [tool.name for tool in tools] if names is None else names)
    if mode == "required" and not allowed:
        raise bad_request("'tool_choice' requires a call, but there are no tools.", "tool_choice")
    shown = () if mode == "none" else tuple(tool for tool in tools if tool.name in allowed)
    return shown, ToolChoice(mode == "required", None if names is None and mode != "required" else allowed, parallel)


def force_tool(tools: list[Tool], name: object) -> tuple[tuple[Tool, ...], ToolChoice]:
    """As `offer_tools`, for a named function. The gateway writes its name, so all tools can stay in the prompt."""
    return tuple(tools), ToolChoice(required=True, allowed=_offered(tools, [name]), parallel=False)


def _offered(tools: list[Tool], names: Iterable[object]) -> frozenset[str]:
    offered, found = {tool.name for tool in tools}, set()
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise bad_request(f"'tool_choice' names {str(name)[:200]!r}, which is not among 'tools'.", "tool_choice")
        found.add(name)
    return frozenset(found)


def parts_of(content: Content, place: str) -> tuple[Part, ...]:
    if isinstance(content, list):
        return tuple(_part(part, f"{place}[{at}]") for at, part in enumerate(content))
    return (TextPart(content),) if content else ()


def _part(part: Any, place: str) -> Part:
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


def text_of(parts: Iterable[Part]) -> str:
    """The text of parts in a place where media has no meaning, such as an assistant's message."""
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            raise unsupported(part.param, f"it holds {part.medium} data, and only text can stand there")
        texts += [part.text] if isinstance(part, TextPart) else []
    return "\n".join(texts)
