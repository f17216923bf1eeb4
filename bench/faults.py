"""Strikes BSP jobs with random faults, and compares each model with an undisturbed run's.

Every process has a host of its own, and every shard a small disk of its own.
"""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bench.common import BINARY, ROOT, hardware, markdown_table, write_section
from bench.network import Network, isolate, run

DENSE_JOB = [str(ROOT / "examples/bsp.yaml"), "--set=training.epochs=4"]
DENSE_JOB += ["--set=model.layers.10={dropout: {p: 0.2}}"]
TABLE_JOB = """
model:
  layers:
    - embedding: {name: ids, dim: 8}
    - linear: {out_features: 32}
    - relu
    - linear: {out_features: 1}
loss: bce_with_logits
data: {train: {path: clicks.csv}, label: click, categorical: [user, item], validation_split: 0.1}
training: {epochs: 40, slots: 4, batch_size: 32}
optimizer: {type: adagrad, lr: 0.05, clip_norm: 0.2}
tables: {ids: {min_count: 2, evict_after_rounds: 50}}
"""
SERVERS = [f"server{index}" for index in range(3)]
WORKERS = [f"worker{index}" for index in range(4)]
NO_SPACE = "No space left on device"


def write_table_job(folder: Path) -> list[str]:
    dice = random.Random(0)
    lines = ["user,item,click"]
    for _ in range(20_000):
        user, item = (int(dice.paretovariate(0.25)) % 100_000 for _ in range(2))
        lines.append(f"{user},{item},{int(user % 3 + item % 2 + dice.gauss() > 1.5)}")
    (folder / "clicks.csv").write_text("\n".join(lines))
    (folder / "job.yaml").write_text(TABLE_JOB)
    return [str(folder / "job.yaml")]


def models_of(out: Path) -> dict[Path, bytes]:
    """The last one's file, and those of its tables."""
    files = [out / "model.safetensors", *out.glob("tables/*/*")]
    return {file.relative_to(out): file.read_bytes() for file in files}


class Trial:
    """One run. As a cluster would, it starts a server again that has ended before the job."""

    def __init__(
        self, job: list[str], network: Network, folder: Path, shards: int, dice: random.Random
    ) -> None:
        self.job, self.network, self.folder, self.dice = job, network, folder, dice
        self.servers = SERVERS[:shards]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.repairs: list[tuple[float, Callable[[], object]]] = []
        for host in self.servers:
            (folder / host).mkdir(parents=True)
            run(f"mount -t tmpfs -o size=8m tmpfs {folder / host}")
        for host in self.servers + WORKERS[:2]:
            self.start(host)

    def start(self, host: str) -> None:
        if host in self.servers:
            command = ["server", *self.job, f"--out={self.folder / host}", "--listen=0.0.0.0:7070"]
            command += [f"--shard={self.servers.index(host)}", "--lease=1", "--linger=0"]
            command += ["--peers=" + ",".join(f"{server}:7070" for server in self.servers)]
        else:
            command = ["worker", f"--server={self.servers[0]}:7070", "--lanes=1", "--device=cpu"]
        command += ["--insecure"]  # The network is the benchmark's own.
        with (self.folder / f"{host}.log").open("a") as log:
            self.processes[host] = subprocess.Popen(
                [*self.network.on(host), BINARY, *command], stdout=log, stderr=log
            )

    def later(self, longest: float, repair: Callable[[], object]) -> None:
        self.repairs.append((time.monotonic() + self.dice.uniform(0, longest), repair))

    def running(self, hosts: list[str]) -> list[str]:
        return [h for h in hosts if h in self.processes and self.processes[h].poll() is None]

    def strike(self) -> str:
        kind = self.dice.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGSTOP", "partition", "other"])
        role, hosts = self.dice.choice([("server", self.servers), ("worker", WORKERS)])
        if not self.running(hosts):
            return ""
        host = self.dice.choice(self.running(hosts))
        process = self.processes[host]
        if kind == "partition":
            self.network.cut(host)
            # Now and then for longer than gRPC's pings wait.
            self.later(40 if self.dice.random() < 0.1 else 2, lambda: self.network.heal(host))
        elif kind != "other":
            process.send_signal(signal.Signals[kind])
            self.later(2, lambda: process.send_signal(signal.SIGCONT))
        elif role == "worker":
            idle = [host for host in WORKERS if host not in self.running(WORKERS)]
            if not idle:
                return ""
            self.start(idle[0])
            return "a new worker"
        elif self.dice.random() < 0.7:
            ballast = self.folder / host / "ballast"
            with contextlib.suppress(OSError):
                ballast.write_bytes(bytes(8 << 20))
            self.later(3, lambda: ballast.unlink(missing_ok=True))
            return "a full disk"
        else:
            process.kill()
            process.wait()
            self.network.move(host)
            return "a server back at a new address behind its name"
        return f"{kind} of a {role}"

    def tend(self) -> bool:
        """Returns whether the job has finished."""
        now = time.monotonic()
        for _, repair in [entry for entry in self.repairs if entry[0] <= now]:
            repair()
        self.repairs = [entry for entry in self.repairs if entry[0] > now]
        for host, process in self.processes.items():
            log = self.folder / f"{host}.log"
            if process.poll() in (1, 2) and NO_SPACE not in log.read_text().splitlines()[-1]:
                sys.exit(f"{host} failed:\n{log.read_text()[-3000:]}")
        if self.processes[self.servers[0]].poll() == 0:
            return True
        for host in self.servers + WORKERS[:1]:
            if not self.running([host]):
                self.start(host)
        return False

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        for _, repair in self.repairs:
            repair()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tables", action="store_true", help="a job with admission and eviction")
    parser.add_argument("--write", action="store_true", help="update docs/fault-tolerance.md")
    args = parser.parse_args()
    isolate()
    dice = random.Random(args.seed)
    faults: Counter[str] = Counter()
    runs = differences = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(f"mount -t tmpfs tmpfs {folder}")
        run("ip link set lo up")
        job = write_table_job(folder) if args.tables else DENSE_JOB
        job = [*job, "--set=checkpoint={every_seconds: 0.2}"]
        subprocess.run(
            [BINARY, "train", *job, f"--out={folder}/baseline", "--device=cpu"], check=True
        )
        expected = models_of(folder / "baseline")
        network = Network(folder)
        for host in SERVERS + WORKERS:
            network.add(host)
        while faults.total() < args.faults:
            limit = min(args.faults, faults.total() + 34)
            deadline = time.monotonic() + 600
            with contextlib.closing(
                Trial(job, network, folder / str(runs), 1 + runs % 3, dice)
            ) as trial:
                time.sleep(1)
                while not trial.tend():
                    if time.monotonic() > deadline:
                        sys.exit(f"run {runs} hangs:\n{(trial.folder / 'server0.log').read_text()}")
                    if faults.total() < limit and (fault := trial.strike()):
                        faults[fault] += 1
                    time.sleep(dice.uniform(0, 1.5))
                differences += models_of(trial.folder / "server0") != expected
            runs += 1
            print(f"{runs} runs, {faults.total()} faults, {differences} differ", file=sys.stderr)
        run(f"umount --lazy {folder}")
    text = markdown_table([["fault", "times"], *([k, str(n)] for k, n in sorted(faults.items()))])
    text += f"\n{faults.total()} faults in {runs} runs on 1 to 3 shards: **{differences}** differ."
    text += f" On {hardware()}.\n"
    print(text)
    if args.write:
        write_section("fault-tolerance.md", "table_faults" if args.tables else "faults", text)
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
