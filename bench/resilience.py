"""What faults and the guards against them cost: recovery, stragglers, checkpoints and memory."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bench.common import Table, in_turns, ratios, read_metrics, run_parts, spread
from bench.processes import Job, Process, first_update_after, job, wait_for
from bench.torchrun import Step, torchrun

ENDLESS = ("training.epochs=100000", "data.validation=null")
TINY_JOB = """
model: {input: [8], layers: [linear: {out_features: 64}, relu, linear: {out_features: 2}]}
data: {train: {features: x.npy, labels: y.npy}}
training: {epochs: 100000, slots: 2, batch_size: 4}
optimizer: {type: adam}
checkpoint: {every_seconds: 1}
"""


def kill_a_worker() -> float:
    with job("quickstart", *ENDLESS) as run:
        run.server()
        workers = [run.worker(), run.worker()]
        run.wait_for_updates(150)
        killed = time.time()
        workers[1].kill()
        return first_update_after(run.out, "left", killed)


def restart_the_server() -> float:
    with job("quickstart", *ENDLESS, "checkpoint.every_rounds=100") as run:
        server = run.server()
        run.worker()
        run.worker()
        run.wait_for_updates(150)
        server.kill()
        time.sleep(2)  # Until the workers' pause between tries is at its longest.
        started = time.time()
        run.server()
        return first_update_after(run.out, "resume", started)


def kill_a_torchrun_worker() -> float:
    with torchrun() as peer:

        def steps_of_rank_1() -> list[Step]:
            return [step for step in peer.steps() if step.rank == 1]

        victim = wait_for(lambda: steps_of_rank_1()[150:])[0].pid
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        steps = wait_for(lambda: [step for step in steps_of_rank_1() if step.pid != victim])
    return steps[0].time - killed


def recovery(runs: int) -> Table:
    ours, theirs, server = in_turns(runs, kill_a_worker, kill_a_torchrun_worker, restart_the_server)
    return [
        [f"recovery, {runs} runs", "measured"],
        ["from a worker's SIGKILL to the next update, s", spread(ours, ".3f")],
        ["the same under torchrun, s", spread(theirs, ".2f")],
        ["torchrun's over Accrual's", spread(ratios(theirs, ours), ".0f")],
        ["from a restarted server's start to the next update, s", spread(server, ".2f")],
    ]


@contextlib.contextmanager
def at_a_quarter(process: Process) -> Iterator[None]:
    done = threading.Event()

    def throttle() -> None:
        while not done.is_set():
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.006)
            process.send_signal(signal.SIGCONT)
            time.sleep(0.002)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def speed_with(mode: str, fast: bool, slow: bool) -> float:
    settings = ["training.slots=8", f"training.consistency={mode}", *ENDLESS]
    with job("quickstart", *settings) as run, contextlib.ExitStack() as stack:
        run.server()
        workers = [run.worker() for _ in range(fast + slow)]
        wait_for(
            lambda: sum(bool(w["slots"]) for w in run.status().get("workers", [])) == len(workers)
        )
        if slow:
            stack.enter_context(at_a_quarter(workers[-1]))
        since = time.time() + 1
        time.sleep(8)
        first, *_, last = (p for p in read_metrics(run.out, "progress") if p["time"] > since)
        return float((last["examples"] - first["examples"]) / (last["time"] - first["time"]))


def stragglers_under(mode: str, runs: int) -> Table:
    fast, slow, both = in_turns(
        runs,
        lambda: speed_with(mode, fast=True, slow=False),
        lambda: speed_with(mode, fast=False, slow=True),
        lambda: speed_with(mode, fast=True, slow=True),
    )
    summed = [a + b for a, b in zip(fast, slow, strict=True)]
    return [
        [f"{mode}: the slowed worker's speed over the other's", spread(ratios(slow, fast), ".2f")],
        [f"{mode}: both together over their summed speed", spread(ratios(both, summed), ".2f")],
    ]


def stragglers(runs: int) -> Table:
    header = [f"stragglers, {runs} runs", "measured"]
    return [header, *stragglers_under("bsp", runs), *stragglers_under("asp", runs)]


def mlp_speed(every_seconds: float) -> float:
    settings = ["training.epochs=1", "data.validation=null"]
    with job("mlp", *settings, f"checkpoint.every_seconds={every_seconds}") as run:
        server = run.server()
        run.worker()
        run.worker()
        server.wait()
        return float(run.summary()["examples_per_second"])


def checkpoints(runs: int) -> Table:
    usual, never, often = in_turns(
        runs, lambda: mlp_speed(5), lambda: mlp_speed(1e6), lambda: mlp_speed(0.25)
    )
    return [
        [f"checkpoints, {runs} runs", "measured"],
        [
            "speed with a checkpoint every 5 s, over that with none",
            spread(ratios(usual, never), ".3f"),
        ],
        ["the same with one every 0.25 s", spread(ratios(often, never), ".3f")],
    ]


def resident_mb(process: Process) -> float:
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory_over_rounds(path: Path) -> Table:
    with job(path) as run:
        processes = {"server": run.server(), "worker": run.worker()}
        run.worker()
        run.wait_for_updates(10_000)
        before = {name: resident_mb(process) for name, process in processes.items()}
        run.wait_for_updates(110_000)
        return [
            [f"{name} over 100,000 rounds, MB", f"{before[name]:.1f} to {resident_mb(process):.1f}"]
            for name, process in processes.items()
        ]


def memory_over_reconnects() -> Table:
    """On mlp, where one leaked buffer has 7 MB."""

    def one_more_update(run: Job) -> None:
        run.wait_for_updates(wait_for(run.status)["updates"] + 2)

    def after_each(cycle: Callable[[], Process]) -> str:
        sizes = [resident_mb(cycle()) for _ in range(140)]
        return f"{sizes[39]:.1f} to {sizes[-1]:.1f}"

    with job("mlp", *ENDLESS, "checkpoint.every_seconds=1") as run:
        server = run.server()
        worker = run.worker()

        def replace_the_worker() -> Process:
            nonlocal worker
            worker.kill()
            worker = run.worker()
            one_more_update(run)
            return server

        def replace_the_server() -> Process:
            nonlocal server
            server.kill()
            server.wait()
            server = run.server()
            one_more_update(run)
            return worker

        return [
            ["server over 100 replaced workers, MB", after_each(replace_the_worker)],
            ["worker over 100 restarted servers, MB", after_each(replace_the_server)],
        ]


def memory(_runs: int) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        features = np.random.default_rng(1).normal(size=(8000, 8)).astype(np.float32)
        np.save(Path(folder, "x.npy"), features)
        np.save(Path(folder, "y.npy"), features[:, 0] > 0)
        Path(folder, "tiny.yaml").write_text(TINY_JOB)
        rows = memory_over_rounds(Path(folder, "tiny.yaml")) + memory_over_reconnects()
    return [["memory, one run", "measured"], *rows]


if __name__ == "__main__":
    run_parts(__doc__, [recovery, stragglers, checkpoints, memory])
