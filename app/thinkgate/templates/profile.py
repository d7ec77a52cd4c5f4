"""Everything that is learned about a template when it loads. A profile is frozen, and shared by all requests."""

import json
import re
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
from .images import ImageStyle, probe_images
from .probing import ASK, Prober, ToolListing
from .template import Template

# Carries one thinking switch and one effort scale to whichever kwargs a template reads.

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


UNKNOWN_FORMAT = (
    "no built-in format reads this template's tool calls, and none could be learned from it. "
    "Write the format under `parser:` in the config; docs/adding-a-format.md shows how"
)
_OFF_WORDS = ("/no_think", "/nothink")


@dataclass(frozen=True, slots=True)
class TemplateProfile:
    """A template, with its format, its capabilities and its thinking kwargs."""

    source: TemplateSource
    template: Template
    detection: Detection
    capabilities: TemplateCapabilities
    thinking_kwargs: ThinkingKwargs
    off_word: str  # system text that turns thinking off, for a template with no kwarg to do it
    escaper: Escaper
    listing: ToolListing
    images: ImageStyle
    expects_thought: bool
    misreads: bool  # the format that the configuration names does not read the template's own calls

    @property
    def format(self) -> Format:
        return self.detection.format

    def problems(self) -> list[str]:
        if self.detection.basis == "unknown":
            return [f"requests with tools are refused: {UNKNOWN_FORMAT}"]
        misread = f"the format {self.detection.name} does not read back the template's own calls; try `parser: auto`"
        return [misread] if self.misreads else []

    @property
    def lacks_bos(self) -> bool:
        """Whether the template prints a BOS whose spelling is not known, so that the engine has to add it."""
        return "bos_token" in self.template.variables and "bos_token" not in self.source.tokens


def build_profile(source: TemplateSource, config: ModelConfig) -> TemplateProfile:
    kwargs = config.template_kwargs
    spelt = {key: value for key, value in kwargs.items() if key.endswith("_token") and isinstance(value, str)}
    source = replace(source, tokens={**source.tokens, **spelt})
    return _build(
        source, config.parser, config.reasoning, config.escape_markers, config.image_placeholder, json.dumps(kwargs)
    )


@lru_cache(maxsize=256)
def _build(
    source: TemplateSource,
    parser: str | Format,
    reasoning: Literal["auto", "none"] | MarkerPair,
    escapes: bool,
    image_placeholder: str | None,
    kwargs: str,
) -> TemplateProfile:
    template = Template(source, json.loads(kwargs))
    # Probes use ids that every template takes, and this format leaves them alone.
    prober = Prober(template, find_format(FALLBACK), {})
    prober.probe_basics()
    thinking_kwargs = probe_thinking_kwargs(prober)
    prober.kwargs = thinking_kwargs.kwargs(True, None, {})
    # The vocabulary is no evidence: a model inherits tokens from its base that it never writes.
    evidence = template.text + prober.render([ASK])
    detection = _with_markers(_detect(prober, parser, evidence), reasoning)
    reads_own_calls = detection.basis in ("learned", "unknown") or reads_back(detection.format, prober.sample)
    # If the template itself points to a format that cannot read its calls, then it is the template that is wrong.
    misprints = not reads_own_calls and (parser == "auto" or detect(prober.sample, evidence).name == parser)
    prober.format = format = detection.format
    if "eos_token" not in source.tokens and format.end and detection.basis != "fallback":
        template.tokens["eos_token"] = format.end[0]
    shows_thought = mentions_reasoning(format.reasoning, evidence)
    capabilities = prober.probe_rest(
        knows_calls=detection.basis != "fallback", thinks=shows_thought, misprints=misprints
    )
    expects_thought = bool(format.channels) or shows_thought or parser != "auto" or reasoning != "auto"
    images = ImageStyle(image_placeholder, as_parts=False) if image_placeholder else probe_images(prober.render)
    words = find_words(prober, {*source.special_tokens, *images.markers()}) if escapes else TemplateWords()
    if (eos := template.tokens["eos_token"]).strip() and eos not in format.end:
        detection = replace(detection, format=format.model_copy(update={"end": (*format.end, eos)}))
    misreads = capabilities.calls != "written" and not reads_own_calls
    off_word = "" if thinking_kwargs.toggles else _off_word(prober)
    return TemplateProfile(
        source,
        template,
        detection,
        capabilities,
        thinking_kwargs,
        off_word,
        Escaper(words),
        ToolListing(prober.show_schema),
        images,
        expects_thought,
        misreads,
    )


def _detect(prober: Prober, parser: str | Format, evidence: str) -> Detection:
    if parser == "auto":
        return detect(prober.sample, evidence)
    if isinstance(parser, str):
        return Detection(parser, with_template_markers(find_format(parser), prober.sample, evidence), "named")
    format = parser if parser.reasoning else with_template_markers(parser, prober.sample, evidence)
    return Detection("custom", format, "named")


def _with_markers(detection: Detection, reasoning: Literal["auto", "none"] | MarkerPair) -> Detection:
    format = detection.format
    if reasoning == "auto":
        return detection
    if not format.channels:
        return replace(
            detection, format=format.model_copy(update={"reasoning": None if reasoning == "none" else reasoning})
        )
    if reasoning != "none":
        raise SetupError(
            f"{detection.name} marks reasoning in message headers, so `reasoning:` can only be auto or none"
        )
    words = {"reasoning": (), "answer": format.channels.answer + format.channels.reasoning}
    return replace(detection, format=format.model_copy(update={"channels": format.channels.model_copy(update=words)}))


def _off_word(prober: Prober) -> str:
    def is_off(system: str) -> bool:
        return (
            thinking_mode(prober.render([TextTurn("system", system), ASK]), prober.format.reasoning) is Thinking.CLOSED
        )

    return "" if is_off("Hello.") else next(filter(is_off, _OFF_WORDS), "")
