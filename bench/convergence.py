"""Trains LeNet-5 under each update rule with several seeds, and tabulates and plots the results."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.common import BINARY, ROOT, hardware, markdown_table, read_metrics, write_section

# The label, the example, and what is changed in it.
RULES = [
    ("BSP", "bsp", []),
    ("BSP, no accrual", "no-accrual", []),
    ("ASP", "asp", []),
    ("ASP, staleness at most 1 round", "bounded-staleness", []),
    ("ASP, no correction", "asp", ["training.staleness_correction=false"]),
    ("classic ASP, momentum 0.9", "asp-classic", ["optimizer.momentum=0.9"]),
    ("classic ASP, momentum 0.5", "asp-classic", []),
    ("push every 8", "local-passes", []),
    ("push every epoch", "epoch-passes", []),
    ("model averaging, every 32", "model-averaging", []),
    ("DiLoCo, every 16", "diloco", []),
]
TARGET = 0.85


def train(example: str, settings: list[str], out: Path) -> None:
    command = [BINARY, "train", str(ROOT / "examples" / f"{example}.yaml"), f"--out={out}"]
    command += ["--workers=4", *(f"--set={setting}" for setting in settings)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0 and "diverged" not in result.stderr:
        sys.exit(result.stderr)


def table_row(label: str, example: str, folders: list[Path]) -> list[str]:
    command = [BINARY, "compare", "--json", f"--target={TARGET}", *map(str, folders)]
    (group,) = json.loads(subprocess.check_output(command))["groups"]
    accuracy = []
    if group["accuracy"] is not None:
        accuracy.append(f"{100 * group['accuracy']:.1f} ± {100 * group['accuracy_deviation']:.1f}")
    if group["unfinished"]:
        accuracy.append(f"{group['unfinished']} diverged")
    seconds = f"{group['seconds_to_target']:.1f}" if group["reached"] else "never"
    if 0 < group["reached"] < group["runs"]:
        seconds += f" ({group['reached']} of {group['runs']})"
    return [
        f"[{label}](../examples/{example}.yaml)",
        ", ".join(accuracy),
        f"{group['staleness_mean']:.1f} ({group['staleness_max']})",
        f"{group['examples_per_second']:,.0f}",
        seconds,
    ]


def plot(runs: dict[str, list[Path]], path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    single, local = figure.subplots(1, 2, sharey=True)
    first_local = list(runs).index("push every 8")
    for index, (label, folders) in enumerate(runs.items()):
        curves = [
            [100 * e["validation_accuracy"] for e in read_metrics(f, "epoch")] for f in folders
        ]
        accuracy = np.array([curve[: min(map(len, curves))] for curve in curves])
        epochs = np.arange(1, accuracy.shape[1] + 1)
        if accuracy.size == 0 or accuracy.mean(0).max() < 70:
            label += " (below the axis)"
        for axes in [single, local] if index == 0 else [single if index < first_local else local]:
            (line,) = axes.plot(epochs, accuracy.mean(0), marker="o", markersize=3, label=label)
            axes.fill_between(
                epochs, accuracy.min(0), accuracy.max(0), color=line.get_color(), alpha=0.12
            )
    for axes, title in ((single, "A push every minibatch"), (local, "Local passes")):
        axes.set(title=title, xlabel="epoch", ylim=(70, 90), xticks=range(1, 6))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, loc="lower right")
    single.set_ylabel("test accuracy, % (mean and range of seeds)")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the runs here, and reuse finished ones")
    parser.add_argument("--write", action="store_true", help="update docs/update-rules.md")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs: dict[str, list[Path]] = {label: [] for label, _, _ in RULES}
        # Seeds outermost, so that a drift in the machine's speed touches all rules alike.
        for seed in range(1, args.seeds + 1):
            for index, (label, example, settings) in enumerate(RULES):
                print(f"{label}, seed {seed}", file=sys.stderr)
                runs[label].append(Path(args.keep or scratch, f"{index}-{example}-{seed}"))
                train(example, [*settings, f"seed={seed}"], runs[label][-1])
        header = ["rule", "accuracy, %", "staleness (max)", "examples/s", f"s to {TARGET:.0%}"]
        text = markdown_table([header, *(table_row(a, b, runs[a]) for a, b, _ in RULES)])
        text += f"\nMean and standard deviation of {args.seeds} seeds, on {hardware()}.\n"
        print(text)
        if args.write:
            write_section("update-rules.md", "convergence", text)
            plot(runs, ROOT / "docs/convergence.png")


if __name__ == "__main__":
    main()
