"""Finds out what a template can print, by rendering small conversations on it.

Each text in those conversations is a sentinel: a word that begins with "ZQ", which no template has of its own. A
template keeps a conversation if it prints every sentinel, and the messages in order. For each capability, `Prober`
tries the values from the least repair to the greatest, and takes the first with which the conversations are kept.

A tool's schema cannot be probed once and for all, so `ToolListing` tries each new one as it comes.
"""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from thinkgate_parsers import Format, Message, ToolCall
from thinkgate_parsers.integration import MARKER, QUESTION, sample_id

from ..core.errors import SetupError
from ..core.json import Json
from .adapting import (
    TemplateCapabilities,
    TextTurn,
    adapt_messages,
    completed_definition,
    parsed_arguments,
)
from .images import split_at_images
from .insertions import with_insertions_placed
from .notes import with_notes_in_results
from .template import Template, TemplateRefusal

# The parts of the conversations

TOOL_NAME = "zq_tool"


def sample_tool(name: str, arguments: Json) -> Json:
    """A tool that takes these arguments, each as a string."""
    properties = {key: {"type": "string", "description": "A value."} for key in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def calling(*numbers: int, content: str = "", reasoning: str = "") -> TextTurn:
    """An assistant's turn with a call for each number."""
    calls = [ToolCall(sample_id(number), TOOL_NAME, json.dumps({"key": f"ZQ{number}value"})) for number in numbers]
    return TextTurn("assistant", content, reasoning, tuple(calls))


def result(number: int, content: str = "") -> TextTurn:
    """The result of the call with this number."""
    return TextTurn("tool", content or f"ZQ{number}result", call_id=sample_id(number))


SENTINEL = re.compile(r"ZQ\w+")
TOOLS = [sample_tool(TOOL_NAME, {"key": ""})]
SYSTEM = TextTurn("system", "ZQsystem")
ASK = TextTurn("user", "ZQask")
AGAIN = TextTurn("user", "ZQagain")
LAST = TextTurn("user", "ZQlast")
REPLY = TextTurn("assistant", "ZQreply")
LOOP = [ASK, calling(0), result(0)]
LATE_SYSTEM = TextTurn("system", "ZQlate")
_SECOND_REPLY = TextTurn("assistant", "ZQmore")
_UP_TO_A_CALL = [ASK, calling(0)]
_CLOSER_LENGTH = 4  # characters; what follows later may depend on the request


class Prober:
    """Renders sample conversations on one template, with the capabilities that have been found so far."""

    def __init__(self, template: Template, format: Format, kwargs: Json) -> None:
        self.template = template
        self.format = format
        self.kwargs = kwargs
        self.capabilities = TemplateCapabilities()

    def set(self, **capabilities: Any) -> None:
        self.capabilities = replace(self.capabilities, **capabilities)

    def render(
        self, turns: list[TextTurn], tools: list[Json] | None = None, *, generate: bool = True, **kwargs: Any
    ) -> str:
        """The prompt for these turns, or "" if the template refuses them."""
        try:
            return self._render(turns, tools, generate, kwargs)
        except TemplateRefusal:
            return ""

    def sample(self, reply: Message | None) -> str:
        """The renderer that format detection asks for: a question and this reply, or else the opening of one."""
        question = TextTurn("user", QUESTION)
        if reply is None:
            return self.render([question], TOOLS)
        tools = [sample_tool(call.name, parsed_arguments(call)) for call in reply.calls]
        answer = TextTurn("assistant", reply.content, reply.reasoning, reply.calls)
        return self.render([question, answer], tools or TOOLS, generate=False)

    def show_schema(self, parameters: Json) -> str:
        """The prompt that offers one tool with these parameters."""
        definition = completed_definition({"name": TOOL_NAME, "description": "A tool.", "parameters": parameters})
        return self.render([ASK], [{"type": "function", "function": definition}])

    def question_closer(self) -> str:
        """The start of what the template prints after a user's message."""
        _, _, after = self.render([ASK]).rpartition(ASK.content)
        return after[:_CLOSER_LENGTH]

    def probe_basics(self) -> None:
        """Finds what it takes to print a sample call, which needs no format."""
        for content in ("text", "parts"):
            self.capabilities = TemplateCapabilities(content=content)
            self._choose("no_tools", ("none", "empty"), [ASK])
            if self._keeps([ASK]):
                break
        else:
            raise SetupError(f"the template cannot render a single user message: {self._why_not([ASK])}")
        self._choose("needs_reasoning_key", (False, True), [ASK, REPLY, AGAIN])
        self._probe_arguments()

    def probe_rest(self, *, knows_calls: bool, thinks: bool, misprints: bool) -> None:
        """Finds the other capabilities, once the format is known.

        `knows_calls` says that the template has a syntax for calls, and `thinks` that it mentions reasoning markers.
        `misprints` says that it does not print past calls in the model's format.
        """
        if misprints or not self._keeps(_UP_TO_A_CALL, generate=False):
            self.set(calls="written")
        self._choose("results", ("native", "user"), LOOP)
        self._choose("system", ("native", "user"), [SYSTEM, ASK], [SYSTEM, *LOOP])
        self._probe_tools(knows_calls)
        self._choose("alternates", (False, True), [ASK, AGAIN], [REPLY, ASK], [ASK, REPLY, _SECOND_REPLY, AGAIN])
        self._choose("bridges_results", (False, True), [*LOOP, AGAIN])
        self._choose("parallel", ("native", "split"), [ASK, calling(0, 1), result(0), result(1)])
        self._choose("needs_user", (False, True), [SYSTEM])
        self._choose(
            "late_system",
            ("native", "user"),
            [SYSTEM, ASK, REPLY, LATE_SYSTEM, AGAIN],
            [SYSTEM, ASK, LATE_SYSTEM],
            [SYSTEM, *LOOP, LATE_SYSTEM],
        )
        self._probe_reasoning(thinks)
        self._probe_call_text()
        self._probe_no_text()
        if self._markers_after("") != self._markers_after(REPLY.content):
            self.set(empty_reply="dropped")

    def _probe_arguments(self) -> None:
        """Finds whether a call's arguments have to be given as an object or as a string."""
        for style in ("object", "string"):
            self.set(calls=style)
            printed = self.render(_UP_TO_A_CALL, TOOLS, generate=False)
            is_encoded_twice = '\\"ZQ0value' in printed
            is_python = "{'key': 'ZQ0value'}" in printed
            if "ZQ0value" in printed and not is_encoded_twice and not is_python:
                return
        self.set(calls="object")

    def _probe_tools(self, knows_calls: bool) -> None:
        listing = self.render([ASK], TOOLS)
        if TOOL_NAME not in listing or "A tool." not in listing:
            self.set(tools="described")
            return
        if not knows_calls:
            self.set(tools="explained")
        if not ToolListing(self.show_schema).prints_every_schema():
            self.set(schemas="repeated")

    def _probe_reasoning(self, thinks: bool) -> None:
        """Finds how the reasoning before a past call gets into the prompt."""
        styles = ["field", "part"]
        markers = self.format.reasoning
        if thinks and markers:
            past = TextTurn("assistant", f"{markers.open[0]}ZQwhy {markers.close[0]}ZQreply")
            if self._keeps([ASK, past, AGAIN]):  # a template that cuts it out of past text was trained without it
                styles.append("written")
        for style in styles:
            self.set(reasoning=style)
            printed = self.render([ASK, calling(0, reasoning="ZQwhy"), result(0)], TOOLS)
            is_quoted = re.search(r"['\"]ZQwhy", printed)  # the template has printed the data that holds it
            if "ZQwhy" in printed and "ZQ0value" in printed and not is_quoted:
                return
        self.set(reasoning="dropped")

    def _probe_call_text(self) -> None:
        """Text beside a call has to be printed, with reasoning or without, and not in the reasoning's place."""
        text_only = [ASK, calling(0, content="ZQtext"), result(0)]
        reasoning_only = [ASK, calling(0, reasoning="ZQtext"), result(0)]
        both = [ASK, calling(0, content="ZQtext", reasoning="why"), result(0)]
        answered = self.render([ASK, REPLY, AGAIN])
        for spelling, pair in enumerate(zip(self.format.answer.open, self.format.answer.close, strict=False)):
            if REPLY.content.join(pair) in answered:
                self.set(answer_spelling=spelling)
        styles = []
        if self.render(text_only, TOOLS) != self.render(reasoning_only, TOOLS):
            styles.append("beside")
        styles += ["inserted", "before"]
        self._choose("call_text", tuple(styles), text_only, both, [*text_only, REPLY, AGAIN], [*both, REPLY, AGAIN])

    def _probe_no_text(self) -> None:
        """A template may take an empty text beside a call for a message of its own, which the model never writes."""
        channels = self.format.channels
        if not channels:
            return
        with_empty = self.render(LOOP, TOOLS)
        self.set(no_text="null")
        with_null = self.render(LOOP, TOOLS)
        loses_one_message = with_empty.count(channels.start) == with_null.count(channels.start) + 1
        if not (loses_one_message and self._keeps(LOOP)):
            self.set(no_text="empty")

    def _markers_after(self, reply: str) -> list[str]:
        """The two markers that follow a past reply's place, which close it and open the next turn."""
        printed = self.render([ASK, TextTurn("assistant", reply), AGAIN])
        _, _, after_question = printed.partition(ASK.content)
        between_questions, _, _ = after_question.partition(AGAIN.content)
        return re.findall(MARKER, between_questions)[-2:]

    def _choose(self, capability: str, options: tuple[Any, ...], *conversations: list[TextTurn]) -> None:
        """Takes the first option that keeps the conversations, or else the last, which is the most thorough."""
        for option in options:
            self.set(**{capability: option})
            if all(self._keeps(turns) for turns in conversations):
                return

    def _keeps(self, turns: list[TextTurn], *, generate: bool = True) -> bool:
        """Whether all of the conversation is printed, and its messages in order."""
        tools = None
        if any(turn.calls for turn in turns):
            tools = TOOLS
        printed = self.render(turns, tools, generate=generate)
        for turn in turns:
            text = turn.content + "".join(call.arguments for call in turn.calls)
            if not all(sentinel in printed for sentinel in SENTINEL.findall(text)):
                return False
        # The first system message may stand anywhere: some templates print it with the last user message.
        places = [printed.find(turn.content) for turn in turns if turn is not SYSTEM and not turn.calls]
        return places == sorted(places)

    def _why_not(self, turns: list[TextTurn]) -> str:
        self.capabilities = TemplateCapabilities()
        try:
            self._render(turns, None, True, {})
        except TemplateRefusal as refusal:
            return str(refusal)
        return "it does not print the text"

    def _render(self, turns: list[TextTurn], tools: list[Json] | None, generate: bool, kwargs: Json) -> str:
        turns = with_notes_in_results(turns, self.capabilities)
        messages = adapt_messages(turns, self.capabilities, self.format, [])
        split_at_images(messages)
        own_tools = deepcopy(tools) or self.capabilities.without_tools()  # a template may change what it is given
        printed = self.template.render(messages, own_tools, generate, self.kwargs | kwargs)
        if generate:
            printed = self.capabilities.with_ending_repaired(printed, turns[-1].role)
        return with_insertions_placed(printed, self.format)


# Tools' schemas

_TAGS = range(0xE000, 0xF900)  # characters for private use
_ESCAPED_TAG = re.compile(r"\\u([ef][0-9a-f]{3})")  # as a template prints one in ASCII JSON
_MOST_ANSWERS = 4096  # to remember for one template

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")  # each holds schemas by name
_NESTED = ("items", "prefixItems", "contains", "additionalProperties", "propertyNames")
_COMBINED = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_STRUCTURE = ("type", "nullable", "required", "$ref")
_NOTES = ("title", "$schema", "$id", "$comment", "strict")  # these say nothing about the arguments

# A schema with one of everything. A template that prints all of it is taken to print any schema.
_PART: Json = {"type": "object", "properties": {"inner": {"type": "string", "description": "A.", "pattern": "a"}}}
_PROPERTIES: Json = {
    "number": {"type": "integer", "description": "A.", "minimum": 1, "enum": [1], "default": 1},
    "text": {"type": "string", "format": "date", "maxLength": 10, "examples": ["a"]},
    "referred": {"$ref": "#/$defs/Part"},
    "nested": _PART | {"additionalProperties": _PART},
    "listed": {"type": "array", "items": _PART, "minItems": 1},
    **{keyword: {keyword: [_PART, {"type": "string", "const": "a"}]} for keyword in ("anyOf", "oneOf", "allOf")},
}
_INTRICATE: Json = {"type": "object", "properties": _PROPERTIES, "required": ["text"], "$defs": {"Part": _PART}}


class ToolListing:
    """Finds out whether a template's listing of a tool shows all of the tool's schema.

    Some templates turn a schema into a signature of their own, and drop what they did not foresee. What they drop
    depends on the schema, even on its length, so each schema is tried. Every name and value in it is replaced by a tag
    of the same length, and the tags are looked for in the prompt. A template acts on types, so those cannot be tagged.
    They are changed instead, and the prompt has to change with them.

    The answers are remembered, since an agent sends the same tools every time.
    """

    def __init__(self, show: Callable[[Json], str]) -> None:
        """`show` gives the prompt for one tool with these parameters, or "" if the template refuses."""
        self._show = show
        self._answers: dict[int, bool] = {}

    def prints_every_schema(self) -> bool:
        return bool(self._show(_INTRICATE)) and not self._drops_part_of(_INTRICATE)

    def drops_part_of(self, schema: Json) -> bool:
        key = hash(json.dumps(schema))
        answer = self._answers.get(key)
        if answer is None:
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers.clear()
            answer = self._drops_part_of(schema)
            self._answers[key] = answer
        return answer

    def _drops_part_of(self, schema: Json) -> bool:
        tagger = _SchemaTagger()
        tagged = tagger.schema(schema)
        if tagger.count > len(_TAGS):  # it is too large to tell
            return True
        printed = self._show(tagged)
        shown = set(_ESCAPED_TAG.sub(lambda found: chr(int(found[1], 16)), printed))
        used = map(chr, _TAGS[: tagger.count])
        if not shown.issuperset(used):
            return True
        for keyword in tagger.keywords - {"properties"}:
            retyped = _retyped(tagged, keyword)
            if retyped != tagged and self._show(retyped) == printed:
                return True
        return False


class _SchemaTagger:
    """Makes a copy of one schema in which each name and value is a tag of its own."""

    def __init__(self) -> None:
        self.count = 0  # of the tags that it has used
        self.keywords: set[str] = set()  # those that it has met, and that hold further schemas

    def schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.schema(member) for member in schema]
        if not isinstance(schema, dict):
            return schema
        tagged = {keyword: self._member(keyword, value) for keyword, value in schema.items()}
        properties = tagged.get("properties")
        if isinstance(properties, dict):
            tags = {name: self._value(name) for name in properties}
            tagged["properties"] = {tags[name]: member for name, member in properties.items()}
            required = tagged.get("required")
            if isinstance(required, list):
                tagged["required"] = [tags.get(str(name), name) for name in required]
        return tagged

    def _member(self, keyword: str, value: Any) -> Any:
        if keyword in _NAMED and isinstance(value, dict):
            self.keywords.add(keyword)
            return {name: self.schema(member) for name, member in value.items()}
        if keyword in _NESTED or keyword in _COMBINED:
            self.keywords.add(keyword)
            return self.schema(value)
        if keyword in _STRUCTURE or keyword in _NOTES:
            return value
        return self._value(value)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if value is None or value == "":
            return value
        tag = chr(_TAGS[self.count % len(_TAGS)])
        self.count += 1
        return tag.ljust(len(str(value)), "x")


def _retyped(value: Any, keyword: str, *, is_below: bool = False) -> Any:
    """A copy of a schema with another type for each plain value that stands below the keyword."""
    if isinstance(value, list):
        return [_retyped(item, keyword, is_below=is_below) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _retyped(member, keyword, is_below=is_below or key == keyword) for key, member in value.items()}
    if is_below and value.get("type") in ("string", "number", "integer"):
        copy["type"] = "boolean"
    elif is_below and value.get("type") == "boolean":
        copy["type"] = "string"
    return copy
