"""ResNet-20 on machines that keep dying, beside healthy DDP and beside torchrun."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.cluster import numbers
from bench.common import BINARY, ROOT, Table, in_turns, median, ratios, run_parts, spread
from bench.processes import Process, children, wait_for
from bench.torchrun import torchrun

WORKER_PERIOD, SERVER_PERIOD = 10.0, 60.0
# The second server dies after one and a half periods, and a run may be faster than the first.
WORK_SECONDS = 1.75 * SERVER_PERIOD
TORCHRUN_SECONDS = 6 * WORKER_PERIOD
# A checkpoint takes a small part of a step, and a kill then undoes half a step on average.
TORCHRUN_CHECKPOINT_STEPS = 2
STOPPED = re.compile(r"stopped with a checkpoint of update ([\d,]+)")


@dataclass
class Result:
    seconds: float
    workers_killed: int = 0
    servers_killed: int = 0
    done: float = 1  # The share of the work. If it is less, the seconds are an estimate.
    same_bytes: bool = False


class Killer:
    """Kills once a period, the first time after half of one. The candidates take turns."""

    def __init__(self, period: float, candidates: Callable[[], list[int]]) -> None:
        self._period, self._candidates, self._began_at = period, candidates, time.monotonic()
        self.kills = 0

    def kill_if_due(self) -> None:
        due = time.monotonic() >= self._began_at + (self.kills + 0.5) * self._period
        # A process may have just ended, and then its replacement is next.
        with contextlib.suppress(ProcessLookupError):
            if due and len(pids := self._candidates()) == 2:
                os.kill(pids[self.kills % 2], signal.SIGKILL)
                self.kills += 1


def kill_until_the_end(launcher: Process, killers: list[Killer], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while launcher.poll() is None and time.monotonic() < deadline:
        for killer in killers:
            killer.kill_if_due()
        time.sleep(0.05)


def pids_of(launcher: Process, word: str, second: str) -> list[int]:
    """The children with that argument. One that has an argument starting with `second` is last."""
    found = {pid: words for pid, words in children(launcher.pid).items() if word in words}
    return sorted(found, key=lambda pid: (any(w.startswith(second) for w in found[pid]), pid))


@contextlib.contextmanager
def training(*settings: str) -> Iterator[tuple[Process, Path]]:
    """Yields the launcher at the first update, and a folder with its `log` and its `out`."""
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        command = [BINARY, "train", str(ROOT / "examples/resnet20.yaml"), f"--out={name}/out"]
        command += ["--workers=2", "--lanes=1", "--threads=1", "--device=cpu", "--standbys=1"]
        command += ["--max-restarts=1000", "--insecure"]  # The peers speak plain text too.
        shared = ["training.epochs=1000", "schedule=null", "data.validation=null"]
        command += [f"--set={setting}" for setting in [*shared, *settings]]
        metrics = Path(name, "out/metrics.jsonl")
        with subprocess.Popen(command, stdout=log, stderr=log) as launcher:
            try:
                wait_for(lambda: metrics.exists() and '"progress"' in metrics.read_text())
                yield launcher, Path(name)
            finally:
                launcher.terminate()


def undisturbed() -> tuple[int, bytes]:
    """Returns the steps that this host makes in WORK_SECONDS, and the model after them."""
    with training() as (launcher, folder):
        time.sleep(WORK_SECONDS)
        launcher.terminate()
        launcher.wait()
        model = folder / "model.safetensors"
        subprocess.run([BINARY, "export", folder / "out", model], stdout=sys.stderr, check=True)
        (steps,) = numbers(STOPPED, (folder / "log").read_text())
        return steps, model.read_bytes()


def ours(steps: int, expected: bytes) -> Result:
    began_at = time.monotonic()
    with training(f"training.max_updates={steps}") as (launcher, folder):
        workers = Killer(WORKER_PERIOD, lambda: pids_of(launcher, "worker", "--index=1"))
        servers = Killer(SERVER_PERIOD, lambda: pids_of(launcher, "server", "--standby-for"))
        kill_until_the_end(launcher, [workers, servers], 10 * WORK_SECONDS)
        seconds = time.monotonic() - began_at
        log = (folder / "log").read_text()
        # Each server that was killed must have been the leader.
        if launcher.poll() != 0 or log.count("took shard 0 over") != servers.kills:
            sys.exit(f"after {servers.kills} kills of a server:\n{log}")
        same_bytes = (folder / "out/model.safetensors").read_bytes() == expected
    return Result(seconds, workers.kills, servers.kills, same_bytes=same_bytes)


def healthy_ddp(steps: int) -> Result:
    began_at = time.monotonic()
    command = [sys.executable, "-m", "bench.ddp_train", "--model=resnet20", f"--steps={steps}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return Result(time.monotonic() - began_at)


def killed_torchrun(steps: int) -> Result:
    began_at = time.time()
    flags = ["--model=resnet20", f"--steps={steps}"]
    with torchrun(*flags, f"--checkpoint-every={TORCHRUN_CHECKPOINT_STEPS}") as peer:
        first = wait_for(peer.steps)[0]
        workers = Killer(WORKER_PERIOD, lambda: sorted(children(peer.launcher.pid)))
        kill_until_the_end(peer.launcher, [workers], TORCHRUN_SECONDS)
        if peer.launcher.poll():
            sys.exit(f"torchrun has ended with {peer.launcher.returncode}")
        trained_seconds = time.time() - first.time
        done = max(step.done for step in peer.steps()) / steps
    return Result(first.time - began_at + trained_seconds / done, workers.kills, done=done)


def extent(counts: list[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def spot(runs: int) -> Table:
    steps, expected = undisturbed()
    sides = in_turns(
        runs,
        lambda: ours(steps, expected),
        lambda: healthy_ddp(steps),
        lambda: killed_torchrun(steps),
    )
    seconds = [[result.seconds for result in side] for side in sides]
    same = sum(result.same_bytes for result in sides[0])
    done = median([result.done for result in sides[2]], ".0%")
    names = [
        f"Accrual, with an undisturbed run's bytes in {same} of {runs}",
        "DDP, healthy",
        f"torchrun, estimated from the {done} that it did in {TORCHRUN_SECONDS:.0f} s",
    ]
    title = f"{steps} steps, {runs} runs with PyTorch {version('torch')}"
    rows = [[title, "its time over Accrual's", "s", "workers killed", "servers killed"]]
    for name, side, times in zip(names, sides, seconds, strict=True):
        ratio = "" if side is sides[0] else spread(ratios(times, seconds[0]), ".2f")
        kills = [[r.workers_killed for r in side], [r.servers_killed for r in side]]
        rows.append([name, ratio, median(times, ".0f"), *map(extent, kills)])
    return rows


if __name__ == "__main__":
    run_parts(__doc__, [spot], runs=3)
