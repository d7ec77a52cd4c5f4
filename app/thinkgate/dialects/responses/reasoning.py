"""Reads the reasoning items that clients send back."""

from ...core.json import Json
from ..packing import ENCRYPTED_CONTENT, unpack


def reasoning_text(item: Json) -> str:
    """A reasoning item's text. Its three forms hold the same, and each client sends back different ones."""
    packed = item.get("encrypted_content")
    return _joined(item.get("content")) or unpack(ENCRYPTED_CONTENT, packed) or _joined(item.get("summary"))


def _joined(parts: object) -> str:
    texts = (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else [parts]
    return "\n\n".join(text for text in texts if text and isinstance(text, str))
