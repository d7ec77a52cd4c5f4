"""Renders one request into the prompt that the engine gets."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from thinkgate_parsers.integration import Thinking, stripped, thinking_mode, write_calls

from ..core.errors import bad_request, unsupported
from ..core.json import MAX_VALUES, Json, check_size
from ..core.prompt import Prefilled, Prompt, Rendered
from ..core.request import Image, Request, Tool
from . import instructions
from .adapting import TextTurn, adapt_messages, as_text, completed_definition, place_preambles
from .images import split_at_images, with_images_out_of_results, with_placeholders
from .profile import UNKNOWN_FORMAT, TemplateProfile
from .template import TemplateRefusal

_CONTINUE_HERE = "zqcontinuehere"
_DOCUMENT_HERE = "zqdocumenthere"


class Rendering(NamedTuple):
    """What a template printed, and the numbers of the images in it, in order."""

    text: str
    images: list[int]


def render(profile: TemplateProfile, request: Request) -> Prompt:
    if request.tools and profile.detection.basis == "unknown":
        raise unsupported("tools", UNKNOWN_FORMAT)
    _check_names(profile, request.tools)
    _check_arguments(request)
    images: list[Image] = []
    turns = [as_text(turn, images) for turn in request.turns]
    if images and not profile.images.in_results:
        turns = with_images_out_of_results(turns)
    if request.continue_final:
        (conversation, order), prefill = _continue(profile, request, turns, bool(images))
    else:
        last = turns[-1]
        if len(turns) > 1 and last.role == "assistant" and not (last.content or last.calls):
            turns.pop()  # what is left of a reply that failed, which the client is now retrying
        (conversation, order), prefill = (
            _render(profile, request, turns, bool(images), request.add_generation_prompt),
            "",
        )
    _check_documents(profile, request, turns, bool(images))
    escaped = profile.escaper.has_escaped(conversation + prefill)
    bos, shown = profile.template.tokens["bos_token"], tuple(images[number] for number in order)
    return Prompt((Rendered(conversation),), bos, profile.lacks_bos, escaped, shown).extended(Prefilled(prefill))


def _check_names(profile: TemplateProfile, tools: tuple[Tool, ...]) -> None:
    """A tool's name cannot be escaped: the gateway writes it into forced calls, and the parser has to know it again."""
    for tool in tools:
        if profile.escaper.forges_marker(tool.name, lambda name: write_calls(profile.format, [(name, {})])):
            raise bad_request(f"The tool name {tool.name[:200]!r} spells one of this model's control tokens.", "tools")


def _check_arguments(request: Request) -> None:
    """Past calls' arguments were only strings in the body, and will be decoded for the template."""
    if request.size > MAX_VALUES:
        for_each_call = (call.arguments.encode() for turn in request.turns for call in turn.calls)
        check_size(b"\n".join(for_each_call), "The arguments of past calls")


def _check_documents(profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool) -> None:
    """Most templates have no place for documents, and some print only the keys that they know."""
    documents = request.template_kwargs.get("documents")
    if not isinstance(documents, list) or not any(documents):
        return
    marked = [_with_mark_for_text(document) for document in documents if document]
    trial = replace(request, template_kwargs=request.template_kwargs | {"documents": marked})
    printed = _render(profile, trial, turns, has_images, generate=False).text
    if printed.count(_DOCUMENT_HERE) >= len(marked):
        return
    if "documents" not in profile.template.variables:
        raise unsupported("documents", "this model's chat template has no place for them; put their text in a message")
    cure = "give each one's text under 'text', or put it in a message"
    raise unsupported("documents", f"this model's chat template would leave some of them out; {cure}")


def _with_mark_for_text(document: object) -> object:
    """A copy with a mark in place of the document's text, which is its `text` or else its longest member."""
    if not isinstance(document, dict):
        return _DOCUMENT_HERE
    if document.get("text"):
        return document | {"text": _DOCUMENT_HERE}
    longest = max(document, key=lambda key: len(str(document[key])))
    return document | {longest: _DOCUMENT_HERE}


def _continue(
    profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool
) -> tuple[Rendering, str]:
    """The conversation before the final message, and what that message has already written of the reply."""
    *past, last = turns
    if (thought := _open_thought(profile, last)) is not None and profile.format.reasoning:
        conversation, order = _render(profile, request, past, has_images, generate=True)
        if thinking_mode(conversation, profile.format.reasoning) is not Thinking.OPEN:
            conversation += profile.format.reasoning.open[0]
        return Rendering(conversation, order), profile.escaper.reasoning(thought)
    marked = replace(last, content=last.content + _CONTINUE_HERE)
    whole, order = _render(profile, request, [*past, marked], has_images, generate=False)
    text, found, _ = whole.rpartition(_CONTINUE_HERE)
    if not found:
        raise unsupported("continue_final_message", "this model's template does not print the final message")
    content = profile.escaper.close_seams(profile.escaper.turn(marked).content).removesuffix(_CONTINUE_HERE)
    endings = [content]
    for closer in stripped(*profile.format.reasoning.close) if profile.format.reasoning else ():
        endings.append(content.rpartition(closer)[2])  # the template may have laid the reasoning out anew
    prefill = next((ending for ending in map(str.lstrip, endings) if text.endswith(ending)), "")
    return Rendering(text.removesuffix(prefill), order), prefill


def _open_thought(profile: TemplateProfile, turn: TextTurn) -> str | None:
    """The reasoning that a final message stops in the middle of, if it does."""
    if turn.reasoning and not turn.content:
        return turn.reasoning
    markers, text = profile.format.reasoning, turn.content.lstrip()
    if markers and text.startswith(opener := markers.open[0].strip()) and markers.close[0].strip() not in text:
        return text.removeprefix(opener).lstrip("\n")
    return None


def _render(
    profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool, generate: bool
) -> Rendering:
    escaper, given = profile.escaper, _given_kwargs(profile, request)
    thinking, can_turn_off = request.thinking, profile.thinking_kwargs.can_turn_off or profile.off_word
    enabled = False if thinking.prefers_off and can_turn_off else thinking.enabled
    kwargs = profile.thinking_kwargs.kwargs(enabled, thinking.effort, given)
    notes = []
    if wanted := request.answer_schema:
        notes.append(instructions.ask_for_json(*escaper.for_template([wanted.schema, wanted.description])))
    is_off = thinking.effort == "none" or False in (enabled, given.get("enable_thinking"))
    if profile.off_word and is_off:
        notes.append(profile.off_word)
    turns = [*map(escaper.turn, turns)]
    refusals = []
    for tools, tool_notes in _tool_offers(profile, request.tools):
        messages = adapt_messages(turns, profile.capabilities, profile.format, tool_notes + notes)
        order = split_at_images(messages) if has_images and profile.images.as_parts else []
        try:
            text = profile.template.render(messages, tools or profile.capabilities.without_tools(), generate, kwargs)
        except TemplateRefusal as refusal:
            refusals.append(escaper.close_seams(str(refusal)))
        else:
            text = escaper.close_seams(place_preambles(text, profile.format))
            return Rendering(*with_placeholders(text, profile.images, order)) if has_images else Rendering(text, [])
    raise bad_request(f"The model's chat template refused this request: {refusals[0]}", "messages")


def _given_kwargs(profile: TemplateProfile, request: Request) -> Json:
    """The client's kwargs, escaped. One that only repeats a token of the template's own, such as its BOS, is not."""
    return {
        key: value if value == profile.template.tokens.get(key) else profile.escaper.kwarg(value)
        for key, value in request.template_kwargs.items()
        if value is not None
    }


def _tool_offers(profile: TemplateProfile, tools: tuple[Tool, ...]) -> Iterator[tuple[list[Json], list[str]]]:
    """Ways to show the tools, as the template's `tools` and as system text. Templates fail on many legal schemas."""
    if not tools:
        yield [], []
        return

    def definitions() -> list[Json]:
        """Fresh copies, since a template may change what it is given."""
        return [profile.escaper.for_template(tool.definition) for tool in tools]

    style = profile.capabilities.tools
    if style != "described":
        notes = [instructions.explain_calls(profile.format)] if style == "explained" else []
        yield [{"type": "function", "function": _whole(profile, definition)} for definition in definitions()], notes
        completed = (completed_definition(_whole(profile, definition)) for definition in definitions())
        yield [{"type": "function", "function": definition} for definition in completed], notes
    yield [], [instructions.describe_tools(definitions()), instructions.explain_calls(profile.format)]


def _whole(profile: TemplateProfile, definition: Json) -> Json:
    """The definition, with its schema in its description too if the template would drop a part of that."""
    schema = definition.get("parameters")
    if profile.capabilities.schemas == "whole" or not schema or not profile.listing.drops_part_of(schema):
        return definition
    return definition | {"description": instructions.with_schema(definition.get("description", ""), schema)}
