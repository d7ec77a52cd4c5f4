"""Refuses a field that belongs to another of the three APIs, and says what this one has in its place.

A body's unknown fields are ignored, since clients add new ones all the time. These are known, and to ignore one would
lose text, a limit or a format that the client asked for. Those that change no reply, such as `store`, are not listed.
"""

from typing import Literal

from ..core.errors import unsupported
from ..core.json import Json

Api = Literal["chat", "responses", "messages"]

_NO_TOOLS = "the gateway runs no tools itself; offer a function, and run it on the client"
_CHAT_ONLY = "only Chat Completions has it"
_NO_STATE = "this API keeps no conversations; send all of one in 'messages'"
_NO_LOGPROBS = "only Chat Completions and Responses give log probabilities"

# The fields of each meaning, and the advice for an API that does not read them: one for all, or one for each.
_MEANINGS: dict[str, str | dict[Api, str]] = {
    "messages input prompt": {"chat": "use 'messages'", "responses": "use 'input'", "messages": "use 'messages'"},
    "system instructions": {
        "chat": "use a message with the role 'system'",
        "responses": "use 'instructions'",
        "messages": "use 'system'",
    },
    "max_tokens max_completion_tokens max_output_tokens": {
        "chat": "use 'max_completion_tokens'",
        "responses": "use 'max_output_tokens'",
        "messages": "use 'max_tokens'",
    },
    "stop stop_sequences": {"chat": "use 'stop'", "responses": "use 'stop'", "messages": "use 'stop_sequences'"},
    "response_format output_format text": {
        "chat": "use 'response_format'",
        "responses": "use 'text.format'",
        "messages": "use 'output_config.format'",
    },
    "output_config": {
        "chat": "use 'response_format' and 'reasoning_effort'",
        "responses": "use 'text.format' and 'reasoning.effort'",
    },
    "reasoning_effort": {"responses": "use 'reasoning.effort'", "messages": "use 'output_config.effort'"},
    "functions function_call": "use 'tools' and 'tool_choice'",
    "parallel_tool_calls": "use 'tool_choice.disable_parallel_tool_use'",
    "logprobs top_logprobs": {"responses": "use 'top_logprobs'", "messages": _NO_LOGPROBS},
    "previous_response_id conversation thread": {
        "chat": _NO_STATE,
        "responses": "use 'previous_response_id'",
        "messages": _NO_STATE,
    },
    "continue_final_message": {"responses": _CHAT_ONLY, "messages": "a final assistant message is always continued"},
    "n add_generation_prompt": _CHAT_ONLY,
    "modalities": "replies are text only",
    "moderation": "the gateway has no moderation model, and so could block nothing",
    "background": "use 'stream' for a long reply",
    "compaction": "only /v1/responses/compact writes a summary; elsewhere, ask the model for one",
    "web_search_options mcp_servers": _NO_TOOLS,
}
_ADVICE = {name: advice for names, advice in _MEANINGS.items() for name in names.split()}


def refuse_foreign_fields(unread: Json, api: Api) -> None:
    """`unread` holds the fields of a body that its API does not declare."""
    for name, advice in _ADVICE.items():
        if name not in unread or _asks_nothing(name, unread[name]):
            continue
        if isinstance(advice, str):
            raise unsupported(name, advice)
        raise unsupported(name, advice[api])


def _asks_nothing(name: str, value: object) -> bool:
    """Whether the value only states what happens anyway."""
    match name, value:
        case "web_search_options" | "compaction" | "thread", _:  # even an empty object turns these on
            return False
        case "parallel_tool_calls" | "add_generation_prompt", _:
            return value is True
        case ("n", 1) | ("modalities", ["text"]) | ("function_call", "auto") | ("response_format", {"type": "text"}):
            return True
        case "text", dict(options):
            return _asks_nothing("response_format", options.get("format"))
    return not value
