"""Tells a client's notes from its user's own words.

Agents put text of their own after a tool's result: a reminder, a subagent's report, or an image that a result could
not hold. The APIs have no role for that, so it comes as a user's message. A template would take it for a new question,
and drop the reasoning of the whole loop.

A message counts as a note only if it follows a result, and if all of it is known to be the client's. Anything else is
the user's, since to hide a user's words inside a result would be the worse mistake.
"""

import re

from msgspec.structs import replace

from ..core.deadline import check_time
from ..core.request import TextPart, Turn

# The tags in which Claude Code, Codex, opencode and Cline wrap their own text.
_OPENING_TAG = re.compile(
    r"""\s*<(?P<name>
          [a-z_-]{1,40}[_-](?:reminder|notification|notice)
        | environment_context | environment_details | codex_internal_context
    )(?:\s[^<>]{0,200})?>\s*""",
    re.VERBOSE,
)
# Claude Code and opencode also wrap what a user types while a tool runs.
_QUOTES_THE_USER = re.compile(r"The user sent (?:a new|the following) message")
_UNWRAPPED_NOTES = re.compile(
    r"""\s*(?:
          Attached\ (?:media|image\(s\))\ from\ tool\ result:\s*\Z  # opencode's heading for images
        | </?image(?:\ [^<>]{0,500})?>\s*\Z                         # Codex's, before and after one
        | Tool\ loaded\.\s*\Z                                       # Claude Code's, after a search for tools
        | Base\ directory\ for\ this\ skill:                        # and the start of a skill that it has loaded
    )""",
    re.VERBOSE,
)


def with_notes_marked(turns: list[Turn]) -> list[Turn]:
    """The turns, with `is_note` set on each user's message that is the client's note in a tool loop."""
    marked = []
    follows_results = False
    for turn in turns:
        if turn.role == "user" and follows_results:
            if turn.is_note or _has_no_words_of_the_user(turn):
                turn = replace(turn, is_note=True)
            else:
                follows_results = False
        elif turn.role != "system":
            follows_results = turn.role == "tool"
        marked.append(turn)
    return marked


def _has_no_words_of_the_user(turn: Turn) -> bool:
    return all(_is_clients_text(part.text) for part in turn.content if isinstance(part, TextPart))


def _is_clients_text(text: str) -> bool:
    """Whether the text is a known note, or nothing but a row of the client's tags."""
    if _UNWRAPPED_NOTES.match(text):
        return True
    position = 0
    while True:
        check_time()
        opening = _OPENING_TAG.match(text, position)
        if not opening:
            return not text[position:].strip()
        closer = f"</{opening['name']}>"
        end = text.find(closer, opening.end())
        if end < 0 or _QUOTES_THE_USER.match(text, opening.end()):
            return False
        position = end + len(closer)
