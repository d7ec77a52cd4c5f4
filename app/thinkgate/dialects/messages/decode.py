"""A Messages body, as the one request."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ...core.deadline import check_time
from ...core.errors import ApiError, bad_request, unsupported
from ...core.json import Json
from ...core.request import Effort, MediaPart, Part, Request, TextPart, ThinkingOptions, Tool, ToolChoice, Turn
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, refused, validated
from ..fields import ExtensionFields, Stops, ThinkingSwitch, format_binding
from ..tools import force_tool, function_tool, offer_tools
from ..turns import SIGNATURE, call_turn, merge_replies, text_of, unpack
from .encode import thread_refusal

# A Messages request's tools, some of which the model is not shown until the conversation has named them.


class ToolFields(BaseModel):
    """An entry of `tools`."""

    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Entries[Json] = NO_ENTRIES
    strict: bool | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False


class ToolChoiceOptions(Options):
    """A body's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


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

    def declare(self, tool: Json, place: str) -> str:
        """Adds a tool, and gives its name."""
        if (kind := tool.get("type") or "custom") != "custom":
            # Leaving it out would let a client pass the model's guess off as, say, the results of a search.
            raise unsupported(f"{place}.type", f"{str(kind)[:60]} is a tool that only Anthropic's own models have")
        fields = validated(ToolFields, tool, place)
        description = fields.description
        if fields.input_examples:
            examples = json.dumps(fields.input_examples, ensure_ascii=False)
            description = f"{description or ''} Examples of its arguments: {examples}".lstrip()
        definition = {"name": fields.name, "description": description, "parameters": fields.input_schema}
        self._tools[fields.name] = function_tool(definition | {"strict": fields.strict}, place)
        if fields.defer_loading:
            self._hidden.add(fields.name)
        if fields.eager_input_streaming:
            self._eager.add(fields.name)
        else:
            self._eager.discard(fields.name)  # a later definition replaces an earlier one
        return fields.name

    @property
    def eager(self) -> frozenset[str]:
        """The tools that ask for their arguments in fragments."""
        return frozenset(self._eager)

    @property
    def hidden(self) -> tuple[Tool, ...]:
        return tuple(tool for name, tool in self._tools.items() if name in self._hidden)

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)

    def offer(self, choice: ToolChoiceOptions) -> tuple[tuple[Tool, ...], ToolChoice]:
        shown = [tool for name, tool in self._tools.items() if name not in self._hidden or name == choice.name]
        if choice.type == "tool":
            return force_tool(shown, choice.name)
        mode = "required" if choice.type == "any" else choice.type
        return offer_tools(shown, mode, None, parallel=not choice.disable_parallel_tool_use)


# Messages and their content blocks, as turns.

Blocks = Annotated[
    Entries[Json], BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)
]

# Claude Code's system prompt begins with this. It changes between requests, and so would spoil the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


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


class BlockReader:
    """Reads one conversation. It tells the catalog of each tool that a block names."""

    def __init__(self, catalog: ToolCatalog) -> None:
        self._catalog = catalog

    def turns(self, system: list[Json], messages: list[MessageFields]) -> list[Turn]:
        pieces = [*self._system(system, "system")]
        last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
        for at, message in enumerate(messages):
            check_time()
            place = f"messages[{at}].content"
            if message.role == "user":
                pieces += self._user(message.content, place)
            elif message.role == "assistant":
                pieces += [self._assistant(*block) for block in _placed(message.content, place)] or [Turn("assistant")]
            else:
                turns = [*self._system(message.content, place)]
                pieces += [] if message.clear_at == "next_user_message" and at < last_user else turns
        return merge_replies(pieces)

    def _system(self, blocks: list[Json], within: str) -> Iterator[Turn]:
        parts: list[Part] = []
        for block, place in _placed(blocks, within):
            match block:
                case {"type": "text", "text": str(text)}:
                    parts += _text(_BILLING_LINE.sub("", text))
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._catalog.show(name)
                case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    self._catalog.show(self._catalog.declare(tool, f"{place}.tool.definition"))
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._catalog.hide(name)
                case _:
                    raise _unreadable(block, place)
        if parts:
            yield Turn("system", tuple(parts))

    def _user(self, blocks: list[Json], within: str) -> list[Turn]:
        """Results alone make no user turn, since templates drop the reasoning that comes before one."""
        results: list[Turn] = []
        parts: list[Part] = []
        for block, place in _placed(blocks, within):
            if block.get("type") == "tool_result":
                result = validated(ToolResultBlock, block, place)
                label = _text("The tool failed." if result.has_failed else "")
                content = (*label, *self._all_parts(result.content, f"{place}.content"))
                results.append(Turn("tool", content, call_id=result.tool_use_id))
            else:
                parts += self._parts(block, place)
        return [*results, Turn("user", tuple(parts))] if parts or not results else results

    def _assistant(self, block: Json, place: str) -> Turn:
        match block:
            case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                return Turn("assistant", _text(text))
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
        return tuple(part for block, place in _placed(blocks, within) for part in self._parts(block, place))

    def _parts(self, block: Json, place: str) -> tuple[Part, ...]:
        match block:
            case {"type": "text", "text": str(text)}:
                return _text(text)
            case {"type": "image", "source": {"type": "base64", "data": str(data), "media_type": str(media_type)}}:
                return (MediaPart("image", place, f"data:{media_type};base64,{data}"),)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return (MediaPart("image", place, url),)
            case {"type": "image", "source": {"type": "file"}}:
                return (MediaPart("image", place),)
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._catalog.show(name)
                return _text(name)
            case {"type": "document" | "search_result"}:
                return self._document(validated(DocumentBlock, block, place), place)
        raise _unreadable(block, place)

    def _document(self, document: DocumentBlock, place: str) -> tuple[Part, ...]:
        heading = (*_text(document.title), *_text(document.context))
        match document.source:
            case str(address):
                return (*heading, *_text(address), *self._all_parts(document.content, f"{place}.content"))
            case {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}:
                return (*heading, *_text(text))
            case {"type": "content", "content": list(blocks)} if all(isinstance(block, dict) for block in blocks):
                return (*heading, *self._all_parts(blocks, f"{place}.source.content"))
        return (*heading, MediaPart("file", place))


def _placed(blocks: list[Json], within: str) -> Iterator[tuple[Json, str]]:
    return ((block, f"{within}[{at}]") for at, block in enumerate(blocks))


def _text(text: str) -> tuple[TextPart, ...]:
    return (TextPart(text),) if text else ()


def _unreadable(block: Json, place: str) -> ApiError:
    kind = str(block.get("type"))[:60]
    return bad_request(f"'{place}', a block of type {kind}, lacks a field or cannot be shown to a model there.", place)


class MessagesBody(ExtensionFields):
    """The body of a request to create a message, or to count its tokens."""

    api = "messages"

    messages: Entries[MessageFields] = Field(min_length=1)
    system: Blocks = NO_ENTRIES
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # 0 asks only to fill the prefix cache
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


def decode(body: MessagesBody, size: int = 0) -> Request:
    """`size` is that of the body's JSON, in bytes."""
    catalog = ToolCatalog(body.tools)
    turns = BlockReader(catalog).turns(body.system, body.messages)
    if not turns:
        raise unsupported("messages", "none of them has any content")
    offer = catalog.offer(body.tool_choice)
    answer_format = format_binding(body.output_config.format or body.output_format, "output_config.format")
    return replace(
        body.as_request(turns, offer, answer_format, size),
        unshown_tools=catalog.hidden,
        thinking=_thinking(body),
        max_tokens=1 if body.max_tokens == 0 else body.n_predict or body.max_tokens,  # no engine takes 0
        stop=tuple(filter(None, body.stop_sequences)),
        continue_final=_is_prefill(turns[-1]),
        streamed_tools=catalog.eager,
    )


def _is_prefill(last: Turn) -> bool:
    return last.role == "assistant" and not last.calls and bool(text_of(last.content))


def _thinking(body: MessagesBody) -> ThinkingOptions:
    """Here an effort does not turn thinking on: Claude Code turns it off by leaving out all but the effort."""
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
    options = body.thinking_options(effort)
    return replace(options, prefers_off=bool(effort) and options.enabled is None and options.budget is None)
