"""Why a call is malformed, in words for people.

A reader gives its reason where it gives up. Most reasons are never seen, since readers also give up on what they only
try. The one that ends a call is kept as a `CallFault`, with the place where reading stopped.
"""

from msgspec import Struct

from .._events import Slip

_LONGEST_QUOTATION = 40  # characters of the model's text

TOO_DEEP = "its values are nested too deeply"
TOO_TANGLED = "it holds too many markers to tell where it ends"


class Malformed(Exception):
    """The text does not fit the format. Readers raise it among themselves; it never leaves the parser."""

    def __init__(self, reason: str) -> None:
        self.reason = reason  # a clause, in which "it" is the call


class CallFault(Struct, frozen=True):
    """What was wrong with one malformed call."""

    name: str  # of its tool, or "" if reading did not get so far
    reason: str
    position: int  # where reading stopped, in the text that the parser was fed
    before: str  # the end of the call's text up to there

    @property
    def message(self) -> str:
        call = "A call"
        if self.name:
            call = f"The call to {self.name}"
        if not self.before:
            return f"{call} was malformed: {self.reason}."
        return f"{call} was malformed: {self.reason}. Reading stopped after `{_on_one_line(self.before)}`."


def end_of(text: str) -> str:
    """As much of a text's end as a message quotes."""
    text = text.strip()
    if len(text) > _LONGEST_QUOTATION:
        return "..." + text[-_LONGEST_QUOTATION:]
    return text


def quoted(text: str) -> str:
    """A word of the model's, or a marker, as a reason shows it."""
    if len(text) > _LONGEST_QUOTATION:
        text = text[:_LONGEST_QUOTATION] + "..."
    return f"`{_on_one_line(text)}`"


def expected(markers: tuple[str, ...]) -> str:
    return " or ".join(map(quoted, markers)) + " was expected"


def unmended(slip: Slip) -> str:
    kind = slip.replace("_", " ")
    return f"it has a slip ({kind}) that may not be recovered here"


def _on_one_line(text: str) -> str:
    return text.replace("\r", "\\r").replace("\n", "\\n")
