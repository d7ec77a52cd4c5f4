"""Grammars for the numbers between two bounds. They are exact, also where a bound has a fraction or is exclusive.

A range is split by its digits: 7 to 1234 is 7-9, 10-999 and 1000-1234. An integer has no point, but may be one digit
and an exponent, as in `1e6`. Any other number may have a fraction and an exponent. If it has both a bound and an
exponent, one digit stands before its point, as in `2.5e-07`: no grammar can compare `25e-8` and its like with a bound.
"""

from collections import defaultdict
from decimal import Decimal
from itertools import product

from .._format.json_schema import Bound
from .automata import DIGITS, between, one_of
from .tree import NOTHING, Node, Rule, choice, optional, repeat, sequence

# Of the fraction of a number that has a bound. A model that wants 0, where that is forbidden, would add zeros for ever.
_MOST_DECIMALS = 24
_LARGEST_EXPONENT = 308  # of a double
_MOST_ZEROS = 15  # that an integer's exponent may stand for; a double holds all such integers exactly

_ZERO = Bound(Decimal(0))
_ONE = Bound(Decimal(1))
_BELOW_TEN = Bound(Decimal(10), is_exclusive=True)
_NOT_ZERO = between("1", "9")
_E = one_of("eE")

_ANY_NUMBER = sequence(
    optional("-"),
    choice("0", sequence(_NOT_ZERO, repeat(DIGITS))),
    optional(sequence(".", DIGITS, repeat(DIGITS))),
    optional(sequence(_E, optional(one_of("+-")), repeat(DIGITS, 1, 3))),
)


def integers(low: Bound | None, high: Bound | None) -> Node:
    """The integers between the bounds. Bounds that leave none are ignored, since a model has to write something."""
    first = None
    if low:
        first = int(low.value.to_integral_value("ROUND_FLOOR"))
        if low.is_exclusive or first < low.value:
            first += 1
    last = None
    if high:
        last = int(high.value.to_integral_value("ROUND_CEILING"))
        if high.is_exclusive or last > high.value:
            last -= 1
    numerals = _signed_integers(first, last)
    if numerals == NOTHING:
        return integers(None, None)
    return choice(numerals, _round_integers(first, last))


def decimals(low: Bound | None, high: Bound | None) -> Node:
    """The numbers between the bounds. As with integers, bounds that leave none are ignored."""
    if not low and not high:
        return _ANY_NUMBER
    options = [_unsigned_decimals(low, high)]
    if not low or low.value < 0:
        options.append(sequence("-", _unsigned_decimals(_negated(high), _negated(low))))
    numerals = choice(*options)
    if numerals == NOTHING:
        return _ANY_NUMBER
    return numerals


def _negated(bound: Bound | None) -> Bound | None:
    if not bound:
        return None
    return Bound(-bound.value, bound.is_exclusive)


# Whole numbers


def _signed_integers(first: int | None, last: int | None, before_digits: Node = "") -> Node:
    """The integers from `first` to `last`. None is no bound."""
    not_negative = _naturals(max(first or 0, 0), last)
    nearest_negative = 1
    if last is not None:
        nearest_negative = max(-last, 1)
    furthest_negative = None
    if first is not None:
        furthest_negative = -first
    negative = _naturals(nearest_negative, furthest_negative)
    return choice(sequence(before_digits, not_negative), sequence("-", before_digits, negative))


def _round_integers(first: int | None, last: int | None) -> Node:
    """Those from `first` to `last` that are a digit and an exponent. A model that is refused 1e6 would write 1."""
    digits: defaultdict[tuple[str, int, int], str] = defaultdict(str)  # by the sign, and the range of the exponent
    for sign, digit in product(("", "-"), "123456789"):
        exponents = []
        for exponent in range(1, _MOST_ZEROS + 1):
            value = int(sign + digit) * 10**exponent
            if (first is None or first <= value) and (last is None or value <= last):
                exponents.append(exponent)
        if exponents:
            digits[sign, exponents[0], exponents[-1]] += digit
    options = []
    for (sign, least, greatest), alike in digits.items():
        options.append(sequence(sign, one_of(alike), Rule(_exponents(least, greatest))))
    return choice(*options)


def _naturals(first: int, last: int | None) -> Node:
    """The whole numbers from `first` to `last`, by their length."""
    if last is not None and first > last:
        return NOTHING
    low = str(first)
    shortest = _same_length(low, "9" * len(low))
    if last is None:
        return choice(shortest, sequence(_NOT_ZERO, *[DIGITS] * len(low), repeat(DIGITS)))
    high = str(last)
    if len(low) == len(high):
        return _same_length(low, high)
    options = [shortest]
    if len(high) - len(low) > 1:
        options.append(sequence(_NOT_ZERO, repeat(DIGITS, len(low), len(high) - 2)))
    options.append(_same_length("1".ljust(len(high), "0"), high))
    return choice(*options)


def _same_length(low: str, high: str) -> Node:
    """The numerals from `low` to `high`, by their first digit: 25 to 61 is 25-29, 30-59 and 60-61."""
    if low == high:
        return low
    remaining = len(low) - 1
    zeros = "0" * remaining
    nines = "9" * remaining
    if low[1:] == zeros and high[1:] == nines:
        return sequence(between(low[0], high[0]), *[DIGITS] * remaining)
    if low[0] == high[0]:
        return sequence(low[0], _same_length(low[1:], high[1:]))
    first = int(low[0])
    last = int(high[0])
    options = [_same_length(low, f"{first}{nines}")]
    if last - first > 1:
        options.append(_same_length(f"{first + 1}{zeros}", f"{last - 1}{nines}"))
    options.append(_same_length(f"{last}{zeros}", high))
    return choice(*options)


# Numbers with a fraction or an exponent. From here on a number has no sign.


def _unsigned_decimals(low: Bound | None, high: Bound | None) -> Node:
    if not low or low.value < 0:
        low = _ZERO
    if high and high.value < low.value:
        return NOTHING
    return choice(_without_exponent(low, high), _with_exponent(low, high))


def _with_exponent(low: Bound, high: Bound | None) -> Node:
    """Only the numbers that have the same exponent as a bound need their digits compared with its."""
    if high and high.value == 0:
        return NOTHING
    first = -_LARGEST_EXPONENT
    lowest_digits = _ONE
    if low.value > 0:
        first = low.value.adjusted()
        lowest_digits = Bound(low.value.scaleb(-first), low.is_exclusive)
    last = _LARGEST_EXPONENT
    highest_digits = _BELOW_TEN
    if high:
        last = high.value.adjusted()
        highest_digits = Bound(high.value.scaleb(-last), high.is_exclusive)
    if first == last:
        return sequence(_without_exponent(lowest_digits, highest_digits), _exponents(first, last))

    options = []
    if lowest_digits != _ONE:
        options.append(sequence(_without_exponent(lowest_digits, _BELOW_TEN), _exponents(first, first)))
        first += 1
    if highest_digits != _BELOW_TEN:
        options.append(sequence(_without_exponent(_ONE, highest_digits), _exponents(last, last)))
        last -= 1
    options.append(sequence(_without_exponent(_ONE, _BELOW_TEN), _exponents(first, last)))
    return choice(*options)


def _exponents(first: int, last: int) -> Node:
    """An exponent may have a plus sign, and a zero before its digits as Python writes one."""
    zero = optional("0")
    with_plus = sequence("+", zero, _naturals(max(first, 0), last))
    return sequence(_E, choice(_signed_integers(first, last, zero), with_plus))


def _without_exponent(low: Bound, high: Bound | None) -> Node:
    """Only the numbers that have the same whole part as a bound need their fraction compared with its."""
    first = int(low.value)
    lowest_fraction = Bound(low.value - first, low.is_exclusive)
    if not high:
        beyond = sequence(_naturals(first + 1, None), _fractions(_ZERO, None))
        return choice(sequence(str(first), _fractions(lowest_fraction, None)), beyond)
    last = int(high.value)
    highest_fraction = Bound(high.value - last, high.is_exclusive)
    if first == last:
        return sequence(str(first), _fractions(lowest_fraction, highest_fraction))
    options = []
    if lowest_fraction != _ZERO:
        options.append(sequence(str(first), _fractions(lowest_fraction, None)))
        first += 1
    options.append(sequence(_naturals(first, last - 1), _fractions(_ZERO, None)))
    options.append(sequence(str(last), _fractions(_ZERO, highest_fraction)))
    return choice(*options)


def _fractions(low: Bound, high: Bound | None) -> Node:
    """The point and the digits of a fraction between two bounds, which are below 1. Zero may be left unwritten."""
    written = sequence(".", _fraction_digits(low, high, _MOST_DECIMALS))
    if _allows_zero(low, high):
        return optional(written)
    return written


def _fraction_digits(low: Bound, high: Bound | None, room: int) -> Node:
    """From one digit to `room` digits. The first is chosen, and the bounds move on to those after it."""
    if not room:
        return NOTHING
    if low == _ZERO and not high:
        return repeat(DIGITS, 1, room)
    if high and high.value == 0:
        if _allows_zero(low, high):
            return repeat("0", 1, room)
        return NOTHING
    if low.value == 0 and not high:  # Any digits but zeros alone.
        return sequence(repeat("0", 0, room - 1), _NOT_ZERO, repeat(DIGITS, 0, _MOST_DECIMALS))

    first, after_first = _first_digit(low)
    last = 9
    after_last = None
    if high:
        last, after_last = _first_digit(high)
    if first == last:
        return sequence(str(first), _further_digits(after_first, after_last, room))
    options = [sequence(str(first), _further_digits(after_first, None, room))]
    if last - first > 1:
        options.append(sequence(between(str(first + 1), str(last - 1)), _further_digits(_ZERO, None, room)))
    options.append(sequence(str(last), _further_digits(_ZERO, after_last, room)))
    return choice(*options)


def _further_digits(low: Bound, high: Bound | None, room: int) -> Node:
    digits = _fraction_digits(low, high, room - 1)
    if _allows_zero(low, high):
        return optional(digits)
    return digits


def _first_digit(fraction: Bound) -> tuple[int, Bound]:
    """A fraction's first digit, and the bound that the rest of its digits make: 0.25 gives 2 and 0.5."""
    shifted = fraction.value.scaleb(1)
    digit = int(shifted)
    return digit, Bound(shifted - digit, fraction.is_exclusive)


def _allows_zero(low: Bound, high: Bound | None) -> bool:
    return low == _ZERO and high != Bound(Decimal(0), is_exclusive=True)
