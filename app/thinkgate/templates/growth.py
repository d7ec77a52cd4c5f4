"""Finds out whether a template's prompts only grow during a tool loop, and which repairs make them do so.

A loop grows if each of its prompts begins with the one before, and goes on with the model's reply to that. The model
then sees its own steps as it wrote them, and the engine's prefix cache holds. A sample loop is rendered step by step,
and each repair is kept only if the sample then shows that it has helped.

Some templates never print past reasoning, since their models were trained without it. That is not repaired. It costs
the cache only the last reply.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from thinkgate_parsers.integration import Thinking, starting_mode, stripped

from ..core.json import Json
from .adapting import LoopOpenings, TextTurn
from .insertions import start_of_last_call
from .probing import AGAIN, ASK, LATE_SYSTEM, LOOP, SYSTEM, TOOL_NAME, TOOLS, Prober, calling, result

_QUOTED = 30  # characters of a prompt, where a break is described

_Step = list[TextTurn]  # a reply, and what the client sends after it


def _step(number: int, *after: TextTurn, text: str = "", thinks: bool = True) -> _Step:
    reasoning = ""
    if thinks:
        reasoning = f"ZQ{number}why"
    return [calling(number, content=text, reasoning=reasoning), result(number), *after]


_PLAIN = [_step(0), _step(1), _step(2)]
_WITH_TEXT = [_step(0), _step(1, text="ZQtext"), _step(2)]
_WITH_SYSTEM_MESSAGE = [_step(0), _step(1, LATE_SYSTEM), _step(2)]
_WITH_USER_MESSAGE = [_step(0), _step(1, AGAIN)]
_WITHOUT_THOUGHT = [_step(0, thinks=False), _step(1, text="ZQtext", thinks=False), _step(2, thinks=False)]


def repair_loops(prober: Prober, thinking_off: Json) -> str:
    """Adds to the prober's capabilities what loops need. Says what still breaks one, or gives "" if nothing does.

    `thinking_off` are the kwargs that turn thinking off.
    """
    if _first_break(prober, _PLAIN):
        _keep_first_that_grows(prober, _PLAIN, _repairs_of_plain_loop(prober))
    if _first_break(prober, _WITH_TEXT):
        _keep_first_that_grows(prober, _WITH_TEXT, [{"call_text": "inserted"}])
    if _first_break(prober, _WITH_USER_MESSAGE):
        prober.set(user_ends_loop=True)
    if prober.capabilities.late_system == "user" or _system_message_breaks_loop(prober):
        prober.set(system_in_loop="result")
    if _first_break(prober, _WITHOUT_THOUGHT, thinking_off):
        openings = LoopOpenings(_lost_opening(prober, [ASK], thinking_off), _lost_opening(prober, LOOP, thinking_off))
        _keep_first_that_grows(prober, _WITHOUT_THOUGHT, [{"empty_thought": openings}], thinking_off)
    return _first_break(prober, _WITH_TEXT)


def _system_message_breaks_loop(prober: Prober) -> bool:
    """A loop with no system message at its start is tried too, since a late one may displace the template's default."""
    return any(_first_break(prober, _WITH_SYSTEM_MESSAGE, start=start) for start in ([SYSTEM, ASK], [ASK]))


def _keep_first_that_grows(
    prober: Prober, steps: list[_Step], repairs: Iterable[dict[str, Any]], kwargs: Json | None = None
) -> None:
    unrepaired = prober.capabilities
    for repair in repairs:
        prober.set(**repair)
        if not _first_break(prober, steps, kwargs):
            return
        prober.capabilities = unrepaired


def _repairs_of_plain_loop(prober: Prober) -> Iterator[dict[str, Any]]:
    """What may mend a loop of calls with no text beside them, from the least repair to the greatest."""
    if prober.capabilities.reasoning != "dropped" and prober.format.reasoning:
        yield {"reasoning": "inserted"}  # the template prints only the latest thought
    ending = prober.render(LOOP, TOOLS)
    in_history = _up_to_next_call(prober, LOOP, {})
    same = _shared_length(ending, in_history)
    opens_as_it_prints = _up_to_next_call(prober, [ASK], {}) == prober.render([ASK], TOOLS)
    if opens_as_it_prints and in_history:
        yield {"results_ending": (ending[same:], in_history[same:])}
    yield {"calls": "written"}  # the template prints only a conversation's first calls properly


def _lost_opening(prober: Prober, turns: list[TextTurn], kwargs: Json) -> str:
    """The closed reasoning with which the template opens a reply, if it leaves that out once the reply is past."""
    prompt = prober.render(turns, TOOLS, **kwargs)
    in_history = _up_to_next_call(prober, turns, kwargs)
    if not in_history or not prompt.startswith(in_history) or starting_mode(prompt, prober.format) is Thinking.OPEN:
        return ""
    return prompt.removeprefix(in_history)


def _up_to_next_call(prober: Prober, turns: list[TextTurn], kwargs: Json) -> str:
    """What is printed before a further call, which has no text and no reasoning. It is "" if that cannot be told."""
    printed = prober.render([*turns, calling(1), result(1)], TOOLS, **kwargs)
    up_to_arguments, _, _ = printed.partition("ZQ1value")
    up_to_name, _, _ = up_to_arguments.rpartition(TOOL_NAME)
    return up_to_name[: start_of_last_call(up_to_name, prober.format) or 0]


# Judging a loop


def _first_break(
    prober: Prober, steps: list[_Step], kwargs: Json | None = None, start: Iterable[TextTurn] = (SYSTEM, ASK)
) -> str:
    """In words, how a prompt of this loop first fails to go on from the one before. It is "" if none does."""
    kwargs = kwargs or {}
    turns = list(start)
    earlier = prober.render(turns, TOOLS, **kwargs)
    for step in steps:
        turns = turns + step
        prompt = prober.render(turns, TOOLS, **kwargs)
        kept = earlier
        if prober.capabilities.reasoning == "dropped":
            kept = _without_open_thought(prober, earlier)
        if not prompt.startswith(kept):
            same = _shared_length(kept, prompt)
            return f"{kept[same : same + _QUOTED]!r} becomes {prompt[same : same + _QUOTED]!r} in the next prompt"
        misprint = _misprint(prober, prompt.removeprefix(kept), step)
        if misprint:
            return misprint
        earlier = prompt
    return ""


def _shared_length(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _without_open_thought(prober: Prober, prompt: str) -> str:
    if prober.format.reasoning:
        for opener in stripped(*prober.format.reasoning.open):
            if prompt.rstrip().endswith(opener):
                return prompt.rstrip().removesuffix(opener)
    return prompt


def _misprint(prober: Prober, printed: str, step: _Step) -> str:
    """What is wrong with a reply as it is printed. All that the model wrote has to stand before the result."""
    reply, its_result, *_ = step
    before_result, found, _ = printed.partition(its_result.content)
    if not found:
        return "a tool's result is left out"
    if reply.content not in before_result:
        return "the text beside a call is left out, or is moved behind the call's result"
    if prober.capabilities.reasoning != "dropped" and reply.reasoning not in before_result:
        return "the reasoning before a call is left out"
    return ""
