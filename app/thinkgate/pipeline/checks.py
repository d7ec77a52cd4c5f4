"""Checks that a reply holds what its request demands. Engines drop constraints without a word."""

from collections.abc import Callable
from functools import partial

from msgspec.json import encode

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Text

from ..core.errors import BAD_OUTPUT, AnswerOffSchema, ApiError, bad_output, bad_request
from ..core.events import Event, Finish
from ..core.json import Json
from ..core.limits import isolated
from ..core.request import Tool
from .phases import Goal
from .validation import arguments_miss, json_miss, schema_fault


class ReplyChecker:
    """Sees each batch of one choice's events before the client does, and raises if the reply misses its goal.

    A call that misses its schema is added to `failed_calls`.
    """

    def __init__(self, goal: Goal, failed_calls: list[str]) -> None:
        self._goal, self._failed_calls = goal, failed_calls
        self._tools = {tool.name: tool for tool in goal.unshown_tools if tool.strict}
        self._tools |= {tool.name: tool for tool in goal.tools if tool.strict or goal.is_strict(tool)}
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
        try:
            await _check_json(arguments_miss, arguments, tool.parameters, f"call to {tool.name}")
        except ApiError:
            self._failed_calls.append("off_schema")
            is_waived = self._goal.strict_tools == "none" and not self._goal.constrains_calls
            if tool.strict and not is_waived:
                raise

    async def _check_reply(self) -> None:
        """Checks a reply that has no call."""
        if self._goal.must_call:
            what = "its call was malformed" if self._has_tried_call else "it named no offered tool"
            raise bad_output(f"tool_choice requires a call, but the model did not make one: {what}.")
        if self._goal.answer_schema is not None:
            await self._check_answer(self._goal.answer_schema)

    async def _check_answer(self, schema: Json) -> None:
        try:
            await _check_json(json_miss, "".join(self._answer), schema, "answer")
        except ApiError as error:
            if error.code != BAD_OUTPUT:  # the schema could not be applied
                raise
            raise AnswerOffSchema(error) from None


async def check_schemas(schemas: list[Json], param: str) -> None:
    """Refuses a schema that cannot be applied, before an engine is asked to."""
    if fault := await isolated(partial(schema_fault, schemas), f"Checking '{param}'", len(encode(schemas))):
        raise bad_request(f"'{param}' {fault}", param)


async def _check_json(miss_of: Callable[[str, Json], str], text: str, schema: Json, what: str) -> None:
    size = len(text) + len(encode(schema))
    if miss := await isolated(partial(miss_of, text, schema), f"Applying the schema to the model's {what}", size):
        raise bad_output(f"The model's {what} {miss}")
