"""Accrual against PyTorch DDP: 2 workers of 1 thread each, BSP, in interleaved pairs of runs."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.common import BINARY, ROOT, Table, in_turns, median, ratios, read_metrics, spread
from bench.processes import peak_mb

JOBS = {"lenet5": "quickstart", "lenet": "lenet", "mlp": "mlp"}
STEPS_IN_AN_EPOCH = 60_000 // 128
RESNET_STEPS = 60


@dataclass
class Measurement:
    examples_per_second: float
    memory_mb: float
    first_update_seconds: float


def run_watched(command: list[str]) -> tuple[str, float]:
    """Returns the output, and the peak resident sizes of the command's children, summed, in MB."""
    peaks: dict[str, float] = {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(OSError, StopIteration):  # A process has just ended.
                for pid in Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split():
                    peaks[pid] = peak_mb(int(pid))
                # DDP's launcher is left out, and Accrual's is counted.
                if command[0] == BINARY:
                    peaks["launcher"] = peak_mb(run.pid)
            time.sleep(0.2)
        output, log = run.communicate()
    if run.returncode != 0:
        sys.exit(log)
    return output, sum(peaks.values())


def run_accrual(example: str, transport: str, *flags: str) -> Measurement:
    with tempfile.TemporaryDirectory() as out:
        command = [BINARY, "train", str(ROOT / "examples" / f"{example}.yaml"), "--out", out]
        command += ["--workers=2", "--lanes=1", "--threads=1", "--device=cpu"]
        command += ["--insecure"]  # The peer speaks plain text too.
        command += ["--set=training.epochs=1", "--set=schedule=null", "--set=data.validation=null"]
        command += ["--set=optimizer.clip_norm=null", f"--transport={transport}", *flags]
        started = time.time()
        _, memory = run_watched(command)
        summary = json.loads(Path(out, "summary.json").read_text())
        if transport == "auto" and summary["pushes_shared"] < summary["updates"]:
            sys.exit("the run did not use shared memory; make room in /dev/shm")
        first_update = read_metrics(Path(out), "progress")[0]["time"] - started
        return Measurement(summary["examples_per_second"], memory, first_update)


def run_ddp(model: str, steps: int = STEPS_IN_AN_EPOCH) -> Measurement:
    command = [sys.executable, "-m", "bench.ddp_train", f"--model={model}"]
    started = time.time()
    output, memory = run_watched([*command, f"--steps={steps}"])
    result = json.loads(output)
    return Measurement(result["examples_per_second"], memory, result["first_update"] - started)


def compare(model: str, transport: str, pairs: int) -> list[str]:
    sides = in_turns(pairs, lambda: run_accrual(JOBS[model], transport), lambda: run_ddp(model))
    return row(model if transport == "auto" else f"{model}, `--transport {transport}`", sides)


def row(name: str, sides: list[list[Measurement]]) -> list[str]:
    speed = [[run.examples_per_second for run in side] for side in sides]
    memory = [[run.memory_mb for run in side] for side in sides]
    start = [[run.first_update_seconds for run in side] for side in sides]
    return [
        name,
        spread(ratios(*speed), ".2f"),
        " / ".join(median(side, ",.0f") for side in speed),
        spread(ratios(*memory), ".2f"),
        " / ".join(median(side, ".0f") for side in memory),
        " / ".join(median(side, ".2f") for side in start),
    ]


def header(pairs: int) -> list[str]:
    title = f"{pairs} pairs with PyTorch {version('torch')}"
    return [title, "speed ratio", "examples/s", "memory ratio", "MB", "first update, s"]


def throughput(pairs: int) -> Table:
    rows = [compare(model, "auto", pairs) for model in JOBS]
    return [header(pairs), *rows, compare("mlp", "grpc", pairs)]


def resnet(pairs: int) -> Table:
    # An epoch is shortened by holding the other rows back, and their validation is not timed.
    held_back = f"--set=data.validation_split={1 - RESNET_STEPS * 128 / 10_000}"
    fewer = [
        f"--set=data.train.{key}=t10k-{name}-ubyte.gz"
        for key, name in [("features", "images-idx3"), ("labels", "labels-idx1")]
    ]
    sides = in_turns(
        pairs,
        lambda: run_accrual("resnet20", "auto", held_back, *fewer),
        lambda: run_ddp("resnet20", RESNET_STEPS),
    )
    return [header(pairs), row("resnet20", sides)]
