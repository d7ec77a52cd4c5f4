"""Decides who is let in: a client with one of the API keys, or where there are none, anyone but another web site.

A gateway with no key trusts whoever can reach it, and a page in its user's browser can, in two ways:

- The page sends it a request. The browser then names the page's site in `Origin`.
- The site points its own name at the gateway's address, which is called DNS rebinding. That name is then in `Host`.

A gateway with keys needs no such rules, since a page has no key to send.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..config.schema import ApiKey, Config
from ..core.context import Owner, id_of_key, named_owner
from ..core.errors import ApiError

_EVERYONE = Owner()
_RESERVED_DOMAINS = ("localhost", "internal")  # nobody can register a name under these
_HIDDEN_ORIGIN = "null"  # that of a sandboxed frame, which any site can make


class Keys:
    """The keys of one configuration. They are looked up by their hashes, so the time taken says nothing of a key."""

    def __init__(self, keys: list[ApiKey]) -> None:
        self._owners: dict[str, Owner] = {}  # by the id of each key
        ids_by_name: dict[str, list[str]] = defaultdict(list)
        for key in keys:
            key_id = id_of_key(key.key.get_secret_value().encode())
            self._owners[key_id] = Owner(key_id)
            if key.name:
                ids_by_name[key.name].append(key_id)
        self.named = [named_owner(name, key_ids) for name, key_ids in ids_by_name.items()]
        for owner in self.named:
            for key_id in owner.former_ids:
                self._owners[key_id] = owner
        self._has_several_owners = len(set(self._owners.values())) > 1

    def admit(self, headers: Mapping[bytes, bytes]) -> tuple[Owner | None, bytes]:
        """The owner of a client's first valid key, and that key. The owner is None if the client has none."""
        if not self._owners:
            return _EVERYONE, b""  # what an SDK makes its user send is then no secret, and often a plain word
        for key in _sent_keys(headers):
            owner = self._owners.get(id_of_key(key))
            if owner:
                return owner, key
        return None, b""

    def cache_scope(self, owner: Owner | None) -> str:
        """What keeps the owner's prompts apart from the others' in an engine's cache, or "" if there are no others."""
        if owner is None or not self._has_several_owners:
            return ""
        return id_of_key(f"cache scope of {owner.id}".encode())


def _sent_keys(headers: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """What the client sent in each place where a key may stand. The headers' names are in lower case."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield key.strip()
    if b"x-api-key" in headers:  # Anthropic's clients send it to every route, /v1/models included
        yield headers[b"x-api-key"]


def site_refusal(headers: Mapping[bytes, bytes], config: Config) -> ApiError | None:
    """The error for a request that may come from another site's page, or None if it may be served."""
    if config.api_keys:
        return None
    host = headers.get(b"host", b"").decode("latin-1").lower()
    if not (config.no_auth or _is_own_host(host) or _is_listed_host(host, config.cors_origins)):
        message = (
            f"This gateway has no API key, so it does not answer to the name '{host[:200]}'. "
            "Use its address or localhost, or start it with --api-key or --no-auth."
        )
        return ApiError(403, message, code="host_not_allowed")
    if headers.get(b"sec-fetch-site") == b"same-origin":  # a browser's own word, which holds behind a proxy too
        return None
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    if not _is_allowed_origin(origin, host, config.cors_origins):
        message = (
            f"This gateway has no API key, so it does not serve pages from '{origin[:200]}'. "
            "List that origin under cors_origins, or start the gateway with --api-key."
        )
        return ApiError(403, message, code="origin_not_allowed")
    return None


@lru_cache(maxsize=16)
def _is_own_host(host: str) -> bool:
    """Whether the `Host` is one that no other site can have pointed at the gateway."""
    if not host:  # a browser always sends one
        return True
    name = _name_in(f"//{host}")
    if not name:
        return False
    _, _, domain = name.rpartition(".")
    if domain in _RESERVED_DOMAINS:
        return True
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_listed_host(host: str, listed_origins: list[str]) -> bool:
    name = _name_in(f"//{host}")
    return bool(name) and name in map(_name_in, listed_origins)


def _name_in(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_allowed_origin(origin: str, host: str, listed_origins: list[str]) -> bool:
    if "*" in listed_origins or origin in listed_origins:
        return True
    scheme, _, site = origin.partition("://")
    if scheme in ("http", "https"):
        return site == host
    return origin != _HIDDEN_ORIGIN  # any other is that of an installed program, such as vscode-file://vscode-app
