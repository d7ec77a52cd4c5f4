"""Decides who is let in, and to what: a client with one of the API keys, or with none, anyone but another web site.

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

from msgspec import Struct
from pydantic import SecretStr

from ..config.schema import Config
from ..core.context import Owner, id_of_key, named_owner
from ..core.errors import ApiError

_RESERVED_DOMAINS = ("localhost", "internal")  # nobody can register a name under these
_HIDDEN_ORIGIN = "null"  # that of a sandboxed frame, which any site can make


class Grant(Struct, frozen=True):
    """What one key lets its client do."""

    owner: Owner
    models: tuple[str, ...] | None = None  # names and aliases, as the operator wrote them; None is all
    concurrent_requests: int | None = None


_EVERYONE = Grant(Owner())


class Keys:
    """The keys of one configuration. They are looked up by their hashes, so the time taken says nothing of a key."""

    def __init__(self, config: Config) -> None:
        ids_by_name: dict[str, list[str]] = defaultdict(list)
        for key in config.api_keys:
            if key.name:
                ids_by_name[key.name].append(_id_of(key.key))
        self.named = [named_owner(name, key_ids) for name, key_ids in ids_by_name.items()]
        owners = {key_id: owner for owner in self.named for key_id in owner.former_ids}

        self._grants: dict[str, Grant] = {}  # by the id of each key
        for key in config.api_keys:
            key_id = _id_of(key.key)
            if key.is_limited or key_id not in self._grants:  # A flag that repeats a key does not lift its limits.
                models = None if key.models is None else tuple(key.models)
                self._grants[key_id] = Grant(owners.get(key_id, Owner(key_id)), models, key.concurrent_requests)
        self.has_several_owners = len({grant.owner for grant in self._grants.values()}) > 1

        self._metrics_key_id = None
        if config.metrics_key:
            self._metrics_key_id = _id_of(config.metrics_key)

    def admit(self, headers: Mapping[bytes, bytes]) -> tuple[Grant | None, bytes]:
        """The grant of a client's first valid key, and that key. The grant is None if the client has none."""
        if not self._grants:
            return _EVERYONE, b""  # what an SDK makes its user send is then no secret, and often a plain word
        for key in _sent_keys(headers):
            grant = self._grants.get(id_of_key(key))
            if grant:
                return grant, key
        return None, b""

    def has_metrics_key(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether the client has sent the `metrics_key`."""
        return any(id_of_key(key) == self._metrics_key_id for key in _sent_keys(headers))

    def cache_scope(self, grant: Grant | None) -> str:
        """What keeps the owner's prompts apart from the others' in an engine's cache, or "" if there are no others."""
        if grant is None or not self.has_several_owners:
            return ""
        return id_of_key(f"cache scope of {grant.owner.id}".encode())


def _id_of(key: SecretStr) -> str:
    return id_of_key(key.get_secret_value().encode())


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
