"""One request's record: it becomes the log line and the metrics. It holds no key and no text of a conversation."""

import logging
import time
from dataclasses import dataclass, field

from msgspec.json import encode

from ..core.request import Json
from ..pipeline.generation import Generation
from .metrics import Metrics

log = logging.getLogger("thinkgate.requests")
CLIENT_LEFT = 499


@dataclass(slots=True)
class RequestLog:
    id: str
    method: str
    path: str
    started: float = field(default_factory=time.monotonic)
    owner: str | None = None  # stands for the API key; None until one is accepted
    route: str = "other"
    status: int = CLIENT_LEFT  # for a stream, how it ended and not how it began
    error: str | None = None
    generation: Generation | None = None
    first_token: float | None = None

    def report(self, metrics: Metrics) -> None:
        model = self.generation.model.name if self.generation else ""
        line: Json = {"time": round(time.time(), 3), "id": self.id, "method": self.method, "path": self.path[:200]}
        line |= {"status": self.status, "ms": round((time.monotonic() - self.started) * 1000, 1)}
        metrics.requests.labels(self.route, model, self.status).inc()
        if self.error:
            line["error"] = self.error
        if self.generation:
            usage, failed_calls = self.generation.usage, self.generation.failed_calls
            tokens = {"prompt": usage.prompt, "cached": usage.cached, "reasoning": usage.reasoning}
            tokens["answer"] = usage.completion - usage.reasoning
            line |= {"model": model, "stream": self.generation.request.stream, "tokens": tokens}
            for kind, count in tokens.items():
                metrics.tokens.labels(model, kind).inc(max(count, 0))
            for reason, count in failed_calls.items():
                metrics.failed_calls.labels(model, reason).inc(count)
                line[f"{reason}_calls"] = count
        if self.first_token is not None:
            metrics.first_token.labels(model).observe(self.first_token)
            line["first_token_ms"] = round(self.first_token * 1000, 1)
        is_probe = self.path in ("/health", "/ready", "/metrics") and self.status == 200
        log.log(logging.DEBUG if is_probe else logging.INFO, encode(line).decode())
