"""Reads an image from a client's bytes, and tells whether an engine will be able to decode it.

An engine refuses a whole prompt for one damaged image, and every later turn would hold that image too.
"""

import asyncio
import base64
import hashlib
import io
import re
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
from cachetools import LRUCache

from ..config.schema import MB
from ..core.context import cache_scope
from ..core.limits import offload
from ..core.request import Image

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM.{4}\0{4}", re.DOTALL),
}
_MOST_PIXELS_OF_AN_IMAGE = 2**24  # to decode; they take 64 MB
_MOST_PIXELS_OF_A_REQUEST = 2**27  # about a second's work
_END_OF_PNG = b"IEND"

# Whether each image was whole, by its owner and its hash. An agent sends all its screenshots again on every turn.
_verdicts = LRUCache[tuple[str, bytes], bool](maxsize=8192)
# Decoding cannot be interrupted, so it has a thread of its own, where it holds up no text.
_decoder = ThreadPoolExecutor(1, "thinkgate-images")


class UnusableMedia(Exception):
    """Why a part cannot be shown to the model. The words may go into the prompt, so they repeat nothing of it."""


def from_data_url(url: str, max_bytes: int) -> Image:
    """Takes base64 in either alphabet, with or without its padding, and with any white space."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise UnusableMedia("its data: URL is not in base64")
    if len(payload) > 2 * max_bytes:  # This is surely too large, so it is not decoded.
        raise too_large(max_bytes)
    payload = "".join(payload.split())
    padding = "=" * (-len(payload) % 4)
    try:
        data = base64.b64decode(payload + padding, altchars=b"-_", validate=True)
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


class DamageCheck:
    """Checks the images of one request.

    A short file may hold many pixels, so only so many are decoded. Of any further image, only the structure is checked.
    """

    def __init__(self) -> None:
        self._pixels_left = _MOST_PIXELS_OF_A_REQUEST

    async def check(self, image: Image) -> None:
        """Raises if the image is cut short, or cannot be decoded."""
        digest = await offload(len(image.base64), lambda: hashlib.sha256(image.base64.encode()).digest(), is_light=True)
        key = (cache_scope(), digest)
        is_whole = _verdicts.get(key)
        if is_whole is None:
            is_whole = await asyncio.get_running_loop().run_in_executor(_decoder, self._is_whole, image)
            _verdicts[key] = is_whole
        if not is_whole:
            raise UnusableMedia("it is damaged, or cut short")

    def _is_whole(self, image: Image) -> bool:
        data = base64.b64decode(image.base64)
        kind = image.media_type.removeprefix("image/").upper()
        if kind == "PNG" and _END_OF_PNG not in data:  # Pillow does without it, and llama.cpp does not.
            return False
        try:
            with PIL.Image.open(io.BytesIO(data), formats=[kind]) as picture:
                pixels = picture.width * picture.height
                if pixels <= min(self._pixels_left, _MOST_PIXELS_OF_AN_IMAGE):
                    self._pixels_left -= pixels
                    picture.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
                    picture.load()
                else:
                    picture.verify()
        except PIL.Image.DecompressionBombError:
            return True  # It is only very large, which is for the engine to judge.
        except Exception:  # Each format's decoder has errors of its own.
            return False
        return True


def too_large(max_bytes: int) -> UnusableMedia:
    return UnusableMedia(f"it is larger than {max_bytes / MB:.3g} MB (limits.image_mb)")
