"""Puts into a past reply what its template has no place for, such as the text before a call.

The text goes through the template in a disguise, as a mark inside the name of the reply's first call. Once the
template has run, the mark is taken out, and the text is put just before that call's opening marker.

    the template gets      a call to weather#Let me look.#
    it prints              <|tool_call>call:weather#Let me look.#{...}
    the prompt has         Let me look.<|tool_call>call:weather{...}

A mark holds only letters and digits, which every template prints as they are. A client cannot guess how one begins.
"""

import re
import secrets

from thinkgate_parsers import Format

_MARK = f"zqinsert{secrets.token_hex(8)}z"
_WHOLE_MARK = re.compile(f"{_MARK}(?P<place>[nt])(?P<number>[0-9]+)x(?P<hex>[0-9a-f]*)z")
_LONGEST_OPENING = 200  # characters, from the start of a call to the end of its name


def mark_for_name(number: int, text: str) -> str:
    """The mark to put after a call's name. Of the marks with one `number`, only the first that is printed counts."""
    return f"{_MARK}n{number}x{text.encode().hex()}z"


def mark_for_text(number: int, text: str) -> str:
    """The mark to put in a reply's own text. It is replaced where it stands."""
    return f"{_MARK}t{number}x{text.encode().hex()}z"


def as_text_before_call(format: Format, text: str, spelling: int) -> str:
    """A reply's text as the model writes it when a call follows. `spelling` picks among an answer's markers."""
    channels = format.channels
    if channels:
        return (channels.preamble_header or channels.answer_header) + text + channels.close[0] + channels.start
    pairs = list(zip(format.answer.open, format.answer.close, strict=False))
    if pairs:
        opener, closer = pairs[spelling]
        return opener + text + closer
    if format.trim:  # the parser has taken away the white space that stood there
        return text + "\n"
    return text


def with_insertions_placed(rendered: str, format: Format) -> str:
    """What a template printed, with each mark's text in its place."""
    if _MARK not in rendered:
        return rendered
    pieces = []
    placed = set()  # a template may print a call's name again, with its result
    position = 0
    for mark in _WHOLE_MARK.finditer(rendered):
        before = rendered[position : mark.start()]
        position = mark.end()
        at: int | None = len(before)
        if mark["place"] == "n":
            at = start_of_last_call(before, format)
        if at is None or mark["number"] in placed:
            pieces.append(before)
            continue
        placed.add(mark["number"])
        pieces += [before[:at], bytes.fromhex(mark["hex"]).decode(), before[at:]]
    return "".join([*pieces, rendered[position:]])


def start_of_last_call(text: str, format: Format) -> int | None:
    """Where the call begins whose name ends the text, or None if no marker shows that."""
    earliest = max(len(text) - _LONGEST_OPENING, 0)
    if format.channels:
        start = text.rfind(format.channels.start, earliest)
        if start < 0:
            return None
        return start + len(format.channels.start)
    starts = [text.rfind(opener, earliest) for opener in format.openers]
    return min((start for start in starts if start >= 0), default=None)
