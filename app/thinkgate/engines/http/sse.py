"""Reads the event stream of /v1/completions. Lines are split on bytes: text splitters also break at U+2028."""

from typing import Any

import msgspec
from msgspec import Struct

from ...core.errors import ApiError
from ...core.request import Json
from . import failures


class CompletionChoice(Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None


class CacheUse(Struct, gc=False):
    cached_tokens: int | None = None


class CompletionUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: CacheUse | None = None


class Timings(Struct, gc=False):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class Frame(Struct, gc=False):
    choices: list[CompletionChoice] | None = None
    usage: CompletionUsage | None = None
    timings: Timings | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(Frame).decode
FINISHES = {"stop": "stop", "eos": "stop", "length": "length", "repetition": "length"}


class FrameReader:
    """A failure is kept in `error`, not raised, so that the frames before it still reach the client."""

    def __init__(self, max_frame: int) -> None:
        self._max_frame = max_frame
        self._partial = bytearray()
        self.error: ApiError | None = None
        self.done = False

    def feed(self, data: bytes) -> list[Frame]:
        *lines, rest = data.split(b"\n")
        if self._partial and lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        frames = []
        for line in lines:
            if not line or self.error:
                continue
            if len(line) > self._max_frame:
                self._refuse_size()
            elif line.startswith(b"data:"):
                try:
                    frame = _decode(line[5:])
                except (ValueError, RecursionError):
                    self._read_other(line[5:].strip())
                    continue
                if frame.error or frame.object == "error":
                    self.error = failures.from_reply(200, line[5:])
                else:
                    frames.append(frame)
            elif line.startswith(b"error:"):
                self.error = failures.from_reply(200, line[6:])
            elif line.strip() and not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self.error = failures.broken("it sent a line that is not part of an event stream")
        if len(self._partial) > self._max_frame and not self.error:
            self._refuse_size()
        return frames

    def _read_other(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self.done = True
        elif payload:
            self.error = failures.broken("it sent a frame that is not a valid completion")

    def _refuse_size(self) -> None:
        self.error = failures.broken(f"it sent a frame of more than {self._max_frame} bytes (limits.frame_mb)")


def chat_logprobs(logprobs: Json) -> list[Json]:
    """llama.cpp sends Chat's shape. The others send parallel arrays."""

    def entry(token: str, logprob: float | None, raw: list[int] | None = None) -> Json:
        return {"token": token, "logprob": -9999.0 if logprob is None else logprob, "bytes": raw or [*token.encode()]}

    def native(item: Json) -> Json:
        return entry(item["token"], item["logprob"], item.get("bytes"))

    try:
        if "content" in logprobs:
            rows = [
                (native(item), [*map(native, item.get("top_logprobs") or ())]) for item in logprobs["content"] or ()
            ]
        else:
            tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
            columns = zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
            rows = [(entry(token, p), [entry(*pair) for pair in (top or {}).items()]) for token, p, top in columns]
        return [own | {"top_logprobs": sorted(top, key=lambda other: -other["logprob"])} for own, top in rows]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise failures.broken("it sent log probabilities in an unknown shape") from None
