"""Adapts a conversation to a template, so that the template prints all of it.

`TemplateCapabilities` says what one template can print, and `adapt_messages` makes a repair for each thing that it
cannot. `probing.py` and `growth.py` find the capabilities by trying these same repairs.

Each repair looks only at a turn and its neighbours, so a longer conversation begins with the same bytes as a shorter
one, and the engine's prefix cache holds. The exception is reasoning that is written into an assistant's text: it is
dropped at the next user message, as it is by templates that print reasoning themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkgate_parsers import Format, ToolCall
from thinkgate_parsers.integration import native_id, write_calls

from ..core.deadline import check_time
from ..core.json import MAX_NESTING, Json, count_values
from ..core.prompt import Joining
from ..core.request import Image, Role, TextPart, Turn, numbered_mark, without_id_mark
from . import instructions
from .insertions import as_text_before_call, mark_for_name, mark_for_text

# What each value of a capability means, in the words that `thinkgate check` prints. A default needs no repair.
_REPAIRS: dict[str, dict[object, str]] = {
    "content": {"parts": "text is passed as a list of content parts"},
    "no_tools": {"empty": "it needs an empty list when there are no tools"},
    "needs_reasoning_key": {True: "every assistant message gets a reasoning field"},
    "system": {"user": "system text goes at the start of the first user message"},
    "tools": {
        "explained": "it lists tools but no call syntax, so the gateway explains that",
        "described": "it prints no tools, so the gateway describes them",
    },
    "schemas": {"repeated": "it drops parts of some schemas, so such a tool's description repeats its schema in full"},
    "calls": {
        "string": "past arguments are passed as a JSON string",
        "written": "it prints past calls wrongly or not at all, so the gateway writes them into the assistant's text",
    },
    "results": {"user": "tool results are sent as user text"},
    "parallel": {"split": "parallel calls become one call and its result at a time"},
    "alternates": {True: "roles must alternate, so neighbours are joined and gaps are filled"},
    "bridges_results": {True: "a short assistant message goes between a tool result and a user message"},
    "needs_user": {True: "a conversation with no user message gets one"},
    "late_system": {"user": "a system message in mid-conversation is sent in place, as user text"},
    "call_text": {
        "inserted": "it drops or moves the text beside a call, so the gateway puts that before the call",
        "before": "text beside a call becomes a message of its own",
    },
    "no_text": {"null": "it prints an empty message before a call whose text is empty, so that text is passed as null"},
    "empty_reply": {"dropped": "it refuses an empty past reply or leaves it open, so that is left out"},
    "reasoning": {
        "part": "past reasoning is passed as a content part",
        "written": "the open tool loop's reasoning is written into the assistant's text",
        "inserted": "it prints only a loop's latest reasoning, so the gateway puts each step's before its call",
        "dropped": "it has no place for past reasoning, so the model does not see it",
    },
    "system_in_loop": {"result": "a system message in a tool loop is added to the result before it"},
}
# The same, for the capabilities whose values are pieces of the template's own text
_REPAIRS_WITH_TEXT = {
    "results_ending": "a prompt that ends with results ends as the next prompt will print it",
    "empty_thought": "with thinking off, a past call keeps the empty reasoning that its prompt ended with",
}


class LoopOpenings(NamedTuple):
    """A text with which a template opens a reply."""

    after_question: str = ""
    after_results: str = ""


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """What probing found out about one template.

    Each default means that it takes a conversation as OpenAI sends it. `_REPAIRS` explains the other values.
    """

    content: Literal["text", "parts"] = "text"
    no_tools: Literal["none", "empty"] = "none"
    needs_reasoning_key: bool = False
    system: Literal["native", "user"] = "native"
    tools: Literal["native", "explained", "described"] = "native"
    schemas: Literal["whole", "repeated"] = "whole"
    calls: Literal["object", "string", "written"] = "object"
    results: Literal["native", "user"] = "native"
    parallel: Literal["native", "split"] = "native"
    alternates: bool = False
    bridges_results: bool = False
    needs_user: bool = False
    late_system: Literal["native", "user"] = "native"
    call_text: Literal["beside", "inserted", "before"] = "beside"
    no_text: Literal["empty", "null"] = "empty"
    empty_reply: Literal["native", "dropped"] = "native"
    reasoning: Literal["field", "part", "written", "inserted", "dropped"] = "field"
    system_in_loop: Literal["native", "result"] = "native"
    results_ending: tuple[str, str] | None = None  # the end of a prompt after results, and what is to replace it
    empty_thought: LoopOpenings | None = None

    # These are no repairs, but decide how some are made.
    user_ends_loop: bool = False  # it prints a loop anew once a user has spoken
    answer_spelling: int = 0  # which of its format's pairs of markers it puts around an answer
    joining: Joining = Joining()  # noqa: RUF009 (it is frozen)

    def without_tools(self) -> list[Json] | None:
        """What to give the template as `tools` when there are none."""
        if self.no_tools == "empty":
            return []
        return None

    def with_ending_repaired(self, prompt: str, last: Role) -> str:
        """A prompt that opens a reply, with the end that it needs after a turn of that role."""
        if self.results_ending is None or last != "tool":
            return prompt
        own, wanted = self.results_ending
        if not prompt.endswith(own):
            return prompt
        return prompt.removesuffix(own) + wanted

    def repairs(self) -> list[str]:
        """A sentence for each repair that the template needs."""
        sentences = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if field.name in _REPAIRS:
                sentences.append(_REPAIRS[field.name][value])
            elif field.name in _REPAIRS_WITH_TEXT:
                sentences.append(_REPAIRS_WITH_TEXT[field.name])
        return sentences


class TextTurn(Struct, frozen=True):
    """A turn whose content is the one string that a template prints."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""
    is_note: bool = False

    def followed_by(self, *texts: str) -> "TextTurn":
        return replace(self, content=_joined([self.content, *texts]))


_Results = dict[int, TextTurn]  # the results of one turn's calls, by each call's position


def as_text(turn: Turn, images: list[Image], joining: Joining) -> TextTurn:
    """Joins a turn's parts. Each image is added to `images`, and leaves a numbered mark in the text."""
    if len(turn.content) == 1:
        only = turn.content[0]
        if type(only) is TextPart:
            return TextTurn(turn.role, only.text, turn.reasoning, turn.calls, turn.call_id, turn.name, turn.is_note)
    pieces = []
    follows_text = False
    for part in turn.content:
        if isinstance(part, Image):
            pieces.append(numbered_mark(len(images)))
            images.append(part)
        else:
            assert isinstance(part, TextPart), "pipeline/media.py has replaced all other media"
            if follows_text:
                pieces.append(joining.between_parts)
            pieces.append(part.text)
        follows_text = isinstance(part, TextPart)
    return TextTurn(turn.role, "".join(pieces), turn.reasoning, turn.calls, turn.call_id, turn.name, turn.is_note)


def adapt_messages(
    turns: list[TextTurn], capabilities: TemplateCapabilities, format: Format, additions: list[str]
) -> list[Json]:
    """The messages to give the template. `additions` are the gateway's own, to the system text.

    What the template makes of them must go through `with_insertions_placed`.
    """
    if capabilities.empty_reply == "dropped":
        turns = [turn for turn in turns if not _is_empty_reply(turn, capabilities)]
    if capabilities.reasoning in ("written", "inserted"):
        turns = _without_earlier_reasoning(turns)
    turns = _place_system_text(turns, capabilities, additions)
    turns = _pair_results(turns, capabilities, format)
    if capabilities.reasoning == "written":
        turns = _write_reasoning(turns, format)
    if capabilities.needs_user:
        turns = _with_a_user_turn(turns)
    if capabilities.alternates or capabilities.bridges_results:
        turns = _alternate(turns, capabilities)
    return [_message(turn, capabilities) for turn in turns]


def parsed_arguments(call: ToolCall) -> Json:
    """A past call's arguments as an object. Broken ones are shown as written, so that the model can do better."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        is_too_short_to_nest_deeply = len(call.arguments) < 2 * MAX_NESTING
        if is_too_short_to_nest_deeply or count_values(arguments) is not None:
            return arguments
    return {"invalid_arguments": call.arguments}


def completed_definition(definition: Json) -> Json:
    """A tool's definition, with the optional fields that templates take for granted."""
    parameters: Json = {"type": "object", "properties": {}, "required": []}
    parameters |= definition.get("parameters") or {}
    if isinstance(parameters["properties"], dict):
        properties = dict(parameters["properties"])
        for name, schema in properties.items():
            if isinstance(schema, dict):
                properties[name] = {"description": ""} | schema
        parameters["properties"] = properties
    return definition | {"description": definition.get("description", ""), "parameters": parameters}


# System text, and the order of roles


def _place_system_text(
    turns: list[TextTurn], capabilities: TemplateCapabilities, additions: list[str]
) -> list[TextTurn]:
    """Joins the leading system messages and the additions, and puts all system text where the template prints it."""
    leading = []
    for turn in turns:
        if turn.role != "system":
            break
        leading.append(turn.content)
    text = _joined([*leading, *additions])
    rest = turns[len(leading) :]
    if capabilities.late_system == "user":
        for at, turn in enumerate(rest):
            if turn.role == "system":
                rest[at] = TextTurn("user", instructions.late_system(turn.content))

    if capabilities.joining.keeps_system_apart and leading:
        *earlier, last = turns[: len(leading)]
        return [*earlier, last.followed_by(*additions), *rest]
    if capabilities.system == "native":
        if text or leading:
            rest.insert(0, TextTurn("system", text))
    elif rest and rest[0].role == "user":
        rest[0] = replace(rest[0], content=_joined([text, rest[0].content]))
    elif text or not rest:
        rest.insert(0, TextTurn("user", text))
    return rest


def _is_empty_reply(turn: TextTurn, capabilities: TemplateCapabilities) -> bool:
    if turn.role != "assistant" or turn.content.strip() or turn.calls:
        return False
    has_reasoning_part = bool(turn.reasoning) and capabilities.reasoning == "part"
    return not has_reasoning_part


def _with_a_user_turn(turns: list[TextTurn]) -> list[TextTurn]:
    if any(turn.role == "user" for turn in turns):
        return turns
    filler = TextTurn("user", instructions.USER_FILLER)
    if turns and turns[0].role == "system":
        return [turns[0], filler, *turns[1:]]
    return [filler, *turns]


def _alternate(turns: list[TextTurn], capabilities: TemplateCapabilities) -> list[TextTurn]:
    """Joins neighbours that have one role, and puts a filler between two turns that may not follow each other."""
    alternating = []
    previous = TextTurn("system")
    for (role, is_only_text), group in groupby(turns, _kind_of_turn):
        run = list(group)
        if is_only_text and capabilities.alternates:
            content = _joined([turn.content for turn in run])
            reasoning = _joined([turn.reasoning for turn in run])
            run = [TextTurn(role, content, reasoning)]
        filler = _filler_between(previous, run[0], capabilities)
        if filler:
            alternating.append(filler)
        alternating += run
        previous = run[-1]
    return alternating


def _kind_of_turn(turn: TextTurn) -> tuple[Role, bool]:
    is_only_text = turn.role != "tool" and not turn.calls
    return turn.role, is_only_text


def _filler_between(previous: TextTurn, turn: TextTurn, capabilities: TemplateCapabilities) -> TextTurn | None:
    if turn.role == "assistant":
        if capabilities.alternates and previous.role in ("system", "assistant") and not previous.calls:
            return TextTurn("user", instructions.USER_FILLER)
        if capabilities.bridges_results and previous.role == "assistant" and turn.calls:
            return TextTurn("user", instructions.USER_FILLER)
    elif turn.role == "user" and capabilities.bridges_results:
        is_in_tool_loop = previous.role == "tool" or previous.calls
        if is_in_tool_loop:
            return TextTurn("assistant", instructions.ASSISTANT_FILLER)
    return None


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


# Calls and their results


def _pair_results(turns: list[TextTurn], capabilities: TemplateCapabilities, format: Format) -> list[TextTurn]:
    """Puts each result after its call and in the calls' order, since many templates pair them by position."""
    paired: list[TextTurn] = []
    earlier_calls = 0  # some formats number a conversation's calls
    for turn, results in _with_results(turns):
        if not turn.calls:
            paired.append(turn)
            continue
        check_time()
        calls = []
        ordered: _Results = {}
        for position, call in enumerate(turn.calls):
            own_id = native_id(format, without_id_mark(call.id), call.name, earlier_calls + position)
            if own_id != call.id:
                call = ToolCall(own_id, call.name, call.arguments)
            calls.append(call)
            if position in results:
                ordered[position] = TextTurn("tool", results[position].content, call_id=own_id, name=call.name)
        turn = replace(turn, calls=tuple(calls))
        opening = _opening_of(turn, paired, capabilities, format)
        paired += _calls_and_results(turn, ordered, opening, capabilities, format, earlier_calls)
        earlier_calls += len(calls)
    return paired


def _with_results(turns: list[TextTurn]) -> list[tuple[TextTurn, _Results]]:
    """Each turn that is no result, with the results of its calls. A result that has no call becomes a user's text.

    Ids need not be unique. A result belongs to the latest turn that has its id, and there to the first such call that
    has no result yet.
    """
    groups: list[tuple[TextTurn, _Results]] = []
    # For each id: its turn's results, and a stack of the positions that still lack one.
    unanswered: dict[str, tuple[_Results, list[int]]] = {}
    for turn in turns:
        if turn.role == "tool":
            results, positions = unanswered.get(turn.call_id) or ({}, [])
            if positions:
                results[positions.pop()] = turn
            else:
                groups.append((_as_users_text(turn), {}))
            continue
        results = {}
        groups.append((turn, results))
        if turn.calls:
            for call in turn.calls:
                unanswered[call.id] = (results, [])
            for position in reversed(range(len(turn.calls))):
                _, positions = unanswered[turn.calls[position].id]
                positions.append(position)
    return groups


def _opening_of(turn: TextTurn, before: list[TextTurn], capabilities: TemplateCapabilities, format: Format) -> str:
    """What stood at the start of a reply with calls, and the template would leave out."""
    if turn.reasoning and capabilities.reasoning == "inserted" and format.reasoning:
        return format.reasoning.open[0] + turn.reasoning + format.reasoning.close[0]
    if turn.reasoning or not capabilities.empty_thought:
        return ""
    if before and before[-1].role == "tool":
        return capabilities.empty_thought.after_results
    return capabilities.empty_thought.after_question


def _calls_and_results(
    turn: TextTurn,
    results: _Results,
    opening: str,
    capabilities: TemplateCapabilities,
    format: Format,
    earlier_calls: int,
) -> Iterator[TextTurn]:
    """One turn with calls, and their results, as the turns that this template can print."""
    if capabilities.results == "user":
        results = {position: _as_users_text(result) for position, result in results.items()}
    if capabilities.calls == "written":
        text = write_calls(format, [(call.name, parsed_arguments(call)) for call in turn.calls], earlier_calls)
        if turn.content:
            text = f"{turn.content}\n{text}"
        if opening:
            text = mark_for_text(earlier_calls, opening) + text
        yield replace(turn, content=text, calls=())
        yield from results.values()
        return

    if turn.content and capabilities.call_text == "before":
        yield TextTurn("assistant", turn.content)
        turn = replace(turn, content="")
    elif turn.content and capabilities.call_text == "inserted":
        opening += as_text_before_call(format, turn.content, capabilities.answer_spelling)
        turn = replace(turn, content="")
    if opening:
        turn = _with_insertion(turn, opening, number=earlier_calls)

    if capabilities.parallel == "native":
        yield turn
        yield from results.values()
        return
    for position, call in enumerate(turn.calls):
        if position == 0:
            yield replace(turn, calls=(call,))
        else:
            yield TextTurn("assistant", calls=(call,))
        if position in results:
            yield results[position]


def _as_users_text(result: TextTurn) -> TextTurn:
    return TextTurn("user", instructions.tool_result(result.name, result.content))


def _with_insertion(turn: TextTurn, opening: str, number: int) -> TextTurn:
    """Marks a turn so that it is printed with an opening: before its text or its first call, whichever comes first."""
    first, *others = turn.calls
    marked = ToolCall(first.id, first.name + mark_for_name(number, opening), first.arguments)
    content = turn.content
    if content:
        content = mark_for_text(number, opening) + content
    return replace(turn, content=content, calls=(marked, *others))


# Reasoning, and the messages themselves


def _without_earlier_reasoning(turns: list[TextTurn]) -> list[TextTurn]:
    """Leaves reasoning only to the turns since the user last spoke."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [replace(turn, reasoning="") for turn in turns[:last_user]] + turns[last_user:]


def _write_reasoning(turns: list[TextTurn], format: Format) -> list[TextTurn]:
    """Writes each turn's reasoning into its text."""
    if not format.reasoning:
        return turns
    opener = format.reasoning.open[0].strip()
    closer = format.reasoning.close[0]
    written = []
    for turn in turns:
        if turn.reasoning:
            turn = replace(turn, content=f"{opener}\n{turn.reasoning}\n{closer}\n{turn.content}")
        written.append(turn)
    return written


def _message(turn: TextTurn, capabilities: TemplateCapabilities) -> Json:
    """A turn in OpenAI's shape, which is what templates read."""
    message: Json = {"role": turn.role, "content": turn.content}
    if capabilities.content == "parts":
        message["content"] = [{"type": "text", "text": turn.content}]
    if capabilities.no_text == "null" and turn.calls and not turn.content:
        message["content"] = None
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id

    needs_field = turn.role == "assistant" and capabilities.needs_reasoning_key
    if turn.reasoning and capabilities.reasoning == "part":
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif needs_field or (turn.reasoning and capabilities.reasoning == "field"):
        message["reasoning_content"] = turn.reasoning  # templates differ in which of these they read
        message["reasoning"] = turn.reasoning
        message["thinking"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [_call(call, capabilities) for call in turn.calls]
    return message


def _call(call: ToolCall, capabilities: TemplateCapabilities) -> Json:
    arguments: str | Json
    if capabilities.calls == "string":
        arguments = call.arguments.strip() or "{}"
    else:
        arguments = parsed_arguments(call)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
