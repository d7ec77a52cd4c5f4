"""Notices reasoning that goes round in an exact circle, which a model seldom leaves before its token limit.

A circle is one stretch of text, its round, written again and again with nothing between. To cut off honest work is
worse than to notice late, so only a long run of exact copies counts. Rows that differ in one character are no circle,
and a grid of figures has to be far longer than words do.

The cost is linear in the text, and the memory is bounded.
"""

_LEAST_ROUNDS = 8
_LONGEST_ROUND = 8192  # characters, as are the rest
_SHORTEST_CIRCLE = 4096
_SHORTEST_CIRCLE_OF_FIGURES = 16384  # for a round with no letter in it, such as a row of zeros
_SAMPLE = _SHORTEST_CIRCLE // 2  # the end of the text, whose last copy shows how long a round is
_LOOK_EVERY = 1024


class CircleWatch:
    """Watches the reasoning of one phase."""

    __slots__ = ("_is_circling", "_seen", "_unseen")

    def __init__(self) -> None:
        self._seen = ""  # the end of the reasoning, at the last look
        self._unseen = ""
        self._is_circling = False

    def add(self, text: str) -> bool:
        """Takes the next piece of the reasoning, and says whether it was in a circle at the last look."""
        self._unseen += text
        if len(self._unseen) >= _LOOK_EVERY:
            self._seen = (self._seen + self._unseen)[-_LEAST_ROUNDS * _LONGEST_ROUND :]
            self._unseen = ""
            self._is_circling = _ends_in_circle(self._seen)
        return self._is_circling


def _ends_in_circle(text: str) -> bool:
    # Python searches forwards in linear time, but not backwards.
    backwards = text[-(_SAMPLE + _LONGEST_ROUND) :][::-1]
    round_length = backwards.find(backwards[:_SAMPLE], 1)
    if round_length < 0:
        return False
    shortest = _SHORTEST_CIRCLE_OF_FIGURES
    if any(map(str.isalpha, backwards[:round_length])):
        shortest = _SHORTEST_CIRCLE
    length = max(shortest, _LEAST_ROUNDS * round_length)
    circle = text[-length:]
    return len(circle) == length and circle[round_length:] == circle[:-round_length]
