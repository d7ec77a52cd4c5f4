"""The fields of a response object, apart from its output. Each is given in a form that the SDK's types allow."""

import json
import secrets
import time

from ...core.events import Usage
from ...core.json import Json
from ...core.request import Sampling
from .decode import ResponsesBody

_ECHOED = (
    *("model", "instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls"),
    *("prompt_cache_key", "safety_identifier"),
)
_TOOL_DEFAULTS: dict[str, Json] = {
    "function": {"type": "function", "description": None, "parameters": None, "strict": None},
    "namespace": {"description": ""},
}


def new_response(body: ResponsesBody) -> Json:
    """Every key that the SDK or the Open Responses schema requires."""
    choice, summary = body.tool_choice, _one_of(body.reasoning.summary, "auto", "concise", "detailed")
    return {name: getattr(body, name) for name in _ECHOED} | {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
        "tools": _tools(body),
        "tool_choice": {"mode": "auto"} | choice if isinstance(choice, dict) and "tools" in choice else choice,
        "text": _text(body),
        "reasoning": {"effort": body.reasoning.effort, "summary": summary},
        "metadata": {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in body.metadata.items()
        },
        "user": body.user if isinstance(body.user, str) else None,
        "max_tool_calls": body.max_tool_calls if type(body.max_tool_calls) is int else None,
        "prompt_cache_retention": _one_of(body.prompt_cache_retention, "in_memory", "24h"),
        **sampling_fields(body.as_sampling()),
        "top_logprobs": body.top_logprobs or 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    }


def sampling_fields(sampling: Sampling) -> Json:
    """A response must state these four. One that is left to the engine is given as OpenAI's default."""
    defaults, given = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}, sampling.given()
    return {name: given.get(name, default) for name, default in defaults.items()}


def usage_fields(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }


def _tools(body: ResponsesBody) -> list[Json]:
    """The tools that the model was offered. A search that was not refused was skipped."""
    offered = [tool for tool in body.tools if tool.get("type") != "web_search"]
    return [_TOOL_DEFAULTS.get(str(tool.get("type", "function")), {}) | tool for tool in offered]


def _text(body: ResponsesBody) -> Json:
    wanted = body.text.format or {"type": "text"}
    text: Json = {"format": {"name": "answer"} | wanted if wanted.get("type") == "json_schema" else wanted}
    return text | {"verbosity": level} if (level := _one_of(body.text.verbosity, "low", "medium", "high")) else text


def _one_of(value: object, *allowed: str) -> object:
    return value if value in allowed else None
