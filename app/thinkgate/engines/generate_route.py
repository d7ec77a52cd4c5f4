"""The frames of /generate, which SGLang and LMDeploy both have, as deltas."""

from typing import Any

import msgspec
from msgspec import Struct

from ..core.completion import Delta, TokenCounts
from ..core.json import Json
from .completions import finish_of
from .http import failures

GENERATE = "/generate"


class _GenerateMeta(Struct, gc=False):
    """A frame's `meta_info`."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Json | None = None


class _GenerateFrame(Struct, gc=False):
    """The fields of a frame that the gateway reads."""

    text: str = ""
    meta_info: _GenerateMeta | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_GenerateFrame).decode


class GenerateDecoder:
    """The decoder of one stream's frames. With `cumulative`, each frame has all the text so far."""

    def __init__(self, *, cumulative: bool = False) -> None:
        self._cumulative, self._seen = cumulative, 0

    def decode(self, data: bytes) -> Delta:
        frame = _decode(data)
        if frame.error or (meta := frame.meta_info) is None:
            raise failures.from_reply(200, data)
        text = frame.text
        if self._cumulative:
            text, self._seen = text[self._seen :], max(len(text), self._seen)
        counts = TokenCounts(meta.prompt_tokens or 0, meta.cached_tokens or 0, meta.completion_tokens or 0)
        if not (reason := meta.finish_reason):
            return Delta(text, None, counts)
        if reason.get("message"):  # SGLang's way to refuse a request that it has already begun
            raise failures.from_reply(int(reason.get("status_code") or 500), msgspec.json.encode(reason))
        return Delta(text or None, finish_of(str(reason.get("type"))), counts)
