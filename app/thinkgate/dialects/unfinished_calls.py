r"""Ends the arguments of a streamed call that will never be complete, so that no client can run it.

A fragment cannot be taken back, and open JSON is not enough: LangChain closes it, and runs the tool with half a value.
So such a call ends with the mark `\u"{]`, written inside a string. It suits each way that clients read arguments:

- A JSON parser finds an escape that is not valid.
- A reader that closes open brackets leaves the string at the quote, and then finds a bracket that matches nothing.
- jiter, with which the OpenAI and Anthropic SDKs read arguments as they arrive, waits for the escape's fourth digit.
  It shows no unfinished value and raises nothing, so its caller still learns why the reply ended.
"""

import re
from contextlib import suppress

from pydantic_core import from_json

_MARK = r'\u"{]'
_ESCAPE = re.compile(r"\\.", re.DOTALL)
# What may have to come before the mark.
_ENDS_OF_AN_ESCAPE = ("", "0", "00", "000", "0000")
_STARTS_OF_A_STRING = (',"', ':"', '"', '{"')  # the comma is first, since some releases of jiter overlook a missing one


def last_fragment(arguments: str) -> str:
    """What to send after these unfinished arguments."""
    leads = _leads(arguments)
    for lead in leads:
        with suppress(ValueError):
            from_json(arguments + lead + _MARK, allow_partial=True)  # this is jiter
            return lead + _MARK
    return leads[0] + _MARK  # the SDKs raise on this, which is safe too


def without_mark(arguments: str) -> str:
    """A past call's arguments as the model is shown them. They stay unfinished, and it has no mark to imitate."""
    return arguments.removesuffix(_MARK)


def _leads(arguments: str) -> tuple[str, ...]:
    """The texts after which the arguments are inside a string, and not just after a backslash."""
    plain = _ESCAPE.sub("", arguments)
    is_in_string = plain.count('"') % 2 == 1
    if not is_in_string:
        return _STARTS_OF_A_STRING
    if plain.endswith("\\"):
        return ("\\",)
    return _ENDS_OF_AN_ESCAPE
