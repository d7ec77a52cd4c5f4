"""Checks that a reply holds what its request demands. Engines drop constraints without a word."""

import asyncio
from collections import Counter

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Text

from ..core.errors import ApiError, bad_output
from ..core.events import Event, Finish
from ..core.request import Tool
from .phases import Goal
from .validation import check_json, check_schema


class ReplyChecker:
    """Sees each batch of one choice's events before the client does, and raises if the reply misses its goal.

    A call that misses its schema is added to `failed_calls`.
    """

    def __init__(self, goal: Goal, failed_calls: Counter[str]) -> None:
        self._goal, self._failed_calls = goal, failed_calls
        self._tools = {tool.name: tool for tool in goal.tools if tool.strict or goal.is_strict(tool)}
        self._answer: list[str] = []
        self._arguments: list[str] = []
        self._tool: Tool | None = None  # that of the call being read, if it is to be checked
        self._has_tried_call = self._has_call = False

    @property
    def has_work(self) -> bool:
        return bool(self._tools) or self._goal.must_call or self._goal.answer_schema is not None

    async def check(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Text(text) if self._goal.answer_schema is not None:
                    self._answer.append(text)
                case CallArguments(text) if self._tool:
                    self._arguments.append(text)
                case CallStart(name=name):
                    self._tool, self._arguments, self._has_tried_call = self._tools.get(name), [], True
                case CallAbort():
                    self._has_tried_call = True
                case CallEnd():
                    self._has_call = True
                    if self._tool:
                        await self._check_call(self._tool, "".join(self._arguments))
                case Finish(reason) if reason != "length" and not self._has_call:
                    await self._check_reply()

    async def _check_call(self, tool: Tool, arguments: str) -> None:
        """Checks a call before its closing brace is sent, since clients run whatever looks complete."""
        if miss := await asyncio.to_thread(_miss_of, tool, arguments):
            self._failed_calls["off_schema"] += 1
            if tool.strict and self._goal.constrains_calls:  # otherwise nothing could have been promised
                raise miss

    async def _check_reply(self) -> None:
        """Checks a reply that has no call."""
        if self._goal.must_call:
            what = "its call was malformed" if self._has_tried_call else "it named no offered tool"
            raise bad_output(f"tool_choice requires a call, but the model did not make one: {what}.")
        if self._goal.answer_schema is not None:
            await asyncio.to_thread(check_json, "".join(self._answer), self._goal.answer_schema, "answer")


def _miss_of(tool: Tool, arguments: str) -> ApiError | None:
    """How the arguments miss the tool's schema, if they do. A schema that is not valid cannot be missed."""
    try:
        check_schema(tool.parameters, "tools")
    except ApiError:
        return None
    try:
        check_json(arguments, tool.parameters, f"call to {tool.name}")
    except ApiError as miss:
        return miss
    return None
