"""Packs text into a value that clients treat as opaque and send back. It needs no store and no key, and is not secret.

A value is a prefix that names its kind and version, then the UTF-8 text in URL-safe base64. Clients keep these, so
every prefix that was ever released must still open.
"""

import base64

ENCRYPTED_CONTENT = "tg1."  # of a reasoning item
SIGNATURE = "tgs1."  # of a thinking block
COMPACTION = "tgc1."  # of the summary in a compaction item


def pack(prefix: str, text: str) -> str:
    return prefix + base64.urlsafe_b64encode(text.encode()).decode()


def unpack(prefix: str, value: object) -> str:
    """The text in a value, or nothing if another server made it."""
    if not isinstance(value, str) or not value.startswith(prefix):
        return ""
    try:
        return base64.b64decode(value.removeprefix(prefix), altchars=b"-_", validate=True).decode()
    except ValueError:
        return ""
