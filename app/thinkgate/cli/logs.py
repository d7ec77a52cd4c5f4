"""The server's log. No record may hold a conversation, and the message of an unforeseen error often would."""

import logging
import traceback
from types import TracebackType

_ErrorInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]


class LogFormatter(logging.Formatter):
    """A formatter whose tracebacks have the type of each error and where it was raised, but not its message."""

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


def start_logging(level: str) -> None:
    # No line uses these, and Python's manual gives this way to spare every record the cost of finding them.
    logging._srcfile, logging.logThreads, logging.logProcesses, logging.logMultiprocessing = None, False, False, False
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("thinkgate").setLevel(level.upper())
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
