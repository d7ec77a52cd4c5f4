"""Finds a template's format from what the template prints. A model's name plays no part."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from .._format.catalog import builtin_formats
from .._format.description import Format, MarkerPair, stripped
from .learning import learn_format, learn_reasoning
from .samples import Renderer, SampleCall, TemplateSamples, same_calls

FALLBACK = "hermes"
_SAMPLE: SampleCall = ("zq_first", {"zq_key": "zq value"})


@dataclass(frozen=True, slots=True)
class Detection:
    """A template's format, and the kind of evidence for it."""

    name: str
    format: Format
    basis: Literal["named", "read back", "learned", "mentioned", "fallback", "unknown"]


def detect(render: Renderer, source: str) -> Detection:
    """Finds the format. `source` is the template's text, followed by a prompt that it rendered."""
    render = cache(render)
    variants = [TemplateSamples(render), TemplateSamples(render, indexed_ids=True)]
    formats = {name: _with_known_reasoning(format, source) for name, format in builtin_formats().items()}
    if "zq value" not in variants[0].turn(variants[0].message([_SAMPLE]))[1]:
        evidence = {name: _mentions(format, source) for name, format in formats.items()}
        name = max(evidence, key=evidence.__getitem__) if any(evidence.values()) else FALLBACK
        return Detection(
            name, with_reasoning(formats[name], render, source), "mentioned" if evidence[name] else "fallback"
        )

    learned_markers = learn_reasoning(variants[0], source)
    fits: dict[str, int] = {}
    for name, format in formats.items():
        formats[name] = format = _with_learned_reasoning(format, learned_markers)
        if (leftover := _leftover(format, variants[format.ids == "indexed"])) is not None:
            fits[name] = leftover
    best = min(fits, key=fits.__getitem__, default=None)
    # Text left over means markers that the built-in format does not know, and a learned one may.
    if best is None or fits[best]:
        for samples in variants:
            if learned := learn_format(samples, source):
                return Detection("learned", learned, "learned")
    if best is None:
        return Detection("unknown", formats[FALLBACK], "unknown")
    return Detection(best, formats[best], "read back")


def reads_back(format: Format, render: Renderer) -> bool:
    return _leftover(format, TemplateSamples(render, indexed_ids=format.ids == "indexed")) is not None


def _leftover(format: Format, samples: TemplateSamples) -> int | None:
    """How much text is left over when the format reads a sample call, or None if it does not read it."""
    sample = samples.message([_SAMPLE])
    read = samples.read_back(format, sample)
    return len(read.content.strip()) if same_calls(read, sample) else None


def with_reasoning(format: Format, render: Renderer, source: str) -> Format:
    """The format, with the template's reasoning markers where it has any."""
    learned = learn_reasoning(TemplateSamples(render), source)
    return _with_learned_reasoning(_with_known_reasoning(format, source), learned)


def mentions_reasoning(markers: MarkerPair | None, source: str) -> bool:
    return markers is not None and any(marker in source for marker in stripped(*markers.open, *markers.close))


def _with_known_reasoning(format: Format, source: str) -> Format:
    candidates = [format.reasoning, *(other.reasoning for other in builtin_formats().values())]
    known = next((markers for markers in candidates if mentions_reasoning(markers, source)), None)
    return format.model_copy(update={"reasoning": known}) if known and not format.channels else format


def _with_learned_reasoning(format: Format, learned: MarkerPair | None) -> Format:
    if (
        learned is None
        or format.channels
        or mentions_reasoning(format.reasoning, "".join(learned.open + learned.close))
    ):
        return format
    return format.model_copy(update={"reasoning": learned})


def _mentions(format: Format, source: str) -> int:
    """How much of the format the template spells out, if it spells out every marker of a call."""
    tags = format.arguments.tagged
    needed = stripped(*format.section.open[:1], *format.call.open[:1], *([tags.open] if tags else []))
    if needed and all(marker in source for marker in needed):
        return sum(map(len, needed))
    return sum(hint in source for hint in format.hints)
