"""The limit on how deep a client's JSON may go. Templates and schema checks recurse over it."""

from typing import Any

MAX_NESTING = 100


def is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return False
    return True
