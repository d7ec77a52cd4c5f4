"""Learns a format from a template that no built-in format fits.

Theory of operation
-------------------
A template prints past calls as its model writes new ones. So it is given calls whose names, keys and values are
made-up words, and whatever it prints between those words is markup. There are three steps.

1. Guess how arguments are written: as JSON, as another literal, or as tags. Each guess names the part of the sample
   that the arguments take up.
2. Put placeholders in for the arguments and the names. In a sample of two calls, what repeats belongs to a call, and
   what stands only at the two ends belongs to the section. Each way to divide the text is a layout.
3. Try each guess with each layout on fresh samples, through the real parser. The first that reads them all back
   exactly is the format. So the first two steps may guess freely: a wrong guess costs only time.

Example
-------
    The template prints  <calls><use zq_first>{"zq_key_a": ...}</use><use zq_second>{"zq_key_a": ...}</use></calls>
    Step 1 finds         arguments in JSON
    Step 2 leaves        <calls><use $name>ARGUMENTS</use><use $name>ARGUMENTS</use></calls>
    and divides the middle, `</use><use $name>`, into a closer and an opener:

        section: {open: "<calls>", close: "</calls>"}
        call: {open: "<use ", head: [$name, ">"], close: "</use>"}
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from .._events import Message
from .._format.description import ID, INDEX, KEY, NAME, NUMBER, PLACEHOLDERS, Format, MarkerPair, stripped
from .samples import (
    ANSWER,
    MARKER,
    THOUGHT,
    SampleCall,
    TemplateSamples,
    common_end,
    common_start,
    same_calls,
    sample_id,
    tokens,
)

Fields = dict[str, Any]

_KEYS, _VALUES, _A_NUMBER = ("zq_key_a", "zq_key_b"), ("zq_value_a", "zq_value_b"), 7193
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_FIRST: SampleCall = ("zq_first", _ARGUMENTS)
_SECOND: SampleCall = ("zq_second", _ARGUMENTS)
_FRESH: list[SampleCall] = [
    ("look-up.v2", {"code": "0042", "count": 12, "deep": True, "note": "a, b: c\nd é", "tags": ["x", "y"]}),
    ("no_arguments", {}),
    ("ping", {"host": "example"}),
]
_FRESH_TEXT: list[SampleCall] = [(name, {key: str(value) for key, value in pairs.items()}) for name, pairs in _FRESH]
_ARGUMENTS_HERE = "\0"  # stands for a call's arguments, or for its whole envelope


def learn_reasoning(samples: TemplateSamples, source: str) -> MarkerPair | None:
    """The reasoning markers: from past reasoning if the template prints it, else from an opener that ends a prompt."""
    for message in (Message(THOUGHT, ANSWER), samples.message([_FIRST], reasoning=THOUGHT)):
        before, found, after = "".join(samples.turn(message)).partition(THOUGHT)
        if found:
            opener = _opener(before, samples)
            before_call = "".join(samples.turn(samples.message([_FIRST], reasoning=THOUGHT))).partition(THOUGHT)[2]
            gap = after.partition(ANSWER)[0] if ANSWER in after else "".join(re.findall(MARKER, after)[:1])
            closer = common_start(gap, before_call).strip() or gap.strip()
            return MarkerPair(open=(opener,), close=(closer,)) if opener and closer else None
    for opener in re.findall(MARKER, samples.prompt)[-2:]:
        closer = re.sub(r"(?=\w)", "/", opener, count=1)
        if closer in source and closer not in samples.answer_end:
            return MarkerPair(open=(opener,), close=(closer,))
    return None


def _opener(lead: str, samples: TemplateSamples) -> str:
    """What stands between the assistant's header and its reasoning."""
    header = min(common_start(lead, samples.answer_lead), common_start(lead, samples.prompt), key=len)
    markers = list(re.finditer(MARKER, lead))
    return lead[len(header) :].strip() or (lead[markers[-1].start() :].strip() if markers else "")


def learn_format(samples: TemplateSamples, source: str) -> Format | None:
    """The first proposal that reads fresh samples back, if any does."""
    reasoning = learn_reasoning(samples, source)
    one, two = (_body(samples, samples.message(calls), reasoning) for calls in ([_FIRST], [_FIRST, _SECOND]))
    typed = _body(samples, samples.message([(_FIRST[0], _ARGUMENTS | {_KEYS[0]: _A_NUMBER})]), reasoning)
    parallel = two.count(_VALUES[1]) == 2
    ids = "indexed" if samples.indexed_ids else "openai"
    shared: Fields = {"reasoning": reasoning, "answer": _answer(samples, reasoning), "ids": ids}
    attempts = [(_FRESH, [*_json_guesses(one), *_literal_guesses(one), *_tag_guesses(one, typed)])]
    # A literal that quotes every value can give back nothing but text, so it is tried on text alone.
    if samples.prints_alike(("f", {"k": _A_NUMBER}), ("f", {"k": str(_A_NUMBER)})):
        attempts.append((_FRESH_TEXT, [*_literal_guesses(one)]))
    for calls, guesses in attempts:
        for guess in guesses:
            for layout in _layouts(guess, two if parallel else one):
                try:
                    format = Format.model_validate(shared | layout)
                except ValidationError:
                    continue
                if _reads_back(samples, format, calls, parallel):
                    return format
    return None


def _reads_back(samples: TemplateSamples, format: Format, calls: list[SampleCall], parallel: bool) -> bool:
    fresh = [samples.message([call]) for call in calls]
    fresh += [samples.message(calls if parallel else calls[:1], "Fresh thought."), Message("Why.", "Fresh answer.")]
    for sample in fresh:
        read, printed = samples.read_back(format, sample), samples.turn(sample)[1]
        reasoning = sample.reasoning if sample.reasoning in printed else ""
        if not same_calls(read, sample) or (read.reasoning.strip(), read.content.strip()) != (
            reasoning,
            sample.content,
        ):
            return False
    return True


def _body(samples: TemplateSamples, message: Message, reasoning: MarkerPair | None) -> str:
    """The turn, without the empty reasoning block that some templates put first."""
    text = samples.turn(message)[1]
    for marker in (*reasoning.open, *reasoning.close) if reasoning else ():
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _answer(samples: TemplateSamples, reasoning: MarkerPair | None) -> Fields:
    opener = _body(samples, Message(content=ANSWER), reasoning).partition(ANSWER)[0].lstrip()
    after_call = samples.render(samples.message([_FIRST]))
    ending = "" if after_call.endswith(samples.answer_end) else samples.answer_end
    closer = samples.without_next_header(ending)
    closer = _without_last_marker(ending) if closer == ending else closer
    return {"open": (opener,) if opener else (), "close": stripped(closer)}


def _without_last_marker(text: str) -> str:
    """The text without its end token, which an engine stops at and does not show."""
    markers = list(re.finditer(MARKER, text))
    return text[: markers[-1].start()] if markers else ""


@dataclass(frozen=True, slots=True)
class _ArgumentsGuess:
    """One guess at how arguments are written: the text they take up in a sample, and the fields that describe it."""

    text: str
    fields: Fields


def _json_guesses(text: str) -> Iterator[_ArgumentsGuess]:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        keys = {json.dumps(member): key for key, member in value.items()}
        name_key, arguments_key = keys.get(json.dumps(_FIRST[0])), keys.get(json.dumps(_ARGUMENTS))
        if value == _ARGUMENTS:
            yield _ArgumentsGuess(text[brace.start() : end], {})
        elif arguments_key == _FIRST[0]:
            yield _ArgumentsGuess("", {"envelope": {"keyed": True}})
        elif name_key and arguments_key:
            yield _ArgumentsGuess("", {"envelope": {"name": name_key, "arguments": arguments_key}})


def _gaps(text: str, first_value: str = _VALUES[0]) -> list[str]:
    """The text before the first key, after it, between the two arguments, after the second key, and at the end."""
    keys = "|".join(_KEYS)
    pattern = rf"(.*?){_KEYS[0]}(.*?){first_value}(.*?(?:{_KEYS[0]}.*?)?){_KEYS[1]}(.*?){_VALUES[1]}(.*)"
    match = re.fullmatch(pattern, text, re.DOTALL)
    return [re.sub(keys, KEY, gap) for gap in match.groups()] if match else []


def _literal_guesses(text: str) -> Iterator[_ArgumentsGuess]:
    gaps = _gaps(text)
    if not gaps or "," not in gaps[2] or not gaps[0]:
        return
    quote = gaps[2].partition(",")[0]
    opener, assign, closer = gaps[0][-1], gaps[1].removesuffix(quote), gaps[4].removeprefix(quote)[:1]
    is_python = quote in ("'", '"')
    notation = {
        "open": opener,
        "close": closer,
        "assign": assign.strip(),
        "quotes": ('"', "'") if is_python else quote,
        "escapes": "python" if is_python else "none",
        "bare_keys": True,
    }
    end = len(text) - len(gaps[4]) + len(quote) + 1
    yield _ArgumentsGuess(text[len(gaps[0]) - 1 : end], {"arguments": {"literal": notation}})


def _tag_guesses(text: str, typed: str) -> Iterator[_ArgumentsGuess]:
    gaps, typed_gaps = _gaps(text), _gaps(typed, str(_A_NUMBER))
    if not gaps or not typed_gaps:
        return
    before, middle, between, _, after = gaps
    for close, opener in _splits(between):
        if not (before.endswith(opener) and after.startswith(close.rstrip())):
            continue
        padding = "\n" if middle.endswith("\n") and close.startswith("\n") else ""
        tags: Fields = {"open": opener, "close": close.removeprefix(padding), "padding": padding}
        if typed_gaps[1] != middle:
            key_end, label_end = common_start(middle, typed_gaps[1]), common_end(middle, typed_gaps[1])
            string, other = (gap[len(key_end) : len(gap) - len(label_end)] for gap in (middle, typed_gaps[1]))
            label = {"string": string, "other": "" if other in ("number", "integer") else other}
            tags |= {"key_end": key_end, "type": label | {"end": label_end.removesuffix(padding)}}
        else:
            key_end, value_open = re.findall(r"(?s)(\S+?(?=\s*<)|.*)(.*)", middle.removesuffix(padding))[0]
            tags |= {"key_end": key_end, "value_open": value_open}
        tail = text.partition(_VALUES[1])[2]
        end = len(text) - len(tail) + len(common_start(tail, close.replace(KEY, _KEYS[1])))
        yield _ArgumentsGuess(text[len(before) - len(opener) : end], {"arguments": {"tagged": tags}})


def _splits(text: str) -> list[tuple[str, str]]:
    """Each way to part a closer from the opener after it, the likeliest first."""
    parts = tokens(text)
    splits = [("".join(parts[:at]), "".join(parts[at:])) for at in range(len(parts) + 1)]
    return sorted(splits, key=lambda split: (split[1][:1] not in ("<", "["), not split[0][-1:].isspace(), not split[0]))


def _skeleton(guess: _ArgumentsGuess, text: str) -> str:
    """The sample with a placeholder for everything that differs from call to call."""
    if guess.text:
        text = text.replace(guess.text, _ARGUMENTS_HERE)
    for brace in [] if guess.text else reversed([*re.finditer(r"\{", text)]):
        try:
            end = json.JSONDecoder().raw_decode(text, brace.start())[1]
        except ValueError:
            continue
        if re.search(f"{_FIRST[0]}|{_SECOND[0]}", text[brace.start() : end]):
            text = text[: brace.start()] + _ARGUMENTS_HERE + text[end:]
    text = re.sub(f"{sample_id(0)}|{sample_id(1)}", ID, re.sub(f"{_FIRST[0]}|{_SECOND[0]}", NAME, text))
    counts = re.findall(r"\b[012]\b", text)
    return re.sub(r"\b[012]\b", INDEX if "0" in counts else NUMBER, text)


def _layouts(guess: _ArgumentsGuess, text: str) -> Iterator[Fields]:
    """Each way to share the text around the arguments between a call and its section."""
    before, *between, after = [*_skeleton(guess, text).split(_ARGUMENTS_HERE), ""][: max(2, text.count(_VALUES[1]) + 1)]
    if not between:
        yield _layout(guess, "", before, _without_last_marker(after) or after, "", "")
        return
    for close, rest in _splits(between[0]):
        opening = common_end(before, rest)
        separator = rest.removesuffix(opening)
        if after.startswith(close.rstrip()) and separator.strip() in ("", ",", ";"):
            section_close = after.removeprefix(close.rstrip())
            yield _layout(guess, before.removesuffix(opening), opening, close, separator, section_close)
        elif opening == before and after.startswith(close.rstrip()) and not close.strip():
            yield _layout(guess, "", separator + opening, close, "", "") | {"unmarked": True}


def _layout(
    guess: _ArgumentsGuess, section_open: str, opening: str, close: str, separator: str, section_close: str
) -> Fields:
    section: Fields = {}
    if section_open.rstrip().endswith("[") and section_close.lstrip().startswith("]"):
        section_open, section_close = section_open.rstrip()[:-1], section_close.lstrip()[1:]
        section["listed"], separator = True, ""
    opener, *head = re.split(f"({'|'.join(map(re.escape, PLACEHOLDERS))})", opening)
    spellings = stripped(section_close, _without_last_marker(section_close))
    if section_open.strip():
        section |= {"open": section_open, "close": spellings}
    call = {
        "open": (opener,) if opener.strip() else (),
        "head": [part for part in head if part],
        "close": stripped(close),
        "separator": separator + close[len(close.rstrip()) :],
    }
    unmarked = not (opener.strip() or section_open.strip())
    end = () if section_open.strip() else spellings
    return guess.fields | {"section": section, "call": call, "unmarked": unmarked, "end": end}
