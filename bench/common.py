"""What the benchmarks share. Run them through scripts/python, which sets the variables."""

import json
import os
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ["ACCRUAL_BINARY"]
FASHION_MNIST = os.environ["FASHION_MNIST"]


def read_metrics(out: Path, event: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.findall(r"model name\s*: (.*)", info)[0]
    vectors = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else "SSE"
    return f"{len(os.sched_getaffinity(0))} cores of {model} ({vectors})"


def markdown_table(rows: list[list[str]]) -> str:
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def write_section(page: str, name: str, text: str) -> None:
    """Replaces what stands between a page's two `<!-- name -->` lines."""
    path = ROOT / "docs" / page
    marker = f"<!-- {name} -->\n"
    before, _, after = path.read_text().split(marker)
    path.write_text(before + marker + text + marker + after)
