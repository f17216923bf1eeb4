"""What the benchmarks share. Run them through scripts/python, which sets the variables."""

import argparse
import ctypes
import json
import os
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ["ACCRUAL_BINARY"]
FASHION_MNIST = os.environ["FASHION_MNIST"]

T = TypeVar("T")  # The GPU check brings this file to older Pythons.
Table = list[list[str]]


def read_metrics(out: Path, event: str) -> list[dict[str, Any]]:
    *whole, _ = (out / "metrics.jsonl").read_text().split("\n")  # One may be half written.
    lines = map(json.loads, whole)
    return [line for line in lines if line["event"] == event]


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.findall(r"model name\s*: (.*)", info)[0]
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else "SSE"
    return f"{len(os.sched_getaffinity(0))} cores of {model} ({vectors})"


def keep_freed_memory() -> None:
    """For a peer: stops glibc returning large blocks, which costs page faults on every step."""
    m_trim_threshold, m_mmap_max, m_arena_max = -1, -4, -8
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, (1 << 31) - 1)
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_arena_max, 1)  # Other arenas map all that is over 64 MB.


def markdown_table(rows: Table) -> str:
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def read_section(page: str, name: str) -> str:
    """Returns what stands between a page's two `<!-- name -->` lines."""
    _, text, _ = (ROOT / "docs" / page).read_text().split(f"<!-- {name} -->\n")
    return text


def write_section(page: str, name: str, text: str) -> None:
    """Replaces what stands between a page's two `<!-- name -->` lines."""
    path = ROOT / "docs" / page
    marker = f"<!-- {name} -->\n"
    before, _, after = path.read_text().split(marker)
    path.write_text(before + marker + text + marker + after)


def in_turns(runs: int, *measures: Callable[[], T]) -> list[list[T]]:
    results: list[list[T]] = [[] for _ in measures]
    for run in range(runs):
        turns = list(zip(results, measures, strict=True))
        for values, measure in turns if run % 2 == 0 else reversed(turns):
            values.append(measure())
        print([values[-1] for values in results], file=sys.stderr)
    return results


def median(values: list[float], style: str) -> str:
    return format(statistics.median(values), style)


def spread(values: list[float], style: str) -> str:
    return f"**{median(values, style)}** ({min(values):{style}} to {max(values):{style}})"


def ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def run_parts(description: str | None, parts: list[Callable[[int], Table]], runs: int = 5) -> None:
    """A benchmark's command line. Each part fills the section of its name in performance.md.

    A table names its hardware only if that is not the one in the page's section `hardware`.
    """
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=list(by_name), default=list(by_name))
    parser.add_argument("--runs", type=int, default=runs)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # The peers could use no more.
    measured_on = f"On {hardware()}.\n"
    print(measured_on, flush=True)
    for name in args.parts:
        text = markdown_table(by_name[name](args.runs))
        print(text, flush=True)
        if args.write:
            if read_section("performance.md", "hardware").strip() != hardware():
                text += f"\n{measured_on}"
            write_section("performance.md", name, text)
