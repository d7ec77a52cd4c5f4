"""Finds a template's format from what the template prints. A model's name plays no part.

Each built-in format is first fitted to the template, which may give it other reasoning markers or another suffix. Then
the strongest evidence wins.

1. Read back: a built-in format reads the template's own sample call, with no text left over.
2. Learned: learning.py finds a format that does. Failing that, a built-in one that leaves some text over will do.
3. Mentioned: the template prints no calls, but it spells out a format's markers, as in its instructions.
4. Fallback: it shows nothing of the kind, so the model is taught hermes.

A template that prints calls which nothing reads back has an unknown format.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from .._events import Message
from .._format.description import Format, MarkerPair, builtin_formats, stripped
from .learning import learn_format, learn_reasoning
from .samples import ANSWER, MARKER, Renderer, SampleCall, TemplateSamples, same_calls

FALLBACK = "hermes"

_VALUE = "zq value"
_SAMPLE: SampleCall = ("zq_first", {"zq_key": _VALUE})
_WITH_NEWLINES: SampleCall = ("zq_first", {"zq_key": f"\n{_VALUE}\n"})
_WITH_NUMBER: SampleCall = ("zq_first", {"zq_key": 7193})  # for a template that forgets the quotes around text


@dataclass(frozen=True, slots=True)
class Detection:
    """A template's format, and the kind of evidence for it."""

    name: str
    format: Format
    basis: Literal["named", "read back", "learned", "mentioned", "fallback", "unknown"]


class _Fit(NamedTuple):
    """How well a format reads a template's turns. Less is better, and an earlier field counts for more."""

    leftover: int  # characters around the call that were read as text
    misreadings: int
    has_other_reasoning: bool


def detect(render: Renderer, source: str) -> Detection:
    """Finds the format. `source` is the template's text, followed by a prompt that it rendered."""
    render = cache(render)
    samples = TemplateSamples(render)
    indexed_samples = TemplateSamples(render, indexed_ids=True)
    printed = _printed_call(samples)
    formats = {}
    for name, format in builtin_formats().items():
        formats[name] = _with_known_reasoning(_with_suffix(format, printed + source), source)
    if _VALUE not in printed:
        return _from_mentions(formats, samples, source)

    reasoning = learn_reasoning(samples, source)
    formats = {name: _with_learned_reasoning(format, reasoning) for name, format in formats.items()}
    best, is_exact = _best_fit(formats, samples, indexed_samples, _SAMPLE)
    if not is_exact:
        # Text left over means markers that the built-in format does not know, and a learned one may.
        learned = learn_format(samples, source) or learn_format(indexed_samples, source)
        if learned:
            return Detection("learned", _with_end_of_turn(learned, samples, source), "learned")
    if not best:
        best, is_exact = _best_fit(formats, samples, indexed_samples, _WITH_NUMBER)
        if not is_exact:
            return Detection("unknown", formats[FALLBACK], "unknown")

    # A call with no marker says little. If the prompt asks for one with a marker, the model will write that.
    has_opener = any(opener in printed for opener in formats[best].openers)
    if formats[best].unmarked and not has_opener:
        candidates = {name: format for name, format in formats.items() if name == best or not format.unmarked}
        asked_for = _most_mentioned(candidates, render(None))
        if asked_for and asked_for != best:
            return Detection(asked_for, formats[asked_for], "mentioned")
    return Detection(best, _with_end_of_turn(formats[best], samples, source), "read back")


def _printed_call(samples: TemplateSamples) -> str:
    return samples.turn(samples.message([_SAMPLE])).text


# Reading samples back


def reads_back(format: Format, render: Renderer) -> bool:
    """Whether the format reads a call as the template prints it."""
    samples = TemplateSamples(render, indexed_ids=format.ids == "indexed")
    return _leftover(format, samples, _SAMPLE) is not None


def _best_fit(
    formats: dict[str, Format], plain_samples: TemplateSamples, indexed_samples: TemplateSamples, call: SampleCall
) -> tuple[str, bool]:
    """The format that reads the call back best, or "" if none reads it, and whether that leaves no text over.

    Formats may share their calls, so the rest of the turn decides between those that do equally well.
    """
    fits = {}
    for name, format in formats.items():
        samples = plain_samples
        if format.ids == "indexed":
            samples = indexed_samples
        leftover = _leftover(format, samples, call)
        if leftover is not None:
            fits[name] = _Fit(leftover, _misreadings(format, samples), _has_other_reasoning(name, format))
    if not fits:
        return "", False
    best = min(fits, key=lambda name: fits[name])
    return best, fits[best].leftover == 0


def _leftover(format: Format, samples: TemplateSamples, call: SampleCall) -> int | None:
    """How much text is left over when the format reads a sample call, or None if it does not read it."""
    sample = samples.message([call])
    read = samples.read_back(format, sample)
    if not same_calls(read, sample):
        return None
    return len(read.content.strip())


def _misreadings(format: Format, samples: TemplateSamples) -> int:
    """How many of two further samples it gets wrong: a plain answer, and a value with newlines at its ends."""
    count = 0
    answer = samples.read_back(format, Message(content=ANSWER))
    if answer.content.strip() != ANSWER:
        count += 1
    if _leftover(format, samples, _WITH_NEWLINES) is None:
        count += 1
    return count


def _has_other_reasoning(name: str, fitted: Format) -> bool:
    """Whether the template marks reasoning otherwise than the built-in format does."""
    own = builtin_formats()[name]
    return own.reasoning is not None and own.reasoning != fitted.reasoning


# Markers that a template mentions


def _from_mentions(formats: dict[str, Format], samples: TemplateSamples, source: str) -> Detection:
    """The format of a template that prints no calls."""
    mentioned = _most_mentioned(formats, source)
    name = mentioned or FALLBACK
    format = with_template_markers(formats[name], samples.render, source)
    format = _with_end_of_turn(format, samples, source)
    if mentioned:
        return Detection(name, format, "mentioned")
    return Detection(name, format, "fallback")


def _most_mentioned(formats: dict[str, Format], text: str) -> str:
    """The format of which the text spells out the most, or "" if it mentions none."""
    ranks = {}
    for name, format in formats.items():
        score = _mention_score(format, text)
        if score:
            ranks[name] = (score, not _has_other_reasoning(name, format))
    return max(ranks, key=lambda name: ranks[name], default="")


def _mention_score(format: Format, text: str) -> int:
    """The length of a call's openers if the text holds them all, and otherwise how many of the hints it holds."""
    openers = stripped(*format.section.open[:1], *format.call.open[:1])
    if format.arguments.tagged:
        openers += stripped(format.arguments.tagged.open)
    if openers and all(opener in text for opener in openers):
        return sum(map(len, openers))
    return sum(hint in text for hint in format.hints)


def mentions_reasoning(markers: MarkerPair | None, source: str) -> bool:
    """Whether the text holds any of these reasoning markers."""
    if markers is None:
        return False
    return any(marker in source for marker in stripped(*markers.open, *markers.close))


# Fitting a format to a template


def with_template_markers(format: Format, render: Renderer, source: str) -> Format:
    """The format, with the template's suffix and reasoning markers where it has any."""
    samples = TemplateSamples(render)
    if format.suffix:
        format = _with_suffix(format, _printed_call(samples) + source)
    format = _with_known_reasoning(format, source)
    return _with_learned_reasoning(format, learn_reasoning(samples, source))


def _with_suffix(format: Format, text: str) -> Format:
    """The format, with the suffix that its opener has in the text. That may be none at all."""
    if not (format.suffix and format.openers):
        return format
    before, _, after = format.openers[0].partition(format.suffix)
    any_suffix = rf"{re.escape(format.suffix[0])}[\w.-]+"
    found = re.search(rf"{re.escape(before)}(?P<suffix>{any_suffix}|){re.escape(after)}", text)
    if not found:
        return format
    description = format.model_dump_json().replace(format.suffix, found["suffix"])
    return Format.model_validate_json(description)


def _with_known_reasoning(format: Format, source: str) -> Format:
    """The format, with the reasoning markers that the template mentions: its own, or else any built-in format's."""
    if format.channels:
        return format
    for candidate in (format, *builtin_formats().values()):
        if mentions_reasoning(candidate.reasoning, source):
            return format.model_copy(update={"reasoning": candidate.reasoning})
    return format


def _with_learned_reasoning(format: Format, learned: MarkerPair | None) -> Format:
    """The format, with the markers around the reasoning that the template prints, unless they are its own."""
    if learned is None or format.channels:
        return format
    if mentions_reasoning(format.reasoning, "".join(learned.open + learned.close)):
        return format
    return format.model_copy(update={"reasoning": learned})


def _with_end_of_turn(format: Format, samples: TemplateSamples, source: str) -> Format:
    """The format, with the marker that ends the template's answers. A model keeps its own, whatever its format."""
    end = samples.answer_end.strip()
    if not re.fullmatch(MARKER, end):
        return format
    if not format.end and "eos_token" in source:
        return format  # A format's first end token stands in for an EOS that is not known, and would be printed twice.
    if end in format.end or end in format.markers():
        return format
    return format.model_copy(update={"end": (*format.end, end)})
