"""An attempt at a reply: its goal, its prompt and its parser's settings. Nearly every reply needs only one.

A further one is made if the model begins a call that `tool_choice` forbids.

Theory of operation
-------------------
The tools stand at the start of a prompt, so to leave some out would cost the engine the whole conversation's cache.
They stay, and most replies call none that is forbidden. If one begins to, the call is dropped before the client sees
it, and the reply is attempted again. Each attempt restrains the model more, and may cost more:

    Showing.SILENT       the prompt as it would be with no `tool_choice`
    Showing.TOLD         the same, with a sentence at its end that says which tools may be called
    TOLD, barred         the same, under a grammar that allows no call at all
    Showing.HIDDEN       a prompt without the forbidden tools. A call to one of them is then only text.

`allowed_tools` begins at the first, since a loop may go on from its reply. `none` begins at the second. An engine
that takes no grammar goes straight to the last.

A model is never made to call another tool than it meant to, since it would then invent the arguments.

Events cannot be taken back. A later attempt's reasoning follows the earlier one's. If some of the answer has gone
out, the later attempt goes on from that text. If an allowed call has, the reply simply ends with it.
"""

from typing import NamedTuple, Self

from msgspec.structs import replace

from thinkgate_parsers import Format
from thinkgate_parsers.integration import next_index, reasoning_closers

from ..core.prompt import Prefilled, Prompt
from ..core.request import Grammar, Request, Showing, without_id_mark
from ..models.chat_model import ChatModel
from ..templates.rendering import render
from .planner import Goal, prefill_up_to_answer
from .reader import ParserSettings


class ReplyAttempt(NamedTuple):
    """One way to ask for a reply: a request, and all that follows from it for one model."""

    chat: ChatModel
    request: Request
    goal: Goal
    prompt: Prompt
    settings: ParserSettings

    @classmethod
    def of(cls, chat: ChatModel, request: Request, goal: Goal) -> Self:
        """It renders the prompt, so it belongs in offloaded work."""
        forbidden = [tool for tool in request.shown_tools if tool.name in goal.forbidden]
        settings = ParserSettings(
            goal.format,
            tools=[tool.definition for tool in (*goal.tools, *forbidden)],
            whole_calls=streamed_tools(chat, request) == frozenset(),
            recover=chat.config.recover,
            only_offered=request.tool_choice.allowed is not None,
            past_ids=_past_ids(request),
            marks_spans=request.recorded,
        )
        return cls(chat, request, goal, render(chat.profile, request), settings)

    def after_forbidden_call(self, raw_text: str, answer: str) -> Self:
        """The next attempt. It goes on from this one's reasoning and answer, unless it can begin afresh.

        `raw_text` is that of this attempt's reply, if it has reasoning. `answer` is what the client has of one.
        """
        request = self.request
        can_bar = Grammar in self.goal.constraints
        bars_calls = False
        if can_bar and request.tool_choice.showing is Showing.SILENT:
            request = _with_showing(request, Showing.TOLD)
        elif can_bar and not self.goal.bars_calls and not self.goal.must_call:
            bars_calls = True
        else:
            request = _with_showing(request, Showing.HIDDEN)
        goal = replace(goal_of(self.chat, request), bars_calls=bars_calls)
        following = self.of(self.chat, request, goal)

        if goal.constrains_answer or goal.must_call:  # No text can go on in such a reply.
            answer = ""
        if not answer and not bars_calls:
            return following
        prompt = following.prompt
        thought = _through_reasoning(goal.format, raw_text).removeprefix(prompt.reply)
        prompt = prompt.extended(Prefilled(thought))
        progress = following.settings.parser(prompt).progress()
        prefill = prefill_up_to_answer(goal, progress, prompt.text) + answer
        return following._replace(prompt=prompt.extended(Prefilled(prefill)))


def as_first_attempted(chat: ChatModel, request: Request) -> Request:
    """The request for a reply's first attempt, with what it leaves to the model's settings."""
    if request.invalid_output is None:
        request = replace(request, invalid_output=chat.config.invalid_output)
    if request.invalid_output == "return":  # Its problems are found as those of a trace are.
        request = replace(request, recorded=True)
    if not _forbidden_names(request):
        return request
    # A call that could not be read could not be stopped either. And token ids are one sequence, from one prompt.
    if chat.profile.detection.basis == "unknown" or chat.hidden_markers or request.returns_ids:
        return _with_showing(request, Showing.HIDDEN)
    return request


def goal_of(chat: ChatModel, request: Request) -> Goal:
    answer_schema = None
    if request.answer_schema:
        answer_schema = request.answer_schema.schema
    answer_grammar = None
    if request.answer_grammar:
        answer_grammar = request.answer_grammar.constraint
    thinking_budget = request.thinking.budget
    if thinking_budget is None:
        thinking_budget = chat.config.thinking_budget
    choice = request.tool_choice
    forbidden = _forbidden_names(request)
    if choice.is_named:  # The gateway writes that call's name itself.
        forbidden = frozenset()
    return Goal(
        format=chat.profile.format,
        tools=request.callable_tools,
        unshown_tools=request.unshown_tools,
        forbidden=forbidden,
        chooses_freely=bool(forbidden) and choice.showing is Showing.SILENT,
        must_call=choice.required,
        parallel_calls=choice.parallel,
        answer_schema=answer_schema,
        answer_grammar=answer_grammar,
        stop=request.stop,
        thinking_budget=thinking_budget,
        breaks_circles=chat.config.break_loops,
        first_call_index=next_index(_past_ids(request)),
        strict_tools=chat.config.strict_tools,
        constraints=chat.engine.capabilities.constraints,
        escape=chat.profile.escaper.value,
        expects_thought=chat.profile.expects_thought,
    )


def streamed_tools(chat: ChatModel, request: Request) -> frozenset[str] | None:
    """The tools whose arguments go out in fragments, or None for all. A model's `tool_calls` overrules the client."""
    if not request.stream or chat.config.tool_calls == "whole":
        return frozenset()
    if chat.config.tool_calls == "incremental":
        return None
    return request.streamed_tools


def _past_ids(request: Request) -> tuple[str, ...]:
    return tuple([without_id_mark(call.id) for turn in request.turns for call in turn.calls])


def _forbidden_names(request: Request) -> frozenset[str]:
    """The tools that the model is shown, and may not call."""
    allowed = request.tool_choice.allowed
    if allowed is None:
        return frozenset()
    return frozenset(tool.name for tool in request.shown_tools) - allowed


def _with_showing(request: Request, showing: Showing) -> Request:
    return replace(request, tool_choice=replace(request.tool_choice, showing=showing))


def _through_reasoning(format: Format, raw_text: str) -> str:
    """A reply's text through the closer of its reasoning, or "" if it has none."""
    for closer in reasoning_closers(format):
        reasoning, found, _ = raw_text.partition(closer)
        if found:
            return reasoning + closer
    return ""
