"""How soon a standby takes over, and what it costs on slow links."""

import contextlib
import functools
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bench.cluster import EPOCH, RESUMED, Layout, Member, numbers, program
from bench.common import ROOT, Table, in_turns, median, ratios, read_metrics, run_parts, spread
from bench.network import Network, hosts, isolate
from bench.processes import first_update_after, wait_for
from bench.slow_link import MEGABITS

ENDLESS = ["training.epochs=1000000", "data.validation=null"]
# The example, its settings, and the updates that are timed.
COSTED = {
    "`mlp`, BSP": ("mlp", [], 5),
    "`mlp`, ASP": ("mlp", ["training.consistency=asp"], 16),
    "`slow-link.yaml`": ("slow-link", [], 4),
}

Strike = Callable[[Network, Member], object]


@contextlib.contextmanager
def started(
    layout: Layout, network: Network, folder: Path, example: str, settings: list[str]
) -> Iterator[list[Member]]:
    """Yields the servers, once the job trains and its standbys are ready."""
    job = [str(ROOT / "examples" / f"{example}.yaml"), f"--out={folder / 'out'}"]
    job += [f"--set={setting}" for setting in ENDLESS + settings]
    job += [f"--min-workers={layout.workers}"]
    commands = {host: layout.server_command(host) + job for host in layout.server_hosts}
    commands |= dict.fromkeys(layout.worker_hosts, layout.worker_command())
    with contextlib.ExitStack() as stack:
        members = []
        for host, command in commands.items():
            launch = program(network, host, command, {"ACCRUAL_TRANSPORT": "grpc"})
            members.append(stack.enter_context(contextlib.closing(Member(host, folder, launch))))
        servers = members[: len(layout.server_hosts)]
        wait_for(lambda: servers[0].has_said("training on"))
        standbys = servers[layout.shards :]
        wait_for(lambda: all(standby.has_said("ready to take over") for standby in standbys))
        wait_for(lambda: (folder / "out/metrics.jsonl").read_text().count('"progress"'))
        yield servers


def kill(_: Network, server: Member) -> None:
    server.process.kill()


def freeze(_: Network, server: Member) -> None:
    server.process.send_signal(signal.SIGSTOP)


def cut(network: Network, server: Member) -> None:
    network.cut(server.host)


def restart(_: Network, server: Member) -> None:
    server.close()
    server.start()


def write_one_round(folder: Path) -> list[str]:
    """Data for epochs of one round, so that the leader logs every update."""
    dice = np.random.default_rng(0)
    np.save(folder / "x.npy", dice.integers(256, size=(128, 1, 28, 28), dtype=np.uint8))
    np.save(folder / "y.npy", np.arange(128) % 10)
    return [f"data.train.features={folder}/x.npy", f"data.train.labels={folder}/y.npy"]


def fail(strike: Strike, shard: int, standbys: bool) -> tuple[float, int]:
    """Returns the seconds to the next update, and the updates that were undone."""
    layout = Layout(shards=2, standbys=standbys, workers=2)
    with tempfile.TemporaryDirectory() as name, hosts(dict.fromkeys(layout.hosts)) as network:
        folder = Path(name)
        with started(layout, network, folder, "quickstart", write_one_round(folder)) as servers:
            time.sleep(random.uniform(1, 2))  # To any moment between two heartbeats.
            struck_at = time.time()
            strike(network, servers[shard])
            seconds = first_update_after(folder / "out", "resume", struck_at)
        logs = "".join((folder / f"{host}.log").read_text() for host in layout.server_hosts[::2])
    before, resumed_at, *_ = RESUMED.split(logs)
    return seconds, max(0, max(numbers(EPOCH, before)) - int(resumed_at.replace(",", "")))


def failover(runs: int) -> Table:
    strikes = {"SIGKILL": kill, "SIGSTOP": freeze, "a partition": cut}
    cases = {
        f"{name} of {role}": functools.partial(fail, strike, shard, standbys=True)
        for name, strike in strikes.items()
        for shard, role in enumerate(["the leader", "a follower"])
    }
    alone = "without standbys: SIGKILL of the leader, which is restarted at once"
    cases[alone] = functools.partial(fail, restart, 0, standbys=False)
    rows = [[f"failover, {runs} runs", "to the next update, s", "updates undone, at most"]]
    for name, results in zip(cases, in_turns(runs, *cases.values()), strict=True):
        times = [seconds for seconds, _ in results]
        rows.append([name, spread(times, ".3f"), f"{max(undone for _, undone in results):,}"])
    return rows


def speed(example: str, settings: list[str], updates: int, standbys: bool) -> float:
    layout = Layout(shards=1, standbys=standbys, workers=4)
    # One audit among so few rounds would outweigh the standby.
    settings = [*settings, "training.slots=4", "training.audit=0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts(dict.fromkeys(layout.hosts, MEGABITS)) as network,
        started(layout, network, Path(folder), example, settings) as servers,
    ):
        since = time.time() - 0.2  # With the update that `started` has just waited for.

        def probe() -> float | None:
            lines = read_metrics(Path(folder, "out"), "progress")
            lines = [line for line in lines if line["time"] > since]
            if not lines or lines[-1]["updates"] < lines[0]["updates"] + updates:
                return None
            examples, seconds = (lines[-1][key] - lines[0][key] for key in ("examples", "time"))
            return float(examples / seconds)

        result = wait_for(probe)
        if servers[0].has_said("was lost"):
            sys.exit(f"the standby did not last:\n{servers[0].said}")
        return result


def standby_cost(runs: int) -> Table:
    pairs = min(runs, 3)  # Runs are long, and the links set their pace.
    title = f"four workers at {MEGABITS} Mbit/s, {pairs} pairs"
    rows = [[title, "speed with a standby over that without", "examples/s, with / without"]]
    for name, case in COSTED.items():
        sides = in_turns(pairs, *(functools.partial(speed, *case, each) for each in (True, False)))
        speeds = " / ".join(median(side, ",.1f") for side in sides)
        rows.append([name, spread(ratios(*sides), ".3f"), speeds])
    return rows


if __name__ == "__main__":
    isolate()
    os.environ["ACCRUAL_TOKEN"] = secrets.token_hex(32)
    run_parts(__doc__, [failover, standby_cost])
