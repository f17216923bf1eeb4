"""Accrual against PyTorch eager on one GPU: lenet at batch 64, in interleaved pairs of runs."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from bench.common import BINARY, FASHION_MNIST, ROOT, markdown_table, read_metrics
from bench.ddp_train import build_model, load_split

BATCH = 64


def run_accrual(precision: str, push_every: int, args: argparse.Namespace) -> float:
    """Returns examples a second, after the first epoch."""
    settings = [
        f"training={{slots: 1, epochs: {args.epochs}, precision: {precision}}}",
        f"training.push_every={push_every}",
        "optimizer={type: sgd, lr: 0.01, momentum: 0.5}",
        "data.validation=null",
    ]
    with tempfile.TemporaryDirectory() as out:
        command = [
            BINARY,
            "train",
            str(ROOT / "examples/lenet.yaml"),
            f"--out={out}",
            "--workers=1",
        ]
        command += [f"--device={args.device}", *(f"--set={setting}" for setting in settings)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        first, *_, last = read_metrics(Path(out), "epoch")
    seconds = last["training_seconds"] - first["training_seconds"]
    return float((last["examples"] - first["examples"]) / seconds)


def run_pytorch(precision: str, args: argparse.Namespace) -> float:
    """The same, with the data on the device, timed algorithms and a fused optimizer."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    images, labels = (part.to(args.device) for part in load_split(Path(FASHION_MNIST), "train"))
    images = images / 255
    model = build_model("lenet").to(args.device)
    if precision != "fp32":
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.5, fused=True)
    ends = []
    for _ in range(args.epochs):
        for rows in torch.randperm(len(labels), device=args.device).split(BATCH):
            optimizer.zero_grad()
            with torch.autocast(args.device, torch.bfloat16, enabled=precision == "bf16"):
                loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        ends.append(time.monotonic())
    return float((args.epochs - 1) * len(labels) / (ends[-1] - ends[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    rows = [["precision", "push_every", "speed ratio", "examples/s, Accrual / PyTorch"]]
    for precision, push_every in [("fp32", 16), ("bf16", 16), ("fp32", 128)]:
        pairs = [
            (run_accrual(precision, push_every, args), run_pytorch(precision, args))
            for _ in range(args.pairs)
        ]
        ratios = [ours / theirs for ours, theirs in pairs]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        speeds = " / ".join(f"{statistics.median(side):,.0f}" for side in zip(*pairs, strict=True))
        rows.append([precision, str(push_every), ratio, speeds])
    print(markdown_table(rows))
    print(f"PyTorch {torch.__version__}. The target is 2.00 at push_every 16.")


if __name__ == "__main__":
    main()
