"""What the runs came to, as the manual shows it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from bench.common import hardware, markdown_table
from bench.faults import strikes
from bench.faults.run import Setup

ROLES = ["leader", "follower", "standby", "worker"]
GROUPS: dict[str, Callable[[Setup], bool]] = {
    "a dense model": lambda setup: setup.kind == "dense",
    "tables": lambda setup: setup.kind == "tables",
    "Python workers": lambda setup: setup.kind == "Python",
    "with standbys": lambda setup: setup.standbys,
    "in a bucket": lambda setup: setup.in_bucket,
    "all": lambda _: True,
}


@dataclass
class Outcome:
    setup: Setup
    faults: Counter[tuple[str, str]]
    takeovers: int
    rollbacks: int
    audited_rounds: int = 0
    failure: str = ""


def report(outcomes: list[Outcome]) -> str:
    faults = sum((each.faults for each in outcomes), Counter[tuple[str, str]]())
    by_kind = [["fault", *(f"of a {role}" for role in ROLES)]]
    by_kind += [[kind, *(str(faults[kind, role]) for role in ROLES)] for kind in strikes.KINDS]
    by_group = [["job", "runs", "faults", "takeovers", "rollbacks", "audited rounds", "failed"]]
    for name, belongs in GROUPS.items():
        group = [each for each in outcomes if belongs(each.setup)]
        counts = [
            len(group),
            sum(each.faults.total() for each in group),
            sum(each.takeovers for each in group),
            sum(each.rollbacks for each in group),
            sum(each.audited_rounds for each in group),
        ]
        failed = sum(bool(each.failure) for each in group)
        by_group.append([name, *(f"{count:,}" for count in counts), f"**{failed}**"])
    return f"{markdown_table(by_kind)}\n{markdown_table(by_group)}\nOn {hardware()}.\n"
