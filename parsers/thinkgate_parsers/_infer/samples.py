"""Sample turns as a chat template prints them: the evidence for detecting and for learning a format."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from .._events import Message, ToolCall
from .._format.description import Format
from .._read.parser import parse

QUESTION, ANSWER, THOUGHT = "zq_question", "zq_answer", "zq_thought"
MARKER = r"<[^<>\"\n=]{1,48}>|\[/?[A-Z_ ]{2,32}\]"
_TOKEN = re.compile(rf"{MARKER}|\$?\w+|\s+|.")

# Renders QUESTION and then the reply, or the generation prompt for None. Gives "" if the template refuses.
Renderer = Callable[[Message | None], str]
SampleCall = tuple[str, dict[str, Any]]


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def common_start(first: str, second: str) -> str:
    """What both texts begin with. It never ends in the middle of a marker or a word."""
    return "".join(_shared(tokens(first), tokens(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(tokens(first)[::-1], tokens(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def sample_id(number: int) -> str:
    """A call id of nine letters, which every template accepts."""
    return "zqcallid" + "abcdef"[number]


class TemplateSamples:
    """A template's rendering of sample replies, cut down to the part that a model would write."""

    def __init__(self, render: Renderer, *, indexed_ids: bool = False) -> None:
        self.render, self.indexed_ids = render, indexed_ids
        self.prompt = self._after_question(None)
        self.answer_lead, _, self.answer_end = self._after_question(Message(content=ANSWER)).partition(ANSWER)
        self._header = common_start(self.prompt, self.answer_lead)

    def message(self, calls: Sequence[SampleCall], reasoning: str = "", content: str = "") -> Message:
        made = (
            ToolCall(f"functions.{name}:{at}" if self.indexed_ids else sample_id(at), name, json.dumps(arguments))
            for at, (name, arguments) in enumerate(calls)
        )
        return Message(reasoning, content, tuple(made))

    def turn(self, message: Message) -> tuple[str, str]:
        """The end of the prompt, and what a model would write after it to give this message."""
        printed = self._after_question(message)
        if printed.endswith(self.answer_end):
            parts = tokens(printed.removesuffix(self.answer_end).removesuffix(self._header))
        else:
            parts = tokens(self.without_next_header(printed))
        # Careless templates indent the same header differently in a prompt and in history.
        size = len(_shared([part.strip() for part in parts], [part.strip() for part in tokens(self.prompt)]))
        return "".join(parts[:size]), "".join(parts[size:])

    def without_next_header(self, text: str) -> str:
        """The text without the header of another turn, which some templates add even when not asked to."""
        return text.removesuffix(common_end(text, self._header))

    def read_back(self, format: Format, message: Message) -> Message:
        prompt, text = self.turn(message)
        return parse(text, format, prompt=prompt, tools=[_tool(call) for call in message.calls], recover=False)

    def prints_alike(self, first: SampleCall, second: SampleCall) -> bool:
        return self.turn(self.message([first])) == self.turn(self.message([second]))

    def _after_question(self, message: Message | None) -> str:
        return self.render(message).rpartition(QUESTION)[2]


def same_calls(first: Message, second: Message) -> bool:
    def summary(message: Message) -> str:
        return json.dumps([(call.name, json.loads(call.arguments)) for call in message.calls], sort_keys=True)

    return summary(first) == summary(second)


def _tool(call: ToolCall) -> dict[str, Any]:
    properties = {key: {"const": value} for key, value in json.loads(call.arguments).items()}
    return {"name": call.name, "parameters": {"type": "object", "properties": properties}}
