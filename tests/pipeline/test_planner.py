"""The planner alone: no engine, no parser and no socket."""

import pytest
from msgspec.structs import replace

from tests.support.samples import CLOCK, WEATHER
from thinkgate.core.prompt import Generated, Prompt, Rendered
from thinkgate.core.request import Grammar, JsonSchema, Tool
from thinkgate.pipeline.planner import Goal, Outcome, Phase, PhaseEnd, Purpose, first_phase, next_phase
from thinkgate_parsers.integration import Point, Progress, Thinking, find_format

TOOLS = (Tool(WEATHER["function"]), Tool(CLOCK["function"]))
STRICT_TOOLS = (Tool(WEATHER["function"] | {"strict": True}), TOOLS[1])
PARAMETERS, SCHEMA = JsonSchema(WEATHER["function"]["parameters"], any_order=True), {"type": "object"}
OPEN, CLOSED, UNDECIDED = Progress(Thinking.OPEN), Progress(Thinking.CLOSED), Progress(Thinking.UNDECIDED)
CALLING = Progress(Thinking.CLOSED, calling="weather", has_reply=True)
THINK, FREE = Phase(Purpose.THINK), Phase(Purpose.FREE)
PLAIN = Goal(find_format("hermes"), constraints=(JsonSchema, Grammar))
JSON = replace(PLAIN, answer_schema=SCHEMA)
NAMED = replace(PLAIN, tools=TOOLS[:1], must_call=True, parallel_calls=False)
REQUIRED = replace(PLAIN, tools=TOOLS, must_call=True)
STRICT = replace(PLAIN, tools=STRICT_TOOLS)
HARMONY, NAME_THEN_JSON = find_format("harmony"), find_format("functionary-v31")


def first(goal, progress):
    return first_phase(goal, progress, Prompt((Rendered("assistant\n"),)))


def after(goal, phase, end, progress, written="", discarded=""):
    """`end` may be the point of a pause."""
    prompt = Prompt((Rendered("assistant\n"),)).extended(Generated(written))
    end, point = (PhaseEnd.PAUSED, end) if isinstance(end, Point) else (end, None)
    return next_phase(goal, phase, Outcome(end, progress, prompt, point, discarded))


@pytest.mark.parametrize("goal", [PLAIN, replace(PLAIN, tools=TOOLS), replace(JSON, constraints=())])
def test_most_replies_are_one_free_phase(goal):
    assert first(goal, OPEN) == Phase(Purpose.FREE) and not goal.may_continue
    assert after(goal, Phase(Purpose.FREE), PhaseEnd.FINISHED, CLOSED) is None


@pytest.mark.parametrize("purpose", Purpose)
@pytest.mark.parametrize("end", [PhaseEnd.TRUNCATED, PhaseEnd.STOPPED])
def test_a_limit_or_a_stop_ends_the_reply_in_any_phase(purpose, end):
    assert after(REQUIRED, Phase(purpose), end, CALLING, "{}") is None


@pytest.mark.parametrize(
    ("goal", "progress", "purpose"),
    [
        (JSON, OPEN, Purpose.THINK),
        (JSON, UNDECIDED, Purpose.THINK),
        (JSON, CLOSED, Purpose.ANSWER),
        (replace(JSON, expects_thought=False), UNDECIDED, Purpose.ANSWER),
        (replace(JSON, tools=TOOLS), CLOSED, Purpose.THINK),
        (NAMED, OPEN, Purpose.THINK),
        (NAMED, CLOSED, Purpose.CALLS),
        (REQUIRED, CLOSED, Purpose.CALLS),
        (replace(REQUIRED, constraints=()), CLOSED, Purpose.FREE),
        (replace(REQUIRED, format=find_format("glm")), CLOSED, Purpose.CALLS),
        (replace(REQUIRED, constraints=(JsonSchema,)), CLOSED, Purpose.CALL_JSON),
        (replace(REQUIRED, constraints=(JsonSchema,), format=find_format("glm")), CLOSED, Purpose.FREE),
    ],
)
def test_a_constraint_waits_for_whatever_the_model_may_write_first(goal, progress, purpose):
    phase = first(goal, progress)
    assert phase.purpose is purpose and (phase.constraint is None) == (purpose in (Purpose.THINK, Purpose.FREE))


@pytest.mark.parametrize(
    ("format", "end", "progress", "written", "prefill"),
    [
        ("hermes", Point.ANSWER, CLOSED, "Why.</think>", ""),
        ("hermes", PhaseEnd.FINISHED, CLOSED, "Why.</think>", ""),
        ("hermes", PhaseEnd.FINISHED, OPEN, "Why.", "\n</think>"),
        ("cohere", PhaseEnd.FINISHED, OPEN, "Why.\n", "<|END_THINKING|><|START_RESPONSE|>"),
        ("harmony", PhaseEnd.FINISHED, OPEN, "Why.", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("harmony", PhaseEnd.FINISHED, UNDECIDED, "Why.<|end|>", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_the_answer_follows_the_reasoning_however_that_ended(format, end, progress, written, prefill):
    goal = replace(JSON, format=find_format(format))
    assert after(goal, THINK, end, progress, written) == Phase(Purpose.ANSWER, prefill, JsonSchema(SCHEMA))


@pytest.mark.parametrize("goal", [replace(JSON, tools=TOOLS), REQUIRED])
def test_nothing_follows_a_call_that_the_model_made_by_itself(goal):
    assert after(goal, THINK, PhaseEnd.FINISHED, CALLING) is None


def test_a_named_call_is_opened_and_the_rest_is_held_to_a_grammar():
    calls = after(NAMED, THINK, PhaseEnd.FINISHED, OPEN, "Why.")
    assert (calls.purpose, calls.prefill) == (Purpose.CALLS, '\n</think><tool_call>\n{"name": "weather", "arguments": ')
    assert (calls.constraint.place, calls.constraint.name) == ("named", "weather")
    assert after(NAMED, calls, PhaseEnd.FINISHED, CLOSED) is None


@pytest.mark.parametrize("parallel", [True, False])
def test_the_grammar_allows_a_second_call_only_if_the_client_does(parallel):
    assert first(replace(NAMED, parallel_calls=parallel), CLOSED).constraint.parallel == parallel


@pytest.mark.parametrize(
    ("goal", "is_watched"),
    [
        (STRICT, True),
        (replace(PLAIN, tools=TOOLS, strict_tools="all"), True),
        (replace(STRICT, strict_tools="none"), False),
        (replace(STRICT, constraints=()), False),
        (replace(STRICT, constraints=(JsonSchema,), format=find_format("glm")), False),
    ],
)
def test_a_free_reply_pauses_at_a_call_only_if_that_can_and_should_be_constrained(goal, is_watched):
    assert bool(first(goal, OPEN).until) == is_watched == goal.may_continue


def test_beside_a_strict_tool_the_others_keep_free_arguments():
    tools = after(STRICT, FREE, Point.CALL, CLOSED).constraint.tools
    assert [(tool.name, tool.strict) for tool in tools] == [("weather", True), ("clock", False)]


def test_a_call_to_a_tool_that_was_not_offered_goes_on_freely():
    assert after(STRICT, FREE, Point.ARGUMENTS, replace(CALLING, calling="other")).constraint is None


def test_with_only_schemas_the_model_names_the_tool_and_the_gateway_closes_the_call():
    goal = replace(REQUIRED, constraints=(JsonSchema,), format=NAME_THEN_JSON)
    name = after(goal, THINK, Point.REPLY, CLOSED)
    assert name == Phase(Purpose.FREE, "<function=", until=(Point.ARGUMENTS,))
    assert after(goal, name, PhaseEnd.FINISHED, CLOSED, "No.") is None
    arguments = after(goal, name, Point.ARGUMENTS, CALLING)
    assert arguments == Phase(Purpose.CALL_JSON, "", PARAMETERS)
    assert after(goal, arguments, PhaseEnd.FINISHED, CALLING, "{}") == Phase(Purpose.FREE, "</function>")
    assert not after(replace(goal, parallel_calls=False), arguments, PhaseEnd.FINISHED, CALLING, "{}").generates


@pytest.mark.parametrize("written", ["", '{"city": ', "{}\n</tool_call>"])
def test_a_call_is_closed_only_right_after_whole_json(written):
    assert after(NAMED, Phase(Purpose.CALL_JSON), PhaseEnd.FINISHED, CALLING, written) is None


@pytest.mark.parametrize("end", [PhaseEnd.FINISHED, PhaseEnd.PREAMBLE_TOO_LONG])
def test_prose_is_given_its_chance_to_lead_to_a_call_and_is_otherwise_replaced(end):
    goal = replace(JSON, tools=TOOLS)
    assert after(goal, THINK, Point.ANSWER, CLOSED, discarded='{"').purpose is Purpose.ANSWER
    preamble = after(goal, THINK, Point.ANSWER, CLOSED, discarded="Let")
    assert after(goal, preamble, Point.CALL, CLOSED) == FREE
    assert after(goal, preamble, end, CLOSED) == Phase(Purpose.ANSWER, "", JsonSchema(SCHEMA), rewinds=True)


def test_a_phase_that_the_engine_broke_off_is_resumed_with_no_breaks():
    phase = first(replace(PLAIN, stop=("END",)), OPEN)
    assert phase.breaks == ("END",) and after(PLAIN, phase, PhaseEnd.BROKEN_OFF, OPEN) == FREE


def test_a_spent_budget_repeats_the_phase_with_the_reasoning_closed():
    goal = replace(JSON, thinking_budget=5)
    again = after(goal, first(goal, OPEN), PhaseEnd.BUDGET_SPENT, OPEN, "Why")
    assert (again.purpose, again.prefill, again.until) == (Purpose.THINK, "\n</think>", (Point.ANSWER,))


def test_a_budget_closes_with_the_marker_that_matches_the_opener():
    goal = Goal(find_format("k2-horizon"), thinking_budget=0)
    assert first(goal, Progress(Thinking.OPEN, "<ifm|think_fast>")).prefill == "</ifm|think_fast>"


@pytest.mark.parametrize("budget", [0, 5])
def test_a_model_that_keeps_reasoning_gets_one_choice_then_a_header_and_then_its_way(budget):
    goal = Goal(HARMONY, TOOLS, thinking_budget=budget)
    second = after(goal, first(goal, UNDECIDED), PhaseEnd.BUDGET_SPENT, OPEN, "Why")
    third = after(goal, second, PhaseEnd.BUDGET_SPENT, OPEN, "Why")
    assert (second.prefill, second.budget) == ("<|end|><|start|>assistant", budget)
    assert (third.prefill, third.budget, third.until) == (second.prefill + "<|channel|>final<|message|>", None, ())
