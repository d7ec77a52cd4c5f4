"""Think freely, then constrain: plans the engine requests, or legs, that make up one reply.

A leg ends early where the parser pauses. The next one's prompt holds all the text so far, and then its prefill.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from thinkgate_parsers._format.description import JSON
from thinkgate_parsers._format.writer import call_closing, call_opening, envelope_of
from thinkgate_parsers._read.literals import translate
from thinkgate_parsers._read.parser import SteerableParser
from thinkgate_parsers._read.state import Point, Thinking

from ..core.request import Json, Request
from ..models.model import ChatModel


@dataclass(frozen=True, slots=True)
class Phase:
    prefill: str = ""
    schema: Json | None = None
    until: Point | None = None
    generates: bool = True  # otherwise the prefill is all there is


def parameters_of(request: Request, name: str) -> Json:
    declared = next(tool["function"].get("parameters") for tool in request.tools if tool["function"]["name"] == name)
    return declared or {"type": "object", "properties": {}, "additionalProperties": False}


def constrains_calls(backend: ChatModel, request: Request) -> bool:
    return request.must_call and backend.engine.constrains and backend.profile.format.writes_json


class Planner:
    """Each leg is planned only after the one before it has run. `text` gives the prompt and all that followed it."""

    def __init__(self, backend: ChatModel, request: Request, parser: SteerableParser, text: Callable[[], str]) -> None:
        self._backend, self._request, self._parser, self._text = backend, request, parser, text
        self._format = backend.profile.format

    def legs(self, first_index: int) -> Iterator[Phase]:
        request = self._request
        if request.must_call:
            yield from self._forced_call(first_index)
        elif request.answer_schema is not None and self._backend.engine.constrains:
            if self._may_think() or request.tools:
                yield Phase(until=Point.PROSE)
                if self._parser.discarded is None:
                    return
            yield Phase(schema=request.answer_schema)
        else:
            yield Phase()

    def end_of_budget(self, *, insist: bool) -> str:
        """With channels, the model chooses its next message. If it may only answer, or chose to think again, we do."""
        channels = self._format.channels
        answers = channels and not self._request.must_call and (insist or not self._request.tools)
        return self._end_of_thought() + (channels.answer_header if channels and answers else "")

    def _end_of_thought(self) -> str:
        """Closes the reasoning as the model would have."""
        closer = self._parser.reasoning_closer()
        return closer if self._format.channels or self._text().endswith("\n") else "\n" + closer

    def _may_think(self) -> bool:
        mode = self._parser.thinking
        return mode is Thinking.OPEN or (mode is Thinking.UNDECIDED and self._backend.profile.expects_thought)

    def _forced_call(self, index: int) -> Iterator[Phase]:
        request, parser = self._request, self._parser
        if self._may_think():
            yield Phase(until=Point.REPLY)
            if parser.calling:  # the model ended its turn with a call, inside its reasoning
                return
            if parser.thinking is Thinking.OPEN:
                yield Phase(self._end_of_thought(), generates=False)
        names = request.callable_names
        name = names[0] if len(names) == 1 else None
        prefill = self._joined(call_opening(self._format, name, index))
        if not constrains_calls(self._backend, request):
            yield Phase(prefill)
            return
        if name is None:
            yield Phase(prefill, self._choice_of(names), until=Point.ARGUMENTS)
            if parser.discarded is None:
                return
            name, prefill = parser.calling, ""
        start = len(self._text()) + len(prefill)
        yield Phase(prefill, parameters_of(request, name))
        # A constraint ends the text with the arguments. An engine that dropped it has written the rest itself.
        if translate(self._text()[start:], JSON) is not None:
            yield Phase(call_closing(self._format, name), generates=request.parallel_calls and not request.forced_tool)

    def _choice_of(self, names: list[str]) -> Json | None:
        if not (envelope := envelope_of(self._format)) or envelope.keyed:
            return None
        properties = {envelope.name[0]: {"enum": names}, envelope.arguments[0]: {"type": "object"}}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    def _joined(self, opening: str) -> str:
        """Leaves out what the text so far already ends with, and adds what it lacks."""
        format, text = self._format, self._text()
        if format.channels:
            return opening if text.rstrip().endswith(format.channels.start) else format.channels.start + opening
        if format.unmarked and format.call.open and text.endswith(format.call.open[0]):
            opening = opening.removeprefix(format.call.open[0])
        return opening.lstrip() if text[-1:].isspace() else opening
