"""Shards, their standbys and workers, each on a host of its own and with a log."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from bench.common import BINARY
from bench.network import Network

PORT = 7070
EPOCH = re.compile(r"epoch ([\d,]+)/.* train loss")
RESUMED = re.compile(r"(?:going on from|resuming from the checkpoint of) update (\d[\d,]*)")


def numbers(pattern: re.Pattern[str], text: str) -> list[int]:
    return [int(found.replace(",", "")) for found in pattern.findall(text)]


@dataclass(frozen=True)
class Layout:
    shards: int
    standbys: bool
    workers: int
    prefix: str = ""

    @property
    def server_hosts(self) -> list[str]:
        """The shards' second servers come last."""
        return [f"{self.prefix}server{index}" for index in range(self.shards * (1 + self.standbys))]

    @property
    def worker_hosts(self) -> list[str]:
        return [f"{self.prefix}worker{index}" for index in range(self.workers)]

    @property
    def hosts(self) -> list[str]:
        return self.server_hosts + self.worker_hosts

    @property
    def leaders(self) -> str:
        return ",".join(f"{host}:{PORT}" for host in self.server_hosts[:: self.shards])

    def shard_of(self, host: str) -> int:
        return self.server_hosts.index(host) % self.shards

    def server_command(self, host: str) -> list[str]:
        peers = [f"{first}:{PORT}" for first in self.server_hosts[: self.shards]]
        shard, own = self.shard_of(host), f"{host}:{PORT}"
        command = ["server", f"--shard={shard}", f"--peers={','.join(peers)}"]
        command += [f"--listen=0.0.0.0:{PORT}", "--linger=0"]
        second = [f"--standby-for={peers[shard]}", f"--advertise={own}"]
        return command if own in peers else command + second

    def worker_command(self) -> list[str]:
        return ["worker", f"--server={self.leaders}", "--lanes=1", "--device=cpu"]


class Running(Protocol):
    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def send_signal(self, number: int, /) -> None: ...
    def kill(self) -> None: ...


Launch = Callable[[Path], Running]


def program(
    network: Network, host: str, arguments: Sequence[str], variables: Mapping[str, str]
) -> Launch:
    def launch(log: Path) -> Running:
        with log.open("a") as output:
            command = [*network.on(host), BINARY, *arguments]
            return subprocess.Popen(
                command, env=os.environ | variables, stdout=output, stderr=output
            )

    return launch


class Member:
    """A host's process. Those that replace it write to the same log."""

    def __init__(self, host: str, folder: Path, launch: Launch) -> None:
        self.host, self._log, self._launch = host, folder / f"{host}.log", launch
        self._log.touch()
        self._read = 0
        self.start()

    def start(self) -> None:
        self.said = ""
        self.process = self._launch(self._log)

    def read(self) -> str:
        """Returns the log's new lines, and adds them to what this process has `said`."""
        with self._log.open("rb") as log:
            log.seek(self._read)
            whole, end, _ = log.read().rpartition(b"\n")
        self._read += len(whole + end)
        lines = (whole + end).decode(errors="replace")
        self.said += lines
        return lines

    def has_said(self, text: str) -> bool:
        self.read()
        if text not in self.said and self.process.poll() is not None:
            raise RuntimeError(f"{self.host} has ended:\n{self._log.read_text()[-3000:]}")
        return text in self.said

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
