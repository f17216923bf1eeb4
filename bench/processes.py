"""Servers and workers that a benchmark starts by hand."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.common import BINARY, ROOT, read_metrics
from bench.network import Network

Process = subprocess.Popen[bytes]


def wait_for[T](probe: Callable[[], T | None], seconds: float = 300) -> T:
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return result


def first_update_after(out: Path, event: str, since: float) -> float:
    """Each of these events is followed by a progress line at the next update."""

    def probe() -> float | None:
        marks = [line["time"] for line in read_metrics(out, event) if line["time"] > since]
        later = (line["time"] for line in read_metrics(out, "progress"))
        return next((moment for moment in later if marks and moment > marks[0]), None)

    return wait_for(probe) - since


def children(pid: int) -> dict[int, list[str]]:
    """Each child's arguments, by its process id."""
    found = {}
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended, or its child.
            for child in (thread / "children").read_text().split():
                found[int(child)] = Path(f"/proc/{child}/cmdline").read_text().split("\0")
    return found


def memory_mb(pid: int, kind: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(next(re.finditer(rf"{kind}:\s*(\d+)", status))[1]) / 1024


def peak_mb(pid: int) -> float:
    """The peak resident size, with all shared memory that the process maps."""
    return memory_mb(pid, "VmHWM")


class Job:
    """Its workers find it again after a restart. They speak plain text, as the peers do."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack, arguments: list[str]) -> None:
        self.out = folder / "out"
        self._address = folder / "address"
        self._log = folder / "log"
        self._stack = stack
        self._arguments = arguments

    def start(self, *command: str) -> Process:
        with self._log.open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _serve(
        self, prefix: Sequence[str], out: Path, *flags: str, encrypted: bool = False
    ) -> Process:
        place = [f"--out={out}", "--linger=0"]
        place += [] if encrypted else ["--insecure"]
        return self.start(*prefix, BINARY, "server", *self._arguments, *place, *flags)

    def server(self, *flags: str, encrypted: bool = False) -> Process:
        place = ["--listen=127.0.0.1:0", f"--address-file={self._address}"]
        return self._serve([], self.out, *place, *flags, encrypted=encrypted)

    def servers(self, count: int, *flags: str) -> list[Process]:
        """On fixed ports, so the network must be the benchmark's own. Shard 0 gets the flags."""
        peers = [f"127.0.0.1:{7070 + shard}" for shard in range(count)]
        self._address.write_text(peers[0])
        place = f"--peers={','.join(peers)}"
        return [self._serve([], self.out, place, "--shard=0", *flags)] + [
            self._serve([], self.out.with_name(f"shard{shard}"), place, f"--shard={shard}")
            for shard in range(1, count)
        ]

    def servers_on(self, network: Network, hosts: list[str], *flags: str) -> Process:
        """Returns shard 0, which alone gets the flags. The network is the benchmark's own."""
        peers = [f"{host}:7070" for host in hosts]
        self._address.write_text(peers[0])
        common = ["--listen=0.0.0.0:7070", f"--peers={','.join(peers)}"]
        for shard, host in enumerate(hosts[1:], 1):
            self._serve(network.on(host), self.out.with_name(host), *common, f"--shard={shard}")
        return self._serve(network.on(hosts[0]), self.out, *common, "--shard=0", *flags)

    def worker(self, prefix: Sequence[str] = (), *more: str) -> Process:
        flags = [f"--server-file={self._address}", "--lanes=1", "--device=cpu", "--insecure"]
        return self.start(*prefix, BINARY, "worker", *flags, *more)

    def address(self) -> str:
        """Empty until there is a server."""
        return self._address.read_text().strip() if self._address.exists() else ""

    def log(self) -> str:
        """Of all of its processes."""
        return self._log.read_text()

    def summary(self) -> dict[str, Any]:
        return dict(json.loads((self.out / "summary.json").read_text()))

    def status(self, prefix: Sequence[str] = ()) -> dict[str, Any]:
        """Empty while there is no server."""
        command = [*prefix, BINARY, "status", self.address(), "--json", "--insecure"]
        answer = subprocess.run(command, capture_output=True)
        return dict(json.loads(answer.stdout or "{}"))

    def wait_for_updates(self, count: int, prefix: Sequence[str] = ()) -> None:
        wait_for(lambda: self.status(prefix).get("updates", 0) >= count, seconds=1800)


@contextlib.contextmanager
def job(path: Path | str | None, *settings: str) -> Iterator[Job]:
    """`path` may be the name of an example, or none for a script's job. Kills what is left."""
    file = path if isinstance(path, Path) else ROOT / "examples" / f"{path}.yaml"
    arguments = [*([str(file)] if path else []), *(f"--set={setting}" for setting in settings)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Job(Path(folder), stack, arguments)
