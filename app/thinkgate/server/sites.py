"""Keeps other web sites away from a gateway that has no key.

Such a gateway trusts whoever can reach it, and a page in its user's browser can, in two ways:

- The page sends it a request. The browser then names the page's site in `Origin`.
- The site points its own name at the gateway's address, which is called DNS rebinding. That name is then in `Host`.

A gateway with keys needs none of this, since such a page has no key to send.
"""

from collections.abc import Mapping
from ipaddress import ip_address
from urllib.parse import urlsplit

from ..config.schema import Config
from ..core.errors import ApiError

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
