"""Keeps all that happens in one generation, for a trace and for the inspector. docs/traces.md gives the fields."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

from msgspec import structs
from pydantic import BaseModel, ConfigDict

from thinkgate_parsers import CallAbort, CallArguments, CallEnd, CallStart, Event, Format, Reasoning, Text
from thinkgate_parsers.integration import MarkingParser, SteerableParser, merged, stripped

from ..core.completion import SentRequest
from ..core.errors import ApiError
from ..core.json import Json
from ..core.limits import isolated, offload
from ..core.prompt import Generated, Prefilled, Prompt, Rendered
from ..core.request import Tool
from .checks import arguments_miss
from .reader import ParserSettings, ReplyReader

# A case: a reply's text and how it was parsed, without the conversation. It is small enough for a bug report.

_LONGEST_HEADER = 200  # characters


class CaseTool(BaseModel):
    """What the parser needs of a tool."""

    name: str
    parameters: Any = None


class Case(BaseModel):
    """The file that `thinkgate trace --case` writes."""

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
        tools = [tool.model_dump() for tool in self.tools]
        settings = ParserSettings(self.format, tools, True, self.recover, self.only_offered)
        return settings.parser(Prompt((Rendered(self.prompt_end), Prefilled(self.prefill))))


def case_settings(settings: ParserSettings, prompt: Prompt) -> Json:
    """All of a case but its text."""
    return {
        "prompt_end": _end_of(prompt.conversation, settings.format),
        "prefill": prompt.reply,
        "recover": settings.recover,
        "only_offered": settings.only_offered,
        "tools": [{"name": tool["name"], "parameters": tool.get("parameters")} for tool in settings.tools],
        "format": settings.format.model_dump(mode="json", exclude_defaults=True),
    }


def case_of(trace: Json) -> Json:
    """The case for a trace's first choice that has a problem, or else for its first."""
    index = next((problem["choice"] for problem in trace["problems"] if "choice" in problem), 0)
    choice, settings = trace["reply"]["choices"][index], trace["parser"]
    text = "".join(span["text"] for span in choice["spans"])[len(settings["prefill"]) :]
    return {"version": 1, "text": text, "cut": choice["finish"] in ("length", None), **settings}


def _end_of(conversation: str, format: Format) -> str:
    """As little of a prompt's end as gives the same thinking mode."""
    if channels := format.channels:
        _, start, header = conversation[-_LONGEST_HEADER:].rpartition(channels.start)
        return start and start + header
    markers = stripped(*format.reasoning.open, *format.reasoning.close) if format.reasoning else ()
    return max(filter(conversation[-1000:].rstrip().endswith, markers), key=len, default="")


# Describes how one choice was read: what became of each span of its text, and the parts that the client got.


def spans_of(prompt: Prompt, parser: MarkingParser) -> list[Json]:
    """The text of the prompt's reply, divided wherever its kind or its writer changes. A recovery has no text."""
    segments = [segment for segment in prompt.segments if not isinstance(segment, Rendered)]
    text, ends, spans = prompt.reply, [*accumulate(len(segment.text) for segment in segments)], parser.spans()
    slips: dict[int, list[Json]] = {}
    for recovery in parser.placed_recoveries():
        slip = {"kind": "recovery", "text": "", "slip": str(recovery.kind)}
        slips.setdefault(min(recovery.position, len(text)), []).append(slip)
    span_ends = [span.end for span in spans]
    cuts = sorted({0, *ends, *slips, *(min(edge, len(text)) for span in spans for edge in (span.start, span.end))})
    described = slips.get(0, [])
    for start, end in pairwise(cuts):
        at = bisect_right(span_ends, start)
        kind = spans[at].kind if at < len(spans) and spans[at].start <= start else "markup"
        by_model = isinstance(segments[bisect_right(ends, start)], Generated)
        described += [{"kind": kind, "text": text[start:end], "by_model": by_model}, *slips.get(end, ())]
    return described


def parts_of_reply(events: list[Event]) -> list[Json]:
    """The reasoning, the content and the calls, in order. A call's `status` says how it ended."""
    parts: list[Json] = []
    for event in merged(events):
        is_in_call = bool(parts) and parts[-1].get("status") == "unfinished"
        match event:
            case Reasoning(text) | Text(text) if text:
                parts.append({"type": "reasoning" if isinstance(event, Reasoning) else "content", "text": text})
            case CallStart():
                parts.append({"type": "call", "id": event.id, "name": event.name, "text": "", "status": "unfinished"})
            case CallArguments(text) if is_in_call:
                parts[-1]["text"] += text
            case CallEnd() if is_in_call:
                parts[-1]["status"] = "complete"
            case CallAbort(cut=cut) if is_in_call:
                parts[-1]["status"] = "cut" if cut else "malformed"
    return parts


_MOST_CHECKED = 64  # calls
_CUT_IN = {"reasoning": "its reasoning", "content": "its answer", "cut": "a call, which must not be run"}


class Recording:
    """One generation's record. It is to be read only once the generation has ended."""

    def __init__(self, prompt: Prompt, settings: ParserSettings) -> None:
        self._prompt, self._settings = prompt, settings
        self._choices: list[tuple[ReplyReader, list[SentRequest]]] = []
        self._described: list[Json] = []  # the same, once `problems` has looked at them

    def add_choice(self, reader: ReplyReader) -> list[SentRequest]:
        """Gives the list in which the choice's engine requests are to be noted."""
        self._choices.append((reader, []))
        return self._choices[-1][1]

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        return self._prompt.size + sum(100 * len(request.texts) for _, sent in self._choices for request in sent)

    async def problems(self, *, checks_calls: bool = True) -> list[Json]:
        """What was cut, malformed, recovered or off its schema. Every call is checked, and not only strict ones."""
        choices = self._described = await offload(
            self.size, lambda: [_described(reader) for reader, _ in self._choices]
        )
        found = [
            {"kind": kind, "choice": index, "message": message}
            for index, choice in enumerate(choices)
            for kind, message in _problems(choice, self._choices[index][0].failed_calls)
        ]
        calls = [
            (at, part)
            for at, choice in enumerate(choices)
            for part in choice["parts"]
            if part.get("status") == "complete"
        ]
        for index, call in calls[:_MOST_CHECKED] if checks_calls else ():
            if miss := await self._miss(call):
                found.append({"kind": "off_schema", "choice": index, "message": f"The call to {call['name']} {miss}"})
        return found

    async def report(self, problems: list[Json] | None = None) -> Json:
        """`problems` spares it finding them again."""
        problems = await self.problems() if problems is None else problems
        requests = [
            {"choice": index, **structs.asdict(request)}
            for index, (_, sent) in enumerate(self._choices)
            for request in sent
        ]
        for request in requests:
            request["raw"] = "".join(request.pop("texts"))
        return {
            "problems": problems,
            "prompt": self._prompt.text,
            "raw": "".join(request["raw"] for request in requests if request["choice"] == 0),
            "engine_requests": requests,
            "reply": {"choices": self._described},
            "parser": case_settings(self._settings, self._prompt),
        }

    async def _miss(self, call: Json) -> str:
        if (tool := next((Tool(tool) for tool in self._settings.tools if tool["name"] == call["name"]), None)) is None:
            return "is to a tool that was not offered."
        with suppress(ApiError):  # a schema that cannot be applied shows no fault of the model's
            return await isolated(partial(arguments_miss, call["text"], tool.parameters), "", len(call["text"]))
        return ""


def _described(reader: ReplyReader) -> Json:
    assert isinstance(reader.parser, MarkingParser) and reader.events is not None
    spans = spans_of(reader.transcript.prompt, reader.parser)
    return {"finish": reader.finish_reason or None, "parts": parts_of_reply(reader.events), "spans": spans}


def _problems(choice: Json, failed_calls: list[str]) -> Iterator[tuple[str, str]]:
    for span in choice["spans"]:
        if span["kind"] == "recovery":
            yield "recovered", f"A slip was recovered: {span['slip'].replace('_', ' ')}."
    for _ in range(failed_calls.count("malformed")):
        yield "malformed", "A call was malformed."
    if choice["finish"] == "length":
        last = choice["spans"][-1]["kind"] if choice["spans"] else ""
        place = f" inside {_CUT_IN[last]}" if last in _CUT_IN else ""
        yield "cut", f"The token limit or the context cut the reply{place}."
