"""The ways in which a model misspells a marker. They are literals too, so they are held back as exactly as markers."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .._format.description import Format

_STEM = 2  # characters that a misspelling keeps, so that the cursor stops at hardly any more text than before
_JOINERS = "_▁- "
_LAST_WORD = re.compile(r"(.*[a-z])(\W+)", re.DOTALL)


@dataclass(frozen=True, slots=True)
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
def near_misses(markers: tuple[str, ...], spelling: Spelling) -> tuple[str, ...]:
    """The markers' misspellings, without any that could be the start of another marker."""
    others = spelling.markers - set(markers)
    found = {miss for marker in markers if is_tag(marker) for miss in _variants(marker)}
    found |= {miss for marker, miss in spelling.listed if marker in markers}
    return tuple(sorted(miss for miss in found - set(markers) if not any(own.startswith(miss) for own in others)))


def _variants(marker: str) -> set[str]:
    """The marker with a character left out, or with other bars, joiners or case, or as a plural."""
    variants = {marker[:at] + marker[at + 1 :] for at in range(_STEM, len(marker))}
    for plain in (marker, marker.replace("\uff5c", "|")):
        variants |= {plain, *(plain.replace(old, new) for old in "_▁" for new in (*_JOINERS, ""))}
    variants |= {marker.lower(), marker.upper()}
    if parts := _LAST_WORD.fullmatch(marker):
        variants.add(f"{parts[1]}s{parts[2]}")
    # Without its last bracket, a tag would match the start of any longer word.
    return {variant for variant in variants if not variant[-1].isalnum() and not variant[-1].isspace()}
