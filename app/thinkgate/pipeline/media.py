"""Decides what a model is shown of each image, sound or file in a request.

After `with_media_shown`, a request holds only text and checked images. What cannot be shown is an error in the newest
user message, which the user can send again without it. In a tool's result, a client's note or an earlier turn, a
sentence takes its place, since every later request would hold it too.

This is the only place where the gateway connects to an address that a client gave.
"""

import asyncio
import base64
import math
import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx
from msgspec.structs import replace

from ..config.schema import MB, Limits
from ..core.errors import bad_request, unsupported
from ..core.limits import Claim, offload
from ..core.request import Image, MediaPart, Part, Request, TextPart, Turn
from ..models.chat_model import ChatModel
from ..templates.instructions import unshown_media

_FETCH_SECONDS = 20.0  # for all of a request's images together
_FETCHES_AT_ONCE = 4
_DEFAULT_PORTS = {"http": 80, "https": 443}
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM.{4}\0{4}", re.DOTALL),
}

Loader = Callable[[str], Awaitable[Image]]  # It is given an image's URL, and may raise UnusableMedia.


class UnusableMedia(Exception):
    """Why a part cannot be shown to the model. The words may go into the prompt, so they repeat nothing of it."""


async def with_media_shown(request: Request, chat: ChatModel, limits: Limits, claim: Claim) -> Request:
    """The request as this model can be shown it."""
    media = _media_of(request)
    if not media:
        return request
    images = [part for part in media if part.url]
    why_no_images = ""
    if images:
        why_no_images = await chat.vision.fault()
    if not why_no_images and len(images) > limits.images:
        request = await offload(request.size, partial(_with_fewer_images, request, len(images), limits.images))
    return await replace_media(request, why_no_images, _ImageLoader(chat, limits, claim).load)


def _with_fewer_images(request: Request, count: int, most: int) -> Request:
    """The request with notes in place of its oldest images, so that an agent that takes screenshots can go on.

    They go a quarter of the limit at a time, since each such change costs the engine its cache of the prompt.
    """
    step = max(most // 4, 1)
    to_drop = math.ceil((count - most) / step) * step
    newest = _newest_message(request)
    turns = []
    for index, turn in enumerate(request.turns):
        content = list(turn.content)
        is_kept = turn.role == "system" or _is_unanswered(turn, index, newest)
        for at, part in enumerate(content):
            if to_drop and not is_kept and isinstance(part, MediaPart) and part.url:
                content[at] = _note_for(part, turn, "the conversation has too many images")
                to_drop -= 1
                count -= 1
        turns.append(replace(turn, content=tuple(content)))
    if count > most:
        message = f"A request may hold at most {most} images (limits.images)."
        raise bad_request(message, _media_of(request)[-1].param)
    return replace(request, turns=turns)


async def replace_media(request: Request, why_no_images: str, load: Loader) -> Request:
    """The request with an Image or a note for each MediaPart. `why_no_images` is "" if the model can see."""
    loaded: dict[str, Image | UnusableMedia] = {}
    if not why_no_images:
        loaded = await _load_all({part.url for part in _media_of(request) if part.url}, load)

    def shown(part: Part, turn: Turn, is_unanswered: bool) -> Part:
        if not isinstance(part, MediaPart):
            return part
        if turn.role == "system":
            raise unsupported(part.param, f"it holds {part.medium} data, and a system message takes only text")
        found = loaded.get(part.url)
        if isinstance(found, Image):
            return found
        why_unusable = str(found or "")
        if is_unanswered:
            raise unsupported(part.param, why_unusable or _why_not_loaded(part, why_no_images))
        return _note_for(part, turn, why_unusable)

    def rewritten() -> Request:
        newest = _newest_message(request)
        turns = []
        for index, turn in enumerate(request.turns):
            is_unanswered = _is_unanswered(turn, index, newest)
            content = tuple(shown(part, turn, is_unanswered) for part in turn.content)
            turns.append(replace(turn, content=content))
        return replace(request, turns=turns)

    return await offload(request.size, rewritten)


def _note_for(part: MediaPart, turn: Turn, why_unusable: str) -> TextPart:
    is_from_tool = turn.role == "tool" or turn.is_note
    return TextPart(unshown_media(part.medium, why_unusable, from_tool=is_from_tool))


def _is_unanswered(turn: Turn, index: int, newest: int) -> bool:
    return turn.role == "user" and not turn.is_note and index >= newest


def _media_of(request: Request) -> list[MediaPart]:
    return [part for turn in request.turns for part in turn.content if type(part) is MediaPart]


def _newest_message(request: Request) -> int:
    """The index of the last message by the user or the model. One that the model is to continue does not count."""
    turns = request.turns
    if request.continue_final:
        turns = turns[:-1]
    for index in reversed(range(len(turns))):
        if turns[index].role in ("user", "assistant") and not turns[index].is_note:
            return index
    return len(turns)


def _why_not_loaded(part: MediaPart, why_no_images: str) -> str:
    if part.medium != "image":
        return f"it holds {part.medium} data, and a model can be shown only text and images"
    if not part.url:
        return "an image must be given as a URL"
    return f"this model cannot be shown images: {why_no_images}"


async def _load_all(urls: set[str], load: Loader) -> dict[str, Image | UnusableMedia]:
    """Loads a few at a time, and empties `urls` as it goes."""
    loaded: dict[str, Image | UnusableMedia] = {}

    async def load_some() -> None:
        while urls:
            url = urls.pop()
            try:
                loaded[url] = await load(url)
            except UnusableMedia as error:
                loaded[url] = error

    tasks = [asyncio.create_task(load_some()) for _ in range(_FETCHES_AT_ONCE)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:  # After one's error, the others would go on.
            task.cancel()
    return loaded


class _ImageLoader:
    """Gets the images of one request, for one model."""

    def __init__(self, chat: ChatModel, limits: Limits, claim: Claim) -> None:
        self._engine = chat.engine
        self._claim = claim
        self._max_bytes = int(limits.image_mb * MB)
        self._fetcher = _ImageFetcher(chat.config.image_hosts, self._max_bytes, int(limits.body_mb * MB), claim)

    async def load(self, url: str) -> Image:
        if url[:5].lower() == "data:":
            image = await offload(len(url), lambda: _from_data_url(url, self._max_bytes))
        else:
            data = await self._fetcher.fetch(url)
            image = await offload(len(data), lambda: _from_bytes(data))
        if image.media_type in self._engine.capabilities.unreadable_images:
            raise UnusableMedia(f"the engine ({self._engine.kind}) cannot read {image.media_type}; send PNG or JPEG")
        self._claim.add(len(image.base64) // 2)  # for its copies, of which it has more than a text has
        return image


def _from_data_url(url: str, max_bytes: int) -> Image:
    """Takes base64 in either alphabet, with or without its padding, and with any white space."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise UnusableMedia("its data: URL is not in base64")
    if len(payload) > 2 * max_bytes:  # This is surely too large, so it is not decoded.
        raise _too_large(max_bytes)
    payload = "".join(payload.split())
    padding = "=" * (-len(payload) % 4)
    try:
        data = base64.b64decode(payload + padding, altchars=b"-_", validate=True)
    except ValueError:
        raise UnusableMedia("its data: URL is not valid base64") from None
    if len(data) > max_bytes:
        raise _too_large(max_bytes)
    return _from_bytes(data)


def _from_bytes(data: bytes) -> Image:
    """The type comes from the bytes, since clients often state a wrong one."""
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Image(media_type, base64.b64encode(data).decode())
    raise UnusableMedia("it is not a PNG, JPEG, GIF, WebP or BMP image")


def _too_large(max_bytes: int) -> UnusableMedia:
    return UnusableMedia(f"it is larger than {max_bytes / MB:.3g} MB (limits.image_mb)")


class _ImageFetcher:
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
                    raise _too_large(self._max_bytes)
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
