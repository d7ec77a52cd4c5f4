"""Messages and their content blocks, as turns."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from ...core.deadline import check_time
from ...core.errors import ApiError, bad_request
from ...core.json import Json
from ...core.request import Effort, MediaPart, Part, TextPart, Turn
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, refused, validated
from ..packing import SIGNATURE, unpack
from ..turns import call_turn, merge_replies
from .tools import ToolCatalog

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
