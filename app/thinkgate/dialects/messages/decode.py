"""Decodes a Messages body to a `Request`.

A message's content is a list of blocks, and does not match a turn: a user's message may hold several tool results, and
an assistant's holds its reasoning and its calls. Blocks can also show and hide tools, so the tools that the model is
shown are known only once the whole conversation has been decoded.
"""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ...core.deadline import check_time
from ...core.errors import ApiError, bad_request, unsupported
from ...core.json import Json
from ...core.request import Effort, MediaPart, Part, Request, ThinkingOptions, Tool, Turn
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, refused, validated
from ..fields import BodyFields, ThinkingSwitch, constraint_of
from ..tools import Offer, force_tool, function_tool, offer_tools
from ..turns import SIGNATURE, call_turn, merge_replies, text_of, text_parts, unpack
from ..values import Stops
from .encode import thread_refusal

# Claude Code's system prompt begins with this. It changes between requests, and so would spoil the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _as_blocks(content: Any) -> Any:
    """A string stands for one block of text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


Blocks = Annotated[Entries[Json], BeforeValidator(_as_blocks)]


class ToolFields(BaseModel):
    """An entry of `tools`."""

    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Entries[Json] = NO_ENTRIES
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False

    def as_function(self) -> Json:
        """Its definition as a function. That has no place for examples, so they end its description."""
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''} Examples of its arguments: {examples}".lstrip()
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


class ToolChoiceOptions(Options):
    """A body's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputOptions(Options):
    """The `output_config` of a body, or of a system message."""

    effort: Effort | None = None
    format: Json | None = None


class MessageFields(BaseModel):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Blocks = NO_ENTRIES
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputOptions | None = None
    tool_calls: Annotated[None, refused("give each call as a block of the type tool_use")] = None


class ToolUseBlock(BaseModel):
    """A past call."""

    id: str
    name: str
    input: Json = NO_MEMBERS


class ToolResultBlock(BaseModel):
    """A call's result."""

    tool_use_id: str
    content: Blocks = NO_ENTRIES
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"  # a call that is still running would be shown as done

    @property
    def has_failed(self) -> bool:
        return self.is_error or self.status == "failed"


class DocumentBlock(BaseModel):
    """A document or a search result. The first has its text in `source`, and the second an address."""

    title: str = ""
    context: str = ""
    source: Json | str
    content: Blocks = NO_ENTRIES


class MessagesBody(BodyFields):
    """The body of a request to create a message, or to count its tokens."""

    api = "messages"

    messages: Entries[MessageFields] = Field(min_length=1)
    system: Blocks = NO_ENTRIES
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    stop_sequences: Stops = NO_ENTRIES
    tools: Entries[Json] = NO_ENTRIES
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: Json | None = None  # the older place of `output_config.format`
    compaction: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, fields: Any) -> Any:
        """This comes before all other checks, since a thread's later requests leave out what the server is to keep."""
        if isinstance(fields, dict) and fields.get("thread") is not None:
            raise thread_refusal()
        return fields

    @property
    def shows_reasoning(self) -> bool:
        is_omitted = isinstance(self.thinking, ThinkingSwitch) and self.thinking.display == "omitted"
        return super().shows_reasoning and not is_omitted

    @property
    def warms_cache(self) -> bool:
        """Whether the client asks only to fill the prefix cache, and wants no output."""
        return self.max_tokens == 0


def decode(body: MessagesBody, size: int = 0) -> Request:
    """`size` is that of the body's JSON, in bytes."""
    catalog = ToolCatalog(body.tools)
    turns = BlockDecoder(catalog).turns(body.system, body.messages)
    if not turns:
        raise unsupported("messages", "none of them has any content")
    offer = catalog.offer(body.tool_choice)
    constraint = constraint_of(body.output_config.format or body.output_format, "output_config.format")
    max_tokens = body.n_predict or body.max_tokens
    if body.warms_cache:
        max_tokens = 1  # no engine takes 0
    return replace(
        body.as_request(turns, offer, constraint, size),
        unshown_tools=catalog.hidden,
        thinking=_thinking(body),
        max_tokens=max_tokens,
        stop=tuple(filter(None, body.stop_sequences)),
        continue_final=_is_prefill(turns[-1]),
        streamed_tools=catalog.eager,
    )


def _is_prefill(last: Turn) -> bool:
    """Whether the model is to continue the last turn. One with calls is finished."""
    return last.role == "assistant" and not last.calls and bool(text_of(last.content))


def _thinking(body: MessagesBody) -> ThinkingOptions:
    """Here an effort does not turn thinking on: Claude Code turns it off by leaving out all but the effort."""
    effort = body.output_config.effort
    for message in body.messages:
        if message.output_config and message.output_config.effort:
            effort = message.output_config.effort
    options = body.thinking_options(effort)
    has_only_effort = bool(effort) and options.enabled is None and options.budget is None
    return replace(options, prefers_off=has_only_effort)


class ToolCatalog:
    """Every tool that a request declares, and which of them are hidden at its conversation's end."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: dict[str, Tool] = {}
        self._hidden: set[str] = set()
        self._eager: set[str] = set()
        for at, tool in enumerate(tools):
            self.declare(tool, f"tools[{at}]")
        if len(self._tools) < len(tools):
            raise bad_request("Two tools have the same name.", "tools")

    @property
    def eager(self) -> frozenset[str]:
        """The tools that ask for their arguments in fragments."""
        return frozenset(self._eager)

    @property
    def hidden(self) -> tuple[Tool, ...]:
        return tuple(tool for name, tool in self._tools.items() if name in self._hidden)

    def declare(self, tool: Json, place: str) -> str:
        """Adds a tool, and gives its name."""
        kind = tool.get("type") or "custom"
        if kind != "custom":
            # Leaving it out would let a client pass the model's guess off as, say, the results of a search.
            raise unsupported(f"{place}.type", f"{str(kind)[:60]} is a tool that only Anthropic's own models have")
        fields = validated(ToolFields, tool, place)
        self._tools[fields.name] = function_tool(fields.as_function(), place)
        if fields.defer_loading:
            self._hidden.add(fields.name)
        if fields.eager_input_streaming:
            self._eager.add(fields.name)
        else:
            self._eager.discard(fields.name)  # a later definition replaces an earlier one
        return fields.name

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)

    def offer(self, choice: ToolChoiceOptions) -> Offer:
        shown = [tool for name, tool in self._tools.items() if name not in self._hidden or name == choice.name]
        parallel = not choice.disable_parallel_tool_use
        if choice.type == "tool":
            return force_tool(shown, choice.name)
        if choice.type == "any":
            return offer_tools(shown, "required", None, parallel=parallel)
        return offer_tools(shown, choice.type, None, parallel=parallel)


class BlockDecoder:
    """Decodes the blocks of one conversation. It tells the catalog of each tool that a block names."""

    def __init__(self, catalog: ToolCatalog) -> None:
        self._catalog = catalog

    def turns(self, system: list[Json], messages: list[MessageFields]) -> list[Turn]:
        pieces = self._system_turns(system, "system")
        last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
        for at, message in enumerate(messages):
            check_time()
            place = f"messages[{at}].content"
            if message.role == "user":
                pieces += self._user_turns(message.content, place)
            elif message.role == "assistant":
                pieces += self._assistant_pieces(message.content, place)
            else:
                turns = self._system_turns(
                    message.content, place
                )  # its changes to the tools hold even if it is cleared
                is_cleared = message.clear_at == "next_user_message" and at < last_user
                if not is_cleared:
                    pieces += turns
        return merge_replies(pieces)

    def _system_turns(self, blocks: list[Json], within: str) -> list[Turn]:
        """One turn, or none if the blocks have no text."""
        parts: list[Part] = []
        for block, place in _with_places(blocks, within):
            match block:
                case {"type": "text", "text": str(text)}:
                    parts += text_parts(_BILLING_LINE.sub("", text))
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._catalog.show(name)
                case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    name = self._catalog.declare(tool, f"{place}.tool.definition")
                    self._catalog.show(name)
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._catalog.hide(name)
                case _:
                    raise _unreadable(block, place)
        if not parts:
            return []
        return [Turn("system", tuple(parts))]

    def _user_turns(self, blocks: list[Json], within: str) -> list[Turn]:
        """A turn for each tool result, and then one for the rest.

        Results alone make no user turn, since templates drop the reasoning that comes before one.
        """
        results: list[Turn] = []
        parts: list[Part] = []
        for block, place in _with_places(blocks, within):
            if block.get("type") == "tool_result":
                results.append(self._result(validated(ToolResultBlock, block, place), place))
            else:
                parts += self._parts(block, place)
        if results and not parts:
            return results
        return [*results, Turn("user", tuple(parts))]

    def _result(self, result: ToolResultBlock, place: str) -> Turn:
        content = self._all_parts(result.content, f"{place}.content")
        if result.has_failed:
            content = text_parts("The tool failed.") + content
        return Turn("tool", content, call_id=result.tool_use_id)

    def _assistant_pieces(self, blocks: list[Json], within: str) -> list[Turn]:
        if not blocks:
            return [Turn("assistant")]
        return [self._assistant_piece(block, place) for block, place in _with_places(blocks, within)]

    def _assistant_piece(self, block: Json, place: str) -> Turn:
        match block:
            case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                return Turn("assistant", text_parts(text))
            case {"type": "thinking", "thinking": str(text)} if text:
                return Turn("assistant", reasoning=text)
            case {"type": "thinking" | "redacted_thinking"} | {"type": "compaction", "content": None}:
                return Turn("assistant", reasoning=unpack(SIGNATURE, block.get("signature")))
            case {"type": "tool_use"}:
                call = validated(ToolUseBlock, block, place)
                self._catalog.show(call.name)
                return call_turn(call.id, call.name, call.input)
        raise _unreadable(block, place)

    def _all_parts(self, blocks: list[Json], within: str) -> tuple[Part, ...]:
        parts: list[Part] = []
        for block, place in _with_places(blocks, within):
            parts += self._parts(block, place)
        return tuple(parts)

    def _parts(self, block: Json, place: str) -> tuple[Part, ...]:
        match block:
            case {"type": "text", "text": str(text)}:
                return text_parts(text)
            case {"type": "image", "source": {"type": "base64", "data": str(data), "media_type": str(media_type)}}:
                return (MediaPart("image", place, f"data:{media_type};base64,{data}"),)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return (MediaPart("image", place, url),)
            case {"type": "image", "source": {"type": "file"}}:
                return (MediaPart("image", place),)
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._catalog.show(name)
                return text_parts(name)
            case {"type": "document" | "search_result"}:
                return self._document(validated(DocumentBlock, block, place), place)
        raise _unreadable(block, place)

    def _document(self, document: DocumentBlock, place: str) -> tuple[Part, ...]:
        heading = (*text_parts(document.title), *text_parts(document.context))
        match document.source:
            case str(address):
                return (*heading, *text_parts(address), *self._all_parts(document.content, f"{place}.content"))
            case {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}:
                return (*heading, *text_parts(text))
            case {"type": "content", "content": list(blocks)} if all(isinstance(block, dict) for block in blocks):
                return (*heading, *self._all_parts(blocks, f"{place}.source.content"))
        return (*heading, MediaPart("file", place))


def _with_places(blocks: list[Json], within: str) -> Iterator[tuple[Json, str]]:
    """Each block, with its place in the body for errors."""
    for at, block in enumerate(blocks):
        yield block, f"{within}[{at}]"


def _unreadable(block: Json, place: str) -> ApiError:
    kind = str(block.get("type"))[:60]
    return bad_request(f"'{place}', a block of type {kind}, lacks a field or cannot be shown to a model there.", place)
