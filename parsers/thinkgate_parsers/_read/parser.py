"""The parser: text goes in as it arrives, and events come out. It serves one reply and is never reset."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._events import CallAbort, CallEnd, CallStart, Event, Message, fold, merged
from .._format.description import Format, find_format
from .._format.prefills import Thinking, starting_mode
from .channels import ChannelReader, open_message
from .cursor import Cursor
from .inline import InlineReader
from .output import Output
from .state import ReaderState

Tools = Iterable[Mapping[str, Any]] | None


class Parser:
    """A streaming parser for one reply.

    `prompt` is the rendered prompt, whose end sets the thinking mode. `tools` are in OpenAI's shape. With an empty
    list, call-shaped text is content. With None, any call counts. `recover` has slips with one possible reading read
    that way.
    """

    def __init__(
        self,
        format: Format | str,
        *,
        prompt: str = "",
        tools: Tools = None,
        whole_calls: bool = False,
        recover: bool = True,
    ) -> None:
        format = find_format(format) if isinstance(format, str) else format
        functions = (tool.get("function", tool) for tool in tools or ())
        schemas = {function["name"]: function.get("parameters") for function in functions}
        expects_calls = tools is None or bool(schemas)
        self._cursor = Cursor()
        self._output = self._new_output(format, expects_calls, whole_calls)
        mode = starting_mode(prompt, format)
        self._state = ReaderState(
            format, self._cursor, self._output, schemas, expects_calls, mode, prompt[-200:].rstrip()
        )
        self._state.recover = recover
        if format.channels:
            self._reader = ChannelReader(self._state, format.channels).read()
            self.prefill(open_message(prompt, format.channels))
        else:
            self._reader = InlineReader(self._state).read()

    def feed(self, text: str) -> list[Event]:
        """Reads the next piece of text, and gives the events that are now certain."""
        if text and self._cursor.push(text):
            next(self._reader, None)
        pending = self._output.events
        events = merged(pending) if len(pending) > 1 else pending.copy()
        pending.clear()
        return events

    def finish(self, *, cut: bool = False) -> list[Event]:
        """Ends the reply. `cut` says that the token limit ended it, and not the model."""
        self._cursor.ended, self._cursor.truncated = True, cut
        next(self._reader, None)
        self._output.finish()
        return self.feed("")

    def prefill(self, text: str) -> None:
        """Reads the part of the turn that the client wrote. Only a call that it leaves open is reported."""
        self._prefill([text])

    def _new_output(self, format: Format, expects_calls: bool, whole_calls: bool) -> Output:
        return Output(format, expects_calls=expects_calls, whole_calls=whole_calls)

    def _prefill(self, pieces: Iterable[str]) -> None:
        self._state.in_prefill = True
        events = merged([event for piece in pieces for event in self.feed(piece)])
        self._state.in_prefill = False
        self._output.recoveries.clear()
        self._cursor.release_unread()
        events += self.feed("")
        self._output.drop_pending_whitespace()
        edges = [at for at, event in enumerate(events) if isinstance(event, CallStart | CallEnd | CallAbort)]
        if edges and isinstance(events[edges[-1]], CallStart):
            self._output.events += events[edges[-1] :]

    @property
    def thinking(self) -> Thinking:
        return self._state.thinking


def parse(
    text: str, format: Format | str, *, prompt: str = "", tools: Tools = None, cut: bool = False, recover: bool = True
) -> Message:
    """A whole reply, through the same parser."""
    parser = Parser(format, prompt=prompt, tools=tools, whole_calls=True, recover=recover)
    return fold(parser.feed(text) + parser.finish(cut=cut))
