"""Splits an engine's stream into frames, and has each decoded. frames.py says what a frame holds."""

from collections.abc import Callable

from ..core.completion import Delta
from ..core.errors import ApiError
from . import failures
from .frames import AbortingFrame

DATA_FIELD = b"data:"
_IGNORED_LINES = (b":", b"event:", b"id:", b"retry:")

# Turns one frame's JSON into a delta, or into None if it is no part of the reply. It raises ApiError for an error
# frame, and ValueError for anything unreadable.
FrameDecoder = Callable[[bytes], Delta | None]


class FrameReader:
    """Reads one stream of server-sent events or JSON lines, and decodes each frame into a delta.

    It keeps a failure in `error` and does not raise it, so that the deltas before it still reach the client. Lines are
    split as bytes, since the functions that split text also break at U+2028.
    """

    def __init__(self, decode: FrameDecoder, max_frame: int, prefix: bytes = DATA_FIELD) -> None:
        self._decode = decode
        self._prefix = prefix
        self._prefix_length = len(prefix)
        self._max_frame = max_frame
        self._partial = bytearray()  # a line whose end has not come
        self.error: ApiError | None = None
        self.finished = False  # a delta has had a finish reason
        self.done = False  # [DONE] has come

    def feed(self, data: bytes) -> list[Delta]:
        """Takes the bytes of one read, and gives the deltas of the frames that they complete."""
        deltas = []
        lines = data.split(b"\n")
        if self._partial or lines[-1]:
            self._join_partial(lines)
        for line in filter(None, lines):
            if self.error:
                break
            if len(line) > self._max_frame:
                self._refuse_size()
            elif line.startswith(self._prefix):
                payload = line[self._prefix_length :]
                try:
                    delta = self._decode(payload)
                except (ValueError, RecursionError):
                    self._read_undecodable(payload.strip())
                except ApiError as error:
                    self.error = error
                except AbortingFrame as frame:
                    if frame.delta.text or frame.delta.ids:
                        deltas.append(frame.delta)
                    self.error = failures.aborted()
                else:
                    if delta is None:
                        continue
                    deltas.append(delta)
                    if delta.finish:
                        self.finished = True
            elif line.strip():
                self._read_other_line(line)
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

    def _read_undecodable(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self.done = True
        elif payload:
            self.error = failures.broken("it sent a frame that is not a valid completion")

    def _read_other_line(self, line: bytes) -> None:
        if line.startswith(b"error:"):
            self.error = failures.from_reply(200, line.removeprefix(b"error:"))
        elif not line.startswith(_IGNORED_LINES):
            self.error = failures.broken("it sent a line that is not part of an event stream")

    def _refuse_size(self) -> None:
        self.error = failures.broken(f"it sent a frame of more than {self._max_frame} bytes (limits.frame_mb)")
