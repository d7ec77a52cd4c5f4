"""Keeps owners apart in an engine's prefix cache.

A shared cache tells one owner how far a prompt agrees with another's, by `cached_tokens` and by the time that it takes.
An engine that takes a salt shares a prefix only among requests with the same one. For any other, the count is hidden.
"""

import hashlib

import msgspec

from ..core.completion import Delta
from ..core.json import Json


def salt_fields(scope: str, given: Json, names: tuple[str, ...]) -> Json:
    """The fields with these names, each salted for one owner. A salt in `given` divides that owner's share further."""
    if not scope:
        return {}
    return {name: _salt(scope, given.get(name) or "") for name in names}


def hide_cached_tokens(deltas: list[Delta]) -> None:
    for delta in deltas:
        if delta.counts:
            delta.counts.cached = 0


def _salt(scope: str, given: object) -> str | list[str]:
    """It always has one length, so that no text which an engine joins to it can make it another owner's."""
    if isinstance(given, list):  # SGLang takes one for each prompt of a batch
        return [_digest(scope, each) for each in given]
    return _digest(scope, given)


def _digest(scope: str, given: object) -> str:
    return hashlib.sha256(msgspec.json.encode([scope, given])).hexdigest()
