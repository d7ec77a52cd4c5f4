"""Derives a format from a template, by reading markers off the differences between sample turns.

The derivation only proposes. A proposal is accepted when it reads back fresh samples exactly.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from .._format.description import ID, INDEX, KEY, NAME, NUMBER, PLACEHOLDERS, Format, Pair, solid
from .._message import Message
from .samples import (
    ANSWER,
    MARKER,
    THOUGHT,
    SampleCall,
    Sampler,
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
_CORE = "\0"  # stands for a call's arguments, or for its whole envelope


def learn_reasoning(sampler: Sampler, source: str) -> Pair | None:
    """From past reasoning where the template prints it, else from an opener that ends its prompts."""
    for message in (Message(THOUGHT, ANSWER), sampler.message([_FIRST], reasoning=THOUGHT)):
        before, found, after = "".join(sampler.turn(message)).partition(THOUGHT)
        if found:
            opener = _opener(before, sampler)
            before_call = "".join(sampler.turn(sampler.message([_FIRST], reasoning=THOUGHT))).partition(THOUGHT)[2]
            gap = after.partition(ANSWER)[0] if ANSWER in after else "".join(re.findall(MARKER, after)[:1])
            closer = common_start(gap, before_call).strip() or gap.strip()
            return Pair(open=(opener,), close=(closer,)) if opener and closer else None
    for opener in re.findall(MARKER, sampler.prompt)[-2:]:
        closer = re.sub(r"(?=\w)", "/", opener, count=1)
        if closer in source and closer not in sampler.answer_end:
            return Pair(open=(opener,), close=(closer,))
    return None


def _opener(lead: str, sampler: Sampler) -> str:
    """What stands between the assistant's header and its reasoning."""
    header = min(common_start(lead, sampler.answer_lead), common_start(lead, sampler.prompt), key=len)
    markers = list(re.finditer(MARKER, lead))
    return lead[len(header) :].strip() or (lead[markers[-1].start() :].strip() if markers else "")


def learn_format(sampler: Sampler, source: str) -> Format | None:
    reasoning = learn_reasoning(sampler, source)
    one, two = (_body(sampler, sampler.message(calls), reasoning) for calls in ([_FIRST], [_FIRST, _SECOND]))
    typed = _body(sampler, sampler.message([(_FIRST[0], _ARGUMENTS | {_KEYS[0]: _A_NUMBER})]), reasoning)
    parallel = two.count(_VALUES[1]) == 2
    ids = "indexed" if sampler.indexed_ids else "openai"
    shared: Fields = {"reasoning": reasoning, "answer": _answer(sampler, reasoning), "ids": ids}
    for core in (*_json_cores(one), *_literal_cores(one), *_tag_cores(one, typed)):
        for frame in _frames(core, two if parallel else one):
            try:
                format = Format.model_validate(shared | frame)
            except ValidationError:
                continue
            if _reads_back(sampler, format, parallel):
                return format
    return None


def _reads_back(sampler: Sampler, format: Format, parallel: bool) -> bool:
    samples = [sampler.message([call]) for call in _FRESH]
    samples += [sampler.message(_FRESH if parallel else _FRESH[:1], "Fresh thought."), Message("Why.", "Fresh answer.")]
    for sample in samples:
        read, printed = sampler.read_back(format, sample), sampler.turn(sample)[1]
        reasoning = sample.reasoning if sample.reasoning in printed else ""
        if not same_calls(read, sample) or (read.reasoning.strip(), read.content.strip()) != (
            reasoning,
            sample.content,
        ):
            return False
    return True


def _body(sampler: Sampler, message: Message, reasoning: Pair | None) -> str:
    """The turn, without the empty reasoning block that some templates put first."""
    text = sampler.turn(message)[1]
    for marker in (*reasoning.open, *reasoning.close) if reasoning else ():
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _answer(sampler: Sampler, reasoning: Pair | None) -> Fields:
    opener = _body(sampler, Message(content=ANSWER), reasoning).partition(ANSWER)[0].lstrip()
    after_call = sampler.render(sampler.message([_FIRST]))
    ending = "" if after_call.endswith(sampler.answer_end) else sampler.answer_end
    closer = sampler.without_next_header(ending)
    closer = _without_last_marker(ending) if closer == ending else closer
    return {"open": (opener,) if opener else (), "close": solid(closer)}


def _without_last_marker(text: str) -> str:
    """An engine stops at the end token, and does not show it."""
    markers = list(re.finditer(MARKER, text))
    return text[: markers[-1].start()] if markers else ""


@dataclass(frozen=True, slots=True)
class _Core:
    """One guess at how arguments are written: the text they take up in a sample, and the fields that describe it."""

    text: str
    fields: Fields


def _json_cores(text: str) -> Iterator[_Core]:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        keys = {json.dumps(member): key for key, member in value.items()}
        name_key, arguments_key = keys.get(json.dumps(_FIRST[0])), keys.get(json.dumps(_ARGUMENTS))
        if value == _ARGUMENTS:
            yield _Core(text[brace.start() : end], {})
        elif arguments_key == _FIRST[0]:
            yield _Core("", {"envelope": {"keyed": True}})
        elif name_key and arguments_key:
            yield _Core("", {"envelope": {"name": name_key, "arguments": arguments_key}})


def _gaps(text: str, first_value: str = _VALUES[0]) -> list[str]:
    """The text before the first key, after it, between the two arguments, after the second key, and at the end."""
    keys = "|".join(_KEYS)
    pattern = rf"(.*?){_KEYS[0]}(.*?){first_value}(.*?(?:{_KEYS[0]}.*?)?){_KEYS[1]}(.*?){_VALUES[1]}(.*)"
    match = re.fullmatch(pattern, text, re.DOTALL)
    return [re.sub(keys, KEY, gap) for gap in match.groups()] if match else []


def _literal_cores(text: str) -> Iterator[_Core]:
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
    yield _Core(text[len(gaps[0]) - 1 : end], {"arguments": {"literal": notation}})


def _tag_cores(text: str, typed: str) -> Iterator[_Core]:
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
        yield _Core(text[len(before) - len(opener) : end], {"arguments": {"tagged": tags}})


def _splits(text: str) -> list[tuple[str, str]]:
    """Each way to part a closer from the opener after it, the likeliest first."""
    parts = tokens(text)
    splits = [("".join(parts[:at]), "".join(parts[at:])) for at in range(len(parts) + 1)]
    return sorted(splits, key=lambda split: (split[1][:1] not in ("<", "["), not split[0][-1:].isspace(), not split[0]))


def _skeleton(core: _Core, text: str) -> str:
    """The sample with a placeholder for everything that differs from call to call."""
    if core.text:
        text = text.replace(core.text, _CORE)
    for brace in [] if core.text else reversed([*re.finditer(r"\{", text)]):
        try:
            end = json.JSONDecoder().raw_decode(text, brace.start())[1]
        except ValueError:
            continue
        if re.search(f"{_FIRST[0]}|{_SECOND[0]}", text[brace.start() : end]):
            text = text[: brace.start()] + _CORE + text[end:]
    text = re.sub(f"{sample_id(0)}|{sample_id(1)}", ID, re.sub(f"{_FIRST[0]}|{_SECOND[0]}", NAME, text))
    counts = re.findall(r"\b[012]\b", text)
    return re.sub(r"\b[012]\b", INDEX if "0" in counts else NUMBER, text)


def _frames(core: _Core, text: str) -> Iterator[Fields]:
    """Each way to share the text around the arguments between a call and its section."""
    before, *between, after = [*_skeleton(core, text).split(_CORE), ""][: max(2, text.count(_VALUES[1]) + 1)]
    if not between:
        yield _frame(core, "", before, _without_last_marker(after) or after, "", "")
        return
    for close, rest in _splits(between[0]):
        opening = common_end(before, rest)
        separator = rest.removesuffix(opening)
        if after.startswith(close.rstrip()) and separator.strip() in ("", ",", ";"):
            section_close = after.removeprefix(close.rstrip())
            yield _frame(core, before.removesuffix(opening), opening, close, separator, section_close)
        elif opening == before and after.startswith(close.rstrip()) and not close.strip():
            yield _frame(core, "", separator + opening, close, "", "") | {"unmarked": True}


def _frame(core: _Core, section_open: str, opening: str, close: str, separator: str, section_close: str) -> Fields:
    section: Fields = {}
    if section_open.rstrip().endswith("[") and section_close.lstrip().startswith("]"):
        section_open, section_close = section_open.rstrip()[:-1], section_close.lstrip()[1:]
        section["listed"], separator = True, ""
    opener, *head = re.split(f"({'|'.join(map(re.escape, PLACEHOLDERS))})", opening)
    spellings = solid(section_close, _without_last_marker(section_close))
    if section_open.strip():
        section |= {"open": section_open, "close": spellings}
    call = {
        "open": (opener,) if opener.strip() else (),
        "head": [part for part in head if part],
        "close": solid(close),
        "separator": separator + close[len(close.rstrip()) :],
    }
    unmarked = not (opener.strip() or section_open.strip())
    end = () if section_open.strip() else spellings
    return core.fields | {"section": section, "call": call, "unmarked": unmarked, "end": end}
