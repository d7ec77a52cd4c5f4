"""Renders one request into the prompt that the engine gets.

`render` is the only way from a request to a prompt. It does no I/O and changes nothing that it is given, so it may run
in any thread, and may run again. What a template would silently leave out is repaired, or else refused with a 400.

    turns -> escape -> add directions -> adapt -> the template -> place insertions -> close seams -> place images
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from thinkgate_parsers.integration import Thinking, stripped, thinking_mode, write_calls

from ..core.errors import bad_request, unsupported
from ..core.json import MAX_VALUES, Json, check_size
from ..core.prompt import Prefilled, Prompt, Rendered, Segment
from ..core.request import NUMBERED_MARK, Image, Request, Tool
from . import instructions
from .adapting import (
    TemplateCapabilities,
    TextTurn,
    adapt_messages,
    as_text,
    completed_definition,
)
from .directions import directions_for, with_directions
from .images import split_at_images, with_images_out_of_results, with_placeholders
from .insertions import with_insertions_placed
from .notes import with_notes_in_results
from .probing import ASK
from .profile import UNKNOWN_FORMAT, TemplateProfile
from .template import TemplateRefusal

# Words that are put into a request, to find where the template prints them
_CONTINUE_HERE = "zqcontinuehere"
_DOCUMENT_HERE = "zqdocumenthere"


class _Rendering(NamedTuple):
    """What a template printed."""

    conversation: str
    image_numbers: list[int]  # in the order of their placeholders
    prefill: str = ""  # what a final assistant message has already written of the reply
    question_start: int = 0


def render(profile: TemplateProfile, request: Request) -> Prompt:
    if request.shown_tools and profile.detection.basis == "unknown":
        raise unsupported("tools", UNKNOWN_FORMAT)
    _check_tool_names(profile, request.shown_tools)
    _check_size_of_arguments(request)

    images: list[Image] = []
    turns = [as_text(turn, images, profile.source.joining) for turn in request.turns]
    has_images = bool(images)
    if request.continue_final:
        rendering = _render_to_continue(profile, request, turns, has_images)
    else:
        last = turns[-1]
        is_empty_reply = last.role == "assistant" and not last.content and not last.calls
        if is_empty_reply and len(turns) > 1:
            turns.pop()  # what is left of a reply that failed, which the client is now retrying
        rendering = _render_turns(profile, request, turns, has_images, generate=request.add_generation_prompt)
    _check_documents(profile, request, turns, has_images)

    segments: tuple[Segment, ...] = (Rendered(rendering.conversation),)
    if rendering.prefill:
        segments += (Prefilled(rendering.prefill),)
    return Prompt(
        segments,
        bos=profile.template.tokens["bos_token"],
        lacks_bos=profile.lacks_bos,
        escaped=profile.escaper.has_escaped(rendering.conversation + rendering.prefill),
        images=tuple([images[number] for number in rendering.image_numbers]),
        question_start=rendering.question_start,
    )


def _render_turns(
    profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool, *, generate: bool
) -> _Rendering:
    """Runs the template. With `generate`, the text ends with the opening of the assistant's next turn."""
    escaper = profile.escaper
    kwargs, additions = _kwargs_and_additions(profile, request)
    capabilities = _capabilities_for(profile, turns, kwargs)

    start_of_reply = len(turns)
    if request.continue_final and not generate:
        start_of_reply -= 1
    directions = directions_for(request, turns, start_of_reply, escaper)
    additions = [direction.text for direction in directions if direction.before is None] + additions
    turns = with_directions([escaper.turn(turn) for turn in turns], directions)
    turns = with_notes_in_results(turns, capabilities)

    # Where a template prints no image in a result, the image gets a user's message, unless that would end the loop.
    placeholder_in_results = ""
    if has_images and not profile.images.in_results:
        if capabilities.user_ends_loop:
            placeholder_in_results = profile.images.placeholder
        else:
            turns = with_images_out_of_results(turns)

    refusals = []
    for tools, about_tools in _ways_to_show_tools(profile, request.shown_tools):
        messages = adapt_messages(turns, capabilities, profile.format, about_tools + additions)
        image_numbers = []
        if has_images and profile.images.as_parts:
            image_numbers = split_at_images(messages, placeholder_in_results)
        try:
            text = profile.template.render(messages, tools or capabilities.without_tools(), generate, kwargs)
        except TemplateRefusal as refusal:
            refusals.append(escaper.close_seams(str(refusal)))
            continue
        if generate and turns:
            text = capabilities.with_ending_repaired(text, turns[-1].role)
        text = with_insertions_placed(text, profile.format)
        text = escaper.close_seams(text)
        if has_images:
            text, image_numbers = with_placeholders(text, profile.images, image_numbers)
        return _Rendering(text, image_numbers, question_start=_start_of_question(profile, turns, text))
    raise bad_request(f"The model's chat template refused this request: {refusals[0]}", "messages")


def _capabilities_for(profile: TemplateProfile, turns: list[TextTurn], kwargs: Json) -> TemplateCapabilities:
    """The template's capabilities for one request. The empty reasoning is restored only while thinking is off."""
    capabilities = profile.capabilities
    if not capabilities.empty_thought or not any(turn.calls and not turn.reasoning for turn in turns):
        return capabilities
    try:
        sample = profile.template.render(adapt_messages([ASK], capabilities, profile.format, []), None, True, kwargs)
    except TemplateRefusal:
        sample = ""
    if sample.endswith(capabilities.empty_thought.after_question):
        return capabilities
    return dataclasses.replace(capabilities, empty_thought=None)


def _start_of_question(profile: TemplateProfile, turns: list[TextTurn], conversation: str) -> int:
    """Where the last turn's text begins, or 0 if it is no user's message, or the template has changed it."""
    if not turns or turns[-1].role != "user" or not turns[-1].content.strip():
        return 0
    question = profile.escaper.close_seams(turns[-1].content)
    question = NUMBERED_MARK.sub(lambda _: profile.images.placeholder, question)
    as_given = conversation.rfind(question + profile.question_closer)
    trimmed = conversation.rfind(question.strip() + profile.question_closer)
    return max(as_given, trimmed, 0)


def _kwargs_and_additions(profile: TemplateProfile, request: Request) -> tuple[Json, list[str]]:
    """A request's settings, as the template's kwargs and as additions to the system text."""
    given = {}
    for name, value in request.template_kwargs.items():
        if value is None:
            continue
        if value != profile.template.tokens.get(name):  # a kwarg may repeat the template's own BOS, for one
            value = profile.escaper.kwarg(value)
        given[name] = value

    thinking = request.thinking
    enabled = thinking.enabled
    if thinking.prefers_off and (profile.thinking_kwargs.can_turn_off or profile.off_word):
        enabled = False
    kwargs = profile.thinking_kwargs.kwargs(enabled, thinking.effort, given)

    is_off = thinking.effort == "none" or False in (enabled, given.get("enable_thinking"))
    if is_off and profile.off_word:
        return kwargs, [profile.off_word]
    return kwargs, []


# Tools


def _ways_to_show_tools(profile: TemplateProfile, tools: tuple[Tool, ...]) -> Iterator[tuple[list[Json], list[str]]]:
    """Each way as the template's `tools` and as additions to the system text, best first.

    Templates fail on many legal schemas. The first way gives the tools as they are, the second fills in their optional
    fields, and the last describes them in the system text.
    """
    if not tools:
        yield [], []
        return
    if profile.capabilities.tools != "described":
        additions = []
        if profile.capabilities.tools == "explained":
            additions.append(instructions.explain_calls(profile.format))
        # Each way gets fresh copies, since a template may change what it is given.
        yield [{"type": "function", "function": _definition(profile, tool)} for tool in tools], additions
        completed = [completed_definition(_definition(profile, tool)) for tool in tools]
        yield [{"type": "function", "function": definition} for definition in completed], additions
    definitions = [profile.escaper.for_template(tool.definition) for tool in tools]
    yield [], [instructions.describe_tools(definitions), instructions.explain_calls(profile.format)]


def _definition(profile: TemplateProfile, tool: Tool) -> Json:
    """An escaped copy of a tool's definition. Its description repeats its schema if the template would drop a part."""
    definition: Json = profile.escaper.for_template(tool.definition)
    if profile.capabilities.schemas == "whole":
        return definition
    schema = definition.get("parameters")
    if schema and profile.listing.drops_part_of(schema):
        definition["description"] = instructions.with_schema(definition.get("description", ""), schema)
    return definition


def _check_tool_names(profile: TemplateProfile, tools: tuple[Tool, ...]) -> None:
    """A tool's name cannot be escaped: the gateway writes it into forced calls, and the parser has to know it again."""

    def as_call(name: str) -> str:
        return write_calls(profile.format, [(name, {})])

    for tool in tools:
        if profile.escaper.forges_marker(tool.name, as_call):
            raise bad_request(f"The tool name {tool.name[:200]!r} spells one of this model's control tokens.", "tools")


def _check_size_of_arguments(request: Request) -> None:
    """Past calls' arguments were only strings in the body, and will be decoded for the template."""
    if request.size <= MAX_VALUES:  # each value takes at least a byte
        return
    arguments = []
    for turn in request.turns:
        arguments += [call.arguments.encode() for call in turn.calls]
    check_size(b"\n".join(arguments), "The arguments of past calls")


# Documents


def _check_documents(profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool) -> None:
    """Most templates have no place for documents, and some print only the keys that they know."""
    documents = request.template_kwargs.get("documents")
    if not isinstance(documents, list) or not any(documents):
        return
    marked = [_with_mark_for_text(document) for document in documents if document]
    trial = replace(request, template_kwargs=request.template_kwargs | {"documents": marked})
    printed = _render_turns(profile, trial, turns, has_images, generate=False).conversation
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


# Continuing a final assistant message


def _render_to_continue(
    profile: TemplateProfile, request: Request, turns: list[TextTurn], has_images: bool
) -> _Rendering:
    """Renders a conversation so that it ends inside its final message, whose text is the prefill."""
    *past, last = turns
    markers = profile.format.reasoning
    reasoning = _unfinished_reasoning(profile, last)
    if markers and reasoning is not None:
        conversation, image_numbers, *_ = _render_turns(profile, request, past, has_images, generate=True)
        if thinking_mode(conversation, markers) is not Thinking.OPEN:
            conversation += markers.open[0]
        return _Rendering(conversation, image_numbers, profile.escaper.reasoning(reasoning))

    marked = replace(last, content=last.content + _CONTINUE_HERE)
    whole, image_numbers, *_ = _render_turns(profile, request, [*past, marked], has_images, generate=False)
    text, found, _ = whole.rpartition(_CONTINUE_HERE)
    if not found:
        raise unsupported("continue_final_message", "this model's template does not print the final message")
    prefill = _printed_part(profile, marked, text)
    return _Rendering(text.removesuffix(prefill), image_numbers, prefill)


def _unfinished_reasoning(profile: TemplateProfile, turn: TextTurn) -> str | None:
    """The reasoning that a final message stops in the middle of, if it does."""
    if turn.reasoning and not turn.content:
        return turn.reasoning
    markers = profile.format.reasoning
    if not markers:
        return None
    text = turn.content.lstrip()
    opener = markers.open[0].strip()
    closer = markers.close[0].strip()
    if text.startswith(opener) and closer not in text:
        return text.removeprefix(opener).lstrip("\n")
    return None


def _printed_part(profile: TemplateProfile, marked: TextTurn, text: str) -> str:
    """What `text` ends with of the final message: all of it, or its answer if the template laid out its reasoning."""
    escaped = profile.escaper.turn(marked).content
    content = profile.escaper.close_seams(escaped).removesuffix(_CONTINUE_HERE)
    candidates = [content.lstrip()]
    if profile.format.reasoning:
        for closer in stripped(*profile.format.reasoning.close):
            _, _, answer = content.rpartition(closer)
            candidates.append(answer.lstrip())
    for candidate in candidates:
        if text.endswith(candidate):
            return candidate
    return ""
