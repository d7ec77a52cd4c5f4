"""The API keys that are accepted, and the owner that each one stands for."""

from collections.abc import Iterable

from ..config.schema import ApiKey
from ..core.context import Owner, id_of_key, named_owner

_EVERYONE = Owner()


class Keys:
    """The keys of one configuration. They are looked up by their hashes, so the time taken says nothing of a key."""

    def __init__(self, keys: list[ApiKey]) -> None:
        ids = [(id_of_key(key.key.get_secret_value().encode()), key.name) for key in keys]
        self._owners = {key_id: Owner(key_id) for key_id, _ in ids}
        by_name: dict[str, list[str]] = {}
        for key_id, name in ids:
            if name:
                by_name.setdefault(name, []).append(key_id)
        self.named = [named_owner(name, key_ids) for name, key_ids in by_name.items()]
        self._owners |= {key_id: owner for owner in self.named for key_id in owner.former_ids}
        self._has_several_owners = len(set(self._owners.values())) > 1

    def cache_scope(self, owner: Owner | None) -> str:
        """What keeps the owner's prompts apart from the others' in an engine's cache, or "" if there are no others."""
        if owner is None or not self._has_several_owners:
            return ""
        return id_of_key(f"cache scope of {owner.id}".encode())

    def admit(self, sent: Iterable[bytes]) -> tuple[Owner | None, bytes]:
        """The first of a client's keys that is accepted, after its owner. The owner is None if there is no such key."""
        if not self._owners:
            return _EVERYONE, b""  # what an SDK makes its user send is then no secret, and often a plain word
        return next(((owner, key) for key in sent if (owner := self._owners.get(id_of_key(key)))), (None, b""))
