"""Everything that is learned about a template when it loads. A profile is frozen, and shared by all requests.

All of it comes from the template's text and from what it prints, and none from a model's name. Each step needs the
ones before it:

1. What it takes to print a message and a call at all.
2. Which kwargs turn thinking on and off. From here on it is on, so that reasoning markers are printed.
3. The format in which the model writes reasoning and calls.
4. The repairs that a conversation needs, some of which write in that format, and then those that a tool loop needs.
5. How it shows an image, and which words have to be escaped.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, get_args

from thinkgate_parsers import Format
from thinkgate_parsers.integration import (
    FALLBACK,
    Detection,
    MarkerPair,
    Thinking,
    detect,
    find_format,
    mentions_reasoning,
    reads_back,
    thinking_mode,
    with_template_markers,
)

from ..config.schema import ModelConfig
from ..core.errors import SetupError
from ..core.json import Json
from ..core.prompt import TemplateSource
from ..core.request import Effort
from .adapting import TemplateCapabilities, TextTurn
from .escaping import Escaper, TemplateWords, find_words
from .growth import repair_loops
from .images import ImageStyle, probe_images
from .probing import ASK, Prober, ToolListing
from .template import Template

UNKNOWN_FORMAT = (
    "no built-in format reads this template's tool calls, and none could be learned from it. "
    "Write the format under `parser:` in the config; docs/adding-a-format.md shows how"
)

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USUAL_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_EFFORT_SPELLINGS = {"none": ("none", "no_think", "off"), "xhigh": ("xhigh", "extra_high")}
_ON_AND_OFF = ((True, False), ("enabled", "disabled"), ("thinking", "chat"), ("on", "off"))
_BUDGET_ON_AND_OFF = (-1, 0)
_OFF_WORDS = ("/no_think", "/nothink")

# What a kwarg's name suggests
_ABOUT_THINKING = re.compile("think|reason|effort")
_A_SCALE = re.compile("effort|strength|level")
_NEGATED = re.compile("disable|skip|(^|_)no_?(think|reason)")

_ReasoningSetting = Literal["auto", "none"] | MarkerPair


@dataclass(frozen=True, slots=True)
class TemplateProfile:
    """A template, with its format, its capabilities and its thinking kwargs."""

    source: TemplateSource
    template: Template
    detection: Detection
    capabilities: TemplateCapabilities
    loop_break: str  # how a prompt of a tool loop fails to begin with the one before, if no repair mends that
    thinking_kwargs: "ThinkingKwargs"
    off_word: str  # system text that turns thinking off, for a template with no kwarg to do it
    question_closer: str  # the start of what it prints after a user's message
    escaper: Escaper
    listing: ToolListing
    images: ImageStyle
    expects_thought: bool  # the model may open reasoning that the prompt has not
    misreads: bool  # the format that the configuration names does not read the template's own calls

    @property
    def format(self) -> Format:
        return self.detection.format

    @property
    def lacks_bos(self) -> bool:
        """Whether the template prints a BOS whose spelling is not known, so that the engine has to add it."""
        return "bos_token" in self.template.variables and "bos_token" not in self.source.tokens

    def problems(self) -> list[str]:
        """What the operator should be warned of."""
        if self.detection.basis == "unknown":
            return [f"requests with tools are refused: {UNKNOWN_FORMAT}"]
        if self.misreads:
            return [f"the format {self.detection.name} does not read back the template's own calls; try `parser: auto`"]
        return []


def build_profile(source: TemplateSource, config: ModelConfig) -> TemplateProfile:
    """Probes a template. The result is cached, since adapters and reloads bring the same template again."""
    tokens = dict(source.tokens)
    for name, value in config.template_kwargs.items():
        if name.endswith("_token") and isinstance(value, str):
            tokens[name] = value
    return _build(
        replace(source, tokens=tokens),
        config.parser,
        config.reasoning,
        config.escape_markers,
        config.image_placeholder,
        json.dumps(config.template_kwargs),
    )


@lru_cache(maxsize=256)
def _build(
    source: TemplateSource,
    parser: str | Format,
    reasoning: _ReasoningSetting,
    escapes: bool,
    image_placeholder: str | None,
    kwargs_as_json: str,
) -> TemplateProfile:
    template = Template(source, json.loads(kwargs_as_json))
    # Probes use ids that every template takes, and the fallback format leaves them alone.
    prober = Prober(template, find_format(FALLBACK), {})
    prober.probe_basics()
    prober.set(joining=source.joining)
    thinking_kwargs = _probe_thinking_kwargs(prober)
    prober.kwargs = thinking_kwargs.kwargs(thinking=True, effort=None, given={})

    # The vocabulary is no evidence: a model inherits tokens from its base that it never writes.
    evidence = template.text + prober.render([ASK])
    detection = _with_reasoning_setting(_detect(prober, parser, evidence), reasoning)
    format = detection.format
    knows_calls = detection.basis != "fallback"
    reads_own_calls = detection.basis in ("learned", "unknown") or reads_back(format, prober.sample)
    misprints = False
    if not reads_own_calls:  # if the template itself points to this format, then it is the template that is wrong
        misprints = parser == "auto" or detect(prober.sample, evidence).name == parser
    prober.format = format
    if knows_calls and format.end and "eos_token" not in source.tokens:
        template.tokens["eos_token"] = format.end[0]

    shows_thought = mentions_reasoning(format.reasoning, evidence)
    prober.probe_rest(knows_calls=knows_calls, thinks=shows_thought, misprints=misprints)
    loop_break = repair_loops(prober, thinking_kwargs.kwargs(thinking=False, effort=None, given={}))
    capabilities = prober.capabilities
    if image_placeholder:
        images = ImageStyle(image_placeholder, as_parts=False)
    else:
        images = probe_images(prober.render)
    words = TemplateWords()
    if escapes:
        words = find_words(prober, {*source.special_tokens, *images.markers()})
    off_word = ""
    if not thinking_kwargs.toggles:
        off_word = _probe_off_word(prober)

    is_configured = parser != "auto" or reasoning != "auto"
    return TemplateProfile(
        source=source,
        template=template,
        detection=_ending_at(template.tokens["eos_token"], detection),
        capabilities=capabilities,
        loop_break=loop_break,
        thinking_kwargs=thinking_kwargs,
        off_word=off_word,
        question_closer=prober.question_closer(),
        escaper=Escaper(words),
        listing=ToolListing(prober.show_schema),
        images=images,
        expects_thought=bool(format.channels) or shows_thought or is_configured,
        misreads=capabilities.calls != "written" and not reads_own_calls,
    )


# The format


def _detect(prober: Prober, parser: str | Format, evidence: str) -> Detection:
    """The format for a `parser:` setting, which is "auto", a format's name, or a format."""
    if parser == "auto":
        return detect(prober.sample, evidence)
    if isinstance(parser, str):
        format = with_template_markers(find_format(parser), prober.sample, evidence)
        return Detection(parser, format, "named")
    if not parser.reasoning:
        parser = with_template_markers(parser, prober.sample, evidence)
    return Detection("custom", parser, "named")


def _with_reasoning_setting(detection: Detection, reasoning: _ReasoningSetting) -> Detection:
    channels = detection.format.channels
    if reasoning == "auto":
        return detection
    if reasoning == "none" and channels:
        all_as_answer = {"reasoning": (), "answer": channels.answer + channels.reasoning}
        return _with_changed_format(detection, channels=channels.model_copy(update=all_as_answer))
    if reasoning == "none":
        return _with_changed_format(detection, reasoning=None)
    if channels:
        raise SetupError(
            f"{detection.name} marks reasoning in message headers, so `reasoning:` can only be auto or none"
        )
    return _with_changed_format(detection, reasoning=reasoning)


def _ending_at(eos: str, detection: Detection) -> Detection:
    """The detection, with the model's EOS among the markers that end a turn."""
    ends = detection.format.end
    if not eos.strip() or eos in ends:
        return detection
    return _with_changed_format(detection, end=(*ends, eos))


def _with_changed_format(detection: Detection, **changes: object) -> Detection:
    return replace(detection, format=detection.format.model_copy(update=changes))


# Thinking


@dataclass(frozen=True, slots=True)
class ThinkingKwargs:
    """The kwargs through which one template turns thinking on and off, and sets its effort.

    A request has one switch and one scale of effort, whatever the model. Each template has its own names for them.
    """

    toggles: dict[str, tuple[object, object]] = field(default_factory=dict)  # each kwarg's on and off, best first
    effort_kwarg: str = ""
    efforts: dict[Effort, str] = field(default_factory=dict)  # the template's word for each level that it has
    off_by_default: bool = False  # only for a template whose effort is its switch

    @property
    def can_turn_off(self) -> bool:
        return bool(self.toggles) or "none" in self.efforts

    def kwargs(self, thinking: bool | None, effort: Effort | None, given: Json) -> Json:
        """The kwargs for one request. `given` are those that the client set by name, and they have the last word."""
        if isinstance(given.get("enable_thinking"), bool):
            thinking = given["enable_thinking"]
        if given.get("reasoning_effort") in _EFFORTS:
            effort = given["reasoning_effort"]
            if self.effort_kwarg == "reasoning_effort":  # then it is mapped, like the request's own field
                given = {name: value for name, value in given.items() if name != self.effort_kwarg}
        if thinking is None and effort is not None:
            thinking = effort != "none"

        chosen: Json = {}
        if thinking is not None and self.toggles and given.keys().isdisjoint(self.toggles):
            name, (on, off) = next(iter(self.toggles.items()))
            chosen[name] = on if thinking else off
        if self.efforts:
            effort = self._effort_for(thinking, effort)
            if effort:
                chosen[self.effort_kwarg] = self.efforts[self._nearest(effort)]
        return chosen | given

    def _effort_for(self, thinking: bool | None, effort: Effort | None) -> Effort | None:
        """The effort that agrees with the switch. None leaves it to the template."""
        if thinking is False:
            if "none" in self.efforts or not self.toggles:
                return "none"
            return None
        if thinking and effort in (None, "none"):
            if self.off_by_default:
                return "high"
            return None
        return effort

    def _nearest(self, effort: Effort) -> Effort:
        """The nearest level that the template has. A little thought never rounds down to none, and ties go up."""
        levels = list(self.efforts)
        if effort != "none" and "none" in levels and len(levels) > 1:
            levels.remove("none")
        wanted = _EFFORTS.index(effort)
        return min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - wanted))


def _probe_thinking_kwargs(prober: Prober) -> ThinkingKwargs:
    """Tries each variable whose name suggests thinking, and keeps those that change the prompt."""
    names = [name for name in prober.template.variables if _ABOUT_THINKING.search(name)]
    names.sort(key=lambda name: (name != "enable_thinking", len(name), name))
    scales = [name for name in names if _A_SCALE.search(name)]

    toggles: dict[str, tuple[object, object]] = {}
    for name in names:
        if name not in scales:
            values = _probe_toggle(prober, name)
            if values:
                toggles[name] = values
    thinking_on = ThinkingKwargs(toggles).kwargs(thinking=True, effort=None, given={})

    for name in scales:
        efforts = _probe_efforts(prober, name, thinking_on)
        if not efforts:
            continue
        off_by_default = False
        if "none" in efforts and not toggles:
            off_by_default = _prompt(prober, {name: efforts["none"]}) == _prompt(prober, {})
        return ThinkingKwargs(toggles, name, efforts, off_by_default)
    return ThinkingKwargs(toggles)


def _probe_toggle(prober: Prober, name: str) -> tuple[object, object] | None:
    """The values of a kwarg that turn thinking on and off, if it is a switch."""
    if _prints_any_word(prober, name, {}):
        return None
    pairs: tuple[tuple[object, object], ...] = _ON_AND_OFF
    if "budget" in name:
        pairs = (_BUDGET_ON_AND_OFF,)
    for on, off in pairs:
        with_on = _prompt(prober, {name: on})
        with_off = _prompt(prober, {name: off})
        if with_on and with_off and with_on != with_off:
            if _NEGATED.search(name):
                return off, on
            return on, off
    return None


def _probe_efforts(prober: Prober, name: str, thinking_on: Json) -> dict[Effort, str]:
    """The template's word for each level that it renders. One that prints any word gets the usual three."""
    takes_any_word = _prints_any_word(prober, name, thinking_on)
    efforts: dict[Effort, str] = {}
    prompts = set()
    unnamed_prompts = set()
    for level in _EFFORTS:
        for word in _EFFORT_SPELLINGS.get(level, (level,)):
            is_named = re.search(rf"['\"]{word}['\"]", prober.template.text)
            is_usual = takes_any_word and word in _USUAL_EFFORTS
            if not is_named and not is_usual:
                continue
            prompt = _prompt(prober, thinking_on | {name: word})
            if prompt:
                efforts[level] = word
                prompts.add(prompt)
                break

    # A template may name only some levels, and have one more prompt for whatever else it is given.
    for level in _levels_beyond(efforts):
        prompt = _prompt(prober, thinking_on | {name: level})
        if prompt and prompt not in prompts and thinking_mode(prompt, prober.format.reasoning) is not Thinking.CLOSED:
            efforts[level] = level
            unnamed_prompts.add(prompt)
    if len(prompts | unnamed_prompts) < 2:  # the kwarg has no effect
        return {}
    return {level: efforts[level] for level in _EFFORTS if level in efforts}


def _levels_beyond(named: Collection[Effort]) -> list[Effort]:
    """The usual levels that lie below all the named ones, or above them all."""
    places = [_EFFORTS.index(level) for level in named if level != "none"]
    if not places:
        return []
    return [level for level in _USUAL_EFFORTS if not min(places) <= _EFFORTS.index(level) <= max(places)]


def _probe_off_word(prober: Prober) -> str:
    """The system text that makes the template close the reasoning, or "" if there is none."""

    def turns_off(system: str) -> bool:
        prompt = prober.render([TextTurn("system", system), ASK])
        return thinking_mode(prompt, prober.format.reasoning) is Thinking.CLOSED

    if turns_off("Hello."):  # it is off whatever the text
        return ""
    for word in _OFF_WORDS:
        if turns_off(word):
            return word
    return ""


def _prints_any_word(prober: Prober, name: str, others: Json) -> bool:
    """Whether the template copies this kwarg's value into the prompt, whatever it is."""
    return "zqword" in _prompt(prober, others | {name: "zqword"}).lower()


def _prompt(prober: Prober, kwargs: Json) -> str:
    return prober.render([ASK], **kwargs)
