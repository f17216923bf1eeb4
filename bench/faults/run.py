"""One run of a job. As a cluster would, it replaces every process that ends."""

import contextlib
import functools
import json
import random
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import network
from bench.cluster import EPOCH, PORT, Launch, Layout, Member, numbers, program
from bench.common import BINARY
from bench.faults.forked import ForkedWorker
from bench.faults.jobs import KINDS
from tests.bucket import Bucket

LEASE_SECONDS = 1
DISK_BYTES = 8 << 20
MAX_SHARDS, WORKERS = 3, 3  # It takes three workers to accuse one.
EXIT_REPLACED = 64
NO_SPACE = "No space left on device"
ROLES = re.compile(r"(standing by for)|(training on |took shard |serving )|(joined job)")


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    seed: int
    kind: str
    shards: int = 1
    standbys: bool = False
    in_bucket: bool = False
    audit: float = 0

    @classmethod
    def of(cls, seed: int) -> "Setup":
        """Any twelve seeds in a row have every kind of job, with and without each of the two."""
        dice = random.Random(seed)
        shards, audit = dice.randint(1, MAX_SHARDS), dice.choice([0.01, 0.1, 0.5])
        return cls(seed, KINDS[seed % 3], shards, seed % 2 == 1, seed % 4 >= 2, audit)


@dataclass(frozen=True)
class Site:
    """What all runs share. The bucket has the jobs' folder as `jobs`."""

    network: network.Network
    jobs: Path
    bucket: Bucket | None = None


def largest_layout(prefix: str) -> Layout:
    return Layout(MAX_SHARDS, True, WORKERS, prefix)


class Run(contextlib.ExitStack):
    def __init__(self, setup: Setup, site: Site, prefix: str, folder: Path) -> None:
        super().__init__()
        self.setup, self.site, self.folder = setup, site, folder
        self.layout = Layout(setup.shards, setup.standbys, WORKERS, prefix)
        self.epoch = self.takeovers = self.rollbacks = 0
        self.advanced_at = time.monotonic()
        self.ending = False
        self.proxies: dict[str, Bucket] = {}
        self.members: list[Member] = []
        self._bucket = site.bucket if setup.in_bucket else None
        self._dice = random.Random(setup.seed)
        self._roles: dict[str, str] = {}
        self._expected_codes: dict[str, set[int]] = {}
        self._restarts: dict[str, float] = {}
        folder.mkdir()

    def start(self) -> None:
        for disk in {self.disk_of(host) for host in self.layout.server_hosts}:
            disk.mkdir()
            network.run(f"mount -t tmpfs -o size={DISK_BYTES} tmpfs {disk}")
            self.callback(network.run, f"umount --lazy {disk}")
        for host in self.layout.hosts:
            self.members.append(Member(host, self.folder, self._launch_on(host)))
            self.callback(self.members[-1].close)

    def disk_of(self, host: str) -> Path:
        """A shard's two servers share their folder, but not the room for their uploads."""
        return self.folder / (host if self._bucket else f"shard{self.layout.shard_of(host)}")

    def _out_of(self, host: str) -> str:
        return self._bucket.url(self.folder.name) if self._bucket else str(self.disk_of(host))

    def _launch_on(self, host: str) -> Launch:
        serves, python = host in self.layout.server_hosts, self.setup.kind == "Python"
        variables = {"ACCRUAL_INSECURE": "true", "ACCRUAL_NAME": host}
        if self._bucket and (serves or not python):
            proxy = Bucket(self._bucket.store, self._bucket.name, host=network.OWN_ADDRESS)
            self.proxies[host] = self.enter_context(proxy)
            variables |= proxy.environment | {"ACCRUAL_OBJECT_CACHE": str(self._cache_of(host))}
        if not serves and python:
            variables["ACCRUAL_SERVER"] = self.layout.leaders
            return functools.partial(ForkedWorker, host, variables)
        command = self._server_command(host) if serves else self.layout.worker_command()
        return program(self.site.network, host, command, variables)

    def _cache_of(self, host: str) -> Path:
        return self.folder / f"{host}-cache"

    def _server_command(self, host: str) -> list[str]:
        command = self.layout.server_command(host)
        settings = ["checkpoint.every_seconds=0.2", f"training.audit={self.setup.audit}"]
        if self.setup.kind != "Python":
            command.append(str(self.site.jobs / f"{self.setup.kind}.yaml"))
            settings += [f"data.root={self._bucket.url('jobs')}"] if self._bucket else []
        command += [f"--staging={self.disk_of(host)}"] if self._bucket else []
        command += [f"--out={self._out_of(host)}", f"--lease={LEASE_SECONDS}"]
        return command + [f"--set={setting}" for setting in settings]

    def note(self, event: str) -> None:
        with (self.folder / "events.log").open("a") as log:
            print(f"{time.strftime('%T')}{f'{time.time() % 1:.3f}'[1:]} {event}", file=log)

    def role_of(self, member: Member) -> str | None:
        """None unless it has a part in the job."""
        return None if member.host in self._expected_codes else self._roles.get(member.host)

    def end(self, member: Member, number: int, codes: set[int]) -> None:
        self._expected_codes[member.host] = codes
        member.process.send_signal(number)

    def tend(self) -> bool:
        """Returns whether the job has finished."""
        now = time.monotonic()
        for member in self.members:
            code = member.process.poll()
            self._follow(member)
            if code is None:
                continue
            if code == 0 and re.search("^model: ", member.said, re.MULTILINE):
                return True
            if member.host not in self._restarts:
                self._check_exit(member, code)
                # One that has seen the job end is needed only if the leader then dies too soon.
                self._restarts[member.host] = now + (1 if code == 0 else self._dice.uniform(0, 0.3))
            elif now >= self._restarts[member.host]:
                del self._restarts[member.host]
                shutil.rmtree(self._cache_of(member.host), ignore_errors=True)
                self.note(f"{member.host} starts")
                member.start()
        return False

    def _follow(self, member: Member) -> None:
        lines = member.read()
        if (epoch := max(numbers(EPOCH, lines), default=0)) > self.epoch:
            self.epoch, self.advanced_at = epoch, time.monotonic()
        self.takeovers += lines.count("took shard ")
        self.rollbacks += lines.count("resuming from the checkpoint")
        for standby, primary, _ in ROLES.findall(lines):
            if primary:
                role = "follower" if self.layout.shard_of(member.host) else "leader"
            else:
                role = "standby" if standby else "worker"
            self._roles[member.host] = role

    def _check_exit(self, member: Member, code: int) -> None:
        self.note(f"{member.host} has ended with {code}")
        self._roles.pop(member.host, None)
        expected = self._expected_codes.pop(member.host, set())
        self.ending |= code == 0 and not expected
        last_line = member.said.rstrip().rpartition("\n")[2]
        expected |= {0, EXIT_REPLACED} if self.setup.standbys else {0}
        expected |= {1, 2} if NO_SPACE in last_line else set()
        if code not in expected:
            raise Failure(f"{member.host} ended with {code}: {last_line}")

    def note_statuses(self) -> None:
        for host in self.layout.server_hosts:
            command = [BINARY, "status", f"{host}:{PORT}", "--insecure", "--connect-timeout=2"]
            answer = subprocess.run(command, capture_output=True, text=True)
            self.note(f"the status of {host}: {answer.stdout}{answer.stderr}")

    def stop(self) -> None:
        for member in self.members:
            member.close()

    def output(self) -> Path:
        """The leader's, on a disk."""
        while self._bucket:
            # A request that its proxy had held may yet remove an object.
            with contextlib.suppress(FileNotFoundError):
                return self._bucket.download(self.folder.name, self.folder / "bucket")
        return self.folder / "shard0"

    def verify(self) -> None:
        variables = self._bucket.environment if self._bucket else {}
        for out in {self._out_of(host) for host in self.layout.server_hosts}:
            command = [BINARY, "verify", out, f"--staging={self.folder / 'staging'}"]
            answer = subprocess.run(command, env=variables, capture_output=True, text=True)
            if answer.returncode != 0:
                raise Failure(f"verify says: {answer.stdout}{answer.stderr}")


def models_of(out: Path) -> dict[Path, bytes]:
    """The last one's file, and those of its tables."""
    files = [out / "model.safetensors", *out.glob("tables/*/*")]
    return {file.relative_to(out): file.read_bytes() for file in files}


def summary_of(out: Path) -> dict[str, Any]:
    return dict(json.loads((out / "summary.json").read_text()))
