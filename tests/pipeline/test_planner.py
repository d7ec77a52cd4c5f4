"""The planner alone: no engine, no parser and no socket."""

from dataclasses import replace

import pytest

from tests.support.samples import CLOCK, WEATHER
from thinkgate.core.constraints import JsonSchema
from thinkgate.core.prompt import Generated, Prompt, Rendered
from thinkgate.core.request import Tool
from thinkgate.pipeline.planner import Goal, Outcome, Phase, PhaseEnd, Purpose, first_phase, next_phase
from thinkgate_parsers.integration import Point, Progress, Thinking, find_format

TOOLS = (Tool(WEATHER["function"]), Tool(CLOCK["function"]))
PARAMETERS, SCHEMA = JsonSchema(WEATHER["function"]["parameters"]), {"type": "object"}
OPEN, CLOSED, UNDECIDED = Progress(Thinking.OPEN), Progress(Thinking.CLOSED), Progress(Thinking.UNDECIDED)
CALLING = Progress(Thinking.CLOSED, calling="weather", has_reply=True)
THINK = Phase(Purpose.THINK)
PLAIN = Goal(find_format("hermes"), can_constrain=True)
JSON = replace(PLAIN, answer_schema=SCHEMA)
NAMED = replace(PLAIN, tools=TOOLS[:1], must_call=True, parallel_calls=False)
REQUIRED = replace(PLAIN, tools=TOOLS, must_call=True)
HARMONY = find_format("harmony")


def first(goal, progress):
    return first_phase(goal, progress, Prompt((Rendered("assistant\n"),)))


def after(goal, phase, end, progress, written=""):
    prompt = Prompt((Rendered("assistant\n"),)).extended(Generated(written))
    return next_phase(goal, phase, Outcome(end, progress, prompt))


@pytest.mark.parametrize("goal", [PLAIN, replace(PLAIN, tools=TOOLS), replace(JSON, can_constrain=False)])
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
        (NAMED, CLOSED, Purpose.ARGUMENTS),
        (REQUIRED, CLOSED, Purpose.NAME),
        (replace(REQUIRED, can_constrain=False), CLOSED, Purpose.FREE),
        (replace(REQUIRED, format=find_format("glm")), CLOSED, Purpose.FREE),
    ],
)
def test_a_constraint_waits_for_whatever_the_model_may_write_first(goal, progress, purpose):
    phase = first(goal, progress)
    assert phase.purpose is purpose and (phase.constraint is None) == (purpose in (Purpose.THINK, Purpose.FREE))


@pytest.mark.parametrize(
    ("format", "end", "progress", "written", "prefill"),
    [
        ("hermes", PhaseEnd.PAUSED, CLOSED, "Why.</think>", ""),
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


def test_a_named_call_is_opened_constrained_and_closed():
    arguments = after(NAMED, THINK, PhaseEnd.FINISHED, OPEN, "Why.")
    assert arguments == Phase(Purpose.ARGUMENTS, '\n</think><tool_call>\n{"name": "weather", "arguments": ', PARAMETERS)
    closing = after(NAMED, arguments, PhaseEnd.FINISHED, CALLING, '{"city": "Oslo"}')
    assert closing == Phase(Purpose.FREE, "}\n</tool_call>", generates=False)


def test_a_required_call_lets_the_model_choose_the_name_and_go_on_afterwards():
    name = after(REQUIRED, THINK, PhaseEnd.PAUSED, CLOSED)
    assert (name.prefill, name.until) == ("<tool_call>\n", (Point.ARGUMENTS,))
    assert name.constraint.schema["properties"]["name"] == {"enum": ["weather", "clock"]}
    assert after(REQUIRED, name, PhaseEnd.FINISHED, CLOSED, "No.") is None
    arguments = after(REQUIRED, name, PhaseEnd.PAUSED, CALLING)
    assert arguments == Phase(Purpose.ARGUMENTS, "", PARAMETERS)
    assert after(REQUIRED, arguments, PhaseEnd.FINISHED, CALLING, "{}").generates


@pytest.mark.parametrize("written", ["", '{"city": ', "{}}\n</tool_call>"])
def test_a_call_is_closed_only_right_after_whole_arguments(written):
    assert after(NAMED, Phase(Purpose.ARGUMENTS), PhaseEnd.FINISHED, CALLING, written) is None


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
