"""The ways in which a model misspells a marker. They are literals too, so they are held back as exactly as markers."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .._format.description import Format

_JOINERS = "_▁- "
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
    found |= {miss for marker, miss in spelling.listed if marker in markers}
    found = {miss for miss in found if not in_text or any(miss[0] == marker[0] for marker in markers)}
    return tuple(sorted(miss for miss in found - set(markers) if not any(own.startswith(miss) for own in others)))


def _variants(marker: str) -> set[str]:
    """The marker with a character or its last word left out, or with other bars, joiners or case, or as a plural."""
    variants = {marker[:at] + marker[at + 1 :] for at in range(len(marker))}
    for plain in (marker, marker.replace("\uff5c", "|")):
        variants |= {plain, *(plain.replace(old, new) for old in "_▁" for new in (*_JOINERS, ""))}
    variants |= {marker.lower(), marker.upper()}
    if parts := _LAST_WORD.fullmatch(marker):
        variants |= {f"{parts[1]}{parts[2]}s{parts[3]}", parts[1] + parts[3]}
    # Without its last bracket, a tag would match the start of any longer word.
    return {variant for variant in variants if not variant[-1].isalnum() and not variant[-1].isspace()}
