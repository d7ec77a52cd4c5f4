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
from typing import Any, NamedTuple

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

Fields = dict[str, Any]  # a part of a format's description, before it is validated

# The calls from which a format is guessed.
_FIRST_NAME = "zq_first"
_SECOND_NAME = "zq_second"
_FIRST_KEY = "zq_key_a"
_SECOND_KEY = "zq_key_b"
_FIRST_VALUE = "zq_value_a"
_SECOND_VALUE = "zq_value_b"
_A_NUMBER = 7193
_ARGUMENTS = {_FIRST_KEY: _FIRST_VALUE, _SECOND_KEY: _SECOND_VALUE}
_FIRST: SampleCall = (_FIRST_NAME, _ARGUMENTS)
_SECOND: SampleCall = (_SECOND_NAME, _ARGUMENTS)
_WITH_NUMBER: SampleCall = (_FIRST_NAME, {_FIRST_KEY: _A_NUMBER, _SECOND_KEY: _SECOND_VALUE})

# The calls on which a guess is tried.
_FRESH: list[SampleCall] = [
    ("look-up.v2", {"code": "0042", "count": 12, "deep": True, "note": "a, b: c\nd é", "tags": ["x", "y"]}),
    ("no_arguments", {}),
    ("ping", {"host": "example"}),
]

_ARGUMENTS_HERE = "\0"  # stands for a call's arguments, or for its whole envelope
_ANY_NAME = re.compile(f"{_FIRST_NAME}|{_SECOND_NAME}")
_ANY_KEY = re.compile(f"{_FIRST_KEY}|{_SECOND_KEY}")
_ANY_ID = re.compile(f"{sample_id(0)}|{sample_id(1)}")
_ANY_COUNT = re.compile(r"\b[012]\b")
_ANY_PLACEHOLDER = re.compile("(" + "|".join(map(re.escape, PLACEHOLDERS)) + ")")
_TWO_TAGS = re.compile(r"(\S+?(?=\s*<)|.*)(.*)", re.DOTALL)  # parts `</arg_key>` from `<arg_value>`


@dataclass(frozen=True, slots=True)
class _ArgumentsGuess:
    """One guess at how arguments are written, with the fields that describe it."""

    text: str  # what they take up in a sample; it is empty for an envelope, whose text differs from call to call
    fields: Fields


class _Gaps(NamedTuple):
    """The text around the keys and values of a sample's two arguments."""

    before: str  # the first key
    after_key: str  # between the first key and its value
    between: str  # the first value and the second key
    after: str  # the second value


def learn_format(samples: TemplateSamples, source: str) -> Format | None:
    """The first guess that reads fresh samples back, if any does."""
    reasoning = learn_reasoning(samples, source)
    one_call = _after_reasoning(samples, samples.message([_FIRST]), reasoning)
    two_calls = _after_reasoning(samples, samples.message([_FIRST, _SECOND]), reasoning)
    with_number = _after_reasoning(samples, samples.message([_WITH_NUMBER]), reasoning)
    is_parallel = two_calls.count(_SECOND_VALUE) == 2
    sample = one_call
    if is_parallel:
        sample = two_calls
    shared: Fields = {"reasoning": reasoning, "answer": _answer_markers(samples, reasoning), "ids": "openai"}
    if samples.indexed_ids:
        shared["ids"] = "indexed"

    literal_guesses = list(_literal_guesses(one_call))
    guesses = [*_json_guesses(one_call), *literal_guesses, *_tag_guesses(one_call, with_number)]
    attempts = [(guess, _FRESH) for guess in guesses]
    # A literal that quotes every value can give back nothing but text, so it is tried on text alone.
    if samples.prints_alike(("f", {"k": _A_NUMBER}), ("f", {"k": str(_A_NUMBER)})):
        text_calls = [_with_text_values(call) for call in _FRESH]
        attempts += [(guess, text_calls) for guess in literal_guesses]

    for guess, calls in attempts:
        for layout in _layouts(guess, sample):
            try:
                format = Format.model_validate(shared | guess.fields | layout)
            except ValidationError:
                continue
            if _reads_back(samples, format, calls, is_parallel):
                return format
    return None


def _after_reasoning(samples: TemplateSamples, message: Message, reasoning: MarkerPair | None) -> str:
    """The printed turn, without the empty reasoning block that some templates put first."""
    text = samples.turn(message).text
    if not reasoning:
        return text
    for marker in (*reasoning.open, *reasoning.close):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _with_text_values(call: SampleCall) -> SampleCall:
    name, arguments = call
    return name, {key: str(value) for key, value in arguments.items()}


# The markers around the reasoning and the answer


def learn_reasoning(samples: TemplateSamples, source: str) -> MarkerPair | None:
    """The reasoning markers: from past reasoning if the template prints it, else from an opener that ends a prompt."""
    with_answer = samples.turn(Message(THOUGHT, ANSWER)).whole
    with_call = samples.turn(samples.message([_FIRST], reasoning=THOUGHT)).whole
    _, _, before_call = with_call.partition(THOUGHT)
    for printed in (with_answer, with_call):
        before, found, after = printed.partition(THOUGHT)
        if not found:
            continue
        opener = _reasoning_opener(before, samples)
        closer = _reasoning_closer(after, before_call)
        if opener and closer:
            return MarkerPair(open=(opener,), close=(closer,))
        return None

    for opener in re.findall(MARKER, samples.prompt)[-2:]:
        closer = re.sub(r"(?=\w)", "/", opener, count=1)  # <think> gives </think>
        if closer in source and closer not in samples.answer_end:
            return MarkerPair(open=(opener,), close=(closer,))
    return None


def _reasoning_opener(before: str, samples: TemplateSamples) -> str:
    """What stands between the assistant's header and its reasoning. Failing that, it is the header's last marker."""
    header = min(common_start(before, samples.answer_lead), common_start(before, samples.prompt), key=len)
    opener = before.removeprefix(header).strip()
    if opener:
        return opener
    markers = list(re.finditer(MARKER, before))
    if not markers:
        return ""
    return before[markers[-1].start() :].strip()


def _reasoning_closer(after: str, before_call: str) -> str:
    """What follows the reasoning both before an answer and before a call. The rest would be the answer's opener."""
    gap, has_answer, _ = after.partition(ANSWER)
    if not has_answer:
        first_marker = re.search(MARKER, after)
        if not first_marker:
            return ""
        gap = first_marker[0]
    return common_start(gap, before_call).strip() or gap.strip()


def _answer_markers(samples: TemplateSamples, reasoning: MarkerPair | None) -> Fields:
    markers: Fields = {}
    before, _, _ = _after_reasoning(samples, Message(content=ANSWER), reasoning).partition(ANSWER)
    if before.strip():
        markers["open"] = before.lstrip()
    # What ends a turn with a call too belongs to the turn, and not to the answer.
    with_call = samples.render(samples.message([_FIRST]))
    if not with_call.endswith(samples.answer_end):
        closer = samples.without_next_header(samples.answer_end)
        if closer == samples.answer_end:
            closer = _without_last_marker(closer)
        markers["close"] = stripped(closer)
    return markers


def _without_last_marker(text: str) -> str:
    """The text without its end token, which an engine stops at and does not show. With no marker, nothing is left."""
    markers = list(re.finditer(MARKER, text))
    if not markers:
        return ""
    return text[: markers[-1].start()]


# Step 1: how arguments are written


def _json_guesses(text: str) -> Iterator[_ArgumentsGuess]:
    """A guess for each JSON object in the sample that is the arguments, or an envelope around them."""
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        keys_by_value = {json.dumps(member): key for key, member in value.items()}
        name_key = keys_by_value.get(json.dumps(_FIRST_NAME))
        arguments_key = keys_by_value.get(json.dumps(_ARGUMENTS))
        if value == _ARGUMENTS:
            yield _ArgumentsGuess(text[brace.start() : end], {})
        elif arguments_key == _FIRST_NAME:
            yield _ArgumentsGuess("", {"envelope": {"keyed": True}})
        elif name_key and arguments_key:
            yield _ArgumentsGuess("", {"envelope": {"name": name_key, "arguments": arguments_key}})


def _literal_guesses(text: str) -> Iterator[_ArgumentsGuess]:
    """A guess for a literal with bare keys, such as `(a="x", b="y")`, if the sample may be one."""
    gaps = _gaps(text, _FIRST_VALUE)
    if not gaps or not gaps.before:
        return
    quote, has_comma, _ = gaps.between.partition(",")
    if not has_comma:
        return
    notation: Fields = {
        "open": gaps.before[-1],
        "close": gaps.after.removeprefix(quote)[:1],
        "assign": gaps.after_key.removesuffix(quote).strip(),
        "bare_keys": True,
    }
    if quote in ("'", '"'):
        notation |= {"quotes": ('"', "'"), "escapes": "python"}
    else:
        notation |= {"quotes": quote, "escapes": "none"}
    # The literal runs from its opening bracket, through the last quote, to its closing bracket.
    start = len(gaps.before) - 1
    end = len(text) - len(gaps.after) + len(quote) + 1
    yield _ArgumentsGuess(text[start:end], {"arguments": {"literal": notation}})


def _tag_guesses(text: str, with_number: str) -> Iterator[_ArgumentsGuess]:
    """A guess for each way to read the sample as tags. The sample `with_number` shows any type labels."""
    gaps = _gaps(text, _FIRST_VALUE)
    number_gaps = _gaps(with_number, str(_A_NUMBER))
    if not gaps or not number_gaps:
        return
    _, _, tail = text.partition(_SECOND_VALUE)
    for closer, opener in _splits(gaps.between):
        if not (gaps.before.endswith(opener) and gaps.after.startswith(closer.rstrip())):
            continue
        padding = ""
        if gaps.after_key.endswith("\n") and closer.startswith("\n"):
            padding = "\n"
        tags: Fields = {"open": opener, "close": closer.removeprefix(padding), "padding": padding}
        if number_gaps.after_key == gaps.after_key:
            tags["key_end"], tags["value_open"] = _TWO_TAGS.findall(gaps.after_key.removesuffix(padding))[0]
        else:
            tags |= _labelled(gaps.after_key, number_gaps.after_key, padding)
        last_closer = common_start(tail, closer.replace(KEY, _SECOND_KEY))
        start = len(gaps.before) - len(opener)
        end = len(text) - len(tail) + len(last_closer)
        yield _ArgumentsGuess(text[start:end], {"arguments": {"tagged": tags}})


def _labelled(before_text: str, before_number: str, padding: str) -> Fields:
    """The fields for a type label, which is all that differs between a text's opening and a number's."""
    key_end = common_start(before_text, before_number)
    label_end = common_end(before_text, before_number)
    string = before_text[len(key_end) : len(before_text) - len(label_end)]
    other = before_number[len(key_end) : len(before_number) - len(label_end)]
    if other in ("number", "integer"):
        other = ""  # each type goes by its own name
    return {"key_end": key_end, "type": {"string": string, "other": other, "end": label_end.removesuffix(padding)}}


def _gaps(text: str, first_value: str) -> _Gaps | None:
    """The gaps of a sample of one call. Where a closer repeats a key, the gap has $key in its place."""
    between = rf".*?(?:{_FIRST_KEY}.*?)?"
    pattern = rf"(.*?){_FIRST_KEY}(.*?){first_value}({between}){_SECOND_KEY}.*?{_SECOND_VALUE}(.*)"
    match = re.fullmatch(pattern, text, re.DOTALL)
    if not match:
        return None
    return _Gaps(*(_ANY_KEY.sub(KEY, gap) for gap in match.groups()))


def _splits(text: str) -> list[tuple[str, str]]:
    """Each way to part a closer from the opener after it, the likeliest first."""
    parts = tokens(text)
    splits = [("".join(parts[:at]), "".join(parts[at:])) for at in range(len(parts) + 1)]
    return sorted(splits, key=_likelihood, reverse=True)


def _likelihood(split: tuple[str, str]) -> tuple[bool, bool, bool]:
    closer, opener = split
    opens_with_bracket = opener.startswith(("<", "["))
    ends_in_space = closer[-1:].isspace()
    return opens_with_bracket, ends_in_space, bool(closer)


# Step 2: what stands around the arguments


def _layouts(guess: _ArgumentsGuess, text: str) -> Iterator[Fields]:
    """Each way to share the text around the arguments between a call and its section."""
    call_count = max(text.count(_SECOND_VALUE), 1)
    pieces = [*_with_placeholders(guess, text).split(_ARGUMENTS_HERE), ""]
    before, *between, after = pieces[: call_count + 1]
    if not between:
        yield _layout(opening=before, closer=_without_last_marker(after) or after)
        return
    for closer, rest in _splits(between[0]):
        if not after.startswith(closer.rstrip()):
            continue
        opening = common_end(before, rest)
        separator = rest.removesuffix(opening)
        if separator.strip() in ("", ",", ";"):
            section_open = before.removesuffix(opening)
            section_close = after.removeprefix(closer.rstrip())
            yield _layout(opening, closer, separator, section_open, section_close)
        elif opening == before and not closer.strip():
            # Only the later calls have an opener.
            yield _layout(separator + opening, closer) | {"unmarked": True}


def _with_placeholders(guess: _ArgumentsGuess, text: str) -> str:
    """The sample, with a placeholder for everything that differs from call to call."""
    if guess.text:
        text = text.replace(guess.text, _ARGUMENTS_HERE)
    else:
        text = _without_envelopes(text)
    text = _ANY_NAME.sub(NAME, text)
    text = _ANY_ID.sub(ID, text)
    if "0" in _ANY_COUNT.findall(text):
        return _ANY_COUNT.sub(INDEX, text)
    return _ANY_COUNT.sub(NUMBER, text)


def _without_envelopes(text: str) -> str:
    # The last brace comes first, so that a replacement moves none of those that are still to do.
    starts = [brace.start() for brace in re.finditer(r"\{", text)]
    for start in reversed(starts):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        if _ANY_NAME.search(text[start:end]):
            text = text[:start] + _ARGUMENTS_HERE + text[end:]
    return text


def _layout(opening: str, closer: str, separator: str = "", section_open: str = "", section_close: str = "") -> Fields:
    """The fields for one layout. `opening` is a call's opener together with its head."""
    section: Fields = {}
    if section_open.rstrip().endswith("[") and section_close.lstrip().startswith("]"):
        section["listed"] = True
        section_open = section_open.rstrip().removesuffix("[")
        section_close = section_close.lstrip().removeprefix("]")
        separator = ""

    opener, *head = _ANY_PLACEHOLDER.split(opening)
    space_after_closer = closer.removeprefix(closer.rstrip())
    call: Fields = {
        "head": [part for part in head if part],
        "close": stripped(closer),
        "separator": separator + space_after_closer,
    }
    if opener.strip():
        call["open"] = opener

    layout: Fields = {"section": section, "call": call}
    endings = stripped(section_close, _without_last_marker(section_close))
    if section_open.strip():
        section["open"] = section_open
        section["close"] = endings
    else:
        layout["end"] = endings
        layout["unmarked"] = not opener.strip()
    return layout


# Step 3: trying a guess


def _reads_back(samples: TemplateSamples, format: Format, calls: list[SampleCall], is_parallel: bool) -> bool:
    """Whether the format reads each call alone, then calls after reasoning, then an answer after reasoning."""
    messages = [samples.message([call]) for call in calls]
    if not is_parallel:
        calls = calls[:1]
    messages.append(samples.message(calls, reasoning="Fresh thought."))
    messages.append(Message("Why.", "Fresh answer."))
    return all(_reads_exactly(samples, format, message) for message in messages)


def _reads_exactly(samples: TemplateSamples, format: Format, message: Message) -> bool:
    read = samples.read_back(format, message)
    reasoning = message.reasoning
    if reasoning not in samples.turn(message).text:
        reasoning = ""  # the template drops it
    if read.reasoning.strip() != reasoning or read.content.strip() != message.content:
        return False
    return same_calls(read, message)
