"""What a round costs when nothing is computed: by its bytes, its servers and its clients."""

import collections
import functools
import itertools
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common import ROOT, Table, in_turns, median, ratios, spread
from bench.network import hosts
from bench.processes import Job, Process, job, memory_mb, wait_for

ENDLESS = ("training.epochs=1000000", "data.validation=null", "checkpoint.every_seconds=1e6")
PLAIN_SGD = ("schedule=null", "optimizer.clip_norm=null")
SIDE_OF_100_MB = 5000
LIGHT_CLIENTS = str(ROOT / "bazel-bin/bench/light_clients")


@dataclass
class Round:
    seconds: float
    server_cpu_seconds: float


def trace_of(run: Job) -> Path:
    return run.out.with_name("trace.json")


def read_spans(run: Job, name: str) -> list[dict[str, Any]]:
    lines = trace_of(run).read_text().split(",\n")[:-1] if trace_of(run).exists() else []
    return [json.loads(line) for line in lines if f'"name":"{name}"' in line]


def time_rounds(run: Job, processes: list[Process], count: int) -> Round:
    """The median of at least so many rounds and three seconds, after three rounds of warm-up."""

    def updates_beyond(least: int) -> list[float] | None:
        if ended := [process.args for process in processes if process.poll() is not None]:
            sys.exit(f"{ended} ended early")
        time.sleep(0.5)  # Reading takes a core from the run.
        times = [span["ts"] / 1e6 for span in read_spans(run, "update")]
        return times if len(times) > least else None

    def cpu_seconds() -> float:
        fields = Path(f"/proc/{processes[0].pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    first = len(wait_for(lambda: updates_beyond(3)))
    cpu_before, started = cpu_seconds(), time.monotonic()
    time.sleep(3)
    load = (cpu_seconds() - cpu_before) / (time.monotonic() - started)
    times = wait_for(lambda: updates_beyond(first + count))[first:]
    seconds = [b - a for a, b in itertools.pairwise(times)]
    return Round(statistics.median(seconds), load * statistics.mean(seconds))


def token_flags(folder: Path) -> tuple[list[str], list[str]]:
    """For a server, and for its light clients."""
    token = secrets.token_hex(32)
    (folder / "token").write_text(token)
    return [f"--token-file={folder}/token"], [token]


def light_round(side: int, count: int, transport: str, tls: bool = False) -> Round:
    """`count` clients exchange a square matrix, under SGD with momentum."""
    model = f"model={{input: [{side}], layers: [linear: {{out_features: {side}, bias: false}}]}}"
    settings = [model, f"training.slots={count}", "training.batch_size=1", *PLAIN_SGD, *ENDLESS]
    with job("mlp", *settings) as run:
        flags, token = token_flags(run.out.parent) if tls else ([], [])
        flags += [f"--trace={trace_of(run)}", f"--min-workers={count}"]
        server = run.server(*flags, encrypted=tls)
        arguments = [wait_for(run.address), str(count), str(1000 * count), transport, *token]
        light = run.start(LIGHT_CLIENTS, *arguments)
        measured = time_rounds(run, [server, light], 20)
        if transport == "auto" and memory_mb(server.pid, "RssShmem") < count * 4 * side**2 / 2**20:
            sys.exit("the run did not use shared memory; make room in /dev/shm")
    return Round(measured.seconds - count / 1000, measured.server_cpu_seconds)  # Their pause.


def peer_round(mode: str, tuned: bool) -> float:
    command = [sys.executable, "-Wignore", "-m", "bench.exchange_peer", mode]
    command += [str(SIDE_OF_100_MB**2), *(["--keep-memory"] if tuned else [])]
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"} if tuned else {}
    return float(subprocess.check_output(command, env=os.environ | huge_pages))


def exchange(pairs: int) -> Table:
    def compare(label: str, transport: str, mode: str, tuned: bool) -> list[str]:
        ours, theirs = in_turns(
            pairs,
            lambda: 1000 * light_round(SIDE_OF_100_MB, 2, transport).seconds,
            lambda: 1000 * peer_round(mode, tuned),
        )
        times = f"{median(ours, '.0f')} / {median(theirs, '.0f')}"
        return [label, spread(ratios(theirs, ours), ".2f"), times]

    return [
        [f"100 MB, {pairs} pairs", "speed ratio", "ms"],
        compare("gRPC on TCP, beside a torch RPC server on TCP", "grpc", "rpc", tuned=False),
        compare("the same, with its allocator tuned", "grpc", "rpc", tuned=True),
        compare("shared memory, beside gloo's all-reduce, tuned", "auto", "allreduce", tuned=True),
    ]


def sharded_round(count: int) -> float:
    shards = [f"server{index}" for index in range(count)]
    workers = ["worker0", "worker1"]
    links = {**dict.fromkeys(workers), **dict.fromkeys(shards, 200)}
    with hosts(links) as network, job("mlp", *PLAIN_SGD, *ENDLESS) as run:
        server = run.servers_on(network, shards, f"--trace={trace_of(run)}", "--min-workers=2")
        for host in workers:
            run.worker(network.on(host))
        seconds = time_rounds(run, [server], 6).seconds
        pushes = collections.Counter(span["pid"] for span in read_spans(run, "push"))
    if len(pushes) != len(workers) or max(pushes.values()) > min(pushes.values()) + 1:
        sys.exit("one worker took both slots of a round, which halves its bytes")
    return seconds


def servers(runs: int) -> Table:
    counts = (1, 2, 4)
    times = in_turns(runs, *(functools.partial(sharded_round, count) for count in counts))
    return [
        [f"servers, {runs} runs", "speed over one server's", "s for a round"],
        *(
            [str(count), spread(ratios(times[0], seconds), ".2f"), median(seconds, ".3f")]
            for count, seconds in zip(counts, times, strict=True)
        ),
    ]


def clients(pairs: int) -> Table:
    def compare(label: str, side: int) -> list[str]:
        few, many = in_turns(
            pairs,
            lambda: 1000 * light_round(side, 16, "grpc").seconds,
            lambda: 1000 * light_round(side, 256, "grpc").seconds,
        )
        linear = [256 / 16 * ms for ms in few]
        return [label, spread(ratios(many, linear), ".2f"), median(few, ".1f"), median(many, ".1f")]

    return [
        [f"model, {pairs} pairs", "256 clients over linear", "ms with 16", "ms with 256"],
        compare("4 kB", 32),
        compare("250 kB", 250),
    ]


def costs(runs: int) -> Table:
    gigabytes = 2 * 2 * 4 * SIDE_OF_100_MB**2 / 1e9  # Two clients, both ways.
    by_bytes, with_tls, by_pushes = in_turns(
        runs,
        lambda: light_round(SIDE_OF_100_MB, 2, "grpc").server_cpu_seconds / gigabytes,
        lambda: light_round(SIDE_OF_100_MB, 2, "grpc", tls=True).server_cpu_seconds / gigabytes,
        lambda: 1e6 * light_round(8, 16, "grpc").server_cpu_seconds / 16,
    )
    return [
        [f"a server's processor time, {runs} runs", "measured"],
        ["for a GB pushed or pulled, s", spread(by_bytes, ".2f")],
        ["the same with TLS", spread(with_tls, ".2f")],
        ["for a push and its answer, µs", spread(by_pushes, ".0f")],
    ]
