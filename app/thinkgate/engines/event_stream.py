"""Splits an engine's stream into frames, and has each decoded. frames.py says what a frame holds."""

import codecs
import re
from collections.abc import Callable

from ..core.completion import Delta
from ..core.errors import ApiError
from . import failures
from .frames import AbortingFrame

DATA_FIELD = b"data:"
_CR = ord("\r")  # It is searched for as a number, which is several times as fast.
_OTHER_FIELD = re.compile(rb"[\w.-]*:|(data|event|id|retry)$")  # or a comment, which is a field with no name

# Turns one frame's JSON into a delta, or into None if it is no part of the reply. It raises ApiError for an error
# frame, and ValueError for anything unreadable.
FrameDecoder = Callable[[bytes], Delta | None]


class FrameReader:
    """Reads one stream of server-sent events or JSON lines, and decodes each frame into a delta.

    It keeps a failure in `error` and does not raise it, so that the deltas before it still reach the client. Lines are
    split as bytes, since the functions that split text also break at U+2028.

    Nearly every frame is one line, so each line is decoded as it comes. One that is not JSON alone may be the first of
    several, and is decoded with them at the end of its event.
    """

    def __init__(self, decode: FrameDecoder, max_frame: int, prefix: bytes = DATA_FIELD) -> None:
        self._decode = decode
        self._prefix = prefix
        self._prefix_length = len(prefix)
        self._max_frame = max_frame
        self._partial = bytearray()  # a line whose end has not come
        self._long_frame = bytearray()  # the lines so far of a frame that has several
        self._ended_in_cr = False  # the last read did, so an LF that follows ends no further line
        self.error: ApiError | None = None
        self.finished = False  # a delta has had a finish reason
        self.done = False  # [DONE] has come

    def feed(self, data: bytes) -> list[Delta]:
        """Takes the bytes of one read, and gives the deltas of the frames that they complete."""
        if self._ended_in_cr or _CR in data:
            data = self._with_only_lf(data)
        deltas: list[Delta] = []
        lines = data.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        for line in lines:
            if not line and not self._long_frame:
                continue
            if self.error:
                break
            if len(line) > self._max_frame:
                self._refuse_size()
            elif self._long_frame or not line.startswith(self._prefix):
                self._read_rare_line(line, deltas)
            elif not self._read_frame(line[self._prefix_length :], deltas):
                self._begin_long_frame(line[self._prefix_length :])
        if rest:
            self._partial += rest
            if len(self._partial) > self._max_frame and not self.error:
                self._refuse_size()
        return deltas

    def _with_only_lf(self, data: bytes) -> bytes:
        """A line may also end in CRLF, or in CR alone."""
        if self._ended_in_cr:
            data = data.removeprefix(b"\n")
        self._ended_in_cr = data.endswith(b"\r")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _read_frame(self, payload: bytes, deltas: list[Delta]) -> bool:
        """Adds the frame's delta, if it has one. It says whether the frame could be read."""
        try:
            delta = self._decode(payload)
        except (ValueError, RecursionError):
            word = payload.strip()
            if word == b"[DONE]":
                self.done = True
            return word in (b"[DONE]", b"")
        except ApiError as error:
            self.error = error
        except AbortingFrame as frame:
            if frame.delta.text or frame.delta.ids:
                deltas.append(frame.delta)
            self.error = failures.aborted()
        else:
            if delta is not None:
                deltas.append(delta)
                if delta.finish:
                    self.finished = True
        return True

    def _begin_long_frame(self, payload: bytes) -> None:
        if self._prefix:
            self._long_frame += payload
        else:  # In JSON lines, no frame has more than one.
            self._refuse_frame()

    def _read_rare_line(self, line: bytes, deltas: list[Delta]) -> None:
        """Any line but the first of a frame."""
        line = line.removeprefix(codecs.BOM_UTF8)
        if not line.strip():
            self._end_long_frame(deltas)
        elif line.startswith(self._prefix):
            self._long_frame += b"\n" + line[self._prefix_length :]
            if len(self._long_frame) > self._max_frame:
                self._refuse_size()
        elif line[:6].lower() == b"error:":
            self.error = failures.from_reply(200, line[6:])
        elif not _OTHER_FIELD.match(line):
            self.error = failures.broken("it sent a line that is not part of an event stream")

    def _end_long_frame(self, deltas: list[Delta]) -> None:
        payload = bytes(self._long_frame)
        self._long_frame.clear()
        if not self._read_frame(payload, deltas):
            self._refuse_frame()

    def _refuse_frame(self) -> None:
        self.error = failures.broken("it sent a frame that is not a valid completion")

    def _refuse_size(self) -> None:
        self.error = failures.broken(f"it sent a frame of more than {self._max_frame} bytes (limits.frame_mb)")
