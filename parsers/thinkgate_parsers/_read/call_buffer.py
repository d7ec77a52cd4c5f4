"""Emits the events of calls, and holds them back while a call may still turn out to be text."""

from .._events import CallArguments, CallEnd, CallStart, Event
from .._format.description import Format
from .._format.writer import new_id
from .wrapped import WrappedArguments


class CallBuffer:
    """The events of the calls being read. They go straight out, unless `hold` was called or calls are sent whole."""

    __slots__ = ("_events", "_format", "_held", "_whole_calls", "_wrapped", "index", "name", "was_sent")

    def __init__(self, events: list[Event], format: Format, *, whole_calls: bool) -> None:
        self._events, self._format, self._whole_calls = events, format, whole_calls
        self._held: list[Event] | None = None
        self._wrapped: WrappedArguments | None = None  # while the arguments may be inside a wrapper
        self.index = 0  # of the next call, over the whole conversation
        self.name = ""  # of the call being read
        self.was_sent = False  # its start has gone out, and cannot be taken back

    def hold(self) -> None:
        """Keeps events back until `release` or `discard`."""
        if self._held is None:
            self._held = []

    def start(self, name: str, wrapped: WrappedArguments | None) -> None:
        self._wrapped = wrapped
        if self._whole_calls:
            self.hold()
        self.name = name
        self.was_sent |= self._held is None
        self._add(CallStart(new_id(self._format, name, self.index), name))
        self.index += 1

    def arguments(self, text: str) -> None:
        if self._wrapped:
            if self._wrapped.holds(text):
                return
            text = "".join(self._wrapped.held)
            self._wrapped = None
        (self._events if self._held is None else self._held).append(CallArguments(text))

    def end(self) -> bool:
        """Adds the arguments' closing brace, which the readers leave out, and the call's end.

        It says whether the arguments were unwrapped.
        """
        unwrapped = None
        if self._wrapped:
            unwrapped = self._wrapped.unwrapped()
            self._add(CallArguments(unwrapped or "".join(self._wrapped.held)))
            self._wrapped = None
        self._add(CallArguments("}"))
        self._add(CallEnd())
        return unwrapped is not None

    def release(self) -> None:
        self._events.extend(self._held or ())
        self.discard()

    def discard(self) -> None:
        self._held, self.was_sent, self.name = None, False, ""

    def _add(self, event: Event) -> None:
        (self._events if self._held is None else self._held).append(event)
