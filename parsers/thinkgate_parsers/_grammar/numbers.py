"""Grammars for the numbers between two bounds."""

import math

from .gbnf import choice, literal, optional, repeat, sequence

_DIGITS = 21  # so that a number ends
_LARGEST = 10**_DIGITS - 1
_FRACTION = sequence('"."', repeat("[0-9]", 1, _DIGITS))
_EXPONENT = sequence("[eE]", optional('"+" | "-"'), repeat("[0-9]", 1, 2))


def integers(low: float, high: float) -> str:
    """Exactly the integers from `low` to `high`, either of which may be infinite."""
    first, last = math.ceil(max(low, -_LARGEST)), math.floor(min(high, _LARGEST))
    negative = [sequence('"-"', _naturals(max(-last, 1), -first))] if first < 0 else []
    return choice(*negative, *([_naturals(max(first, 0), last)] if last >= 0 else []))


def decimals(low: float, high: float) -> str:
    """The numbers from `low` to `high`. A bound that is not whole lets the rest of its unit through."""
    if low == -math.inf and high == math.inf:
        return sequence(optional('"-"'), _naturals(0, _LARGEST), optional(_FRACTION), optional(_EXPONENT))
    negative = [sequence('"-"', _magnitudes(max(-high, 0), -low))] if low < 0 else []
    return choice(*negative, *([_magnitudes(max(low, 0), high)] if high >= 0 else []))


def _magnitudes(low: float, high: float) -> str:
    first, end = math.floor(min(low, _LARGEST)), math.ceil(min(high, _LARGEST))
    below_end = [sequence(_naturals(first, end - 1), optional(_FRACTION))] if first < end else []
    return choice(*below_end, *([sequence(literal(str(end)), optional('".0"'))] if end <= high else []))


def _naturals(first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _same_length(low, high)
    between = [sequence("[1-9]", repeat("[0-9]", len(low), len(high) - 2))] if len(high) - len(low) > 1 else []
    return choice(_same_length(low, "9" * len(low)), *between, _same_length("1".ljust(len(high), "0"), high))


def _same_length(low: str, high: str) -> str:
    if low == high:
        return literal(low)
    rest = len(low) - 1
    if low[1:] == "0" * rest and high[1:] == "9" * rest:
        return sequence(f"[{low[0]}-{high[0]}]", repeat("[0-9]", rest, rest))
    if low[0] == high[0]:
        return sequence(literal(low[0]), _same_length(low[1:], high[1:]))
    first, last = int(low[0]), int(high[0])
    between = [_same_length(f"{first + 1}{'0' * rest}", f"{last - 1}{'9' * rest}")] if last - first > 1 else []
    return choice(_same_length(low, low[0] + "9" * rest), *between, _same_length(high[0] + "0" * rest, high))
