"""Keeps all that happens in one generation, for a trace and for the inspector. docs/traces.md gives the fields."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from msgspec import structs

from thinkgate_parsers.integration import MarkingParser

from ..core.completion import SentRequest
from ..core.errors import ApiError
from ..core.json import Json
from ..core.limits import isolated, offload
from ..core.prompt import Prompt
from ..core.request import Tool
from .cases import case_settings
from .parsing import ParserSettings
from .reader import ReplyReader
from .reading import parts_of_reply, spans_of
from .validation import arguments_miss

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
