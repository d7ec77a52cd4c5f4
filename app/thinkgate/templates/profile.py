"""Everything that is learned about a template when it loads. A profile is frozen, and shared by all requests."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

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
from ..core.prompt import TemplateSource
from .capabilities import TemplateCapabilities
from .escaping import Escaper
from .images import ImageStyle, probe_images
from .listing import ToolListing
from .parts import TextTurn
from .probing import ASK, Prober
from .template import Template
from .thinking import ThinkingKwargs, probe_thinking_kwargs
from .words import TemplateWords, find_words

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
