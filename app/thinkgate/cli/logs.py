"""The log. A server's has one JSON object on each line, and no record may hold a conversation."""

import json
import logging
import traceback
from types import TracebackType

_ErrorInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]


class LogFormatter(logging.Formatter):
    """A formatter whose tracebacks leave out each error's message, which could quote a conversation."""

    def formatException(self, ei: _ErrorInfo) -> str:
        chain: list[BaseException] = []
        error = ei[1]
        while error and error not in chain:
            chain.append(error)
            error = error.__cause__ or error.__context__
        return "\n".join(
            f"Traceback:\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"
            for error in reversed(chain)
        )


class JsonFormatter(LogFormatter):
    """The formatter for a log that programs read."""

    def format(self, record: logging.LogRecord) -> str:
        if record.name == "thinkgate.requests":  # these are JSON already
            return record.getMessage()
        line = {"time": round(record.created, 3), "level": record.levelname.lower()}
        line["message"] = record.getMessage().removeprefix("warning: ").strip()
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, ensure_ascii=False, separators=(",", ":"))


def start_logging(*, as_json: bool) -> None:
    # No line uses these, and Python's manual gives this way to spare every record the cost of finding them.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
