"""What audits cost, and how soon they find a faulty worker."""

import contextlib
import functools
import itertools
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.cluster import EPOCH, numbers
from bench.common import BINARY, Table, in_turns, ratios, run_parts, spread
from bench.processes import job, wait_for
from tests.bit_flips import FlippingProxy

EXIT_FAULTY = 63
ROUNDS_IN_AN_EPOCH, EPOCHS = 10, 600
TINY_JOB = """
model: {input: [4], layers: [linear: {out_features: 8}, tanh, linear: {out_features: 2}]}
data: {train: {features: x.npy, labels: y.npy}}
training: {slots: 3, batch_size: 2}
optimizer: {type: adam}
"""


@dataclass
class Timing:
    seconds: float
    audited: float  # The share of the rounds.
    setting: float


def timing(example: str, *settings: str) -> Timing:
    with job(example, "training.epochs=1", "data.validation=null", *settings) as run:
        server = run.server("--min-workers=2")
        run.worker()
        run.worker()
        server.wait()
        summary = run.summary()
        (setting,) = re.findall(r"audit: (\S+)", (run.out / "job.yaml").read_text())
    audited = summary["audited_rounds"] / summary["updates"]
    return Timing(summary["training_seconds"], audited, float(setting))


def cost_of(name: str, example: str, runs: int) -> list[str]:
    usual, never, always = in_turns(
        runs,
        functools.partial(timing, example),
        functools.partial(timing, example, "training.audit=0"),
        functools.partial(timing, example, "training.audit=1"),
    )
    plain = [each.seconds for each in never]
    extra = [(a.seconds / b - 1) / a.audited for a, b in zip(always, plain, strict=True)]
    lost = [100 * (1 - 1 / (1 + usual[0].setting * rounds)) for rounds in extra]
    direct = ratios(plain, [each.seconds for each in usual])
    return [name, spread(extra, ".2f"), spread(lost, ".2f"), spread(direct, ".3f")]


def audit_cost(runs: int) -> Table:
    header = [f"audits, {runs} runs", "an audit's time, in rounds", "so the default costs, %"]
    header += ["speed with the default over that with none"]
    return [header, cost_of("lenet5", "quickstart", runs), cost_of("mlp", "mlp", runs)]


@dataclass
class Hunt:
    barred: bool
    same_bytes: bool
    rounds: int


def hunt(path: Path, seed: int) -> Hunt:
    settings = [f"seed={seed}", f"training.epochs={EPOCHS}"]
    with job(path, *settings) as clean:
        server = clean.server()
        clean.worker()
        server.wait()
        expected = (clean.out / "model.safetensors").read_bytes()
    with job(path, *settings) as run, contextlib.ExitStack() as stack:
        server = run.server("--min-workers=3")
        address = wait_for(run.address)

        def worker(name: str, flips_every: int) -> subprocess.Popen[bytes]:
            proxy = stack.enter_context(FlippingProxy(address, flips_every))
            flags = ["--insecure", "--transport=grpc", "--no-overlap", "--lanes=1", "--device=cpu"]
            return run.start(
                BINARY, "worker", f"--server={proxy.address}", f"--name={name}", *flags
            )

        faulty = worker("flipper", 10)
        # Through proxies too, or the faulty one would be too slow for any slot.
        for name in ("first", "second"):
            worker(name, sys.maxsize)
        server.wait()
        named = [name.split()[-1] for name in run.summary()["faulty_workers"]]
        before = run.log().partition("computes wrong numbers")[0]
        return Hunt(
            barred=named == ["(flipper)"] and faulty.wait() == EXIT_FAULTY,
            same_bytes=(run.out / "model.safetensors").read_bytes() == expected,
            rounds=ROUNDS_IN_AN_EPOCH * (max(numbers(EPOCH, before), default=0) + 1),
        )


def faulty_worker(runs: int) -> Table:
    seeds = itertools.count(1)
    with tempfile.TemporaryDirectory() as folder:
        x = np.random.default_rng(0).normal(size=(6 * ROUNDS_IN_AN_EPOCH, 4)).astype(np.float32)
        np.save(Path(folder, "x.npy"), x)
        np.save(Path(folder, "y.npy"), (x.sum(1) > 0).astype(np.int64))
        Path(folder, "job.yaml").write_text(TINY_JOB)
        (hunts,) = in_turns(runs, lambda: hunt(Path(folder, "job.yaml"), next(seeds)))
    rounds = [float(each.rounds) for each in hunts if each.barred]
    return [
        [f"a faulty worker, {runs} seeds", "measured"],
        ["runs that named and barred it, and no other", f"**{len(rounds)}**"],
        ["within so many rounds", spread(rounds, ",.0f") if rounds else ""],
        ["runs with a clean run's bytes", f"**{sum(each.same_bytes for each in hunts)}**"],
    ]


if __name__ == "__main__":
    run_parts(__doc__, [audit_cost, faulty_worker])
