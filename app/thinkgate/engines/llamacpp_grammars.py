"""Finds what would take llama-server down in a client's grammar. Build 9222 aborts or hangs on each of these."""

import re

from ..core.deadline import check_time

_DEEPEST = 100  # parentheses; its parser is recursive
_TOKEN = re.compile(
    r"""(?:"(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?)
      | \#.* | (?P<id><\[) | <[^>]*+>? | \{\s*+(?P<least>\d{1,9})\s*+,\s*+(?P<most>\d{1,9}) | [()]""",
    re.VERBOSE,
)
_NUL = re.compile(r"\0|\\(?:x00|u0000|U00000000)")


def grammar_fault(text: str) -> str:
    if text.lstrip().startswith("%llguidance"):
        return "a %llguidance grammar aborts a llama-server that was built without it; use GBNF"
    depth = 0
    for token in _TOKEN.finditer(text):
        check_time()
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not 0 <= depth <= _DEEPEST:
            return f"its parentheses must be paired, and at most {_DEEPEST} deep"
        if token["id"]:
            return "an unknown token id aborts llama-server; give the token's text instead"
        if token["most"] and int(token["least"]) > int(token["most"]):
            return "a repetition's least count is above its greatest"
        if token[0].startswith('"') and _NUL.search(token[0]):
            return "a NUL character aborts llama-server"
    return ""
