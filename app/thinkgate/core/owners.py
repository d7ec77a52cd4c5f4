"""Whom stored responses and traces belong to."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct


class Owner(Struct, frozen=True):
    """A key's name, or else a key that has none. With no keys at all, everyone is the one whose id is empty."""

    id: str = ""
    name: str = ""
    former_ids: tuple[str, ...] = ()  # those that its keys would have with no name


def id_of_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def named_owner(name: str, key_ids: Iterable[str]) -> Owner:
    return Owner(f"name-{id_of_key(name.encode())}", name, tuple(key_ids))
