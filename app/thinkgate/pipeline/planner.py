"""Steering: plans the engine requests, or phases, that make up one reply.

Theory of operation
-------------------
A constraint binds from an engine request's first token, so it would bind the reasoning too. The gateway therefore lets
the model write freely, and takes over where it has to. A phase names the points at which the parser is to pause. At a
pause, the engine's stream is closed and the text beyond the point is thrown away. The next phase's prompt is all the
text so far, plus a prefill that the gateway writes for the model, and it may carry a constraint. One parser reads the
text of every phase, prefills included, so the client sees one reply. The engine's prefix cache makes it cheap.

The planner is two pure functions: `first_phase`, and `next_phase`, which is told how the last phase ended.

    most requests      FREE
    strict tools       FREE -> CALLS                  if the model begins a call
    a required call    THINK -> CALLS                 after a prefill that opens the call
    a JSON answer      THINK -> ANSWER                and so for a client's own grammar
    both tools and it  THINK -> PREAMBLE -> ANSWER    if the model begins with prose, and no call follows

THINK is left out when the prompt has closed the reasoning. An engine with no grammars gets CALL_JSON and then FREE in
place of CALLS, and one with no constraints gets FREE. A phase whose reasoning spends its budget, or goes round in
a circle, is repeated, with a prefill that closes the reasoning. A token limit or a stop string ends the reply in any
phase. The first phase also names breaks: strings at which an engine may end the stream itself, and so give its full
counts. If the phase was not over there, it is simply resumed.

Example
-------
`tool_choice` names `weather`, and the format is hermes.

    phase   prefill                                       the model writes                end
    THINK                                                 <think>Hm.</think>No need       PAUSED before "No"
    CALLS   <tool_call>{"name": "weather", "arguments":   {"city": "Oslo"}}</tool_call>   STOPPED after the one call
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from thinkgate_parsers import Format
from thinkgate_parsers.integration import (
    Point,
    Progress,
    Signature,
    Thinking,
    call_closers,
    end_of_call,
    end_of_reasoning,
    envelope_schema,
    has_envelope,
    is_json,
    reasoning_closers,
    rule_out_reasoning,
    start_of_answer,
    start_of_any_call,
    start_of_call,
)

from ..core.json import Json
from ..core.prompt import Generated, Prompt
from ..core.request import CallPlace, Constraint, Grammar, JsonSchema, Tool, ValidCalls

_CALL_POINTS = (Point.CALL, Point.ARGUMENTS)
_STARTS_OF_JSON = ("{", "[", "`")  # The last opens a code fence.


class Goal(Struct, frozen=True, dict=True):
    """What one request demands of its reply, and what the model and the engine offer for reaching that."""

    format: Format
    tools: tuple[Tool, ...] = ()  # those that may be called
    unshown_tools: tuple[Tool, ...] = ()  # a call to one of these is checked too, if it is strict
    forbidden: frozenset[str] = frozenset()  # the names of those that the model is shown, and may not call
    chooses_freely: bool = False  # the model has not been told of that, so no grammar may hold the name of its call
    bars_calls: bool = False  # it has been told, and has still begun such a call
    must_call: bool = False
    parallel_calls: bool = True
    strict_tools: Literal["requested", "all", "none"] = "requested"
    answer_schema: Json | None = None
    answer_grammar: Constraint | None = None
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    breaks_circles: bool = False
    first_call_index: int = 0
    constraints: tuple[type[Constraint], ...] = ()  # the kinds that the engine takes
    expects_thought: bool = True  # the model may open reasoning that the prompt has not
    escape: Callable[[Json], Json] = dict  # gives a schema as the prompt shows it, which is how the model copies it

    def is_strict(self, tool: Tool) -> bool:
        """Whether a call to the tool is to be constrained even if it is not forced."""
        return self.strict_tools == "all" or (tool.strict and self.strict_tools == "requested")

    @property
    def can_constrain_calls(self) -> bool:
        if Grammar in self.constraints:
            return True
        return JsonSchema in self.constraints and self.format.writes_json

    @cached_property
    def call_points(self) -> tuple[Point, ...]:
        """Where to take over a call that the model begins by itself. There are none unless a tool is strict."""
        if not (self.can_constrain_calls and any(map(self.is_strict, self.tools))):
            return ()
        if Grammar in self.constraints and self.chooses_freely:
            return (Point.ARGUMENTS,)
        if Grammar in self.constraints:
            return _CALL_POINTS
        if not has_envelope(self.format):
            return (Point.ARGUMENTS,)
        if self.format.unmarked:
            return ()  # A schema binds the whole envelope, so it needs an opener to start from.
        return (Point.CALL,)

    @property
    def constrains_calls(self) -> bool:
        if self.must_call:
            return self.can_constrain_calls
        return bool(self.call_points)

    @property
    def constrains_answer(self) -> bool:
        if self.answer_grammar:
            return True
        return self.answer_schema is not None and JsonSchema in self.constraints

    @property
    def may_stop(self) -> bool:
        """Whether the gateway may end the reply before the model does."""
        return bool(self.stop or self.forbidden or (self.tools and not self.parallel_calls))

    @property
    def may_continue(self) -> bool:
        """Whether the reply can take more than one phase, even if its reasoning does not go round in a circle."""
        is_steered = self.must_call or self.constrains_answer or bool(self.call_points)
        return is_steered or self.thinking_budget is not None or self.may_stop


class Purpose(Enum):
    """What a phase is for."""

    FREE = auto()  # the rest of the reply, as the model likes
    THINK = auto()  # the reasoning, and no further
    PREAMBLE = auto()  # prose where JSON is wanted, which is held back in case a call follows it
    ANSWER = auto()  # the answer, held to its schema or grammar
    CALLS = auto()  # the rest of the turn, held to a grammar of calls
    CALL_JSON = auto()  # one call's envelope or arguments, held to a schema


class Phase(Struct, frozen=True):
    """One step of a reply: a prefill, and then an engine request."""

    purpose: Purpose
    prefill: str = ""
    constraint: Constraint | None = None
    until: tuple[Point, ...] = ()  # the points at which the parser is to pause
    generates: bool = True  # otherwise the prefill is all there is
    rewinds: bool = False  # what the last phase wrote is thrown away first
    budget: int | None = None  # for all of the reply's reasoning, not only this phase's
    breaks: tuple[str, ...] = ()  # strings near which it is likely to be interrupted
    closes_reasoning: bool = False  # its prefill does, since that had spent the budget or gone round in a circle

    @property
    def may_be_interrupted(self) -> bool:
        """Whether a pause or the budget may end it, so that another phase has to go on from its text."""
        return bool(self.until) or self.budget is not None


class PhaseEnd(Enum):
    """Why a phase ended."""

    FINISHED = auto()  # the model ended its turn, or completed its constraint
    TRUNCATED = auto()  # the token limit or the context ran out
    PAUSED = auto()  # the parser reached one of the phase's points
    BUDGET_SPENT = auto()  # the reasoning has used all its tokens
    CIRCLING = auto()  # the reasoning goes round in a circle
    STOPPED = auto()  # a stop string came, or the one call that is allowed is over
    PREAMBLE_TOO_LONG = auto()  # so no call is likely to follow it
    BROKEN_OFF = auto()  # the engine ended the stream at a break, and none of the above applied there


# The ends that the gateway brings about, as opposed to the engine.
INTERRUPTIONS = (
    PhaseEnd.PAUSED,
    PhaseEnd.BUDGET_SPENT,
    PhaseEnd.CIRCLING,
    PhaseEnd.STOPPED,
    PhaseEnd.PREAMBLE_TOO_LONG,
)


class Outcome(Struct, frozen=True):
    """How a phase ended, and where that leaves the reply."""

    end: PhaseEnd
    progress: Progress
    prompt: Prompt  # with all of the reply so far
    point: Point | None = None  # where it paused
    discarded: str = ""  # what the model had written beyond that point


def first_phase(goal: Goal, progress: Progress, prompt: Prompt) -> Phase:
    """The phase with which a reply begins. `progress` is the parser's, once it has read the prompt."""
    is_open = progress.thinking is Thinking.OPEN
    may_think = is_open or (progress.thinking is Thinking.UNDECIDED and goal.expects_thought)
    if goal.bars_calls:
        return _without_calls(goal)
    if goal.must_call:
        if may_think:
            phase = Phase(Purpose.THINK, until=(Point.REPLY,))
        else:
            phase = _force_call(goal, progress, prompt.text)
    elif goal.constrains_answer:
        if may_think or goal.tools:
            phase = Phase(Purpose.THINK, until=(Point.ANSWER, *goal.call_points))
        else:
            phase = _answer(goal)
    else:
        phase = _free(goal)
    phase = _with_budget(goal, phase)
    phase = _with_breaks(goal, phase)
    if is_open and goal.thinking_budget == 0:
        return _close_reasoning(goal, phase, progress, prompt.text)
    return phase


def prefill_up_to_answer(goal: Goal, progress: Progress, text: str) -> str:
    """What takes a reply to the start of its answer, with no further reasoning."""
    prefill = _reasoning_closer(goal, progress, text)
    if progress.has_reply:
        return prefill
    return prefill + start_of_answer(goal.format, text + prefill)


def next_phase(goal: Goal, last: Phase, outcome: Outcome) -> Phase | None:
    """The phase that follows the last one, or None when the reply is over."""
    if outcome.end in (PhaseEnd.TRUNCATED, PhaseEnd.STOPPED):
        return None
    if outcome.end is PhaseEnd.BROKEN_OFF:
        return replace(last, prefill="", breaks=())
    if outcome.end in (PhaseEnd.BUDGET_SPENT, PhaseEnd.CIRCLING):
        return _close_reasoning(goal, last, outcome.progress, outcome.prompt.text)
    following = _successor(goal, last.purpose, outcome)
    if following is None:
        return None
    return _with_budget(goal, following)


def _successor(goal: Goal, done: Purpose, outcome: Outcome) -> Phase | None:
    """What follows a phase that has served its purpose."""
    if outcome.point in _CALL_POINTS:
        return _take_over_call(goal, outcome)
    match done:
        case Purpose.THINK:
            return _after_reasoning(goal, outcome)
        case Purpose.PREAMBLE:  # No call followed it.
            return replace(_answer(goal), rewinds=True)
        case Purpose.CALL_JSON:
            return _close_call(goal, outcome)
    return None


def _after_reasoning(goal: Goal, outcome: Outcome) -> Phase | None:
    progress = outcome.progress
    if goal.must_call:
        if progress.calling:
            return None  # A model may end its turn with a call inside its reasoning. That is the call.
        return _force_call(goal, progress, outcome.prompt.text)
    if outcome.point is Point.ANSWER:
        # With channels the pause comes right after a header, and so shows nothing of the text.
        begins_as_json = outcome.discarded.lstrip().startswith(_STARTS_OF_JSON)
        if goal.tools and not begins_as_json:
            return Phase(Purpose.PREAMBLE, until=_CALL_POINTS)
        return _answer(goal)
    if progress.has_reply:
        return None
    # The model ended its turn with nothing but reasoning.
    return _answer(goal, prefill_up_to_answer(goal, progress, outcome.prompt.text))


def _free(goal: Goal, prefill: str = "") -> Phase:
    return Phase(Purpose.FREE, prefill, until=goal.call_points)


def _answer(goal: Goal, prefill: str = "") -> Phase:
    if goal.answer_grammar:
        return Phase(Purpose.ANSWER, prefill, goal.answer_grammar)
    schema = goal.escape(goal.answer_schema or {})
    return Phase(Purpose.ANSWER, prefill, JsonSchema(schema))


def _without_calls(goal: Goal) -> Phase:
    if goal.constrains_answer:
        return _answer(goal)
    return Phase(Purpose.ANSWER, constraint=ValidCalls(goal.format, (), "opened", "", parallel=False, in_list=False))


def _force_call(goal: Goal, progress: Progress, text: str) -> Phase:
    """Opens a call for the model. Its name is written too if there is only one, unless a schema has to hold that."""
    uses_schema = goal.can_constrain_calls and Grammar not in goal.constraints
    schema_holds_name = uses_schema and has_envelope(goal.format)
    name = ""
    if len(goal.tools) == 1 and not schema_holds_name and not goal.chooses_freely:
        name = goal.tools[0].name
    prefill = _reasoning_closer(goal, progress, text)
    prefill += start_of_call(goal.format, text + prefill, name or None, goal.first_call_index)
    if not goal.can_constrain_calls:
        return Phase(Purpose.FREE, prefill)
    if goal.chooses_freely and not schema_holds_name:
        return Phase(Purpose.FREE, prefill, until=(Point.ARGUMENTS,))
    if name:
        return _constrain_call(goal, "named", name, prefill)
    return _constrain_call(goal, "before name", "", prefill)


def _take_over_call(goal: Goal, outcome: Outcome) -> Phase:
    """Goes on with a call that the model has begun: under a constraint, if one applies to it."""
    if not goal.must_call and outcome.point not in goal.call_points:
        return _free(goal)
    name = outcome.progress.calling
    in_list = outcome.progress.in_list
    if outcome.point is not Point.ARGUMENTS or not name:
        return _constrain_call(goal, "opened", "", "", in_list=in_list)
    if not any(tool.name == name for tool in goal.tools):
        return _free(goal)
    return _constrain_call(goal, "named", name, "", in_list=in_list)


def _constrain_call(goal: Goal, place: CallPlace, name: str, prefill: str, *, in_list: bool = False) -> Phase:
    """Holds the rest of a call to a grammar if the engine takes one, and else to a schema. `name` may still be ""."""
    # A grammar limits what a tag's value may hold, so a forced call is held to its schema only if that is JSON.
    all_are_strict = goal.must_call and goal.format.writes_json
    tools = []
    for offered in goal.tools:
        is_strict = all_are_strict or goal.is_strict(offered)
        parameters = goal.escape(offered.parameters)
        tools.append(Tool({"name": offered.name, "parameters": parameters, "strict": is_strict}))

    if Grammar in goal.constraints:
        calls = ValidCalls(goal.format, tuple(tools), place, name, goal.parallel_calls, in_list)
        return Phase(Purpose.CALLS, prefill, calls)
    envelope = envelope_schema(goal.format, [Signature(tool.name, tool.parameters, tool.strict) for tool in tools])
    if envelope:
        return Phase(Purpose.CALL_JSON, prefill, JsonSchema(envelope, any_order=True))
    if not name:  # A schema can hold only the arguments, so the model first writes the name freely.
        return Phase(Purpose.FREE, prefill, until=(Point.ARGUMENTS,))
    tool = next(tool for tool in tools if tool.name == name)
    if not tool.strict:
        return _free(goal)
    return Phase(Purpose.CALL_JSON, prefill, JsonSchema(tool.parameters, any_order=True))


def _close_call(goal: Goal, outcome: Outcome) -> Phase | None:
    """Writes the closer of a call that was held to a schema, since that constraint ends the text with the JSON."""
    written = outcome.prompt.segments[-1]
    if not (isinstance(written, Generated) and is_json(written.text)):
        return None  # The engine dropped the constraint, so the model has closed the call itself.
    closer = end_of_call(goal.format, outcome.progress.calling)
    return replace(_free(goal, closer), generates=goal.parallel_calls)


def _with_budget(goal: Goal, phase: Phase) -> Phase:
    """A budget is checked after each delta, which is too late for a budget of 0. That one pauses at the opener."""
    if goal.thinking_budget is None:
        return phase
    until = phase.until
    if goal.thinking_budget == 0:
        until += (Point.REASONING,)
    return replace(phase, budget=goal.thinking_budget, until=until)


def _with_breaks(goal: Goal, phase: Phase) -> Phase:
    """Names the strings at which the first phase is likely to end, since its counts are those that the client gets."""
    if phase.purpose is Purpose.THINK:
        return replace(phase, breaks=reasoning_closers(goal.format))
    if phase.purpose is not Purpose.FREE:
        return phase
    breaks = goal.stop
    if goal.call_points:
        breaks += start_of_any_call(goal.format)
    elif goal.tools and not goal.parallel_calls:
        breaks += call_closers(goal.format)
    return replace(phase, breaks=breaks)


def _close_reasoning(goal: Goal, phase: Phase, progress: Progress, text: str) -> Phase:
    """The same phase again, after a prefill that closes the reasoning.

    Some formats let the model then choose between a call, an answer and more reasoning. It is left that choice once,
    if it has tools. After a second time the budget is lifted, so that a reply always comes to an end.
    """
    prefill = _reasoning_closer(goal, progress, text)
    may_choose = bool(goal.tools) and not phase.closes_reasoning
    if not goal.must_call and not may_choose:
        prefill += rule_out_reasoning(goal.format, text + prefill)
    if not phase.closes_reasoning:
        return replace(phase, prefill=prefill, breaks=(), closes_reasoning=True)
    until = tuple(point for point in phase.until if point is not Point.REASONING)
    return replace(phase, prefill=prefill, budget=None, until=until)


def _reasoning_closer(goal: Goal, progress: Progress, text: str) -> str:
    """The text that closes the reasoning, if it is open."""
    if progress.thinking is not Thinking.OPEN:
        return ""
    return end_of_reasoning(goal.format, text, progress.reasoning_opener)
