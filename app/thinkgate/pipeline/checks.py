"""Checks that a reply holds what its request demands: a call where one is required, and JSON that fits its schema.

Engines drop constraints without a word, so a constraint is never trusted. Every check comes before the event that
would tell a client that the call or the answer is complete. The schemas themselves are applied in a child process.
"""

from collections.abc import Callable
from functools import partial

from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Text

from ..core.errors import BAD_OUTPUT, AnswerOffSchema, ApiError, bad_output, bad_request
from ..core.events import Event, Finish
from ..core.isolation import isolated
from ..core.json import Json
from ..core.request import Tool
from ..core.trace import Problem
from .planner import Goal
from .schemas import arguments_error, json_error, schema_error


async def check_schemas(schemas: list[Json], param: str) -> None:
    """Refuses a schema that cannot be applied, before an engine is asked to. `param` is the field that holds them."""
    size = len(encode(schemas))
    error = await isolated(partial(schema_error, schemas), f"Checking '{param}'", size)
    if error:
        raise bad_request(f"'{param}' {error}", param)


class ReplyChecker:
    """Sees each batch of one choice's events before the client does, and raises if the reply falls short of its goal.

    A call that does not fit its schema is also added to `failed_calls`, even where it is passed on. With `shortfalls`,
    nothing is raised for a reply's faults. Those that are no call's are added to that list instead.
    """

    def __init__(self, goal: Goal, failed_calls: list[str], shortfalls: list[Problem] | None) -> None:
        self._goal = goal
        self._shortfalls = shortfalls
        self._failed_calls = failed_calls
        self._checked_tools = {tool.name: tool for tool in goal.unshown_tools if tool.strict}
        self._checked_tools |= {tool.name: tool for tool in goal.tools if tool.strict or goal.is_strict(tool)}
        self._answer: list[str] = []
        self._arguments: list[str] = []
        self._tool: Tool | None = None  # that of the call being read, if it is to be checked
        self._has_tried_call = False
        self._has_call = False

    @property
    def has_work(self) -> bool:
        """Whether the request demands anything that has to be checked."""
        return bool(self._checked_tools) or self._goal.must_call or self._goal.answer_schema is not None

    async def check(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Text(text) if self._goal.answer_schema is not None:
                    self._answer.append(text)
                case CallArguments(text) if self._tool:
                    self._arguments.append(text)
                case CallStart(name=name):
                    self._tool = self._checked_tools.get(name)
                    self._arguments = []
                    self._has_tried_call = True
                case CallAbort():
                    self._has_tried_call = True
                case CallEnd():
                    self._has_call = True
                    if self._tool:
                        await self._check_call(self._tool, "".join(self._arguments))
                case Finish(reason) if reason != "length" and not self._has_call:
                    await self._check_reply_without_call()

    async def _check_call(self, tool: Tool, arguments: str) -> None:
        """Checks a call before its closing brace is sent, since clients run whatever looks complete."""
        try:
            await _check_json(arguments_error, arguments, tool.parameters, f"call to {tool.name}")
        except ApiError as error:
            if error.code != BAD_OUTPUT:  # The schema could not be applied, and would cost as much for each call.
                self._checked_tools.pop(tool.name, None)
            self._failed_calls.append("off_schema")
            is_waived = self._goal.strict_tools == "none" and not self._goal.constrains_calls
            is_returned = self._shortfalls is not None and error.code == BAD_OUTPUT
            if tool.strict and not is_waived and not is_returned:
                raise

    async def _check_reply_without_call(self) -> None:
        if self._goal.must_call:
            cause = "it named no offered tool"
            if self._has_tried_call:
                cause = "its call was malformed"
            self._fail("error", bad_output(f"tool_choice requires a call, but the model did not make one: {cause}."))
        elif self._goal.answer_schema is not None:
            await self._check_answer(self._goal.answer_schema)

    async def _check_answer(self, schema: Json) -> None:
        try:
            await _check_json(json_error, "".join(self._answer), schema, "answer")
        except ApiError as error:
            if error.code != BAD_OUTPUT:  # The schema could not be applied.
                raise
            self._fail("off_schema", AnswerOffSchema(error))

    def _fail(self, kind: str, error: ApiError) -> None:
        if self._shortfalls is None:
            raise error from None
        self._shortfalls.append(Problem(kind=kind, message=error.message))


async def _check_json(find_error: Callable[[str, Json], str], text: str, schema: Json, what: str) -> None:
    size = len(text) + len(encode(schema))
    error = await isolated(partial(find_error, text, schema), f"Applying the schema to the model's {what}", size)
    if error:
        raise bad_output(f"The model's {what} {error}")
