"""Reads the reasoning items that clients send back."""

from ...core.json import Json
from ..packing import ENCRYPTED_CONTENT, unpack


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
