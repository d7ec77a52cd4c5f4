"""Finds a template's format from what the template prints. A model's name plays no part."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

from .._events import Message
from .._format.description import Format, MarkerPair, builtin_formats, stripped
from .learning import learn_format, learn_reasoning
from .samples import ANSWER, MARKER, Renderer, SampleCall, TemplateSamples, same_calls

FALLBACK = "hermes"
_SAMPLE: SampleCall = ("zq_first", {"zq_key": "zq value"})
_UNQUOTED: SampleCall = ("zq_first", {"zq_key": 7193})  # for a template that forgets the quotes around text
_WITH_NEWLINES: SampleCall = ("zq_first", {"zq_key": "\nzq value\n"})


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
    printed = _printed_call(variants[0])
    formats = {
        name: _with_known_reasoning(_with_suffix(format, printed + source), source)
        for name, format in builtin_formats().items()
    }
    if "zq value" not in printed:
        mentioned = _most_mentioned(formats, source)
        name = mentioned or FALLBACK
        format = _with_end_of_turn(with_template_markers(formats[name], render, source), variants[0])
        return Detection(name, format, "mentioned" if mentioned else "fallback")

    learned_markers = learn_reasoning(variants[0], source)
    formats = {name: _with_learned_reasoning(format, learned_markers) for name, format in formats.items()}
    best, leftover = _best_reader(formats, variants, _SAMPLE)
    # Text left over means markers that the built-in format does not know, and a learned one may.
    if not best or leftover:
        for samples in variants:
            if learned := learn_format(samples, source):
                return Detection("learned", learned, "learned")
    if not best:
        best, leftover = _best_reader(formats, variants, _UNQUOTED)
        if not best or leftover:
            return Detection("unknown", formats[FALLBACK], "unknown")
    # A call with no marker says little. If the prompt asks for one with a marker, the model will write that.
    if formats[best].unmarked and not any(opener in printed for opener in formats[best].openers):
        marked = {name: format for name, format in formats.items() if name == best or not format.unmarked}
        if (asked_for := _most_mentioned(marked, render(None))) not in ("", best):
            return Detection(asked_for, formats[asked_for], "mentioned")
    return Detection(best, formats[best], "read back")


def reads_back(format: Format, render: Renderer) -> bool:
    return _leftover(format, TemplateSamples(render, indexed_ids=format.ids == "indexed"), _SAMPLE) is not None


def _printed_call(samples: TemplateSamples) -> str:
    return samples.turn(samples.message([_SAMPLE]))[1]


def _best_reader(formats: dict[str, Format], variants: list[TemplateSamples], call: SampleCall) -> tuple[str, int]:
    """The format that reads the call back with the least text left over, and how much that is. It is "" if none does.

    Formats may share their calls, so the rest of the turn decides between those that do equally well.
    """
    ranks: dict[str, tuple[int, int, bool]] = {}
    for name, format in formats.items():
        samples = variants[format.ids == "indexed"]
        if (leftover := _leftover(format, samples, call)) is not None:
            ranks[name] = leftover, _misreadings(format, samples), _lost_its_reasoning(name, format)
    best = min(ranks, key=ranks.__getitem__, default="")
    return best, ranks[best][0] if best else 0


def _leftover(format: Format, samples: TemplateSamples, call: SampleCall) -> int | None:
    """How much text is left over when the format reads a sample call, or None if it does not read it."""
    sample = samples.message([call])
    read = samples.read_back(format, sample)
    return len(read.content.strip()) if same_calls(read, sample) else None


def _misreadings(format: Format, samples: TemplateSamples) -> int:
    """How many it gets wrong of a plain answer, and of a value with newlines at its ends."""
    answer = samples.read_back(format, Message(content=ANSWER)).content.strip()
    return (answer != ANSWER) + (_leftover(format, samples, _WITH_NEWLINES) is None)


def _lost_its_reasoning(name: str, fitted: Format) -> bool:
    """Whether the template marks reasoning otherwise than the built-in format does."""
    own = builtin_formats()[name]
    return own.reasoning is not None and own.reasoning != fitted.reasoning


def with_template_markers(format: Format, render: Renderer, source: str) -> Format:
    """The format, with the template's suffix and reasoning markers where it has any."""
    samples = TemplateSamples(render)
    if format.suffix:
        format = _with_suffix(format, _printed_call(samples) + source)
    return _with_learned_reasoning(_with_known_reasoning(format, source), learn_reasoning(samples, source))


def _with_end_of_turn(format: Format, samples: TemplateSamples) -> Format:
    """The format, with the marker that ends the template's answers. A model that is taught a format keeps its own."""
    end = samples.answer_end.strip()
    if not (format.end and re.fullmatch(MARKER, end)) or end in (*format.end, *format.markers()):
        return format
    return format.model_copy(update={"end": (*format.end, end)})


def _with_suffix(format: Format, text: str) -> Format:
    """The format, with the suffix that its opener has in the text. That may be none at all."""
    if not (format.suffix and format.openers):
        return format
    start, _, end = format.openers[0].partition(format.suffix)
    if not (found := re.search(rf"{re.escape(start)}({re.escape(format.suffix[0])}[\w.-]+|){re.escape(end)}", text)):
        return format
    return Format.model_validate_json(format.model_dump_json().replace(format.suffix, found[1]))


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


def _most_mentioned(formats: dict[str, Format], text: str) -> str:
    """The format of which the text spells out the most, or "" if it mentions none."""
    ranks = {name: (_mentions(format, text), not _lost_its_reasoning(name, format)) for name, format in formats.items()}
    best = max(ranks, key=ranks.__getitem__)
    return best if ranks[best][0] else ""


def _mentions(format: Format, source: str) -> int:
    """How much of the format the template spells out, if it spells out every marker of a call."""
    tags = format.arguments.tagged
    needed = stripped(*format.section.open[:1], *format.call.open[:1], *([tags.open] if tags else []))
    if needed and all(marker in source for marker in needed):
        return sum(map(len, needed))
    return sum(hint in source for hint in format.hints)
