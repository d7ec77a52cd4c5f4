"""What the planner is told, and what it answers: a request's goal, a phase, and how a phase ended."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from msgspec import Struct

from thinkgate_parsers import Format
from thinkgate_parsers.integration import Point, Progress, has_envelope

from ..core.json import Json
from ..core.prompt import Prompt
from ..core.request import Constraint, Grammar, JsonSchema, Tool


class Goal(Struct, frozen=True, dict=True):
    """What one request demands of its reply, and what the model and the engine offer for reaching that."""

    format: Format
    tools: tuple[Tool, ...] = ()  # those that may be called
    unshown_tools: tuple[Tool, ...] = ()  # a call to one of these is checked too, if it is strict
    must_call: bool = False
    parallel_calls: bool = True
    strict_tools: Literal["requested", "all", "none"] = "requested"
    answer_schema: Json | None = None
    answer_grammar: Constraint | None = None
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    first_call_index: int = 0
    constraints: tuple[type[Constraint], ...] = ()  # the kinds that the engine takes
    expects_thought: bool = True  # the model may open reasoning that the prompt has not
    escape: Callable[[Json], Json] = dict  # gives a schema as the prompt shows it, which is how the model copies it

    def is_strict(self, tool: Tool) -> bool:
        """Whether a call to the tool is to be constrained even if it is not forced."""
        return self.strict_tools == "all" or (tool.strict and self.strict_tools == "requested")

    @property
    def can_constrain_calls(self) -> bool:
        return Grammar in self.constraints or (JsonSchema in self.constraints and self.format.writes_json)

    @cached_property
    def call_points(self) -> tuple[Point, ...]:
        """Where to take over a call that the model begins by itself. None, unless a tool is strict."""
        if not (self.can_constrain_calls and any(map(self.is_strict, self.tools))):
            return ()
        if Grammar in self.constraints:
            return Point.CALL, Point.ARGUMENTS
        if has_envelope(self.format):  # a schema binds the whole envelope, so it needs an opener to start from
            return () if self.format.unmarked else (Point.CALL,)
        return (Point.ARGUMENTS,)

    @property
    def constrains_calls(self) -> bool:
        return self.can_constrain_calls if self.must_call else bool(self.call_points)

    @property
    def constrains_answer(self) -> bool:
        return bool(self.answer_grammar) or (self.answer_schema is not None and JsonSchema in self.constraints)

    @property
    def may_stop(self) -> bool:
        """Whether the gateway may end the reply before the model does."""
        return bool(self.stop or (self.tools and not self.parallel_calls))

    @property
    def may_continue(self) -> bool:
        """Whether the reply can take more than one phase."""
        is_steered = self.must_call or self.constrains_answer or bool(self.call_points)
        return is_steered or self.thinking_budget is not None or self.may_stop


class UnwrittenGrammar(Struct, frozen=True):
    """A grammar that is still to be written. That can take long for a client's schema, so a child process does it."""

    write: Callable[[], str]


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
    constraint: Constraint | UnwrittenGrammar | None = None
    until: tuple[Point, ...] = ()
    generates: bool = True  # otherwise the prefill is all there is
    rewinds: bool = False  # what the last phase wrote is thrown away first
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
    RAMBLED = auto()  # a preamble grew too long to be one
    BROKEN_OFF = auto()  # the engine ended the stream at a break, and none of the above applied there


class Outcome(Struct, frozen=True):
    """How a phase ended, and where that leaves the reply."""

    end: PhaseEnd
    progress: Progress
    prompt: Prompt  # with all of the reply so far
    point: Point | None = None  # where it paused
    discarded: str = ""  # what the model had written beyond that point
