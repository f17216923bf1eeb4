"""Python workers, forked from one process that has imported PyTorch, since that takes seconds."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

SCRIPT = "bench.faults.script"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([SCRIPT, "torch._dynamo"])  # An optimizer imports the second.


def _work(host: str, variables: Mapping[str, str], log: Path) -> None:
    with log.open("a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.environ.update(variables)
    importlib.import_module(SCRIPT).train(host)


class ForkedWorker:
    def __init__(self, host: str, variables: Mapping[str, str], log: Path) -> None:
        self._process = CONTEXT.Process(target=_work, args=(host, variables, log))
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self.poll() or 0

    def send_signal(self, number: int) -> None:
        if self._process.pid and self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
