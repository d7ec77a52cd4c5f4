"""Reasoning items. `encrypted_content` is self-contained so that it needs no store and no key. It is not secret."""

import base64

from ...core.json import Json

_VERSION_1 = "tg1."  # then the UTF-8 text in URL-safe base64; clients keep these, so it must always open


def encode_reasoning(text: str) -> str:
    return _VERSION_1 + base64.urlsafe_b64encode(text.encode()).decode()


def decode_reasoning(value: object) -> str:
    """The text in an `encrypted_content`, or nothing if another server made it."""
    if not isinstance(value, str) or not value.startswith(_VERSION_1):
        return ""
    try:
        return base64.b64decode(value.removeprefix(_VERSION_1), altchars=b"-_", validate=True).decode()
    except ValueError:
        return ""


def reasoning_text(item: Json) -> str:
    """A reasoning item's text. Its three forms hold the same, and each client sends back different ones."""
    return (
        _joined(item.get("content")) or decode_reasoning(item.get("encrypted_content")) or _joined(item.get("summary"))
    )


def _joined(parts: object) -> str:
    texts = (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else [parts]
    return "\n\n".join(text for text in texts if text and isinstance(text, str))
