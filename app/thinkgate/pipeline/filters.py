"""Holds one choice's events to what the request allows: its stop strings, its number of calls and its schemas."""

import asyncio

from thinkgate_parsers import CallAbort, CallEnd, CallStart, Event, fold

from ..core.errors import bad_output
from ..core.request import Request
from .planner import parameters_of
from .stops import StopMatcher
from .validation import check_answer


class Controls:
    def __init__(self, request: Request, *, checks_call: bool) -> None:
        self._request = request
        self._stops = StopMatcher(request.stop) if request.stop else None
        self._one_call = bool(request.tools) and (not request.parallel_calls or request.forced_tool is not None)
        self._checks_call = checks_call
        self._kept: list[Event] | None = [] if request.answer_schema is not None or request.must_call else None
        self.active = bool(self._stops or self._one_call or self._kept is not None)
        self._call_sent = self.call_unchecked = False
        self.halted = False  # the reply is over, whatever the engine goes on to write

    def apply(self, events: list[Event], *, final: bool = False) -> list[Event]:
        if self.halted:
            return []
        if self._stops:
            events = self._stops.filter(events, final=final)
            self.halted = self._stops.matched
        if self._one_call:
            events = self._through_first_call(events)
        if self._kept is not None:
            self._kept += events
        if self._checks_call and CallEnd() in events:
            self._checks_call, self.call_unchecked = False, True
        return events

    def _through_first_call(self, events: list[Event]) -> list[Event]:
        for at, event in enumerate(events):
            self._call_sent |= isinstance(event, CallStart)
            if self._call_sent and isinstance(event, CallEnd | CallAbort):
                self.halted = True
                return events[: at + 1]
        return events

    async def check_call(self) -> None:
        """Runs before a forced call's closing brace is sent, since clients run whatever looks complete."""
        if not self.call_unchecked:
            return
        self.call_unchecked = False
        call = fold(self._kept or ()).calls[0]
        if any(tool["function"].get("strict") for tool in self._request.tools if tool["function"]["name"] == call.name):
            schema = parameters_of(self._request, call.name)
            await asyncio.to_thread(check_answer, call.arguments, schema, f"call to {call.name}")

    async def check_reply(self) -> None:
        """For a reply that was not cut by the token limit."""
        if self._kept is None:
            return
        message, schema = fold(self._kept), self._request.answer_schema
        if message.calls:
            return
        if self._request.must_call:
            tried = any(isinstance(event, CallStart | CallAbort) for event in self._kept)
            what = "its call was malformed" if tried else "it named no offered tool"
            raise bad_output(f"tool_choice requires a call, but the model did not make one: {what}.")
        if schema is not None:
            await asyncio.to_thread(check_answer, message.content, schema, "answer")
