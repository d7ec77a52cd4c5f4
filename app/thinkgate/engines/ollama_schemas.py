"""Takes out of a JSON Schema whatever could take Ollama down. The gateway's own check does the rest.

Ollama turns a schema into a grammar inside its server, and loads that in the model's process. In 0.24.0, each of these
crashes or hangs one of the two, and with it every other client's reply:

    a pattern with (?:, \\d or \\w          a repetition of thousands, or one whose least count is above its greatest
    an empty anyOf or type                a range of integers that is empty, or that ends near 2**63

So only what is known to be harmless is kept. What results allows every value that the client's schema does.
"""

import math
import re

from ..core.json import Json
from .attempts import STRUCTURE, rewritten

_KEPT = (STRUCTURE - {"patternProperties"}) | {"format"}
_CHOICES = ("type", "anyOf", "allOf")
_TO_A_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]+")

_LENGTHS = (("minLength", "maxLength"), ("minItems", "maxItems"))
_LONGEST_REPETITION = 256

# Each bound, and the step from it to the nearest integer that is allowed
_LOWER_BOUNDS = {"minimum": 0, "exclusiveMinimum": 1}
_UPPER_BOUNDS = {"maximum": 0, "exclusiveMaximum": -1}
_LARGEST_BOUND = 10**9

# A plain pattern has letters and classes of them, short repetitions, and choices that are one level deep.
_LETTER = r"[A-Za-z0-9_:@, -]|\\\.|\[[A-Za-z0-9_:@., -]+\]"
_REPETITION = r"[?*+]|\{[1-9]\d?\}|\{\d\d?,[1-9]\d?\}"
_ATOM = rf"(?:{_LETTER})(?:{_REPETITION})?"
_CHOICE = rf"\((?:{_ATOM})++(?:\|(?:{_ATOM})++)*+\)\??"
_PLAIN_PATTERN = re.compile(rf"\^(?:{_ATOM}|{_CHOICE}){{1,50}}+\$", re.ASCII)
_COUNTS = re.compile(r"\{(\d+),(\d+)\}")


def harmless(schema: Json) -> Json:
    """The schema to send. The one that is given has been through `attempts.loosenings`."""
    whole: Json = rewritten(schema, _harmless_level)
    return whole


def _harmless_level(schema: Json) -> Json:
    node = {keyword: value for keyword, value in schema.items() if keyword in _KEPT}
    for keyword in _CHOICES:
        if node.get(keyword) == []:
            del node[keyword]
    if not _TO_A_DEFINITION.fullmatch(str(node.get("$ref"))):  # What any other leads to has not been through here.
        node.pop("$ref", None)
    return node | _pattern_of(schema) | _lengths_of(schema) | _bounds_of(schema)


def _pattern_of(schema: Json) -> Json:
    pattern = str(schema.get("pattern")).replace(r"\d", "[0-9]").replace(r"\w", "[A-Za-z0-9_]")
    if not _PLAIN_PATTERN.fullmatch(pattern):
        return {}
    if any(int(least) > int(most) for least, most in _COUNTS.findall(pattern)):
        return {}
    return {"pattern": pattern}


def _lengths_of(schema: Json) -> Json:
    kept: Json = {}
    for least, most in _LENGTHS:
        lengths = _integers_in(schema, (least, most), _LONGEST_REPETITION)
        if 0 <= lengths.get(least, 0) <= lengths.get(most, _LONGEST_REPETITION):
            kept |= lengths
    return kept


def _bounds_of(schema: Json) -> Json:
    lower = _integers_in(schema, tuple(_LOWER_BOUNDS), _LARGEST_BOUND)
    upper = _integers_in(schema, tuple(_UPPER_BOUNDS), _LARGEST_BOUND)
    lowest = max((bound + _LOWER_BOUNDS[keyword] for keyword, bound in lower.items()), default=-math.inf)
    highest = min((bound + _UPPER_BOUNDS[keyword] for keyword, bound in upper.items()), default=math.inf)
    if lowest > highest:
        return {}
    return lower | upper


def _integers_in(schema: Json, keywords: tuple[str, ...], largest: int) -> dict[str, int]:
    """Those of the keywords whose values are integers that are no further than this from 0."""
    integers = {keyword: schema[keyword] for keyword in keywords if type(schema.get(keyword)) is int}
    return {keyword: value for keyword, value in integers.items() if abs(value) <= largest}
