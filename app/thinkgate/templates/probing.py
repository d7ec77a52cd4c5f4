"""Finds a template's capabilities by rendering small conversations, and keeping the first repair that loses nothing."""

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
    place_preambles,
)
from .images import split_at_images
from .template import Template, TemplateRefusal

# Finds out whether a template's listing of a tool shows all of the tool's schema.
#
# Some templates turn a schema into a signature of their own, and drop what they did not foresee. What they drop depends
# on the schema, even on its length, so each tool is tried once: every name and value in it is replaced by a tag of the
# same length, and the tags are looked for in the prompt. A template acts on types, so those cannot be tagged. They are
# changed instead, and the prompt has to change with them.

_TAGS = range(0xE000, 0xF900)  # characters for private use
_SPELT_OUT = re.compile(r"\\u([ef][0-9a-f]{3})")
_REMEMBERED = 4096

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")  # each holds schemas by name
_NESTED = ("items", "prefixItems", "contains", "additionalProperties", "propertyNames")
_COMBINED = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else")
_STRUCTURE = ("type", "nullable", "required", "$ref")
_NOTES = ("title", "$schema", "$id", "$comment", "strict")  # these say nothing about the arguments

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
    """Tries schemas on one template, and remembers the answers, since an agent sends the same tools every time."""

    def __init__(self, show: Callable[[Json], str]) -> None:
        """`show` gives the prompt for one tool with these parameters, or an empty text if the template refuses."""
        self._show = show
        self._answers: dict[int, bool] = {}

    def prints_every_schema(self) -> bool:
        return bool(self._show(_INTRICATE)) and not self._drops_part_of(_INTRICATE)

    def drops_part_of(self, schema: Json) -> bool:
        key = hash(json.dumps(schema))
        if (answer := self._answers.get(key)) is None:
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            answer = self._answers[key] = self._drops_part_of(schema)
        return answer

    def _drops_part_of(self, schema: Json) -> bool:
        tagger = SchemaTagger()
        tagged = tagger.schema(schema)
        printed = self._show(tagged)
        shown = set(_SPELT_OUT.sub(lambda found: chr(int(found[1], 16)), printed))
        if tagger.count > len(_TAGS) or not shown.issuperset(map(chr, _TAGS[: tagger.count])):
            return True
        changed = [_retyped(tagged, keyword) for keyword in tagger.keywords - {"properties"}]
        return any(other != tagged and self._show(other) == printed for other in changed)


class SchemaTagger:
    """Makes a copy of one schema in which each name and value is a tag of its own."""

    def __init__(self) -> None:
        self.count = 0
        self.keywords: set[str] = set()  # those met that hold further schemas

    def schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [*map(self.schema, schema)]
        if not isinstance(schema, dict):
            return schema
        tagged = {keyword: self._member(keyword, value) for keyword, value in schema.items()}
        if isinstance(properties := tagged.get("properties"), dict):
            names = {name: self._value(name) for name in properties}
            tagged["properties"] = {names[name]: member for name, member in properties.items()}
            if isinstance(required := tagged.get("required"), list):
                tagged["required"] = [names.get(str(name), name) for name in required]
        return tagged

    def _member(self, keyword: str, value: Any) -> Any:
        if keyword in _NAMED and isinstance(value, dict):
            self.keywords.add(keyword)
            return {name: self.schema(member) for name, member in value.items()}
        if keyword in _NESTED + _COMBINED:
            self.keywords.add(keyword)
            return self.schema(value)
        return value if keyword in _STRUCTURE + _NOTES else self._value(value)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [*map(self._value, value)]
        if value is None or value == "":
            return value
        self.count += 1
        return chr(_TAGS[(self.count - 1) % len(_TAGS)]).ljust(len(str(value)), "x")


def _retyped(value: Any, keyword: str, *, is_below: bool = False) -> Any:
    """A copy of a schema with another type for each plain value that stands below the keyword."""
    if isinstance(value, list):
        return [_retyped(item, keyword, is_below=is_below) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _retyped(member, keyword, is_below=is_below or key == keyword) for key, member in value.items()}
    if is_below and value.get("type") in ("string", "number", "integer", "boolean"):
        copy["type"] = "string" if value["type"] == "boolean" else "boolean"
    return copy


def sample_tool(name: str, arguments: Json) -> Json:
    properties = {key: {"type": "string", "description": "A value."} for key in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def calling(*numbers: int, content: str = "", reasoning: str = "") -> TextTurn:
    calls = (ToolCall(sample_id(n), "zq_tool", json.dumps({"key": f"ZQ{n}value"})) for n in numbers)
    return TextTurn("assistant", content, reasoning, tuple(calls))


def result(number: int, content: str = "") -> TextTurn:
    return TextTurn("tool", content or f"ZQ{number}result", call_id=sample_id(number))


TOOLS = [sample_tool("zq_tool", {"key": ""})]
SYSTEM, LATE = TextTurn("system", "ZQsystem"), TextTurn("system", "ZQlate")
ASK, AGAIN, LAST = TextTurn("user", "ZQask"), TextTurn("user", "ZQagain"), TextTurn("user", "ZQlast")
REPLY, MORE = TextTurn("assistant", "ZQreply"), TextTurn("assistant", "ZQmore")
LOOP = [ASK, calling(0), result(0)]
SENTINEL = re.compile(r"ZQ\w+")


class Prober:
    """Renders test conversations on one template, with the capabilities that have been found so far."""

    def __init__(self, template: Template, format: Format, kwargs: Json) -> None:
        self.template, self.format, self.kwargs = template, format, kwargs
        self.capabilities = TemplateCapabilities()

    def render(
        self, turns: list[TextTurn], tools: list[Json] | None = None, *, generate: bool = True, **kwargs: Any
    ) -> str:
        """The prompt for these turns, or an empty text if the template refuses them."""
        try:
            return self._render(turns, tools, generate, kwargs)
        except TemplateRefusal:
            return ""

    def sample(self, reply: Message | None) -> str:
        """The renderer that format detection asks for."""
        turns = [TextTurn("user", QUESTION)]
        if reply is None:
            return self.render(turns, TOOLS)
        tools = [sample_tool(call.name, parsed_arguments(call)) for call in reply.calls] or TOOLS
        return self.render(
            [*turns, TextTurn("assistant", reply.content, reply.reasoning, reply.calls)], tools, generate=False
        )

    def show_schema(self, parameters: Json) -> str:
        """The prompt that offers one tool with these parameters."""
        definition = completed_definition({"name": "zq_tool", "description": "A tool.", "parameters": parameters})
        return self.render([ASK], [{"type": "function", "function": definition}])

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
        for style in ("object", "string"):
            self.capabilities = replace(self.capabilities, calls=style)
            printed = self.render(LOOP[:2], TOOLS, generate=False)
            if "ZQ0value" in printed and '\\"ZQ0value' not in printed and "{'key': 'ZQ0value'}" not in printed:
                return
        self.capabilities = replace(self.capabilities, calls="object")

    def probe_rest(self, *, knows_calls: bool, thinks: bool, misprints: bool) -> TemplateCapabilities:
        """`misprints` says that the template does not print past calls in the model's format."""
        if misprints or not self._keeps(LOOP[:2], generate=False):
            self.capabilities = replace(self.capabilities, calls="written")
        self._choose("results", ("native", "user"), LOOP)
        self._choose("system", ("native", "user"), [SYSTEM, ASK], [SYSTEM, *LOOP])
        self._probe_tools(knows_calls)
        self._choose("alternates", (False, True), [ASK, AGAIN], [REPLY, ASK], [ASK, REPLY, MORE, AGAIN])
        self._choose("bridges_results", (False, True), [*LOOP, AGAIN])
        self._choose("parallel", ("native", "split"), [ASK, calling(0, 1), result(0), result(1)])
        self._choose("needs_user", (False, True), [SYSTEM])
        late = ([SYSTEM, ASK, REPLY, LATE, AGAIN], [SYSTEM, ASK, LATE], [SYSTEM, *LOOP, LATE])
        self._choose("late_system", ("native", "user"), *late)
        self.capabilities = replace(self.capabilities, reasoning=self._reasoning_style(thinks))
        self._probe_call_text()
        if self._markers_around("") != self._markers_around(REPLY.content):
            self.capabilities = replace(self.capabilities, empty_reply="dropped")
        return self.capabilities

    def _probe_tools(self, knows_calls: bool) -> None:
        listing = self.render([ASK], TOOLS)
        if "zq_tool" not in listing or "A tool." not in listing:
            self.capabilities = replace(self.capabilities, tools="described")
            return
        if not knows_calls:
            self.capabilities = replace(self.capabilities, tools="explained")
        if not ToolListing(self.show_schema).prints_every_schema():
            self.capabilities = replace(self.capabilities, schemas="repeated")

    def _probe_call_text(self) -> None:
        """Text beside a call has to be printed, with reasoning or without, and not in the reasoning's place."""
        loops = [[ASK, calling(0, content="ZQtext", reasoning=why), result(0)] for why in ("", "why")]
        loops += [[*loop, REPLY, AGAIN] for loop in loops]
        as_reasoning = self.render([ASK, calling(0, reasoning="ZQtext"), result(0)], TOOLS)
        beside = () if self.render(loops[0], TOOLS) == as_reasoning else ("beside",)
        preamble = ("preamble",) if self.format.channels and self.format.channels.preamble_header else ()
        self._choose("call_text", (*beside, *preamble, "before"), *loops)

    def _markers_around(self, reply: str) -> list[str]:
        """The two markers that follow a past reply's place, which close it and open the next turn."""
        printed = self.render([ASK, TextTurn("assistant", reply), AGAIN])
        return re.findall(MARKER, printed.partition(ASK.content)[2].partition(AGAIN.content)[0])[-2:]

    def _reasoning_style(self, thinks: bool) -> Any:
        before, markers = self.capabilities, self.format.reasoning
        # A template that cuts reasoning out of past text was trained without it.
        past = TextTurn("assistant", f"{markers.open[0]}ZQwhy {markers.close[0]}ZQreply" if markers else "")
        may_write = thinks and markers and self._keeps([ASK, past, AGAIN])
        for style in ("field", "part", "written") if may_write else ("field", "part"):
            self.capabilities = replace(before, reasoning=style)
            printed = self.render([ASK, calling(0, reasoning="ZQwhy"), result(0)], TOOLS)
            if "ZQwhy" in printed and "ZQ0value" in printed and not re.search(r"['\"]ZQwhy", printed):
                return style
        return "dropped"

    def _choose(self, capability: str, options: tuple[Any, ...], *conversations: list[TextTurn]) -> None:
        """Keeps the first option that loses nothing of the conversations, or else the last and most thorough."""
        for option in options:
            self.capabilities = replace(self.capabilities, **{capability: option})
            if all(self._keeps(turns) for turns in conversations):
                return

    def _keeps(self, turns: list[TextTurn], *, generate: bool = True) -> bool:
        """Whether all of the conversation is printed, and its messages in order."""
        printed = self.render(turns, TOOLS if any(turn.calls for turn in turns) else None, generate=generate)
        texts = [turn.content + "".join(call.arguments for call in turn.calls) for turn in turns]
        if not all(sentinel in printed for sentinel in SENTINEL.findall(" ".join(texts))):
            return False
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
        messages = adapt_messages(turns, self.capabilities, self.format, [])
        split_at_images(messages)
        own_tools = deepcopy(tools) or self.capabilities.without_tools()  # a template may change what it is given
        return place_preambles(self.template.render(messages, own_tools, generate, self.kwargs | kwargs), self.format)
