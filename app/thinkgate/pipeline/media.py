"""Decides what a model is shown of each image, sound or file in a request.

After `with_media_shown`, a request holds only text and checked images. What cannot be shown is an error in the newest
user message, which the user can send again without it. In a tool's result, a client's note or an earlier turn, a
sentence takes its place, since every later request would hold it too.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from ..config.schema import MB, Limits
from ..core.errors import bad_request, unsupported
from ..core.limits import Claim, offload
from ..core.request import Image, MediaPart, Part, Request, TextPart, Turn
from ..models.chat_model import ChatModel
from ..templates.instructions import unshown_media
from .image_fetching import ImageFetcher
from .image_files import DamageCheck, UnusableMedia, from_bytes, from_data_url

_FETCHES_AT_ONCE = 4

Loader = Callable[[str], Awaitable[Image]]  # It is given an image's URL, and may raise UnusableMedia.


async def with_media_shown(request: Request, chat: ChatModel, limits: Limits, claim: Claim) -> Request:
    """The request as this model can be shown it."""
    media = _media_of(request)
    if not media:
        return request
    images = [part for part in media if part.url]
    why_no_images = ""
    if images:
        why_no_images = await chat.vision.fault()
        chat.vision.warn_once(why_no_images)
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
        self._damage = DamageCheck()
        self._max_bytes = int(limits.image_mb * MB)
        self._fetcher = ImageFetcher(chat.config.image_hosts, self._max_bytes, int(limits.body_mb * MB), claim)

    async def load(self, url: str) -> Image:
        if url[:5].lower() == "data:":
            image = await offload(len(url), lambda: from_data_url(url, self._max_bytes))
        else:
            data = await self._fetcher.fetch(url)
            image = await offload(len(data), lambda: from_bytes(data))
        if image.media_type in self._engine.capabilities.unreadable_images:
            raise UnusableMedia(f"the engine ({self._engine.kind}) cannot read {image.media_type}; send PNG or JPEG")
        await self._damage.check(image)
        self._claim.add(len(image.base64) // 2)  # for its copies, of which it has more than a text has
        return image
