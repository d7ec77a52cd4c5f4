"""Reads an engine's server-sent events. Lines are split as bytes, since text splitters also break at U+2028."""

from collections.abc import Callable

from ...core.completion import Delta
from ...core.errors import ApiError
from . import failures

# Turns one frame's JSON into a delta. It raises ApiError for an error frame, and ValueError for anything unreadable.
FrameDecoder = Callable[[bytes], Delta]


class FrameReader:
    """The reader of one stream. It keeps a failure in `error`, so that the deltas before it still reach the client."""

    def __init__(self, decode: FrameDecoder, max_frame: int) -> None:
        self._decode, self._max_frame = decode, max_frame
        self._partial = bytearray()
        self.error: ApiError | None = None
        self.finished = False  # a delta has had a finish reason
        self.done = False  # [DONE] has come

    def feed(self, data: bytes) -> list[Delta]:
        lines, deltas = data.split(b"\n"), []
        if self._partial or lines[-1]:
            self._join_partial(lines)
        for line in filter(None, lines):
            if self.error:
                break
            if len(line) > self._max_frame:
                self._refuse_size()
            elif line.startswith(b"data:"):
                try:
                    delta = self._decode(line[5:])
                except (ValueError, RecursionError):
                    self._read_other(line[5:].strip())
                except ApiError as error:
                    self.error = error
                else:
                    deltas.append(delta)
                    if delta.finish:
                        self.finished = True
            elif line.startswith(b"error:"):
                self.error = failures.from_reply(200, line[6:])
            elif line.strip() and not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self.error = failures.broken("it sent a line that is not part of an event stream")
        if self._partial and len(self._partial) > self._max_frame and not self.error:
            self._refuse_size()
        return deltas

    def _join_partial(self, lines: list[bytes]) -> None:
        """Completes the first line with what was left from the last read, and keeps the last line for the next."""
        rest = lines.pop()
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest

    def _read_other(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self.done = True
        elif payload:
            self.error = failures.broken("it sent a frame that is not a valid completion")

    def _refuse_size(self) -> None:
        self.error = failures.broken(f"it sent a frame of more than {self._max_frame} bytes (limits.frame_mb)")
