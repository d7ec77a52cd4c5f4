"""Finds a template's capabilities by rendering small conversations, and keeping the first repair that loses nothing."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from typing import Any

from thinkgate_parsers import Format, Message, ToolCall
from thinkgate_parsers.integration import MARKER, QUESTION, sample_id

from ..core.errors import SetupError
from ..core.json import Json
from .adapting import adapt_messages, completed_definition, parsed_arguments
from .capabilities import TemplateCapabilities
from .images import split_at_images
from .listing import ToolListing
from .parts import TextTurn
from .preambles import place_preambles
from .template import Template, TemplateRefusal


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
