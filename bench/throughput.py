"""Accrual against PyTorch DDP: 2 workers of 1 thread each, BSP, in interleaved pairs of runs."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from bench.common import (
    BINARY,
    FASHION_MNIST,
    ROOT,
    hardware,
    markdown_table,
    read_metrics,
    write_section,
)

JOBS = {"lenet5": "quickstart", "lenet": "lenet", "mlp": "mlp"}
STEPS_IN_AN_EPOCH = 60_000 // 128


@dataclass
class Measurement:
    examples_per_second: float
    memory_mb: float
    first_update_seconds: float


def run_watched(command: list[str]) -> tuple[str, float]:
    """Returns the output, and the peak resident sizes of the command's children, summed, in MB."""
    peaks: dict[str, int] = {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(OSError, StopIteration):  # A process has just ended.
                for pid in Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split():
                    peaks[pid] = peak_kb(pid)
                # DDP's launcher is left out, and Accrual's is counted.
                if command[0] == BINARY:
                    peaks["launcher"] = peak_kb(str(run.pid))
            time.sleep(0.2)
        output, log = run.communicate()
    if run.returncode != 0:
        sys.exit(log)
    return output, sum(peaks.values()) / 1024


def peak_kb(pid: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def run_accrual(model: str) -> Measurement:
    with tempfile.TemporaryDirectory() as out:
        command = [BINARY, "train", str(ROOT / "examples" / f"{JOBS[model]}.yaml"), "--out", out]
        command += ["--workers=2", "--lanes=1", "--threads=1", "--device=cpu"]
        command += ["--set=training.epochs=1", "--set=schedule=null", "--set=data.validation=null"]
        command += ["--set=optimizer.clip_norm=null"]
        started = time.time()
        _, memory = run_watched(command)
        speed = json.loads(Path(out, "summary.json").read_text())["examples_per_second"]
        return Measurement(speed, memory, read_metrics(Path(out), "progress")[0]["time"] - started)


def run_ddp(model: str) -> Measurement:
    command = [sys.executable, str(ROOT / "bench/ddp_train.py"), f"--model={model}"]
    started = time.time()
    output, memory = run_watched(
        [*command, f"--data={FASHION_MNIST}", f"--steps={STEPS_IN_AN_EPOCH}"]
    )
    result = json.loads(output)
    return Measurement(result["examples_per_second"], memory, result["first_update"] - started)


def compare(model: str, pairs: int) -> list[str]:
    ours: list[Measurement] = []
    theirs: list[Measurement] = []
    for pair in range(pairs):
        turns = [(ours, run_accrual), (theirs, run_ddp)]
        for results, run in turns if pair % 2 == 0 else reversed(turns):
            results.append(run(model))
        print(model, ours[-1], theirs[-1], file=sys.stderr)

    def both(value: Callable[[Measurement], float], style: str) -> str:
        return " / ".join(
            format(statistics.median(map(value, runs)), style) for runs in (ours, theirs)
        )

    def ratio(value: Callable[[Measurement], float]) -> str:
        ratios = [value(a) / value(b) for a, b in zip(ours, theirs, strict=True)]
        return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"

    return [
        model,
        ratio(lambda run: run.examples_per_second),
        both(lambda run: run.examples_per_second, ",.0f"),
        ratio(lambda run: run.memory_mb),
        both(lambda run: run.memory_mb, ".0f"),
        both(lambda run: run.first_update_seconds, ".2f"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    header = ["model", "speed ratio", "examples/s", "memory ratio", "MB", "first update, s"]
    text = markdown_table([header, *(compare(model, args.pairs) for model in args.models)])
    text += f"\n{args.pairs} pairs on {hardware()}, with PyTorch {version('torch')}.\n"
    print(text)
    if args.write:
        write_section("performance.md", "throughput", text)


if __name__ == "__main__":
    main()
