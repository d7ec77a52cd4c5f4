"""Decodes a Responses body to a `Request`.

A body is only the end of its conversation: it may continue a stored response, and refer to stored items. The items of
the whole conversation become the turns, and some of them also change the request's tools and settings.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace
from pydantic import BaseModel

from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Effort, Request, Turn
from ..base import StoredItems, StoredReferences
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, validated
from ..fields import ReasoningOptions, constraint_of
from ..openai import OpenAIFields
from ..tools import Offer, force_tool, offer_tools
from ..turns import text_parts
from ..values import Stops, TokenLimit
from .items import COMPACTION_TRIGGER, TOOL_LISTS, is_reference, kind_of, to_turns
from .tools import Toolbox


class TextOptions(Options):
    """A body's `text`."""

    format: Json | None = None
    verbosity: Any = None


class CacheOptions(Options):
    """A body's `prompt_cache_options`."""

    prewarm: bool | None = None


class ConfigurationUpdate(BaseModel):
    """An input item that changes the request's settings."""

    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    tools: Json = NO_MEMBERS


class ResponsesBody(OpenAIFields):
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
    prompt_cache_options: CacheOptions | str = CacheOptions()
    prompt_cache_retention: Any = None
    max_tool_calls: int | None = None  # it limits only hosted tools
    user: str | None = None
    safety_identifier: str | None = None
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    @property
    def input_items(self) -> list[Json]:
        """The body's own input. A string stands for one message of the user's."""
        if isinstance(self.input, str):
            return [{"type": "message", "role": "user", "content": self.input}]
        return self.input

    @property
    def asks_for_compaction(self) -> bool:
        items = self.input_items
        return bool(items) and kind_of(items[-1]) == COMPACTION_TRIGGER

    @property
    def warms_cache(self) -> bool:
        """Whether the client asks only to fill the prefix cache, and wants no output."""
        return isinstance(self.prompt_cache_options, CacheOptions) and bool(self.prompt_cache_options.prewarm)

    def refuse_unsupported(self) -> None:
        if self.background:
            raise unsupported("background", "use 'stream' for a long reply")
        if self.conversation is not None:
            raise unsupported("conversation", "use 'previous_response_id'")
        if self.prompt is not None:
            raise unsupported("prompt", "the gateway keeps no prompt templates; use 'instructions'")
        for at, item in enumerate(self.input_items[:-1]):
            if item.get("type") == COMPACTION_TRIGGER:
                raise bad_request(f"'input[{at}]' asks for compaction, and so must be the last item.", f"input[{at}]")

    def references(self) -> StoredReferences:
        items = self.input_items
        item_ids = [str(item["id"]) for item in items if is_reference(item)]
        return StoredReferences(self.previous_response_id, item_ids, len(items))

    def all_items(self, stored: StoredItems) -> list[Json]:
        """The whole conversation: the stored one, then the input with the stored item in place of each reference."""
        items = [*stored.earlier]
        if not stored.referenced:
            return items + self.input_items
        referenced = iter(stored.referenced)
        for item in self.input_items:
            if is_reference(item):
                items.append(next(referenced))
            else:
                items.append(item)
        return items


class DecodedBody(NamedTuple):
    """What a body and its conversation decode to."""

    request: Request
    toolbox: Toolbox  # the way back from the name that the model knows a tool by
    skipped: list[str]  # the kinds of hosted tool, and of their items, that the model is not shown


def decode(body: ResponsesBody, items: list[Json], size: int = 0) -> DecodedBody:
    """`items` is the whole conversation, and `size` is that of all their JSON, in bytes."""
    first_new = len(items) - len(body.input_items)
    kinds = [*map(kind_of, items)]

    toolbox = Toolbox(is_for_codex="client_metadata" in (body.model_extra or {}))
    toolbox.add(body.tools, "tools")
    effort: Effort | None = None
    answer_format = body.text.format
    for at, (item, kind) in enumerate(zip(items, kinds, strict=True), -first_new):
        if kind in TOOL_LISTS:
            toolbox.add(item.get("tools"), f"input[{at}].tools")
        elif kind == "configuration_update":
            update = validated(ConfigurationUpdate, item, f"input[{at}]")
            effort = update.reasoning.effort or effort
            answer_format = update.text.format or answer_format
            toolbox.update(update.tools, f"input[{at}].tools")

    turns, skipped = to_turns(items, kinds, first_new)
    if toolbox.has_skipped_search:
        skipped.add("web_search")
    if body.instructions:
        turns.insert(0, Turn("system", text_parts(body.instructions)))
    if not turns:
        raise bad_request("'input' must hold at least one message.", "input")

    offer = _offer(body, toolbox).for_conversation(turns)
    namespaces = toolbox.describe_namespaces(offer.tools)
    if namespaces:
        after_system = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
        turns.insert(after_system, Turn("system", text_parts(namespaces)))

    max_tokens = body.n_predict or body.max_output_tokens
    if body.warms_cache:
        max_tokens = 1  # no engine takes 0
    request = replace(
        body.as_request(turns, offer, constraint_of(answer_format, "text.format"), size),
        unshown_tools=toolbox.unshown,
        thinking=body.thinking_options(effort),
        max_tokens=max_tokens,
        stop=tuple(filter(None, body.stop)),
        logprobs=body.logprob_alternatives(are_asked_for="message.output_text.logprobs" in body.include),
    )
    return DecodedBody(request, toolbox, sorted(skipped))


def _offer(body: ResponsesBody, toolbox: Toolbox) -> Offer:
    parallel = body.parallel_tool_calls
    match body.tool_choice:
        case str(mode):
            return offer_tools(toolbox.functions, mode, None, parallel=parallel)
        case {"type": "allowed_tools", "tools": list(allowed)} as choice:
            names: dict[str, None] = {}  # a set that keeps the client's order
            for entry in allowed:
                names |= dict.fromkeys(toolbox.chosen(entry))
            return offer_tools(toolbox.functions, choice.get("mode", "auto"), names, parallel=parallel)
        case {"type": kind} if kind != "namespace":
            chosen = toolbox.chosen(body.tool_choice)
            if chosen:
                return force_tool(toolbox.functions, chosen[0])
    raise unsupported("tool_choice", "only a tool that the client runs can be chosen")
