"""Keeps several server processes running on one socket.

uvicorn's own supervisor kills a worker that is silent for five seconds, as each is that starts on a busy machine.
"""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

log = logging.getLogger("thinkgate")
_LEAST_LIFE = 1.0  # seconds; a worker that cannot start is tried no more often than this


class Workers:
    """A number of processes that each run `serve`, which has to be picklable."""

    def __init__(self, serve: Callable[[], None], count: int) -> None:
        self._serve, self._count = serve, count
        self._processes: list[BaseProcess] = []

    def run(self) -> None:
        """Replaces each worker that dies. At SIGTERM or Ctrl+C, it lets them all finish their replies."""
        try:
            while True:
                self._fill()
                started = time.monotonic()
                wait([process.sentinel for process in self._processes])
                self._bury()
                time.sleep(max(started + _LEAST_LIFE - time.monotonic(), 0))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for process in self._processes:
                process.terminate()
            for process in self._processes:
                process.join()

    def _fill(self) -> None:
        while len(self._processes) < self._count:
            process = multiprocessing.get_context("spawn").Process(target=self._serve)
            process.start()
            self._processes.append(process)

    def _bury(self) -> None:
        for process in [process for process in self._processes if not process.is_alive()]:
            status = process.exitcode or 0
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            log.error("worker %d died of %s, and is being replaced", process.pid, cause)
            self._processes.remove(process)
