"""Sets up the log, which goes to standard error.

A server's log has one JSON object on each line, unless it goes to a terminal. No record may hold a conversation, so a
traceback names each error and leaves out its message.
"""

import json
import logging
import re
import traceback
from types import TracebackType

_UNICODE_BREAKS = re.compile("[\x80-\x9f\u2028\u2029]")
_ErrorInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]


class LogFormatter(logging.Formatter):
    """A formatter whose tracebacks leave out each error's message, which could quote a conversation."""

    def format(self, record: logging.LogRecord) -> str:
        return _with_breaks_escaped(super().format(record))

    def formatException(self, ei: _ErrorInfo) -> str:
        chain: list[BaseException] = []
        error = ei[1]
        while error and error not in chain:
            chain.append(error)
            error = error.__cause__ or error.__context__
        tracebacks = []
        for error in reversed(chain):
            frames = "".join(traceback.format_tb(error.__traceback__))
            tracebacks.append(f"Traceback:\n{frames}{type(error).__name__}")
        return "\n".join(tracebacks)


class JsonFormatter(LogFormatter):
    """The formatter for a log that programs read."""

    def format(self, record: logging.LogRecord) -> str:
        if record.name == "thinkgate.requests":  # These are JSON already.
            return _with_breaks_escaped(record.getMessage())
        line = {
            "time": round(record.created, 3),
            "level": record.levelname.lower(),
            "message": record.getMessage().removeprefix("warning: ").strip(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return _with_breaks_escaped(json.dumps(line, ensure_ascii=False, separators=(",", ":")))


def _with_breaks_escaped(line: str) -> str:
    """JSON lets Unicode's own line breaks and controls stand as they are, and a client can put them in a path."""
    if line.isascii():
        return line
    return _UNICODE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def start_logging(*, as_json: bool) -> None:
    # No line uses these, so every record is spared the cost of finding them.
    logging._srcfile = None  # the logging HOWTO's way to leave out the caller's place
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    if as_json:
        handler.setFormatter(JsonFormatter())
    else:
        handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
