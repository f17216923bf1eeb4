"""Drives the simulated servers, with standbys, through seeded schedules of faults on all cores."""

import argparse
import concurrent.futures
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.common import ROOT, markdown_table, write_section

TARGET = "//server/simulation:simulation_test"
COMMAND = ["bazel-bin/server/simulation/simulation_test", "--gtest_filter=*StandbysLoseNoUpdate/0"]
BATCH = 10_000


class Failure(Exception):
    pass


def simulate(seeds: range, *flags: str) -> subprocess.CompletedProcess[str]:
    variables = {"SIMULATION_SEED": str(seeds.start), "SIMULATION_SCHEDULES": str(len(seeds))}
    return subprocess.run(
        [*COMMAND, *flags], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def seed_that_crashes(seeds: range) -> int:
    while len(seeds) > 1:
        first, second = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
        seeds = first if simulate(first).returncode < 0 else second
    return seeds.start


def takeovers_in(seeds: range) -> int:
    """Returns in how many of the schedules a standby took over."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        done = simulate(seeds, f"--gtest_output=json:{results}")
        if done.returncode == 0:
            (test,) = json.loads(results.read_text())["testsuites"][0]["testsuite"]
            return int(test["telling"])
    output = (done.stdout + done.stderr)[-4000:]
    if named := re.search(r"SIMULATION_SEED=(\d+)", done.stdout):
        seed = int(named[1])
    elif done.returncode < 0:
        seed = seed_that_crashes(seeds)
    else:
        raise Failure(f"{output}\nThe seeds of {seeds} fail together.")
    again = f"SIMULATION_SEED={seed} {COMMAND[0]} '{COMMAND[1]}'"
    raise Failure(f"{output}\nSeed {seed} fails. This repeats it, with the log:\n{again}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first; the others count on")
    parser.add_argument("--write", action="store_true", help="update docs/fault-tolerance.md")
    args = parser.parse_args()
    subprocess.run(["scripts/bazel", "build", TARGET], cwd=ROOT, check=True)
    cores = len(os.sched_getaffinity(0))
    seeds = range(args.seed, args.seed + args.schedules)
    count = min(len(seeds), cores * math.ceil(len(seeds) / BATCH / cores))
    batches = [seeds[len(seeds) * i // count : len(seeds) * (i + 1) // count] for i in range(count)]
    takeovers = 0
    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        try:
            for batch, found in zip(batches, pool.map(takeovers_in, batches), strict=True):
                takeovers += found
                print(f"seeds {seeds.start:,} to {batch[-1]:,} have passed", file=sys.stderr)
        except Failure as failure:
            pool.shutdown(cancel_futures=True)
            sys.exit(str(failure))
    header = ["seeds", "schedules that kept every invariant", "those in which a standby took over"]
    row = [f"{seeds.start:,} to {seeds[-1]:,}", f"**{len(seeds):,}**", f"{takeovers:,}"]
    print(text := markdown_table([header, row]))
    if args.write:
        write_section("fault-tolerance.md", "simulation", text)


if __name__ == "__main__":
    main()
