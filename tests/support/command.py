"""Runs `thinkgate` in a process of its own, forked from one that has already done the second of imports."""

import multiprocessing
import os
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [__name__, "thinkgate.cli.check", "thinkgate.cli.offline", "thinkgate.cli.serve", "thinkgate.store.redis"]
)


class ForkedCommand:
    """The part of subprocess.Popen that the tests use. The standard streams are files, given by their paths."""

    def __init__(self, arguments, env, stdin=os.devnull, stdout=os.devnull, stderr=None):
        self._process = _FORKS.Process(target=_main, args=([*map(str, arguments)], env, stdin, stdout, stderr))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


def _main(arguments, env, *streams):
    from thinkgate.cli import main

    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        if path:
            mode = os.O_WRONLY | os.O_CREAT if number else os.O_RDONLY
            os.dup2(os.open(path, mode), number)
    sys.stdin = os.fdopen(0)
    main(arguments)
