"""Decides what a model is shown of each image, sound or file in a request.

What cannot be shown is an error in the newest user message, which the user can send again without it. In a tool's
result or an earlier turn it becomes a note, since every later request would hold it too.
"""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ..config.schema import MB, Limits
from ..core.errors import bad_request, unsupported
from ..core.limits import Claim, offload
from ..core.request import Image, MediaPart, Part, Request, TextPart, Turn
from ..media.decoding import UnusableMedia, from_bytes, from_data_url, is_data_url
from ..media.fetching import ImageFetcher
from ..models.chat_model import ChatModel
from ..templates.instructions import unshown_media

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
