"""The faults, and when they strike."""

import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from bench.cluster import Member
from bench.faults.run import DISK_BYTES, LEASE_SECONDS, Run
from tests import bucket

EXIT_INTERRUPTED = 75
USUAL_SECONDS = (0.2, 1.5 * LEASE_SECONDS)
LONG_SECONDS = 40  # Longer than gRPC's pings wait.
STORE_ERRORS: list[bucket.Fault] = ["503", "drop", "lose", "cut", "hold", 0.2]


@dataclass
class Effect:
    repair: Callable[[], object] | None = None
    landed: Callable[[], object] = lambda: True


def kill(run: Run, member: Member, _: random.Random) -> Effect:
    run.end(member, signal.SIGKILL, {-signal.SIGKILL})
    return Effect()


def terminate(run: Run, member: Member, _: random.Random) -> Effect:
    run.end(member, signal.SIGTERM, {EXIT_INTERRUPTED})
    return Effect()


def move(run: Run, member: Member, dice: random.Random) -> Effect:
    kill(run, member, dice)
    member.process.wait()
    run.site.network.move(member.host)
    return Effect()


def freeze(_run: Run, member: Member, _: random.Random) -> Effect:
    process = member.process
    process.send_signal(signal.SIGSTOP)
    return Effect(lambda: process.send_signal(signal.SIGCONT))


def cut(run: Run, member: Member, _: random.Random) -> Effect:
    run.site.network.cut(member.host)
    return Effect(lambda: run.site.network.heal(member.host))


def fill_disk(run: Run, member: Member, _: random.Random) -> Effect:
    ballast = run.disk_of(member.host) / f"ballast-{member.host}"
    with contextlib.suppress(OSError):
        ballast.write_bytes(bytes(DISK_BYTES))
    return Effect(lambda: ballast.unlink(missing_ok=True))


def fail_store(run: Run, member: Member, dice: random.Random) -> Effect:
    rule = run.proxies[member.host].fail(dice.choice(STORE_ERRORS), every=dice.choice([1, 1, 3]))
    if member.host in run.layout.worker_hosts:
        kill(run, member, dice)  # A worker reads its data only when it starts.
    return Effect(rule.lifted.set, landed=lambda: rule.hits)


# With their weights.
KINDS = {
    "SIGKILL": (kill, 6),
    "SIGKILL, and a new address behind its name": (move, 1),
    "SIGTERM": (terminate, 3),
    "SIGSTOP": (freeze, 4),
    "a partition": (cut, 4),
    "a full disk": (fill_disk, 3),
    "errors of the store": (fail_store, 6),
}


@dataclass
class Fault:
    kind: str
    role: str
    host: str
    effect: Effect
    began_at: float
    seconds: float


class Striker:
    """Strikes in bursts, whose later faults meet the recovery from the first.

    Between two, the job must train for a whole epoch that it had not reached before.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._dice = random.Random(f"faults {run.setup.seed}")
        self._faults: list[Fault] = []
        self._open: list[Fault] = []
        self._left_in_burst = self._epoch_at_last = 0
        self._due_at = 0.0

    def landed(self) -> Counter[tuple[str, str]]:
        """By kind and role."""
        return Counter((each.kind, each.role) for each in self._faults if each.effect.landed())

    def strike_if_due(self) -> None:
        now = time.monotonic()
        if not self._left_in_burst and self._run.epoch >= self._epoch_at_last + 2:
            self._left_in_burst = self._dice.randint(1, 3)
            self._due_at = now + self._dice.uniform(0, 0.2)
        if self._left_in_burst and now >= self._due_at and not self._run.ending:
            self._strike(now)
            self._left_in_burst -= 1
            self._epoch_at_last = self._run.epoch
            self._due_at = now + self._dice.uniform(0, 0.3)

    def _strike(self, now: float) -> None:
        run, dice = self._run, self._dice
        struck = {fault.host for fault in self._open}
        by_role: dict[str, list[Member]] = {}
        for member in run.members:
            if (role := run.role_of(member)) and member.host not in struck:
                by_role.setdefault(role, []).append(member)
        if not by_role:
            return
        role = dice.choice(sorted(by_role))
        member = dice.choice(by_role[role])
        unfit: list[object] = [] if member.host in run.proxies else [fail_store]
        unfit += [fill_disk] if role == "worker" else []
        weights = [0 if strike in unfit else weight for strike, weight in KINDS.values()]
        (kind,) = dice.choices(list(KINDS), weights)
        seconds = LONG_SECONDS if dice.random() < 0.05 else dice.uniform(*USUAL_SECONDS)
        run.note(f"{kind}: {member.host}, a {role}")
        fault = Fault(kind, role, member.host, KINDS[kind][0](run, member, dice), now, seconds)
        self._faults.append(fault)
        if fault.effect.repair:
            self._open.append(fault)

    def repair_if_due(self) -> None:
        now = time.monotonic()
        for fault in list(self._open):
            # A long fault lasts only while the job can do without its victim.
            stood_still = now - max(fault.began_at, self._run.advanced_at)
            if now >= fault.began_at + fault.seconds or stood_still > 2 * LEASE_SECONDS:
                self._repair(fault)

    def repair_all(self) -> None:
        for fault in list(self._open):
            self._repair(fault)

    def _repair(self, fault: Fault) -> None:
        self._open.remove(fault)
        self._run.note(f"{fault.kind} is over: {fault.host}")
        if fault.effect.repair:
            fault.effect.repair()
