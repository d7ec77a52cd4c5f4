"""JSON that the gateway passes on without giving it a type, such as a client's schemas, and the limit on its depth."""

from typing import Any

Json = dict[str, Any]
MAX_NESTING = 100  # templates and schema checks recurse over a client's JSON


def is_too_deep(document: Json) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return False
    return True
