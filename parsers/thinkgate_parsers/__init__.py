"""A streaming parser for the reasoning, text and tool calls in a model's raw output. It does no I/O.

The names below are the public API. Every module of the package may change.
"""

from ._events import (
    CallAbort,
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Message,
    ReadingProblem,
    Reasoning,
    Text,
    ToolCall,
    fold,
)
from ._format.description import Format
from ._read.parser import Parser, parse

__all__ = [
    "CallAbort",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Event",
    "Format",
    "Message",
    "Parser",
    "ReadingProblem",
    "Reasoning",
    "Text",
    "ToolCall",
    "fold",
    "parse",
]
