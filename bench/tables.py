"""Tables beside TorchRec and PyTorch's RPC server, and at 100 million rows.

docs/performance.md gives each part's method.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import torch

from bench import click_model
from bench.click_model import DIM, FIELDS, LR
from bench.common import (
    BINARY,
    ROOT,
    Table,
    in_turns,
    median,
    ratios,
    read_metrics,
    run_parts,
    spread,
)
from bench.network import isolate, isolated
from bench.processes import Process, job, memory_mb, peak_mb, wait_for

WORKERS = 2
BATCH = 2048
STEPS = 200
PEER_PYTHON = ROOT / "dist/torchrec/bin/python"


def install_torchrec() -> None:
    """Beside the tests' PyTorch, in the release that matches it."""
    if (PEER_PYTHON.parents[1] / "complete").exists():
        return
    venv = [sys.executable, "-m", "venv", "--system-site-packages", PEER_PYTHON.parents[1]]
    subprocess.run(list(map(str, venv)), check=True)
    install = [str(PEER_PYTHON), "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, "--no-deps", "torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0"], check=True)
    subprocess.run(
        [*install, "iopath", "pyre-extensions", "tensordict", "torchmetrics"], check=True
    )
    (PEER_PYTHON.parents[1] / "complete").touch()


def write_job(folder: Path, ids: Any, labels: Any, rule: str, **data: object) -> Path:
    """The click model on these rows, with a column for each field."""
    folder.mkdir(exist_ok=True)
    columns = {f"field{i}": ids[:, i] for i in range(FIELDS)}
    pyarrow.parquet.write_table(
        pyarrow.table({**columns, "click": labels}), folder / "clicks.parquet"
    )
    layers: list[object] = [{"embedding": {"name": "ids", "dim": DIM}}]
    for width in (128, 64):
        layers += [{"linear": {"out_features": width}}, "relu"]
    settings = {
        "model": {"layers": [*layers, {"linear": {"out_features": 1}}]},
        "loss": "bce_with_logits",
        "data": {
            "train": {"path": "clicks.parquet"},
            "label": "click",
            "categorical": list(columns),
            **data,
        },
        "training": {"slots": WORKERS, "batch_size": BATCH},
        "optimizer": {"type": "adagrad", "lr": LR},
        "tables": {"ids": {"optimizer": {"type": rule, "lr": LR}}},
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    return folder / "job.yaml"


def printed_speed(*command: object) -> float:
    result = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(result.stderr)
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("{"))
    return float(json.loads(line)["examples_per_second"])


def clicks(runs: int) -> Table:
    parser = argparse.ArgumentParser()
    click_model.add_arguments(parser)
    size = [f"--steps={STEPS}", f"--batch={BATCH}"]
    args = parser.parse_args(size)
    batches = [batch for rank in range(WORKERS) for batch in click_model.make_batches(args, rank)]
    ids, labels = (torch.cat(part).numpy() for part in zip(*batches, strict=True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = write_job(
            folder, ids, labels, "adagrad", shuffle=False, partition="disjoint_contiguous"
        )
        train = [BINARY, "train", f"--workers={WORKERS}", f"--out={folder}/out", "--overwrite"]

        def native(*flags: str) -> float:
            subprocess.run([*train, "--device=cpu", *flags, path], check=True, capture_output=True)
            return float(
                json.loads((folder / "out/summary.json").read_text())["examples_per_second"]
            )

        script = [*train, "--insecure", "--", sys.executable, "-m", "bench.click_script", *size]
        torchrec, rpc, *ours = in_turns(
            runs,
            lambda: printed_speed(PEER_PYTHON, "-m", "bench.click_peer", "torchrec", *size),
            lambda: printed_speed(sys.executable, "-m", "bench.click_peer", "rpc", *size),
            lambda: native("--insecure"),
            native,
            lambda: printed_speed(*script),
        )
    rows = [["", "examples/s", "÷ TorchRec", "÷ the RPC server"]]
    rows += [
        ["TorchRec", median(torchrec, ",.0f"), "", ""],
        ["PyTorch's RPC server", median(rpc, ",.0f"), "", ""],
    ]
    for title, speeds in zip(["native", "native, with TLS", "Python"], ours, strict=True):
        over_peers = [spread(ratios(speeds, peer), ".2f") for peer in (torchrec, rpc)]
        rows.append([f"Accrual, {title}", median(speeds, ",.0f"), *over_peers])
    return rows


class AtSize(NamedTuple):
    round_ms: float
    bytes_a_row: float
    checkpoint_percent: float  # What it adds to the servers' memory.
    checkpoint_seconds: float
    delta_ratio: float  # Its bytes, over those of the rows that changed.


def run_at_size(path: Path, examples: int) -> AtSize:
    """The first epoch makes all rows. Each later one touches each once, in a random order."""
    measured, delta_rounds = 300, 20
    epoch = examples // (WORKERS * BATCH)
    base_at = epoch * (2 + measured // epoch) + 10 if epoch < measured else epoch + 2 * measured
    with job(path, "training.epochs=1000") as run:

        def start(checkpoint_at: int) -> tuple[list[Process], list[Process]]:
            flags = [f"--set=checkpoint.every_rounds={checkpoint_at}", f"--min-workers={WORKERS}"]
            return run.servers(2, *flags), [run.worker() for _ in range(WORKERS)]

        def reach(updates: int) -> tuple[float, int]:
            while (now := run.status().get("updates", 0)) < updates:
                time.sleep(0.25)
            return time.monotonic(), now

        def await_checkpoint(after: int) -> int:
            def written() -> int:
                versions = [line["version"] for line in read_metrics(run.out, "checkpoint")]
                return int(next((version for version in versions if version > after), 0))

            return wait_for(written, seconds=1800)

        servers, workers = start(base_at)
        (began, first), (ended, last) = reach(epoch), reach(epoch + measured)
        assert run.status()["tables"][0]["rows"] == examples * FIELDS
        before = sum(memory_mb(server.pid, "VmRSS") for server in servers)
        saving = reach(base_at)[0]
        base = await_checkpoint(0)
        saving = time.monotonic() - saving
        peak = sum(peak_mb(server.pid) for server in servers)
        for process in servers + workers:
            process.kill()
            process.wait()

        start(base + delta_rounds)
        version = await_checkpoint(base)
        assert version // epoch == base // epoch, "no row has changed twice"
        files = run.out.parent.glob(f"*/checkpoints/*-{version:010}.*.rows")
        changed = (version - base) * WORKERS * BATCH * FIELDS
        return AtSize(
            round_ms=1e3 * (ended - began) / (last - first),
            bytes_a_row=before * 2**20 / (examples * FIELDS),
            checkpoint_percent=100 * (peak / before - 1),
            checkpoint_seconds=saving,
            delta_ratio=sum(file.stat().st_size for file in files) / (changed * (DIM + 1) * 4),
        )


def table_size(runs: int) -> Table:
    dice = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        jobs = []
        for rounds in (94, 940):
            examples = rounds * WORKERS * BATCH
            ids = np.stack([dice.permutation(examples) for _ in range(FIELDS)]).T
            labels = dice.integers(2, size=examples)
            jobs.append(
                (write_job(Path(name, str(rounds)), ids, labels, "rowwise_adagrad"), examples)
            )
        small, large = in_turns(runs, lambda: run_at_size(*jobs[0]), lambda: run_at_size(*jobs[1]))
    slowdown = ratios([run.round_ms for run in large], [run.round_ms for run in small])
    rows = [
        [
            "rows",
            "a round, ms",
            "÷ the smaller",
            "bytes a row",
            "a base adds to memory",
            "and takes, s",
            "a delta ÷ its rows",
        ]
    ]
    for (_, examples), results, ratio in zip(
        jobs, (small, large), ("", spread(slowdown, ".2f")), strict=True
    ):
        time_ms, size, extra, seconds, delta = (
            list(values) for values in zip(*results, strict=True)
        )
        rows.append(
            [
                f"{examples * FIELDS:,}",
                median(time_ms, ".1f"),
                ratio,
                median(size, ".1f"),
                f"{median(extra, '.1f')}%",
                median(seconds, ".0f"),
                median(delta, ".2f"),
            ]
        )
    return rows


if __name__ == "__main__":
    if not isolated():
        install_torchrec()  # While there is a network.
    isolate()
    run_parts(__doc__, [clicks, table_size])
