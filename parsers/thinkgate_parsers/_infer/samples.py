"""Sample turns as a chat template prints them: the evidence for detecting a format and for learning one.

A template prints a past turn as its model writes a new one. So a sample reply is rendered after a sample question, and
what the model would not have written is cut away: the conversation before it, its header and its end token. Samples
are made of words that begin with "zq", which no template holds of its own. The caller brings the template as a
function, so nothing here knows of Jinja.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._events import Message, ToolCall
from .._format.description import Format
from .._read.parser import parse

QUESTION = "zq_question"
ANSWER = "zq_answer"
THOUGHT = "zq_thought"

MARKER = r"<[^<>\"\n=]{1,48}>|\[/?[A-Z_ ]{2,32}\]"  # what looks like a marker: <think>, <|im_end|> or [/INST]
_TOKEN = re.compile(rf"{MARKER}|\$?\w+|\s+|.")

# Renders QUESTION and then the reply, or the generation prompt for None. Gives "" if the template refuses.
Renderer = Callable[[Message | None], str]
SampleCall = tuple[str, dict[str, Any]]  # a name and its arguments


class PrintedTurn(NamedTuple):
    """A printed reply, in two parts: the end of the prompt, and what a model would write after it."""

    prompt: str
    text: str

    @property
    def whole(self) -> str:
        return self.prompt + self.text


class TemplateSamples:
    """A template's rendering of sample replies. `indexed_ids` gives their calls ids such as `functions.f:0`."""

    def __init__(self, render: Renderer, *, indexed_ids: bool = False) -> None:
        self.render = render
        self.indexed_ids = indexed_ids
        self.prompt = self._after_question(None)
        # What the template prints before a plain answer, and after it.
        self.answer_lead, _, self.answer_end = self._after_question(Message(content=ANSWER)).partition(ANSWER)
        self._header = common_start(self.prompt, self.answer_lead)

    def message(self, calls: Sequence[SampleCall], reasoning: str = "") -> Message:
        """A reply that makes these calls."""
        made = []
        for index, (name, arguments) in enumerate(calls):
            if self.indexed_ids:
                call_id = f"functions.{name}:{index}"
            else:
                call_id = sample_id(index)
            made.append(ToolCall(call_id, name, json.dumps(arguments)))
        return Message(reasoning=reasoning, calls=tuple(made))

    def turn(self, message: Message) -> PrintedTurn:
        """The message as the template prints it, without the end of its turn."""
        printed = self._after_question(message)
        if printed.endswith(self.answer_end):
            printed = printed.removesuffix(self.answer_end).removesuffix(self._header)
        else:
            printed = self.without_next_header(printed)
        parts = tokens(printed)
        # Careless templates indent the same header differently in a prompt and in history.
        bare_parts = [part.strip() for part in parts]
        bare_prompt = [part.strip() for part in tokens(self.prompt)]
        size = len(_shared_start(bare_parts, bare_prompt))
        return PrintedTurn("".join(parts[:size]), "".join(parts[size:]))

    def without_next_header(self, text: str) -> str:
        """The text without the header of another turn, which some templates add even when not asked to."""
        return text.removesuffix(common_end(text, self._header))

    def read_back(self, format: Format, message: Message) -> Message:
        """What the parser makes of the printed message. Recovery is off, or a wrong format could pass."""
        turn = self.turn(message)
        tools = [_tool_for(call) for call in message.calls]
        return parse(turn.text, format, prompt=turn.prompt, tools=tools, recover=False)

    def prints_alike(self, first: SampleCall, second: SampleCall) -> bool:
        """Whether the template prints the same text for both calls."""
        return self.turn(self.message([first])) == self.turn(self.message([second]))

    def _after_question(self, message: Message | None) -> str:
        _, _, after = self.render(message).rpartition(QUESTION)
        return after


def sample_id(number: int) -> str:
    """A call id of nine letters, which every template accepts."""
    return "zqcallid" + "abcdef"[number]


def _tool_for(call: ToolCall) -> dict[str, Any]:
    """A tool whose parameters have the types of the call's arguments."""
    properties = {key: {"const": value} for key, value in json.loads(call.arguments).items()}
    return {"name": call.name, "parameters": {"type": "object", "properties": properties}}


def same_calls(first: Message, second: Message) -> bool:
    """Whether two messages make the same calls, whatever their ids and the order of their keys."""
    return _calls_as_json(first) == _calls_as_json(second)


def _calls_as_json(message: Message) -> str:
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    return json.dumps(calls, sort_keys=True)


# Comparing printed texts


def tokens(text: str) -> list[str]:
    """The text as markers, words, runs of whitespace and single signs."""
    return _TOKEN.findall(text)


def common_start(first: str, second: str) -> str:
    """What both texts begin with. It never ends in the middle of a marker or a word."""
    return "".join(_shared_start(tokens(first), tokens(second)))


def common_end(first: str, second: str) -> str:
    """What both texts end with. It never begins in the middle of a marker or a word."""
    backwards = _shared_start(tokens(first)[::-1], tokens(second)[::-1])
    return "".join(reversed(backwards))


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for token, other in zip(first, second, strict=False):
        if token != other:
            break
        shared.append(token)
    return shared
