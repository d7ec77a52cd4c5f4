"""The items of a Responses conversation: as the turns that a template expects, and as a listing gives them back.

No item that a client sends is dropped in silence. It becomes a piece of a turn, is reported as skipped, or is refused.
"""

from collections import defaultdict, deque
from operator import attrgetter
from typing import Annotated, Literal

from msgspec.structs import replace
from pydantic import BaseModel

from ...core.errors import unsupported
from ...core.json import Json
from ...core.request import TextPart, Turn
from ..bodies import refused, validated, without_nulls
from ..openai import Content, parts_of
from ..tools import INPUT
from ..turns import COMPACTION, ENCRYPTED_CONTENT, call_turn, json_text, merge_replies, unpack
from .tools import CLIENT_TOOLS, flat_name

TOOL_LISTS = ("additional_tools", "tool_search_output")  # the types of the items that bring more tools
COMPACTION_TRIGGER = "compaction_trigger"
_SETTINGS = ("configuration_update", COMPACTION_TRIGGER, *TOOL_LISTS)
# Items that tell a model nothing which the items around them do not.
_BOOKKEEPING = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "tool_search_call")
# Past calls to hosted tools: the key of each one's arguments, and that of its results.
_HOSTED_CALLS = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
}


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


class AgentMessage(BaseModel):
    """An input item in which one agent gives another a task or a result."""

    author: str = ""
    content: Content = None


def kind_of(item: Json) -> str:
    """An item's type. A message may leave it out, and so may a reference."""
    kind = item.get("type")
    if kind:
        return str(kind)
    if "id" in item and item.keys() <= {"id", "type"}:
        return "item_reference"
    return "message"


def is_reference(item: Json) -> bool:
    return "id" in item and kind_of(item) == "item_reference"


def to_turns(items: list[Json], kinds: list[str], first_new: int) -> tuple[list[Turn], set[str]]:
    """The items, of these kinds, as turns, and the kinds that were skipped because they belong to hosted tools.

    `first_new` is where this request's own input begins, after stored items.
    """
    answered = {str(item.get("call_id")) for item, kind in zip(items, kinds, strict=True) if kind.endswith("_output")}
    pieces: list[Turn] = []
    skipped = set()
    for at, (item, kind) in enumerate(zip(items, kinds, strict=True), -first_new):
        is_cut_call = item.get("status") == "incomplete" and kind.endswith("_call")
        if is_cut_call and str(item.get("call_id")) not in answered:  # it never ran
            continue
        own_pieces = _pieces(item, kind, f"input[{at}]")
        if own_pieces:
            pieces += own_pieces
        elif own_pieces is None and at >= 0:  # one that is already stored cannot be taken out by the client
            raise unsupported(f"input[{at}].type", f"the gateway cannot show a model an item of type {kind[:40]}")
        elif kind != "reasoning" and kind not in _SETTINGS:
            skipped.add(kind[:40])
    _link_results_by_name(pieces)
    return merge_replies(pieces), skipped


def _pieces(item: Json, kind: str, place: str) -> list[Turn] | None:
    """The pieces of turns for an item, or None if it is of a kind that a model cannot be shown."""
    match kind:
        case "message":
            return [_message(validated(InputMessage, item, place), place)]
        case "reasoning":
            return _reasoning(item)
        case "function_call" | "custom_tool_call":
            return [_call(validated(InputCall, item, place))]
        case "function_call_output" | "custom_tool_call_output":
            return [_result(validated(InputResult, item, place), place)]
        case "agent_message":
            return [_from_agent(validated(AgentMessage, item, place), place)]
        case "compaction":
            return [_summary(item, place)]
    return _builtin_tool_pieces(item, kind)


def _message(message: InputMessage, place: str) -> Turn:
    parts = parts_of(message.content, f"{place}.content")
    if message.role == "developer":
        return Turn("system", parts)
    return Turn(message.role, parts)


def _reasoning(item: Json) -> list[Turn]:
    """A reasoning item's three forms hold the same text, and each client sends back different ones."""
    text = (
        _joined(item.get("content"))
        or unpack(ENCRYPTED_CONTENT, item.get("encrypted_content"))
        or _joined(item.get("summary"))
    )
    if not text:
        return []
    return [Turn("assistant", reasoning=text)]


def _joined(parts: object) -> str:
    """The text of a reasoning item's `content` or `summary`."""
    if isinstance(parts, str):
        return parts
    if not isinstance(parts, list):
        return ""
    texts = []
    for part in parts:
        if isinstance(part, dict) and isinstance(part.get("text"), str) and part["text"]:
            texts.append(part["text"])
    return "\n\n".join(texts)


def _call(call: InputCall) -> Turn:
    name = flat_name(call.name, call.namespace)
    if call.input is None:
        return call_turn(call.call_id, name, call.arguments)
    return call_turn(call.call_id, name, {INPUT: call.input})


def _result(result: InputResult, place: str) -> Turn:
    parts = parts_of(result.output, f"{place}.output")
    if result.name and not result.call_id:
        return Turn("tool", parts, name=flat_name(result.name, result.namespace))
    return Turn("tool", parts, call_id=result.call_id)


def _from_agent(message: AgentMessage, place: str) -> Turn:
    content = message.content
    if isinstance(content, list):
        content = [_in_clear(part) for part in content]
    heading = f"A message from the agent {message.author}".rstrip() + ":"
    return Turn("user", (TextPart(heading), *parts_of(content, f"{place}.content")), is_note=True)


def _in_clear(part: Json | str) -> Json | str:
    """Only OpenAI encrypts what agents tell each other. With any other server, such a part holds plain text."""
    if isinstance(part, dict) and part.get("type") == "encrypted_content":
        return {"type": "text", "text": part.get("encrypted_content")}
    return part


def _summary(item: Json, place: str) -> Turn:
    summary = unpack(COMPACTION, item.get("encrypted_content"))
    if not summary:
        raise unsupported(f"{place}.encrypted_content", "another server made this summary, so it cannot be read")
    return Turn("user", (TextPart(f"A summary of the conversation so far:\n{summary}"),))


def _builtin_tool_pieces(item: Json, kind: str) -> list[Turn] | None:
    """As `_pieces`, for an item that may belong to one of OpenAI's built-in tools."""
    call_id = str(item.get("call_id") or item.get("id") or "")
    name = kind.removesuffix("_output").removesuffix("_call")
    if kind == "mcp_call":
        name = flat_name(item.get("name"), item.get("server_label"))
        call = call_turn(call_id, name, item.get("arguments") or {})
        return [call, _builtin_result(call_id, item.get("output") or item.get("error"))]
    if name in CLIENT_TOOLS and kind != name and item.get("execution") != "server":
        return [_client_tool_piece(item, kind, name, call_id)]
    if kind in _HOSTED_CALLS:
        arguments_key, results_key = _HOSTED_CALLS[kind]
        if not item.get(results_key):  # what it found is then only in the answer that follows it
            return []
        call = call_turn(call_id, name, {arguments_key: item.get(arguments_key)})
        return [call, _builtin_result(call_id, item[results_key])]
    if kind in _BOOKKEEPING or kind in _SETTINGS:
        return []
    return None


def _client_tool_piece(item: Json, kind: str, name: str, call_id: str) -> Turn:
    """A past call to a built-in tool that the client runs, or its output."""
    if kind.endswith("_call"):
        return call_turn(call_id, name, CLIENT_TOOLS[name].arguments_of(item))
    if kind == "tool_search_output":
        found = [str(tool.get("name", tool.get("type"))) for tool in item["tools"]]
        return _builtin_result(call_id, ", ".join(found))
    return _builtin_result(call_id, {key: item[key] for key in ("status", "output") if item.get(key)})


def _builtin_result(call_id: str, output: object) -> Turn:
    return Turn("tool", (TextPart(json_text(output or "")),), call_id=call_id)


def _link_results_by_name(pieces: list[Turn]) -> None:
    """Gives a result that has only a name the id of the first unanswered call to that tool."""
    if not any(map(attrgetter("name"), pieces)):
        return
    answered = {piece.call_id for piece in pieces}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for at, piece in enumerate(pieces):
        for call in piece.calls:
            if call.id not in answered:
                waiting[call.name].append(call.id)
        if piece.name and waiting[piece.name]:
            pieces[at] = replace(piece, call_id=waiting[piece.name].popleft())


def as_listed(item: Json) -> Json:
    """An item with every field that a listing of input items must have."""
    kind = kind_of(item)
    item = item | {"type": kind}
    if kind == "reasoning":
        return {"summary": []} | without_nulls(item)
    if kind == "message":
        content = item.get("content") or []
        if isinstance(content, str):
            content = [content]
        item["content"] = [_listed_part(part, item["role"]) for part in content]
    return {"status": "completed"} | without_nulls(item)


def _listed_part(part: Json | str, role: str) -> Json:
    if isinstance(part, str):
        part = {"text": part}
    if "text" in part and role == "assistant":
        return {"annotations": [], "logprobs": [], **part, "type": "output_text"}
    if "text" in part:
        return part | {"type": "input_text"}
    if part.get("type") == "input_image":
        return {"detail": "auto"} | part
    return part
