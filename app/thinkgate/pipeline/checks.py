"""Checks that a reply holds what its request demands. Engines drop constraints without a word."""

import asyncio

from thinkgate_parsers import CallAbort, CallEnd, CallStart

from ..core.errors import bad_output
from ..core.events import Event, Finish, message_of
from .planner import Goal
from .validation import check_json


class ReplyChecker:
    """Sees each batch of one choice's events before the client does, and raises if the reply misses its goal."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._events: list[Event] = []
        self._awaits_call = goal.constrains_calls

    async def check(self, events: list[Event]) -> None:
        self._events += events
        if self._awaits_call and CallEnd() in events:
            self._awaits_call = False
            await self._check_forced_call()
        if events and isinstance(events[-1], Finish) and events[-1].reason != "length":
            await self._check_reply()

    async def _check_forced_call(self) -> None:
        """Checks a strict call before its closing brace is sent, since clients run whatever looks complete."""
        call = message_of(self._events).calls[0]
        tool = next(tool for tool in self._goal.tools if tool.name == call.name)
        if tool.strict:
            await asyncio.to_thread(check_json, call.arguments, tool.parameters, f"call to {call.name}")

    async def _check_reply(self) -> None:
        message, schema = message_of(self._events), self._goal.answer_schema
        if message.calls:
            return
        if self._goal.must_call:
            tried = any(isinstance(event, CallStart | CallAbort) for event in self._events)
            what = "its call was malformed" if tried else "it named no offered tool"
            raise bad_output(f"tool_choice requires a call, but the model did not make one: {what}.")
        if schema is not None:
            await asyncio.to_thread(check_json, message.content, schema, "answer")
