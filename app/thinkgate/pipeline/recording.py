"""Keeps all that happens in one generation, and describes it afterwards, for a trace or for the inspector.

While a reply runs, a recording only holds on to its readers and to what the engine sent. All the describing is done
once the reply has ended, so it can delay no token.

A case is the small part of a trace that replays the parser: a reply's text and the parser's settings, without the
conversation. It is a stored format, case files version 1, and is small enough for a bug report.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

from msgspec import structs
from msgspec.json import encode
from pydantic import BaseModel, ConfigDict

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Event, Format, Reasoning, Text
from thinkgate_parsers.integration import MarkingParser, SteerableParser, merged, stripped

from ..core.completion import SentRequest
from ..core.errors import ApiError
from ..core.isolation import isolated
from ..core.json import Json
from ..core.limits import offload
from ..core.prompt import Generated, Prefilled, Prompt, Rendered
from ..core.request import Tool
from ..core.trace import (
    GenerationReport,
    Problem,
    TracedChoice,
    TracedEngineRequest,
    TracedParser,
    TracedPart,
    TracedReply,
    TracedSpan,
)
from .reader import ParserSettings, ReplyReader
from .schemas import arguments_error

_MOST_CHECKED_CALLS = 64
_BYTES_PER_DELTA = 100  # roughly what is held for each delta: its text, its events and its spans
_LONGEST_HEADER = 200  # characters of a channel's header
_LONGEST_PROMPT_END = 1000  # characters in which a marker of the reasoning is looked for


class Recording:
    """One generation's record. A choice is to be read from it only once that choice has ended."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._readers: list[ReplyReader] = []
        self._sent: list[list[SentRequest]] = []  # for each choice
        self._choices: dict[int, TracedChoice] = {}  # those that have been described
        self._unchecked_tools: set[str] = set()  # the names of those whose schemas could not be applied

    def add_choice(self, reader: ReplyReader) -> list[SentRequest]:
        """Gives the list in which the choice's engine requests are to be noted."""
        sent: list[SentRequest] = []
        self._readers.append(reader)
        self._sent.append(sent)
        return sent

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        deltas = sum(len(request.texts) for sent in self._sent for request in sent)
        return self._prompt.size + deltas * _BYTES_PER_DELTA

    async def problems(self, *, checks_calls: bool = True) -> list[Problem]:
        """What was cut, malformed, recovered, off its schema or empty. Every call is checked, strict or not."""
        most_calls = 0
        if checks_calls:
            most_calls = _MOST_CHECKED_CALLS
        indexes = range(len(self._readers))
        problems = await self._problems_of(indexes, most_calls)
        for index in indexes:
            problems += _emptiness(index, await self._described(index))
        return problems

    async def problems_of_choice(self, index: int) -> list[Problem]:
        """Those that a client could not see in the choice itself, so its being empty is not among them."""
        return await self._problems_of([index], _MOST_CHECKED_CALLS)

    async def _problems_of(self, indexes: Sequence[int], most_calls: int) -> list[Problem]:
        problems: list[Problem] = []
        calls: list[tuple[int, TracedPart]] = []
        for index in indexes:
            choice = await self._described(index)
            problems += _reading_problems(index, choice, self._readers[index])
            calls += [(index, part) for part in choice.parts if part.status == "complete"]
        for index, call in calls[:most_calls]:
            error = await self._call_error(call)
            if error:
                problems.append(Problem(kind="off_schema", choice=index, message=f"The call to {call.name} {error}"))
        return problems

    async def report(self, problems: list[Problem] | None = None) -> GenerationReport:
        """All that happened. A caller that already has the `problems` passes them, so they are not looked for again."""
        if problems is None:
            problems = await self.problems()
        requests: list[TracedEngineRequest] = []
        for index, sent in enumerate(self._sent):
            requests += [_describe_request(index, request) for request in sent]
        return GenerationReport(
            problems,
            prompt=self._prompt.text,
            raw="".join(request.raw for request in requests if request.choice == 0),
            engine_requests=requests,
            reply=TracedReply([await self._described(index) for index in range(len(self._readers))]),
            parser=_describe_parser(self._readers[0].settings, self._readers[0].first_prompt),
        )

    async def _described(self, index: int) -> TracedChoice:
        if index not in self._choices:
            size = sum(len(request.texts) for request in self._sent[index]) * _BYTES_PER_DELTA
            self._choices[index] = await offload(size, partial(_describe_choice, self._readers[index]))
        return self._choices[index]

    async def _call_error(self, call: TracedPart) -> str:
        """How a complete call fails to fit its tool, or "" if it fits."""
        definitions = [tool for tool in self._readers[0].settings.tools if tool["name"] == call.name]
        if not definitions:
            return "is to a tool that was not offered."
        tool = Tool(definitions[0])
        if tool.name in self._unchecked_tools:
            return ""
        size = len(call.text) + len(encode(tool.parameters))
        try:
            return await isolated(partial(arguments_error, call.text, tool.parameters), "", size)
        except ApiError:
            self._unchecked_tools.add(tool.name)  # Each further call might cost as much.
            return ""  # A schema that cannot be applied shows no mistake of the model's.


def _reading_problems(index: int, choice: TracedChoice, reader: ReplyReader) -> Iterator[Problem]:
    """The problems that showed while a choice was read, which are all but those with a schema."""
    for problem in reader.parser.problems:
        if problem.kind != "cut" or choice.finish == "length":  # A filter or the engine may have ended it first.
            yield Problem(kind=problem.kind, choice=index, message=problem.message)
    for _ in range(reader.broken_circles):
        yield Problem(kind="circle", choice=index, message="The reasoning went round in a circle, and was closed.")
    if reader.filters.guard:
        for name in reader.filters.guard.refused:
            message = f"The model began a call to {name}, which tool_choice forbids, and that was dropped."
            yield Problem(kind="forbidden", choice=index, message=message)
    for shortfall in reader.shortfalls:
        yield structs.replace(shortfall, choice=index)


def _emptiness(index: int, choice: TracedChoice) -> Iterator[Problem]:
    """The problem of a choice that ended by itself, and gave its client nothing to show or to run."""
    kinds = {part.type for part in choice.parts if part.type == "call" or part.text.strip()}
    if choice.finish != "stop" or kinds - {"reasoning"}:
        return
    message = "The reply is empty: it has no answer and no call."
    if kinds:
        message = "The reply is only reasoning: it has no answer and no call."
    yield Problem(kind="empty", choice=index, message=message)


def _describe_request(choice: int, sent: SentRequest) -> TracedEngineRequest:
    raw = "".join(sent.texts)
    return TracedEngineRequest(choice, sent.path, sent.fields, sent.continues, sent.finish, sent.error, raw)


def _describe_choice(reader: ReplyReader) -> TracedChoice:
    assert isinstance(reader.parser, MarkingParser)
    assert reader.filters.recorded is not None
    parts = _describe_parts(reader.filters.recorded)
    spans = _describe_spans(reader.transcript.prompt, reader.parser)
    return TracedChoice(reader.filters.finish_reason or None, parts, spans)


def _describe_parts(events: list[Event]) -> list[TracedPart]:
    """The reasoning, the content and the calls, in order."""
    parts: list[TracedPart] = []
    for event in merged(events):
        is_in_call = bool(parts) and parts[-1].status == "unfinished"
        match event:
            case Reasoning(text) if text:
                parts.append(TracedPart(type="reasoning", text=text))
            case Text(text) if text:
                parts.append(TracedPart(type="content", text=text))
            case CallStart():
                parts.append(TracedPart(type="call", id=event.id, name=event.name, text="", status="unfinished"))
            case CallArguments(text) if is_in_call:
                parts[-1].text += text
            case CallEnd() if is_in_call:
                parts[-1].status = "complete"
            case CallAbort(cut=True) if is_in_call:
                parts[-1].status = "cut"
            case CallAbort() if is_in_call:
                parts[-1].status = "malformed"
    return parts


def _describe_spans(prompt: Prompt, parser: MarkingParser) -> list[TracedSpan]:
    """The text of the prompt's reply, divided wherever its kind or its writer changes, or a place is marked."""
    text = prompt.reply
    segments = [segment for segment in prompt.segments if not isinstance(segment, Rendered)]
    segment_ends = list(accumulate(len(segment.text) for segment in segments))
    marked = parser.spans()
    marked_ends = [span.end for span in marked]

    places: dict[int, list[TracedSpan]] = {}  # by their position in the text
    for recovery in parser.placed_recoveries():
        position = min(recovery.position, len(text))
        places.setdefault(position, []).append(TracedSpan("recovery", "", slip=str(recovery.kind)))
    for fault in parser.placed_faults():
        position = min(fault.position, len(text))
        places.setdefault(position, []).append(TracedSpan("fault", "", reason=fault.reason))

    boundaries = {0, *segment_ends, *places}
    for span in marked:
        boundaries.add(min(span.start, len(text)))
        boundaries.add(min(span.end, len(text)))

    described = places.get(0, [])
    for start, end in pairwise(sorted(boundaries)):
        kind = "markup"  # This is all the text that the parser has not marked.
        index = bisect_right(marked_ends, start)
        if index < len(marked) and marked[index].start <= start:
            kind = marked[index].kind
        segment = segments[bisect_right(segment_ends, start)]
        described.append(TracedSpan(kind, text[start:end], by_model=isinstance(segment, Generated)))
        described += places.get(end, [])
    return described


def _describe_parser(settings: ParserSettings, prompt: Prompt) -> TracedParser:
    return TracedParser(
        prompt_end=_prompt_end(prompt.conversation, settings.format),
        prefill=prompt.reply,
        recover=settings.recover,
        only_offered=settings.only_offered,
        tools=[{"name": tool["name"], "parameters": tool.get("parameters")} for tool in settings.tools],
        format=settings.format.model_dump(mode="json", exclude_defaults=True),
    )


def _prompt_end(conversation: str, format: Format) -> str:
    """As little of a prompt's end as gives the same thinking mode."""
    if format.channels:
        _, start, header = conversation[-_LONGEST_HEADER:].rpartition(format.channels.start)
        if not start:
            return ""
        return start + header
    if not format.reasoning:
        return ""
    ending = conversation[-_LONGEST_PROMPT_END:].rstrip()
    markers = stripped(*format.reasoning.open, *format.reasoning.close)
    return max(filter(ending.endswith, markers), key=len, default="")


class CaseTool(BaseModel):
    """What the parser needs of a tool."""

    name: str
    parameters: Any = None


class Case(BaseModel):
    """A case file, as `thinkgate parse --case` reads it. Users may edit one, so it is checked as a request is."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    text: str
    cut: bool = False
    prompt_end: str = ""
    prefill: str = ""  # what the client wrote of the reply
    recover: bool = True
    only_offered: bool = False
    tools: list[CaseTool] = []
    format: Format

    def parser(self) -> SteerableParser:
        """A parser that is set up as the gateway's was, and is ready for the text."""
        settings = ParserSettings(
            self.format,
            tools=[tool.model_dump() for tool in self.tools],
            whole_calls=True,
            recover=self.recover,
            only_offered=self.only_offered,
        )
        return settings.parser(Prompt((Rendered(self.prompt_end), Prefilled(self.prefill))))


def case_of(report: GenerationReport) -> Json:
    """The contents of a case file, for the first choice that has a problem, or else for the first of all."""
    assert report.reply and report.parser
    with_problems = (problem.choice for problem in report.problems if problem.choice is not None)
    choice = report.reply.choices[next(with_problems, 0)]
    reply = "".join(span.text for span in choice.spans)
    return {
        "version": 1,
        "text": reply[len(report.parser.prefill) :],
        "cut": choice.finish in ("length", "abort", None),
        **structs.asdict(report.parser),
    }
