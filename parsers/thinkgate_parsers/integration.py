"""All that the gateway uses of this package besides its public names.

The two are released together, so this module may change in any release. Other programs should keep to
`thinkgate_parsers.__all__`.
"""

from ._events import MessageStart, merged
from ._format.description import MarkerPair, find_format, format_name, stripped
from ._format.json_schema import anchors_of, resolve_reference
from ._format.prefills import (
    Thinking,
    call_closers,
    end_of_call,
    end_of_reasoning,
    has_envelope,
    reasoning_closers,
    rule_out_reasoning,
    start_of_answer,
    start_of_any_call,
    start_of_call,
    starting_mode,
    thinking_mode,
)
from ._format.writer import native_id, next_index, write_calls
from ._grammar.calls import GrammarForm, Place, Signature, calls_grammar, envelope_schema, json_grammar
from ._grammar.gbnf import choice_grammar
from ._infer.detection import FALLBACK, Detection, detect, mentions_reasoning, reads_back, with_template_markers
from ._infer.samples import MARKER, QUESTION, sample_id
from ._read.cursor import MarkerSet
from ._read.literals import is_json
from ._read.parser import MarkingParser, Progress, SteerableParser
from ._read.state import Point

__all__ = [  # noqa: RUF022
    # Describing a format
    "MarkerPair",
    "Thinking",
    "find_format",
    "format_name",
    "anchors_of",
    "resolve_reference",
    "starting_mode",
    "stripped",
    "thinking_mode",
    # Writing in one
    "call_closers",
    "end_of_call",
    "end_of_reasoning",
    "has_envelope",
    "native_id",
    "next_index",
    "reasoning_closers",
    "rule_out_reasoning",
    "start_of_answer",
    "start_of_any_call",
    "start_of_call",
    "write_calls",
    # Holding a model to one
    "GrammarForm",
    "Place",
    "Signature",
    "calls_grammar",
    "choice_grammar",
    "envelope_schema",
    "json_grammar",
    # Reading a reply
    "MarkerSet",
    "MessageStart",
    "merged",
    "Point",
    "Progress",
    "MarkingParser",
    "SteerableParser",
    "is_json",
    # Inferring a format from a template
    "Detection",
    "FALLBACK",
    "MARKER",
    "QUESTION",
    "detect",
    "mentions_reasoning",
    "reads_back",
    "sample_id",
    "with_template_markers",
]
