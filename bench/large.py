"""A model whose one tensor is over 2 GiB. It needs 20 GB of memory and 15 GB of disk."""

import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from bench.common import Table, read_metrics
from bench.processes import Process, job, peak_mb, wait_for

SIDE = 25_000
ROUNDS = 8
JOB = f"""
model: {{input: [{SIDE}], layers: [linear: {{name: fc, out_features: {SIDE}}}]}}
data: {{train: {{features: x.npy, labels: y.npy}}}}
training: {{epochs: {ROUNDS}, slots: 1, batch_size: 4}}
optimizer: {{type: sgd, lr: 0.0005}}
checkpoint: {{every_rounds: 2, keep: 1}}
"""
MODEL_MB = 4 * SIDE * (SIDE + 1) / 2**20
# docs/performance.md's formula, for one worker and an optimizer without state.
FORMULA_MB = (3 + 1) * MODEL_MB


def peak_until_exit(server: Process) -> float:
    peak = 0.0
    while server.poll() is None:
        with contextlib.suppress(OSError, StopIteration):  # It has just ended.
            peak = peak_mb(server.pid)
        time.sleep(0.02)
    return peak


def last_row(out: Path) -> NDArray[np.float32]:
    with safe_open(out / "model.safetensors", "numpy") as model:
        return np.array(model.get_slice("fc.weight")[SIDE - 1 :][0])


def train(path: Path, transport: str, interrupt: bool) -> tuple[list[str], NDArray[np.float32]]:
    with job(path) as run:
        flags = [f"--transport={transport}", "--lease=60"]
        server = run.server(*flags)
        run.worker()
        peak = 0.0
        if interrupt:
            run.wait_for_updates(3)
            wait_for(lambda: read_metrics(run.out, "checkpoint"))
            peak = peak_mb(server.pid)
            server.send_signal(signal.SIGKILL)
            server.wait()
            server = run.server(*flags)
        peak = max(peak, peak_until_exit(server))
        resumes = read_metrics(run.out, "resume")
        if server.returncode != 0 or len(resumes) != interrupt:
            sys.exit(f"the server ended with {server.returncode}, after {len(resumes)} resumes")
        losses = [line["train_loss"] for line in read_metrics(run.out, "epoch")]
        label = f"`--transport {transport}`"
        label += f", killed, and resumed at update {resumes[0]['updates']}" if resumes else ""
        memory = f"**{peak / FORMULA_MB:.2f}** ({peak:,.0f} MB)"
        return [label, memory, f"{losses[0]:.3f} to {losses[-1]:.3f}"], last_row(run.out)


def large(_runs: int) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        features = np.random.default_rng(1).normal(size=(4, SIDE)).astype(np.float32)
        np.save(Path(folder, "x.npy"), features)
        np.save(Path(folder, "y.npy"), np.arange(SIDE - 4, SIDE))
        path = Path(folder, "large.yaml")
        path.write_text(JOB)
        baseline, expected = train(path, "auto", interrupt=False)
        faulted, actual = train(path, "grpc", interrupt=True)
    if not np.array_equal(actual, expected):
        sys.exit("the resumed run's model differs")
    # The last example is of the last class, whose output starts with a deviation of 0.6.
    if actual @ features[-1] < 5:
        sys.exit("the last row has not learnt its class")
    return [
        ["2.5 GB, one run each", "the server's peak over the formula", "loss"],
        baseline,
        faulted,
    ]
