"""Holds requests to `concurrent_requests`: the gateway's limit, and each key's own.

A POST takes one place as it arrives, and one more for each further choice once its body has been read. Keys with one
name share their places, so a key and its successor together get no more than one of them would.
"""

from collections import Counter

from ..core.errors import ApiError, bad_request
from .keys import Grant


class Places:
    """The places that one process's requests have taken. `most` is the gateway's limit."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._taken = 0
        self._taken_by = Counter[str]()  # by the id of each owner

    def take(self, grant: Grant, *, held: int, wanted: int) -> None:
        """Lets a request that has `held` places have `wanted`, or raises. None is made to wait."""
        more = wanted - held
        owner_id = grant.owner.id
        _check(grant.concurrent_requests, self._taken_by[owner_id] + more, wanted, "This API key")
        _check(self._most, self._taken + more, wanted, "The gateway")
        self._taken += more
        self._taken_by[owner_id] += more

    def give_back(self, grant: Grant, count: int) -> None:
        self._taken -= count
        self._taken_by[grant.owner.id] -= count


def _check(most: int | None, total: int, wanted: int, whose: str) -> None:
    if most is None or total <= most:
        return
    if wanted > most:  # so waiting would not help
        message = f"{whose} has a limit of {most} requests at once, and each of this request's {wanted} choices counts."
        raise bad_request(message, "n")
    raise ApiError(429, f"{whose} is at its limit of {most} requests.", code="rate_limit_exceeded")
