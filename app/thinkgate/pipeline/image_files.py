"""Reads an image from a client's bytes, and tells whether an engine will be able to decode it."""

import base64
import re

from ..config.schema import MB
from ..core.request import Image

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "image/bmp": re.compile(rb"BM.{4}\0{4}", re.DOTALL),
}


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


def too_large(max_bytes: int) -> UnusableMedia:
    return UnusableMedia(f"it is larger than {max_bytes / MB:.3g} MB (limits.image_mb)")
