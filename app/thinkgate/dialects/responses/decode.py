"""A Responses body, as the one request."""

from typing import Any

from pydantic import BaseModel

from ...core.errors import bad_request, unsupported
from ...core.request import Json, Request, Turn
from ..openai import SharedFields, TokenLimit, answer_schema, tool_fields
from .items import kind_of, to_turns
from .tools import Toolbox


class TextOptions(BaseModel):
    format: Json | None = None


class ResponsesBody(SharedFields):
    input: str | list[Json] = []
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = TextOptions()
    include: list[str] = []
    store: bool = True
    previous_response_id: str | None = None
    metadata: Json = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    def check(self) -> None:
        if self.background:
            raise unsupported("background", "use 'stream' for a long reply")
        if self.conversation is not None:
            raise unsupported("conversation", "use 'previous_response_id'")
        if self.prompt is not None:
            raise unsupported("prompt", "the gateway keeps no prompt templates; use 'instructions'")

    def items(self) -> list[Json]:
        return (
            [{"type": "message", "role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )


def decode(body: ResponsesBody, items: list[Json]) -> tuple[Request, Toolbox]:
    """`items` is the whole conversation: what was stored, then the body's input with its references resolved."""
    toolbox = Toolbox()
    toolbox.add(body.tools, "tools")
    first_new = len(items) - len(body.items())
    for at, item in enumerate(items):
        if kind_of(item) == "additional_tools":
            toolbox.add(item.get("tools"), f"input[{at - first_new}].tools")
    turns = ([Turn("system", body.instructions)] if body.instructions else []) + to_turns(items, first_new)
    if not turns:
        raise bad_request("'input' must hold at least one message.", "input")
    wanted = body.text.format or {"type": "text"}
    request = Request(
        turns=turns,
        max_tokens=body.max_output_tokens,
        logprobs=body.top_logprobs or (0 if "message.output_text.logprobs" in body.include else None),
        answer_schema=answer_schema(wanted.get("type"), wanted.get("schema"), "text.format"),
        schema_param="text.format",
        **body.request_fields(),
        **_tool_fields(body, toolbox),
    )
    return request, toolbox


def _tool_fields(body: ResponsesBody, toolbox: Toolbox) -> Json:
    match body.tool_choice:
        case str(mode):
            return tool_fields(toolbox.functions, mode, None)
        case {"type": "function" | "custom"}:
            return tool_fields(toolbox.functions, "required", toolbox.chosen(body.tool_choice), named=True)
        case {"type": "allowed_tools", "tools": list(allowed)} as choice:
            names = [name for entry in allowed for name in toolbox.chosen(entry)]
            return tool_fields(toolbox.functions, choice.get("mode", "auto"), names)
    raise unsupported("tool_choice", "only a function or a custom tool can be chosen")
