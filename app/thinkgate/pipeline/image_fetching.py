"""Fetches images by their URLs. This is the only place where the gateway connects to an address that a client gave."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from ..core.limits import Claim
from .image_files import UnusableMedia, too_large

_FETCH_SECONDS = 20.0  # for all of a request's images together
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ImageFetcher:
    """Fetches one request's images, from the hosts that the operator has listed and from nowhere else.

    A name is resolved once, and the connection goes to that very address, so a DNS answer cannot turn a listed name
    into a way into the private network. No redirect is followed, and no credentials or cookies are sent.
    """

    def __init__(self, hosts: Sequence[str], max_bytes: int, total_bytes: int, claim: Claim) -> None:
        """`hosts` are a model's `image_hosts`. `max_bytes` limits each image, and `total_bytes` all together."""
        self._names = {host.replace("[", "").replace("]", "") for host in hosts if "/" not in host}
        self._networks = [ip_network(host) for host in hosts if "/" in host]
        self._max_bytes = max_bytes
        self._bytes_left = total_bytes
        self._claim = claim
        self._deadline = asyncio.get_running_loop().time() + _FETCH_SECONDS

    async def fetch(self, text: str) -> bytes:
        try:
            url = httpx.URL(text)
            if url.scheme not in _DEFAULT_PORTS or url.userinfo:
                raise UnusableMedia("its URL must be a data: URL, or an http or https one with no credentials")
            async with asyncio.timeout_at(self._deadline):
                return await self._get(url, await self._address(url))
        except TimeoutError:
            raise UnusableMedia(f"it could not be fetched within {_FETCH_SECONDS:g} seconds") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError, UnicodeError) as error:
            raise UnusableMedia(f"it could not be fetched ({type(error).__name__})") from None

    async def _address(self, url: httpx.URL) -> str:
        """The address to connect to. It raises unless the operator allows that."""
        host = url.raw_host.decode()
        port = url.port or _DEFAULT_PORTS[url.scheme]
        literal = _as_address(host)
        is_named = host in self._names or f"{host}:{port}" in self._names
        is_in_network = literal is not None and self._is_listed(literal)
        if not (is_named or is_in_network):
            raise UnusableMedia("its host is not among this model's image_hosts; send the image as a data: URL")
        if literal:
            return host

        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [ip_address(socket_address[0]) for *_, socket_address in found]
        for address in sorted(addresses, key=lambda address: address.version):
            plain = getattr(address, "ipv4_mapped", None) or address
            is_localhost = host == "localhost" and plain.is_loopback
            if plain.is_global or is_localhost or self._is_listed(plain):
                return str(address)
        raise UnusableMedia("its host has only private addresses, and image_hosts does not list their network")

    def _is_listed(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._networks)

    async def _get(self, url: httpx.URL, address: str) -> bytes:
        headers = {
            "host": url.netloc.decode(),
            "accept": "image/*",
            "accept-encoding": "identity",
            "user-agent": "thinkgate",
        }
        target = url.copy_with(host=address)
        extensions = {"sni_hostname": url.raw_host.decode()}  # The certificate must still be that of the name.
        data = bytearray()
        async with (
            httpx.AsyncClient(verify=_ssl_context(), trust_env=False, timeout=None) as http,
            http.stream("GET", target, headers=headers, extensions=extensions) as response,
        ):
            if response.status_code != 200:
                why = f"its host answered with status {response.status_code}"
                if response.is_redirect:
                    why += ", and redirects are not followed"
                raise UnusableMedia(why)
            async for chunk in response.aiter_raw():
                self._claim.add(len(chunk))
                data += chunk
                self._bytes_left -= len(chunk)
                if len(data) > self._max_bytes:
                    raise too_large(self._max_bytes)
                if self._bytes_left < 0:
                    raise UnusableMedia("the request's images together are larger than a body may be (limits.body_mb)")
        return bytes(data)


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()
