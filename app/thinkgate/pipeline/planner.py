"""Steering: plans the engine requests, or phases, that make up one reply.

Theory of operation
-------------------
A constraint binds from an engine request's first token, so it would bind the reasoning too. The gateway therefore lets
the model think freely, and takes over afterwards. A phase names the points at which the parser is to pause. At a
pause, the engine's stream is closed and the text beyond the point is thrown away. The next phase's prompt is all the
text so far, plus a prefill that the gateway writes for the model, and it may carry a constraint. One parser reads the
text of every phase, prefills included, so the client sees one reply. The engine's prefix cache makes it cheap.

The planner is two pure functions: `first_phase`, and `next_phase`, which is told how the last phase ended.

    most requests      FREE
    a JSON answer      THINK -> ANSWER
    a required call    THINK -> NAME -> ARGUMENTS -> FREE       where the engine can constrain the format
                       THINK -> FREE                            elsewhere, after a prefill that opens the call

THINK is left out when the prompt has closed the reasoning, and NAME when only one tool is allowed. A phase whose
thinking budget runs out is repeated, with a prefill that closes the reasoning. A token limit or a stop string ends the
reply in any phase. The first phase also names breaks: strings at which an engine may end the stream itself, and so
give its full counts. If the phase was not over there, it is simply resumed.

Example
-------
`tool_choice` names `weather`, and the format is hermes.

    phase       prefill                                         the model writes            end
    THINK                                                       <think>Hm.</think>No need   PAUSED before "No"
    ARGUMENTS   <tool_call>{"name": "weather", "arguments":     {"city": "Oslo"}            FINISHED
    FREE        }</tool_call>                                   (it is not asked)           FINISHED
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from thinkgate_parsers import Format
from thinkgate_parsers.integration import (
    Point,
    Progress,
    Thinking,
    call_closers,
    call_closing,
    end_of_reasoning,
    is_json,
    name_schema,
    reasoning_closers,
    rule_out_reasoning,
    start_of_answer,
    start_of_call,
)

from ..core.constraints import Constraint, JsonSchema
from ..core.json import Json
from ..core.prompt import Generated, Prompt
from ..core.request import Tool


@dataclass(frozen=True, slots=True)
class Goal:
    """What one request demands of its reply, and what the model and the engine offer for reaching that."""

    format: Format
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    parallel_calls: bool = True
    answer_schema: Json | None = None
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    first_call_index: int = 0
    can_constrain: bool = False  # the engine takes a JSON Schema
    expects_thought: bool = True  # the model may open reasoning that the prompt has not

    @property
    def constrains_calls(self) -> bool:
        return self.must_call and self.can_constrain and self.format.writes_json

    @property
    def constrains_answer(self) -> bool:
        return self.answer_schema is not None and self.can_constrain

    @property
    def may_continue(self) -> bool:
        """Whether the reply can take more than one phase."""
        return self.must_call or self.constrains_answer or self.thinking_budget is not None or self.may_stop

    @property
    def may_stop(self) -> bool:
        """Whether the gateway may end the reply before the model does."""
        return bool(self.stop or (self.tools and not self.parallel_calls))


class Purpose(Enum):
    """What a phase is for."""

    FREE = auto()  # the rest of the reply, as the model likes
    THINK = auto()  # the reasoning, and no further
    ANSWER = auto()  # the answer, held to its schema
    NAME = auto()  # the name of a call that the gateway has opened
    ARGUMENTS = auto()  # that call's arguments, held to their schema


@dataclass(frozen=True, slots=True)
class Phase:
    """One step of a reply: a prefill, and then an engine request."""

    purpose: Purpose
    prefill: str = ""
    constraint: Constraint | None = None
    until: tuple[Point, ...] = ()
    generates: bool = True  # otherwise the prefill is all there is
    budget: int | None = None  # for all of the reply's reasoning, not only this phase's
    breaks: tuple[str, ...] = ()  # strings near which it is likely to be interrupted
    follows_budget: bool = False  # its prefill closes reasoning that had spent the budget


class PhaseEnd(Enum):
    """Why a phase ended."""

    FINISHED = auto()  # the model ended its turn, or completed its constraint
    TRUNCATED = auto()  # the token limit or the context ran out
    PAUSED = auto()  # the parser reached one of the phase's points
    BUDGET_SPENT = auto()
    STOPPED = auto()  # a stop string came, or the one call that is allowed is over
    BROKEN_OFF = auto()  # the engine ended the stream at a break, and none of the above applied there


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a phase ended, and where that leaves the reply."""

    end: PhaseEnd
    progress: Progress
    prompt: Prompt  # with all of the reply so far


def first_phase(goal: Goal, progress: Progress, prompt: Prompt) -> Phase:
    is_open = progress.thinking is Thinking.OPEN
    may_think = is_open or (progress.thinking is Thinking.UNDECIDED and goal.expects_thought)
    if goal.must_call:
        phase = Phase(Purpose.THINK, until=(Point.REPLY,)) if may_think else _open_call(goal, progress, prompt.text)
    elif goal.constrains_answer:
        phase = Phase(Purpose.THINK, until=(Point.ANSWER,)) if may_think or goal.tools else _answer(goal, "")
    else:
        phase = Phase(Purpose.FREE)
    phase = _with_breaks(goal, _with_budget(goal, phase))
    return _close_reasoning(goal, phase, progress, prompt.text) if is_open and goal.thinking_budget == 0 else phase


def next_phase(goal: Goal, last: Phase, outcome: Outcome) -> Phase | None:
    """None when the reply is over."""
    if outcome.end in (PhaseEnd.TRUNCATED, PhaseEnd.STOPPED):
        return None
    if outcome.end is PhaseEnd.BROKEN_OFF:
        return replace(last, prefill="", breaks=())
    if outcome.end is PhaseEnd.BUDGET_SPENT:
        return _close_reasoning(goal, last, outcome.progress, outcome.prompt.text)
    following = _successor(goal, last.purpose, outcome)
    return following and _with_budget(goal, following)


def _successor(goal: Goal, done: Purpose, outcome: Outcome) -> Phase | None:
    progress, paused = outcome.progress, outcome.end is PhaseEnd.PAUSED
    match done:
        case Purpose.THINK if goal.must_call:
            # A model may end its turn with a call inside its reasoning. That is the call.
            return None if progress.calling else _open_call(goal, progress, outcome.prompt.text)
        case Purpose.THINK if paused:
            return _answer(goal, "")
        case Purpose.THINK if not progress.has_reply:  # it ended its turn with nothing but reasoning
            text = outcome.prompt.text
            closer = _closer(goal, progress, text)
            return _answer(goal, closer + start_of_answer(goal.format, text + closer))
        case Purpose.NAME if paused:
            return _arguments(goal, progress.calling, "")
        case Purpose.ARGUMENTS:
            # The constraint ends the text with the arguments. If the engine dropped it, the model has closed the call.
            written = outcome.prompt.segments[-1]
            if isinstance(written, Generated) and is_json(written.text):
                return Phase(Purpose.FREE, call_closing(goal.format, progress.calling), generates=goal.parallel_calls)
    return None


def _answer(goal: Goal, prefill: str) -> Phase:
    assert goal.answer_schema is not None
    return Phase(Purpose.ANSWER, prefill, JsonSchema(goal.answer_schema))


def _open_call(goal: Goal, progress: Progress, text: str) -> Phase:
    names = [tool.name for tool in goal.tools]
    only_name = names[0] if len(names) == 1 else None
    prefill = _closer(goal, progress, text)
    prefill += start_of_call(goal.format, text + prefill, only_name, goal.first_call_index)
    if not goal.constrains_calls:
        return Phase(Purpose.FREE, prefill)
    if only_name:
        return _arguments(goal, only_name, prefill)
    schema = name_schema(goal.format, names)
    return Phase(Purpose.NAME, prefill, JsonSchema(schema) if schema else None, until=(Point.ARGUMENTS,))


def _arguments(goal: Goal, name: str, prefill: str) -> Phase:
    tool = next(tool for tool in goal.tools if tool.name == name)
    return Phase(Purpose.ARGUMENTS, prefill, JsonSchema(tool.parameters))


def _closer(goal: Goal, progress: Progress, text: str) -> str:
    """The text that closes the reasoning, if it is open."""
    return end_of_reasoning(goal.format, text, progress.reasoning_opener) if progress.thinking is Thinking.OPEN else ""


def _with_budget(goal: Goal, phase: Phase) -> Phase:
    """A budget is checked after each delta, which is too late for a budget of 0. That one pauses at the opener."""
    if goal.thinking_budget is None:
        return phase
    until = (*phase.until, Point.REASONING) if goal.thinking_budget == 0 else phase.until
    return replace(phase, budget=goal.thinking_budget, until=until)


def _with_breaks(goal: Goal, phase: Phase) -> Phase:
    """Names the strings at which the first phase is likely to end, since its counts are those that the client gets."""
    if phase.purpose is Purpose.THINK:
        return replace(phase, breaks=reasoning_closers(goal.format))
    one_call = call_closers(goal.format) if goal.tools and not goal.parallel_calls else ()
    return replace(phase, breaks=goal.stop + one_call) if phase.purpose is Purpose.FREE else phase


def _close_reasoning(goal: Goal, phase: Phase, progress: Progress, text: str) -> Phase:
    """The same phase again, after a prefill that closes the reasoning.

    Some formats let the model then choose between a call, an answer and more reasoning. It is left that choice once,
    if it has tools. After a second time the budget is lifted, so that a reply always comes to an end.
    """
    prefill = _closer(goal, progress, text)
    if not goal.must_call and (phase.follows_budget or not goal.tools):
        prefill += rule_out_reasoning(goal.format, text + prefill)
    if not phase.follows_budget:
        return replace(phase, prefill=prefill, breaks=(), follows_budget=True)
    until = tuple(point for point in phase.until if point is not Point.REASONING)
    return replace(phase, prefill=prefill, budget=None, until=until)
