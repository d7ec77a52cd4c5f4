"""Renders one request into the prompt that the engine gets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from thinkgate_parsers._format.description import stripped
from thinkgate_parsers._read.state import Thinking, thinking_mode

from ..core.errors import bad_request, unsupported
from ..core.request import Json, Request, Turn
from . import instructions
from .adapting import adapt_messages
from .profile import UNKNOWN_FORMAT, TemplateProfile
from .template import TemplateRefusal

_CONTINUE_HERE = "zqcontinuehere"


@dataclass(frozen=True, slots=True)
class Prompt:
    head: str  # its end gives the thinking mode
    prefill: str = ""  # the start of the reply, where the client wrote it

    @property
    def text(self) -> str:
        return self.head + self.prefill


def render(profile: TemplateProfile, request: Request) -> Prompt:
    if request.tools and profile.detection.basis == "unknown":
        raise unsupported("tools", UNKNOWN_FORMAT)
    if request.continue_final:
        return _continue(profile, request)
    turns = request.turns
    last = turns[-1]
    if len(turns) > 1 and last.role == "assistant" and not (last.content or last.calls):
        turns = turns[:-1]  # what is left of a reply that failed, which the client is now retrying
    return Prompt(_render(profile, request, turns, request.add_generation_prompt))


def _continue(profile: TemplateProfile, request: Request) -> Prompt:
    *past, last = request.turns
    if (thought := _open_thought(profile, last)) is not None and profile.format.reasoning:
        head = _render(profile, request, past, generate=True)
        if thinking_mode(head, profile.format.reasoning) is not Thinking.OPEN:
            head += profile.format.reasoning.open[0]
        return Prompt(head, thought)
    marked = replace(last, content=last.content + _CONTINUE_HERE)
    text, found, _ = _render(profile, request, [*past, marked], generate=False).rpartition(_CONTINUE_HERE)
    if not found:
        raise unsupported("continue_final_message", "this model's template does not print the final message")
    endings = [last.content]
    for closer in stripped(*profile.format.reasoning.close) if profile.format.reasoning else ():
        endings.append(last.content.rpartition(closer)[2])  # the template may have laid the reasoning out anew
    candidates = (profile.escaper.text(ending).lstrip() for ending in endings)
    prefill = next((ending for ending in candidates if text.endswith(ending)), "")
    return Prompt(text.removesuffix(prefill), prefill)


def _open_thought(profile: TemplateProfile, turn: Turn) -> str | None:
    """The reasoning that a final message stops in the middle of, if it does."""
    if turn.reasoning and not turn.content:
        return turn.reasoning
    markers, text = profile.format.reasoning, turn.content.lstrip()
    if markers and text.startswith(opener := markers.open[0].strip()) and markers.close[0].strip() not in text:
        return text.removeprefix(opener).lstrip("\n")
    return None


def _render(profile: TemplateProfile, request: Request, turns: list[Turn], generate: bool) -> str:
    given = {key: value for key, value in request.template_kwargs.items() if value is not None}
    kwargs = profile.thinking_kwargs.kwargs(request.thinking, request.effort, given)
    notes = []
    if request.answer_schema is not None:
        notes.append(instructions.ask_for_json(profile.escaper.value(request.answer_schema)))
    if profile.off_word and (request.effort == "none" or False in (request.thinking, given.get("enable_thinking"))):
        notes.append(profile.off_word)
    turns = [profile.escaper.turn(turn) for turn in turns]
    refusals = []
    for tools, tool_notes in _tool_offers(profile, request.tools):
        messages = adapt_messages(turns, profile.capabilities, profile.format, tool_notes + notes)
        try:
            return profile.template.render(messages, tools or profile.capabilities.without_tools(), generate, kwargs)
        except TemplateRefusal as refusal:
            refusals.append(refusal)
    raise bad_request(f"The model's chat template refused this request: {refusals[0]}", "messages")


def _tool_offers(profile: TemplateProfile, tools: list[Json]) -> Iterator[tuple[list[Json], list[str]]]:
    """Ways to show the tools, as the template's `tools` and as system text. Templates fail on many legal schemas."""
    if not tools:
        yield [], []
        return
    style, copy = profile.capabilities.tools, profile.escaper.value
    if style != "described":
        notes = [instructions.explain_calls(profile.format)] if style == "explained" else []
        yield copy(tools), notes
        yield [_completed(tool) for tool in copy(tools)], notes
    yield [], [instructions.describe_tools(copy(tools)), instructions.explain_calls(profile.format)]


def _completed(tool: Json) -> Json:
    """Fills in the optional fields that templates take for granted."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | (function.get("parameters") or {})
    if isinstance(parameters["properties"], dict):
        parameters["properties"] = {
            key: {"description": ""} | schema if isinstance(schema, dict) else schema
            for key, schema in parameters["properties"].items()
        }
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}
