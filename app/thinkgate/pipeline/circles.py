"""Notices reasoning that goes round in an exact circle, which a model seldom leaves before its token limit.

A circle is one stretch of text, its round, written again and again with nothing between. To cut off honest work is
worse than to notice late, so only a long run of exact copies counts. Rows that differ in one character are no circle.
Nor is a round with no word in it, which is data such as a grid of zeros, and may rightly be of any size.

The cost is linear in the text, and the memory is bounded.
"""

import regex

_LEAST_ROUNDS = 8
_LONGEST_ROUND = 8192  # characters, as are the rest
_SHORTEST_CIRCLE = 4096
_SAMPLE = _SHORTEST_CIRCLE // 2  # the end of the text, whose last copy shows how long a round is
LOOK_EVERY = 1024

_WORD = regex.compile(r"[\s\p{P}][\p{L}\p{M}]{2,}+[\s\p{P}]")


class CircleWatch:
    """Watches the reasoning of one phase."""

    def __init__(self) -> None:
        self._seen = ""  # the end of the reasoning

    def sees_circle(self, text: str) -> bool:
        """Takes the reasoning since the last look, and says whether it ends in a circle."""
        self._seen = (self._seen + text)[-_LEAST_ROUNDS * _LONGEST_ROUND :]
        return _ends_in_circle(self._seen)


def _ends_in_circle(text: str) -> bool:
    # Python searches forwards in linear time, but not backwards.
    backwards = text[-(_SAMPLE + _LONGEST_ROUND) :][::-1]
    round_length = backwards.find(backwards[:_SAMPLE], 1)
    if round_length < 0:
        return False
    length = max(_SHORTEST_CIRCLE, _LEAST_ROUNDS * round_length)
    circle = text[-length:]
    is_repeated = len(circle) == length and circle[round_length:] == circle[:-round_length]
    return is_repeated and _has_word(circle[:round_length])


def _has_word(one_round: str) -> bool:
    """A round may begin inside a word, and some scripts put nothing between their words."""
    return one_round.isalpha() or _WORD.search(one_round * 3) is not None
