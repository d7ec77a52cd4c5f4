"""Carries one thinking switch and one effort scale to whichever kwargs a template reads."""

import re
from dataclasses import dataclass, field
from typing import get_args

from ..core.json import Json
from ..core.request import Effort
from .probing import ASK, Prober

EFFORTS: tuple[Effort, ...] = get_args(Effort)
_SPELLINGS = {"none": ("none", "no_think", "off"), "xhigh": ("xhigh", "extra_high")}
_ON_AND_OFF = ((True, False), ("enabled", "disabled"), ("thinking", "chat"), ("on", "off"))


@dataclass(frozen=True, slots=True)
class ThinkingKwargs:
    """The kwargs through which one template turns thinking on and off, and sets its effort."""

    toggles: dict[str, tuple[object, object]] = field(default_factory=dict)  # each kwarg's on and off, best first
    effort_kwarg: str = ""
    efforts: dict[Effort, str] = field(default_factory=dict)  # the template's word for each level that it has
    off_by_default: bool = False  # only for a template whose effort is its switch

    @property
    def can_turn_off(self) -> bool:
        return bool(self.toggles) or "none" in self.efforts

    def kwargs(self, thinking: bool | None, effort: Effort | None, given: Json) -> Json:
        """The kwargs for one request. What the client set by the template's own names has the last word."""
        if isinstance(given.get("enable_thinking"), bool):
            thinking = given["enable_thinking"]
        if given.get("reasoning_effort") in EFFORTS:
            effort = given["reasoning_effort"]
            if self.effort_kwarg == "reasoning_effort":  # then it is mapped, like the request's own field
                given = {name: value for name, value in given.items() if name != self.effort_kwarg}
        if thinking is None and effort is not None:
            thinking = effort != "none"
        chosen: Json = {}
        if thinking is not None and self.toggles and not given.keys() & self.toggles.keys():
            name, (on, off) = next(iter(self.toggles.items()))
            chosen[name] = on if thinking else off
        if thinking is False:
            effort = "none" if "none" in self.efforts or not self.toggles else None
        elif thinking and effort in (None, "none"):
            effort = "high" if self.off_by_default else None
        if effort and self.efforts:
            chosen[self.effort_kwarg] = self.efforts[self._nearest(effort)]
        return chosen | given

    def _nearest(self, effort: Effort) -> Effort:
        """The nearest level that the template has. A little thought never rounds down to none, and ties go up."""
        levels = [level for level in self.efforts if level != "none" or effort == "none"] or list(self.efforts)
        return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


def probe_thinking_kwargs(prober: Prober) -> ThinkingKwargs:
    names = sorted(prober.template.variables, key=lambda name: (name != "enable_thinking", len(name), name))
    names = [name for name in names if re.search("think|reason|effort", name)]
    scales = [name for name in names if re.search("effort|strength|level", name)]
    toggles = {name: pair for name in names if name not in scales and (pair := _toggles(prober, name))}
    on = {name: pair[0] for name, pair in list(toggles.items())[:1]}
    for name in scales:
        if efforts := _efforts(prober, name, on):
            off = _prompt(prober, {name: efforts["none"]}) if "none" in efforts else None
            return ThinkingKwargs(toggles, name, efforts, not toggles and off == prober.render([ASK]))
    return ThinkingKwargs(toggles)


def _toggles(prober: Prober, name: str) -> tuple[object, object] | None:
    for on, off in ((-1, 0),) if "budget" in name else _ON_AND_OFF:
        prompts = [_prompt(prober, {name: value}) for value in (on, off)]
        if all(prompts) and prompts[0] != prompts[1] and not _prints_any_word(prober, name, {}):
            return (off, on) if re.search("disable|skip|(^|_)no_?(think|reason)", name) else (on, off)
    return None


def _efforts(prober: Prober, name: str, on: Json) -> dict[Effort, str]:
    """The template's word for each level that it names and renders. One that prints any word gets the usual three."""
    usual = ("low", "medium", "high") if _prints_any_word(prober, name, on) else ()
    found: dict[Effort, str] = {}
    for level in EFFORTS:
        for word in _SPELLINGS.get(level, (level,)):
            named = word in usual or re.search(rf"['\"]{word}['\"]", prober.template.text)
            if named and _prompt(prober, on | {name: word}):
                found.setdefault(level, word)
    return found if len({_prompt(prober, on | {name: word}) for word in found.values()}) > 1 else {}


def _prints_any_word(prober: Prober, name: str, others: Json) -> bool:
    return "zqword" in _prompt(prober, others | {name: "zqword"}).lower()


def _prompt(prober: Prober, kwargs: Json) -> str:
    return prober.render([ASK], **kwargs)
