"""What an operator sees of each request: one line in the log, from which the metrics count it too.

The line is written once, when the request has ended. It holds no API key, and no text of a conversation.
"""

import logging
import time
from dataclasses import dataclass, field

from msgspec.json import encode

from ..core.errors import ApiError
from ..core.events import Usage
from ..core.trace import LogLine, TracedTokens
from ..pipeline.generation import Generation
from .metrics import METRICS_PATH, Metrics

log = logging.getLogger("thinkgate")
requests_log = logging.getLogger("thinkgate.requests")

CLIENT_LEFT = 499  # nginx's status for it

_PROBES = ("/health", "/ready", METRICS_PATH)  # these are asked often, and are logged only at the debug level
_MOST_IGNORED_FIELDS = 32  # to name in a line
_LONGEST_FIELD_NAME = 64
_LONGEST_NAME = 200  # of a path, a model or the field at fault


@dataclass(slots=True)
class RequestLog:
    """What is known about one request so far."""

    id: str
    method: str
    path: str  # as the client wrote it
    started: float = field(default_factory=time.monotonic)
    route: str = "other"  # the pattern that the path matched
    key_name: str = ""
    status: int = CLIENT_LEFT  # for a stream, how it ended and not how it began
    error_code: str = ""
    error_message: str = ""  # for a trace only, since it may quote the conversation
    param: str = ""
    engine_status: int | None = None
    asked_model: str = ""  # as the client wrote it
    model: str = ""
    reply_id: str = ""
    stream: bool = False
    generation: Generation | None = None  # once it is prepared
    restored_thoughts: int = 0
    relayed_usage: Usage = field(default_factory=Usage)
    first_token: float | None = None  # seconds after the start
    _failures: list[BaseException] = field(default_factory=list)

    @property
    def usage(self) -> Usage:
        if self.generation:
            return self.generation.usage
        return self.relayed_usage

    def record_first_token(self) -> None:
        self.first_token = time.monotonic() - self.started

    def record_failure(self, error: Exception) -> ApiError:
        """Notes why the request failed, and gives the error that its client may see."""
        self._failures.append(error)
        if not isinstance(error, ApiError):
            log.error("request %s failed", self.id, exc_info=error)
            error = ApiError(500, f"The gateway failed. Its log has the cause, under {self.id}.", code="internal_error")
        self.status = error.status
        self.error_code = error.code or ""
        self.error_message = error.message
        self.param = error.param or ""
        self.engine_status = error.engine_status
        return error

    def report(self, metrics: Metrics) -> LogLine:
        """Counts the request in the metrics, logs its line, and gives that line."""
        line = self._line()
        metrics.count(self.route, line)
        if self.first_token is not None:
            metrics.first_token(self.model).observe(self.first_token)
        if self.path in _PROBES and self.status == 200:
            requests_log.debug(encode(line).decode())
        else:
            requests_log.info(encode(line).decode())
        return line

    def release(self) -> None:
        """Lets go of the conversation. The frames in an error's traceback would keep it until the next collection."""
        self.generation = None
        while self._failures:
            error = self._failures.pop()
            if error.__traceback__:
                error.__traceback__ = None
                self._failures += filter(None, (error.__cause__, error.__context__))

    def _line(self) -> LogLine:
        line = LogLine(
            time=round(time.time(), 3),
            id=self.id,
            method=self.method,
            path=self.path[:_LONGEST_NAME],
            status=self.status,
            ms=_milliseconds(time.monotonic() - self.started),
            key=self.key_name,
            error=self.error_code,
            param=self.param[:_LONGEST_NAME],
            engine_status=self.engine_status,
            model=self.model,
            restored_thoughts=self.restored_thoughts,
            reply_id=self.reply_id,
        )
        if self.asked_model != self.model:
            line.asked_model = self.asked_model[:_LONGEST_NAME]
        if self.model:
            usage = self.usage
            line.stream = self.stream
            line.tokens = TracedTokens(usage.prompt, usage.cached, usage.reasoning, usage.completion - usage.reasoning)
        if self.first_token is not None:
            line.first_token_ms = _milliseconds(self.first_token)
        if self.generation:
            _add_outcome(line, self.generation)
        return line


def _add_outcome(line: LogLine, generation: Generation) -> None:
    line.finish = generation.finish
    failed_calls = generation.failed_calls
    line.cut_calls = failed_calls.count("cut")
    line.malformed_calls = failed_calls.count("malformed")
    line.off_schema_calls = failed_calls.count("off_schema")
    for kind in generation.recoveries:
        line.recoveries[kind] = line.recoveries.get(kind, 0) + 1
    line.broken_loops = generation.broken_loops
    for name in generation.ignored_fields[:_MOST_IGNORED_FIELDS]:
        line.ignored_fields.append(name[:_LONGEST_FIELD_NAME])


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
