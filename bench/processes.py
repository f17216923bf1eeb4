"""Servers and workers that a benchmark starts by hand."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench.common import BINARY, ROOT

Process = subprocess.Popen[bytes]


def wait_for[T](probe: Callable[[], T | None], seconds: float = 300) -> T:
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return result


class Job:
    """A job with one server. Its workers find it again after a restart."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack, arguments: list[str]) -> None:
        self.out = folder / "out"
        self._address = folder / "address"
        self._stack = stack
        self._arguments = arguments

    def _start(self, *arguments: str) -> Process:
        quiet = subprocess.DEVNULL
        process = subprocess.Popen([BINARY, *arguments], stdout=quiet, stderr=quiet)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def server(self) -> Process:
        place = ["--listen=127.0.0.1:0", f"--address-file={self._address}", f"--out={self.out}"]
        return self._start("server", *self._arguments, *place, "--linger=0")

    def worker(self) -> Process:
        return self._start("worker", f"--server-file={self._address}", "--lanes=1", "--device=cpu")

    def status(self) -> dict[str, Any]:
        """Empty while there is no server."""
        address = self._address.read_text().strip() if self._address.exists() else ""
        answer = subprocess.run([BINARY, "status", address, "--json"], capture_output=True)
        return dict(json.loads(answer.stdout or "{}"))

    def wait_for_updates(self, count: int) -> None:
        wait_for(lambda: self.status().get("updates", 0) >= count, seconds=1800)


@contextlib.contextmanager
def job(path: Path | str, *settings: str) -> Iterator[Job]:
    """`path` may be the name of an example. Kills what is left at the end."""
    file = path if isinstance(path, Path) else ROOT / "examples" / f"{path}.yaml"
    arguments = [str(file), *(f"--set={setting}" for setting in settings)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Job(Path(folder), stack, arguments)
