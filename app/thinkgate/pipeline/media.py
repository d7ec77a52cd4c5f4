"""Decides what a model is shown of each image, sound or file in a request.

What cannot be shown is an error in the newest user message, which the user can send again without it. In a tool's
result or an earlier turn it becomes a note, since every later request would hold it too.
"""

import asyncio
import base64
import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx
from msgspec.structs import replace

from ..config.schema import MB, Limits
from ..core.errors import bad_request, unsupported
from ..core.limits import Claim, offload
from ..core.request import Image, MediaPart, Part, Request, TextPart, Turn
from ..models.chat_model import ChatModel
from ..templates.instructions import unshown_media

# Makes an Image of a data: URL, or of bytes that were fetched.

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM.{4}\0{4}", re.DOTALL),
}


class UnusableMedia(Exception):
    """Why a part cannot be shown to the model. The words may go into the prompt, so they repeat nothing of it."""


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def from_data_url(url: str, max_bytes: int) -> Image:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise UnusableMedia("its data: URL is not in base64")
    if len(payload) > 2 * max_bytes:
        raise too_large(max_bytes)
    try:
        payload = "".join(payload.split())
        data = base64.b64decode(payload + "=" * (-len(payload) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise UnusableMedia("its data: URL is not valid base64") from None
    if len(data) > max_bytes:
        raise too_large(max_bytes)
    return from_bytes(data)


def from_bytes(data: bytes) -> Image:
    """The type comes from the bytes, since clients often state a wrong one."""
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Image(media_type, base64.b64encode(data).decode())
    raise UnusableMedia("it is not a PNG, JPEG, GIF, WebP or BMP image")


def too_large(max_bytes: int) -> UnusableMedia:
    return UnusableMedia(f"it is larger than {max_bytes / MB:.3g} MB (limits.image_mb)")


# Fetches images, from the hosts that the operator has listed and from nowhere else.
#
# A name is resolved once, and the connection goes to that very address, so a DNS answer cannot turn a listed name into
# a way into the private network. No redirect is followed, and no credentials or cookies are sent.

FETCH_SECONDS = 20.0  # for all of a request's images together
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ImageFetcher:
    """The fetches of one request. `hosts` are a model's `image_hosts`, and `budget` caps the bytes of all images."""

    def __init__(self, hosts: Sequence[str], max_bytes: int, budget: int, claim: Claim) -> None:
        self._names = {host.replace("[", "").replace("]", "") for host in hosts if "/" not in host}
        self._networks = [ip_network(host) for host in hosts if "/" in host]
        self._max_bytes, self._budget, self._claim = max_bytes, budget, claim
        self._deadline = asyncio.get_running_loop().time() + FETCH_SECONDS

    async def fetch(self, text: str) -> bytes:
        try:
            url = httpx.URL(text)
            if url.scheme not in _DEFAULT_PORTS or url.userinfo:
                raise UnusableMedia("its URL must be a data: URL, or an http or https one with no credentials")
            async with asyncio.timeout_at(self._deadline):
                return await self._get(url, await self._address(url))
        except TimeoutError:
            raise UnusableMedia(f"it could not be fetched within {FETCH_SECONDS:g} seconds") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError, UnicodeError) as error:
            raise UnusableMedia(f"it could not be fetched ({type(error).__name__})") from None

    async def _address(self, url: httpx.URL) -> str:
        host, port = url.raw_host.decode(), url.port or _DEFAULT_PORTS[url.scheme]
        literal = _as_address(host)
        if not (self._names & {host, f"{host}:{port}"} or (literal and self._is_listed(literal))):
            raise UnusableMedia("its host is not among this model's image_hosts; send the image as a data: URL")
        if literal:
            return host
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for address in sorted((ip_address(entry[4][0]) for entry in found), key=lambda address: address.version):
            plain = getattr(address, "ipv4_mapped", None) or address
            if plain.is_global or self._is_listed(plain) or (host == "localhost" and plain.is_loopback):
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
        target, extensions = url.copy_with(host=address), {"sni_hostname": url.raw_host.decode()}
        data = bytearray()
        async with (
            httpx.AsyncClient(verify=_authorities(), trust_env=False, timeout=None) as http,
            http.stream("GET", target, headers=headers, extensions=extensions) as response,
        ):
            if response.status_code != 200:
                redirect = ", and redirects are not followed" if response.is_redirect else ""
                raise UnusableMedia(f"its host answered with status {response.status_code}{redirect}")
            async for chunk in response.aiter_raw():
                self._claim.add(len(chunk))
                data += chunk
                self._budget -= len(chunk)
                if len(data) > self._max_bytes:
                    raise too_large(self._max_bytes)
                if self._budget < 0:
                    raise UnusableMedia("the request's images together are larger than a body may be (limits.body_mb)")
        return bytes(data)


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


@cache
def _authorities() -> ssl.SSLContext:
    return httpx.create_ssl_context()


_FETCHES_AT_ONCE = 4
Loader = Callable[[str], Awaitable[Image]]  # given an image's URL; it raises UnusableMedia


async def with_media_shown(request: Request, chat: ChatModel, limits: Limits, claim: Claim) -> Request:
    media = [part for turn in request.turns for part in turn.content if type(part) is MediaPart]
    if not media:
        return request
    fault = await chat.vision.fault() if any(part.url for part in media) else ""
    if not fault and sum(bool(part.url) for part in media) > limits.images:
        raise bad_request(f"A request may hold at most {limits.images} images (limits.images).", media[-1].param)
    return await replace_media(request, fault, ImageLoader(chat, limits, claim).load)


async def replace_media(request: Request, fault: str, load: Loader) -> Request:
    """The request with an Image or a note for each MediaPart. `fault` says why the model cannot see, if it cannot."""
    urls = {part.url for turn in request.turns for part in turn.content if isinstance(part, MediaPart) and part.url}
    loaded: dict[str, Image | UnusableMedia] = {}

    async def load_some() -> None:
        while urls and not fault:
            url = urls.pop()
            try:
                loaded[url] = await load(url)
            except UnusableMedia as error:
                loaded[url] = error

    def shown(part: Part, turn: Turn, is_new: bool) -> Part:
        if not isinstance(part, MediaPart):
            return part
        if turn.role == "system":
            raise unsupported(part.param, f"it holds {part.medium} data, and a system message takes only text")
        if isinstance(found := loaded.get(part.url), Image):
            return found
        if is_new:
            raise unsupported(part.param, str(found or _why_not(part, fault)))
        return TextPart(unshown_media(part.medium, str(found or ""), from_tool=turn.role == "tool"))

    def rewritten() -> Request:
        turns, newest = [*request.turns], _newest_question(request)
        for at, turn in enumerate(turns):
            content = tuple(shown(part, turn, turn.role == "user" and at >= newest) for part in turn.content)
            turns[at] = replace(turn, content=content)
        return replace(request, turns=turns)

    loading = [asyncio.create_task(load_some()) for _ in range(_FETCHES_AT_ONCE)]
    try:
        await asyncio.gather(*loading)
    finally:
        for task in loading:  # after one's error, the others would go on
            task.cancel()
    return await offload(request.size, rewritten)


class ImageLoader:
    """Gets the images of one request, for one model."""

    def __init__(self, chat: ChatModel, limits: Limits, claim: Claim) -> None:
        self._engine, self._max_bytes = chat.engine, int(limits.image_mb * MB)
        self._fetcher = ImageFetcher(chat.config.image_hosts, self._max_bytes, int(limits.body_mb * MB), claim)

    async def load(self, url: str) -> Image:
        if is_data_url(url):
            image = await offload(len(url), lambda: from_data_url(url, self._max_bytes))
        else:
            data = await self._fetcher.fetch(url)
            image = await offload(len(data), lambda: from_bytes(data))
        if image.media_type in self._engine.capabilities.unreadable_images:
            raise UnusableMedia(f"the engine ({self._engine.kind}) cannot read {image.media_type}; send PNG or JPEG")
        return image


def _newest_question(request: Request) -> int:
    """The place of the last message by the user or the model. A user's message from there on is still unanswered."""
    turns = request.turns[:-1] if request.continue_final else request.turns
    return next((at for at in reversed(range(len(turns))) if turns[at].role in ("user", "assistant")), len(turns))


def _why_not(part: MediaPart, fault: str) -> str:
    if part.medium != "image":
        return f"it holds {part.medium} data, and a model can be shown only text and images"
    return f"this model cannot be shown images: {fault}" if part.url else "an image must be given as a URL"
