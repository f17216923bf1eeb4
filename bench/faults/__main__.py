"""Strikes BSP jobs with random faults, and compares each model with an undisturbed run's.

Every process has a host of its own, and every shard a small disk of its own.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench import network
from bench.common import ROOT, write_section
from bench.faults.jobs import KINDS, write_jobs
from bench.faults.report import Outcome, report
from bench.faults.run import Failure, Run, Setup, Site, largest_layout, models_of, summary_of
from bench.faults.strikes import Striker
from tests import bucket

TICK_SECONDS = 0.02
BUCKET = "faults"
Models = dict[Path, bytes]


def finished(run: Run, patience: float) -> bool:
    if time.monotonic() > run.advanced_at + patience:
        run.note_statuses()
        raise Failure(f"it hangs after epoch {run.epoch}")
    return run.tend()


def undisturbed(kind: str, site: Site, prefix: str, folder: Path, patience: float) -> Models:
    with Run(Setup(0, kind), site, prefix, folder / kind) as run:
        run.start()
        while not finished(run, patience):
            time.sleep(TICK_SECONDS)
        return models_of(run.output())


def check(run: Run, out: Path, expected: Models) -> int:
    """Returns the audited rounds."""
    try:
        summary, models = summary_of(out), models_of(out)
    except FileNotFoundError as error:
        raise Failure(f"it has finished without {error.filename}") from None
    if summary["faulty_workers"]:
        raise Failure(f"it accuses {summary['faulty_workers']}")
    if not summary["exact"]:
        raise Failure(f"it is not exact: {summary['inexact_reasons']}")
    if models != expected:
        raise Failure("its model differs")
    run.verify()
    return int(summary["audited_rounds"])


def conclude(run: Run, striker: Striker, failure: str, expected: Models, logs: Path) -> Outcome:
    run.stop()
    striker.repair_all()
    out = run.output()
    outcome = Outcome(run.setup, striker.landed(), run.takeovers, run.rollbacks, failure=failure)
    try:
        outcome.audited_rounds = 0 if failure else check(run, out, expected)
    except Failure as error:
        outcome.failure = str(error)
    print(f"{run.setup}: {outcome.faults.total()} faults", file=sys.stderr)
    if outcome.failure:
        kept = logs / f"seed-{run.setup.seed}"
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(run.folder, kept)
        print(f"FAILED, with --seed={run.setup.seed}: {outcome.failure}", file=sys.stderr)
        print(f"Its logs and files are in {kept}", file=sys.stderr)
    run.close()
    shutil.rmtree(run.folder)
    return outcome


def strike_runs(
    args: argparse.Namespace,
    site: Site,
    prefixes: list[str],
    folder: Path,
    expected: dict[str, Models],
) -> list[Outcome]:
    """Each prefix has one run at a time. Runs mostly wait, so one thread tends them all."""
    seeds = itertools.count(args.seed)
    outcomes: list[Outcome] = []
    running: dict[str, tuple[Run, Striker]] = {}

    def wants_faults() -> bool:
        count = sum(striker.landed().total() for _, striker in running.values())
        return bool(count + sum(each.faults.total() for each in outcomes) < args.faults)

    with contextlib.ExitStack() as stack:
        while (striking := wants_faults()) or running:
            for prefix in prefixes:
                if prefix not in running and striking:
                    setup = Setup.of(next(seeds))
                    run = stack.enter_context(Run(setup, site, prefix, folder / f"run{setup.seed}"))
                    running[prefix] = run, Striker(run)
                    run.start()
            for prefix, (run, striker) in list(running.items()):
                try:
                    over, failure = finished(run, args.patience), ""
                except Failure as error:
                    over, failure = True, str(error)
                if over:
                    del running[prefix]
                    outcomes.append(
                        conclude(run, striker, failure, expected[run.setup.kind], args.logs)
                    )
                    continue
                striker.repair_if_due()
                if striking:
                    striker.strike_if_due()
            time.sleep(TICK_SECONDS)
    return outcomes


def isolate() -> None:
    if not network.isolated():  # While there is a network.
        install = ["bash", "-c", "source scripts/env.sh; ensure_env environment-store.yml"]
        subprocess.run(install, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    network.isolate()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


@contextlib.contextmanager
def folder_in_memory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        network.run(f"mount -t tmpfs tmpfs {name}")
        try:
            yield Path(name)
        finally:
            network.run(f"umount --lazy {name}")


def measure(args: argparse.Namespace, folder: Path) -> list[Outcome]:
    site = Site(network.Network(folder), folder / "jobs")
    site.network.join()
    prefixes = [f"n{index}-" for index in range(args.side_by_side)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(bucket.isolate())
        # The store is slow to start.
        store = stack.enter_context(concurrent.futures.ThreadPoolExecutor()).submit(bucket.Store)
        stack.callback(lambda: store.result().close())
        write_jobs(site.jobs)
        for prefix in prefixes:
            for host in largest_layout(prefix).hosts:
                site.network.add(host)
        expected = {k: undisturbed(k, site, prefixes[0], folder, args.patience) for k in KINDS}
        store.result().request("PUT", f"/{BUCKET}")
        shared = stack.enter_context(bucket.Bucket(store.result(), BUCKET))
        shared.upload(site.jobs, "jobs")
        return strike_runs(args, Site(site.network, site.jobs, shared), prefixes, folder, expected)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; the others count on")
    parser.add_argument("--side-by-side", type=int, default=4, help="runs at once")
    parser.add_argument("--patience", type=float, default=90, help="seconds that make a hang")
    parser.add_argument("--logs", type=Path, default=ROOT / "dist/faults", help="of failed runs")
    parser.add_argument("--write", action="store_true", help="update docs/fault-tolerance.md")
    args = parser.parse_args()
    isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no process is left.
    with folder_in_memory() as folder:
        outcomes = measure(args, folder)
    print(text := report(outcomes))
    if args.write:
        write_section("fault-tolerance.md", "faults", text)
    if failed := [each.setup.seed for each in outcomes if each.failure]:
        sys.exit(f"the runs of these seeds have failed: {failed}")
    if not any(each.audited_rounds for each in outcomes):
        sys.exit("no round was audited, so no worker could have been accused")


if __name__ == "__main__":
    main()
