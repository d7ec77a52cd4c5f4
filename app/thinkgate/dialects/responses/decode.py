"""A Responses body, as the one request."""

import logging
from typing import Any

from msgspec.structs import replace
from pydantic import BaseModel

from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Request, TextPart, Tool, ToolChoice, Turn
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, validated
from ..constraints import format_binding
from ..extensions import ReasoningOptions, Stops, TokenLimit
from ..openai import SharedFields
from ..tools import force_tool, offer_tools
from .items import TOOL_LISTS, kind_of, to_turns
from .tools import Toolbox

log = logging.getLogger("thinkgate")


class TextOptions(Options):
    """A body's `text`."""

    format: Json | None = None
    verbosity: Any = None


class CacheOptions(Options):
    """A body's `prompt_cache_options`."""

    prewarm: bool | None = None  # asks only to fill the prefix cache


class ConfigurationUpdate(BaseModel):
    """An input item that changes the request's settings."""

    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    tools: Json = NO_MEMBERS


class ResponsesBody(SharedFields):
    """The body of a Responses request."""

    api = "responses"

    input: str | Entries[Json] = NO_ENTRIES
    instructions: str | None = None
    max_output_tokens: TokenLimit = None
    stop: Stops = NO_ENTRIES  # OpenAI's has none, but the engines' own routes do
    text: TextOptions = TextOptions()
    include: Entries[str] = NO_ENTRIES
    store: bool = True
    previous_response_id: str | None = None
    metadata: Json = NO_MEMBERS
    prompt_cache_key: str | None = None
    prompt_cache_options: CacheOptions = CacheOptions()
    prompt_cache_retention: Any = None
    max_tool_calls: Any = None  # it limits only hosted tools
    user: Any = None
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


def decode(body: ResponsesBody, items: list[Json], size: int = 0) -> tuple[Request, Toolbox]:
    """The request, and the tools under the names that the model knows them by.

    `items` is the whole conversation: what was stored, then the body's input with its references resolved. `size` is
    that of all their JSON, in bytes.
    """
    toolbox = Toolbox(is_for_codex="client_metadata" in (body.model_extra or {}))
    toolbox.add(body.tools, "tools")
    first_new = len(items) - len(body.items())
    effort, answer_format = None, body.text.format
    kinds = [*map(kind_of, items)]
    for at, (item, kind) in enumerate(zip(items, kinds, strict=True)):
        if kind in TOOL_LISTS:
            toolbox.add(item.get("tools"), f"input[{at - first_new}].tools")
        elif kind == "configuration_update":
            update = validated(ConfigurationUpdate, item, place := f"input[{at - first_new}]")
            effort, answer_format = update.reasoning.effort or effort, update.text.format or answer_format
            toolbox.update(update.tools, f"{place}.tools")
    turns, skipped = to_turns(items, kinds, first_new)
    if toolbox.has_skipped_search:
        skipped.add("web_search")
    if skipped:
        log.info("skipped hosted tools, or their items, as the gateway runs no tools itself: %r", sorted(skipped)[:10])
    if body.instructions:
        turns.insert(0, Turn("system", (TextPart(body.instructions),)))
    if not turns:
        raise bad_request("'input' must hold at least one message.", "input")
    tools, tool_choice = _tools(body, toolbox)
    if note := toolbox.describe_namespaces(tools):
        after_system = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
        turns.insert(after_system, Turn("system", (TextPart(note),)))
    request = replace(
        body.as_request(turns, (tools, tool_choice), format_binding(answer_format, "text.format"), size),
        unshown_tools=toolbox.unshown,
        thinking=body.thinking_options(effort),
        max_tokens=1 if body.prompt_cache_options.prewarm else body.n_predict or body.max_output_tokens,
        stop=tuple(filter(None, body.stop)),
        logprobs=body.top_logprobs or (0 if "message.output_text.logprobs" in body.include else None),
    )
    return request, toolbox


def _tools(body: ResponsesBody, toolbox: Toolbox) -> tuple[tuple[Tool, ...], ToolChoice]:
    match body.tool_choice:
        case str(mode):
            return offer_tools(toolbox.functions, mode, None, parallel=body.parallel_tool_calls)
        case {"type": kind} if kind != "namespace" and (chosen := toolbox.chosen(body.tool_choice)):
            return force_tool(toolbox.functions, chosen[0])
        case {"type": "allowed_tools", "tools": list(allowed)} as choice:
            names = [*dict.fromkeys(name for entry in allowed for name in toolbox.chosen(entry))]
            return offer_tools(toolbox.functions, choice.get("mode", "auto"), names, parallel=body.parallel_tool_calls)
    raise unsupported("tool_choice", "only a tool that the client runs can be chosen")
