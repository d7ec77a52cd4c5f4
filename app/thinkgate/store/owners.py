"""Whose a record is, while keys are named, rotated and handed on."""

import logging
from collections import Counter
from contextlib import suppress

from ..core.context import Owner, id_of_key
from ..core.errors import ApiError, SetupError
from .records import StoreBackend, Sweep

log = logging.getLogger("thinkgate")


class StoredOwners:
    """Says under which ids an owner's responses and traces are stored.

    A key with no name stores under its own hash. When it is given a name, that name adopts the hash, for good. So the
    key's past stays with its first name, even if the key itself is later handed to someone else. Whoever has the key
    then goes on under a new id, which is derived from the last, and may be adopted in its turn.

    The store's own record says what a name has adopted, and not the configuration.
    """

    def __init__(self, backend: StoreBackend | None) -> None:
        self._backend = backend
        self._names: dict[str, str] = {}  # those that have keys now, by their ids
        self._waiting: list[Owner] = []  # those whose adoptions may still have to be recorded, the earliest first

    def set_named(self, owners: list[Owner]) -> None:
        """Takes the owners that the configuration names now."""
        self._names = {owner.id: owner.name for owner in owners}
        self._waiting += [owner for owner in owners if owner not in self._waiting]

    async def adopt(self) -> None:
        """Gives each name what its keys stored before they had one. If the store is down, that waits."""
        if not (self._backend and self._waiting):
            return
        owners = [*self._waiting]
        with suppress(ApiError, SetupError):
            adopters = await self._backend.former_owners()
            for owner in owners:
                for former in owner.former_ids:
                    await _adopt_first_free(self._backend, former, owner.id, adopters)
            self._waiting = [owner for owner in self._waiting if owner not in owners]

    async def id_of(self, owner: Owner) -> str:
        """The id under which the owner stores now."""
        if owner.name or not (self._backend and self._names):
            return owner.id
        await self.adopt()
        adopters = await self._backend.former_owners()
        own_id = owner.id
        while adopters.get(own_id) in self._names:
            own_id = _next_id(own_id)
        return own_id

    async def ids_of(self, owner: Owner) -> list[str]:
        """Every id under which the owner may read."""
        if not (self._backend and owner.name):
            return [await self.id_of(owner)]
        await self.adopt()
        adopters = await self._backend.former_owners()
        adopted = [former for former, adopter in adopters.items() if adopter == owner.id]
        return [owner.id, *adopted]

    def log_evictions(self, sweep: Sweep, records: str, limit: str) -> None:
        for owner_id, count in Counter(sweep.evicted_from).items():
            name = self._names.get(owner_id, "an owner with no name")
            log.warning("warning: %s is reached, so the oldest %s of %s were removed: %d", limit, records, name, count)


async def _adopt_first_free(backend: StoreBackend, former: str, owner_id: str, adopters: dict[str, str]) -> None:
    """Gives an owner the first of a key's ids that no other name has adopted. `adopters` are those already known."""
    while True:
        adopter = adopters.get(former) or await backend.adopt(former, owner_id)
        if adopter == owner_id:
            return
        former = _next_id(former)


def _next_id(former: str) -> str:
    """The id under which a key goes on. It is no real key's, since no key has a space."""
    return id_of_key(f"the key after {former}".encode())
