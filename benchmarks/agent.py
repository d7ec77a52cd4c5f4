"""A coding agent's turn: a long history of calls and their results, with many tools."""

import json

_SOURCE = "".join(
    f'    if (size := len(names[{line}])) < width:  # «{line}»\n        rows.append("-" * size)\n' for line in range(48)
)
_PARAMETERS = {"path": {"type": "string"}, "first": {"type": "integer"}, "last": {"type": "integer"}}
TOOLS = [
    {"name": f"tool_{at}", "description": "Does one thing to a file.", "parameters": {"properties": _PARAMETERS}}
    for at in range(19)
]


def history(api, exchanges=100):
    """About 450 KB of messages for Chat, or of items for Responses."""
    entries = [{"role": "system", "content": "Be exact. " * 800}, {"role": "user", "content": "Find the fault."}]
    for at in range(exchanges):
        call_id, thought = f"call_{at}", f"The fault may be in part {at}. " * 9
        function = {"name": "tool_0", "arguments": json.dumps({"path": f"lib/part_{at}.py", "last": 96})}
        if api == "chat":
            calls = [{"id": call_id, "type": "function", "function": function}]
            entries.append({"role": "assistant", "reasoning_content": thought, "tool_calls": calls})
            entries.append({"role": "tool", "tool_call_id": call_id, "content": _SOURCE})
        else:
            entries.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]})
            entries.append({"type": "function_call", "call_id": call_id, **function})
            entries.append({"type": "function_call_output", "call_id": call_id, "output": _SOURCE})
    return entries
