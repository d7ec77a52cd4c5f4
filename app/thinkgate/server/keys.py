"""The API keys that are accepted, and the owner that each one stands for."""

from collections.abc import Iterable, Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..config.schema import ApiKey, Config
from ..core.context import Owner, id_of_key, named_owner
from ..core.errors import ApiError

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


# Keeps other web sites away from a gateway that has no key.
#
# Such a gateway trusts whoever can reach it, and a page in its user's browser can, in two ways:
#
# - The page sends it a request. The browser then names the page's site in `Origin`.
# - The site points its own name at the gateway's address, which is called DNS rebinding. That name is then in `Host`.
#
# A gateway with keys needs none of this, since such a page has no key to send.

_RESERVED_DOMAINS = ("localhost", "internal")  # nobody can register a name under these
_HIDDEN_ORIGIN = "null"  # that of a sandboxed frame, which any site can make


def site_refusal(headers: Mapping[bytes, bytes], config: Config) -> ApiError | None:
    """The error for a request that may come from another site's page, or None if it may be served."""
    if config.api_keys:
        return None
    host = headers.get(b"host", b"").decode("latin-1").lower()
    if not (config.no_auth or _is_own_host(host, config.cors_origins)):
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


def _is_own_host(host: str, listed_origins: list[str]) -> bool:
    if not host:  # a browser always sends one
        return True
    name = _name_in(f"//{host}")
    if not name:
        return False
    if name.rpartition(".")[2] in _RESERVED_DOMAINS or name in map(_name_in, listed_origins):
        return True
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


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
