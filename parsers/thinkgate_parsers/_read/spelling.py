"""The ways in which a model misspells a marker. They are literals too, so they are held back as exactly as markers."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .._format.description import Format

_JOINERS = "_▁- "
_BAR = re.compile("[|\uff5c]")
_OTHER_BARS = ("|", "||", " | ", "\uff5c", "\uff5c\uff5c", "\u2016", "\u2502")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_LAST_WORD = re.compile(r"(.*?)((?:[_▁][a-z]+)?)(?<=[a-z])(\W+)", re.DOTALL)


@dataclass(frozen=True, slots=True, eq=False)
class Spelling:
    """The markers that a format has, and the misspellings of them that it lists."""

    markers: frozenset[str]
    listed: tuple[tuple[str, str], ...]


@lru_cache(maxsize=256)
def spelling_of(format: Format) -> Spelling:
    return Spelling(frozenset((*format.markers(), *format.end)), format.misspellings)


def is_tag(marker: str) -> bool:
    """Whether the marker is markup, unlike `Action:` or `>>>`, which prose holds too."""
    return 5 <= len(marker) <= 80 and ("<" in marker or marker[0] in "[◁")


@lru_cache(maxsize=4096)
def near_misses(markers: tuple[str, ...], spelling: Spelling, in_text: bool) -> tuple[str, ...]:
    """The markers' misspellings, without any that could be the start of another marker.

    Those that are searched for `in_text` keep their first character, so that no ordinary word is held back.
    """
    others = spelling.markers - set(markers)
    found = {miss for marker in markers if is_tag(marker) for miss in _variants(marker)}
    found.update(clipped(markers))
    found |= {miss for marker, miss in spelling.listed if marker in markers}
    found = {miss for miss in found if not in_text or any(miss[0] == marker[0] for marker in markers)}
    return tuple(sorted(miss for miss in found - set(markers) if not any(own.startswith(miss) for own in others)))


@lru_cache(maxsize=256)
def clipped(markers: tuple[str, ...]) -> tuple[str, ...]:
    """The markers that are a word between two control tokens, each without the second, as in `<|close|>think`."""
    found = []
    for marker in markers:
        tokens = list(_CONTROL_TOKEN.finditer(marker))
        if len(tokens) == 2 and marker.endswith(tokens[1][0]) and marker[tokens[0].end() : tokens[1].start()].isalpha():
            found.append(marker.removesuffix(tokens[1][0]))
    return tuple(found)


def nearly_starts_with(text: str, marker: str) -> bool:
    """Whether the text starts with the marker, but for at most one character that is missing, wrong or surplus."""
    same = next((at for at, character in enumerate(marker) if text[at : at + 1] != character), len(marker))
    rest = marker[same + 1 :]
    return text.startswith(rest, same) or text.startswith(rest, same + 1) or text.startswith(marker[same:], same + 1)


def holds_damaged(text: str, marker: str) -> bool:
    """Whether a value that seems to lack the marker before it really begins with a damaged one."""
    return nearly_starts_with(text, marker) or nearly_starts_with(text, marker[1:])


def _variants(marker: str) -> set[str]:
    """The marker with a character or its last word left out, or with other bars, joiners or case, or as a plural."""
    variants = {marker[:at] + marker[at + 1 :] for at in range(len(marker))}
    for plain in (marker, marker.replace("\uff5c", "|")):
        variants |= {plain, *(plain.replace(old, new) for old in "_▁" for new in (*_JOINERS, ""))}
    variants |= {_BAR.sub(bar, marker) for bar in _OTHER_BARS}
    variants |= {marker.lower(), marker.upper()}
    if parts := _LAST_WORD.fullmatch(marker):
        variants |= {f"{parts[1]}{parts[2]}s{parts[3]}", parts[1] + parts[3]}
    # Without its last bracket, a tag would match the start of any longer word.
    return {variant for variant in variants if not variant[-1].isalnum() and not variant[-1].isspace()}
