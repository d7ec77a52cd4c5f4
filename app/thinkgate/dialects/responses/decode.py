"""A Responses body, as the one request."""

import logging
from collections import defaultdict, deque
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import structs
from msgspec.structs import replace
from pydantic import BaseModel

from ...core.errors import bad_request, unsupported
from ...core.json import Json
from ...core.request import Request, TextPart, Tool, ToolChoice, Turn
from ..bodies import NO_ENTRIES, NO_MEMBERS, Entries, Options, refused, validated, without_nulls
from ..fields import ReasoningOptions, Stops, TokenLimit, format_binding
from ..openai import Content, SharedFields, parts_of
from ..tools import INPUT, force_tool, offer_tools
from ..turns import COMPACTION, ENCRYPTED_CONTENT, call_turn, json_text, merge_replies, unpack
from .tools import CLIENT_TOOLS, Toolbox, flat_name

# Reads the reasoning items that clients send back.


def reasoning_text(item: Json) -> str:
    """A reasoning item's text. Its three forms hold the same, and each client sends back different ones."""
    packed = item.get("encrypted_content")
    return _joined(item.get("content")) or unpack(ENCRYPTED_CONTENT, packed) or _joined(item.get("summary"))


def _joined(parts: object) -> str:
    if not isinstance(parts, list):
        return parts if isinstance(parts, str) else ""
    return "\n\n".join(
        [text for part in parts if isinstance(part, dict) and isinstance(text := part.get("text"), str) and text]
    )


# Input items, merged into the turns that a template expects.

TOOL_LISTS = ("additional_tools", "tool_search_output")  # the types of the items that bring more tools
# Past calls to hosted tools: the key of each one's arguments, and that of its results.
_HOSTED_CALLS = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
}
# Items that tell a model nothing which the items around them do not.
_BOOKKEEPING = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "tool_search_call")
_SETTINGS = ("configuration_update", *TOOL_LISTS)


class InputMessage(BaseModel):
    """An input item that is a message."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None
    tool_calls: Annotated[None, refused("give each call as an item of the type function_call")] = None


class InputCall(BaseModel):
    """An input item that is a past call, to a function or a custom tool."""

    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str | None = None


class InputResult(BaseModel):
    """An input item that is a call's output."""

    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    output: Content = None


def kind_of(item: Json) -> str:
    return str(item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"))


def to_turns(items: list[Json], kinds: list[str], first_new: int) -> tuple[list[Turn], set[str]]:
    """The items, of these kinds, as turns, and the kinds that were skipped because they belong to hosted tools.

    `first_new` is where this request's own input begins, after stored items.
    """
    answered = {str(item.get("call_id")) for item, kind in zip(items, kinds, strict=True) if kind.endswith("_output")}
    pieces: list[Turn] = []
    skipped = set()
    for at, (item, kind) in enumerate(zip(items, kinds, strict=True), -first_new):
        is_cut = item.get("status") == "incomplete" and kind.endswith("_call")
        if not is_cut or str(item.get("call_id")) in answered:  # otherwise it never ran
            own = _pieces(item, kind, f"input[{at}]")
            if own is None and at >= 0:  # one that is already stored cannot be taken out by the client
                raise unsupported(f"input[{at}].type", f"the gateway cannot show a model an item of type {kind[:40]}")
            pieces += own or ()
            if not own and kind not in ("reasoning", *_SETTINGS):
                skipped.add(kind[:40])
    return merge_replies(_with_call_ids(pieces)), skipped


def _pieces(item: Json, kind: str, place: str) -> list[Turn] | None:
    """The turns for an item, or None if it is of a kind that a model cannot be shown."""
    if kind == "message":
        message = validated(InputMessage, item, place)
        role = "system" if message.role == "developer" else message.role
        return [Turn(role, parts_of(message.content, f"{place}.content"))]
    if kind == "reasoning":
        return [Turn("assistant", reasoning=text)] if (text := reasoning_text(item)) else []
    if kind in ("function_call", "custom_tool_call"):
        call = validated(InputCall, item, place)
        arguments = call.arguments if call.input is None else {INPUT: call.input}
        return [call_turn(call.call_id, flat_name(call.name, call.namespace), arguments)]
    if kind in ("function_call_output", "custom_tool_call_output"):
        result = validated(InputResult, item, place)
        name = flat_name(result.name, result.namespace) if result.name and not result.call_id else ""
        return [Turn("tool", parts_of(result.output, f"{place}.output"), call_id=result.call_id, name=name)]
    if kind == "compaction":
        if not (summary := unpack(COMPACTION, item.get("encrypted_content"))):
            raise unsupported(f"{place}.encrypted_content", "another server made this summary, so it cannot be read")
        return [Turn("user", (TextPart(f"A summary of the conversation so far:\n{summary}"),))]
    return _tool_pieces(item, kind)


def _tool_pieces(item: Json, kind: str) -> list[Turn] | None:
    """The turns for an item that belongs to one of OpenAI's built-in tools."""
    call_id = str(item.get("call_id") or item.get("id") or "")
    name = kind.removesuffix("_output").removesuffix("_call")
    if kind == "mcp_call":
        call = call_turn(call_id, flat_name(item.get("name"), item.get("server_label")), item.get("arguments") or {})
        return [call, _result(call_id, item.get("output") or item.get("error"))]
    if name in CLIENT_TOOLS and kind != name and item.get("execution") != "server":
        if kind.endswith("_call"):
            return [call_turn(call_id, name, CLIENT_TOOLS[name].arguments_of(item))]
        if kind == "tool_search_output":
            return [_result(call_id, ", ".join(str(tool.get("name", tool.get("type"))) for tool in item["tools"]))]
        return [_result(call_id, {key: item[key] for key in ("status", "output") if item.get(key)})]
    if kind in _HOSTED_CALLS:
        arguments, results = _HOSTED_CALLS[kind]
        if not item.get(results):  # what it found is then only in the answer that follows it
            return []
        return [call_turn(call_id, name, {arguments: item.get(arguments)}), _result(call_id, item[results])]
    if kind in _BOOKKEEPING or kind in _SETTINGS:
        return []
    return None


def _result(call_id: str, output: object) -> Turn:
    return Turn("tool", (TextPart(json_text(output or "")),), call_id=call_id)


def _with_call_ids(pieces: list[Turn]) -> list[Turn]:
    """Gives a result that has only a name the id of the first unanswered call to that tool."""
    if not any(map(attrgetter("name"), pieces)):
        return pieces
    answered = {piece.call_id for piece in pieces}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for at, piece in enumerate(pieces):
        for call in piece.calls:
            waiting[call.name] += [] if call.id in answered else [call.id]
        if piece.name and waiting[piece.name]:
            pieces[at] = structs.replace(piece, call_id=waiting[piece.name].popleft())
    return pieces


def as_listed(item: Json) -> Json:
    """An item with every field that a listing of input items must have."""
    item = item | {"type": kind_of(item)}
    if item["type"] == "message":
        is_output, content = item["role"] == "assistant", item.get("content") or []
        parts = [
            {"text": part} if isinstance(part, str) else part
            for part in ([content] if isinstance(content, str) else content)
        ]
        item["content"] = [_listed_part(part, is_output) for part in parts]
    defaults: Json = {"summary": []} if item["type"] == "reasoning" else {"status": "completed"}
    return defaults | without_nulls(item)


def _listed_part(part: Json, is_output: bool) -> Json:
    if "text" not in part:
        return {"detail": "auto"} | part if part.get("type") == "input_image" else part
    return (
        {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
        if is_output
        else part | {"type": "input_text"}
    )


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
