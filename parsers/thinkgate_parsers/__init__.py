"""A streaming parser for the reasoning, text and tool calls in a model's raw output. It does no I/O.

The names below are the public API. The modules behind them may change.
"""

from .events import CallAbort, CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from .formats import Format
from .message import Message, ToolCall, fold
from .parser import Parser, parse

__all__ = [
    "CallAbort",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Event",
    "Format",
    "Message",
    "Parser",
    "Reasoning",
    "Text",
    "ToolCall",
    "fold",
    "parse",
]
