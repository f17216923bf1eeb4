"""Runs bench/torchrun_train.py on two workers, under torchrun."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.common import FASHION_MNIST
from bench.processes import Process


class Step(NamedTuple):
    time: float
    rank: int
    pid: int
    done: int  # Steps so far, with this one.


@dataclass
class Torchrun:
    launcher: Process
    log: Path

    def steps(self) -> list[Step]:
        rows = [line.split() for line in self.log.read_text().split("\n")[:-1]]
        return [Step(float(moment), *map(int, rest)) for moment, *rest in rows]


@contextlib.contextmanager
def torchrun(*flags: str) -> Iterator[Torchrun]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps")
        log.touch()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--max-restarts=1000", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        command += [f"--log-dir={folder}", "--module", "bench.torchrun_train"]
        command += [FASHION_MNIST, folder, *flags]
        # With a shared store, a restart can take more than a minute.
        settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(
            command, env=os.environ | settings, stderr=subprocess.DEVNULL
        ) as launcher:
            try:
                yield Torchrun(launcher, log)
            finally:
                launcher.terminate()
