"""The example's language model through the Python client, beside the same model under DDP.

Run as a program, it is one side's workers. Both sides have the same model, data, batch, clipping,
AdamW and allocator; DDP also has every setting that bench/ddp_train.py found to help.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes

import accrual
from bench.common import BINARY, ROOT, Table, in_turns, keep_freed_memory, median, ratios, spread

EXAMPLE = ROOT / "examples/transformer"
BATCH = 16
# Whole passes. The first also pays for PyTorch's own start, on both sides, and is not timed.
WARMUP_STEPS = 8
STEPS = 88


def prepare() -> tuple[nn.Module, torch.utils.data.Subset[object], Callable[..., torch.Tensor]]:
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    keep_freed_memory()
    example = runpy.run_path(str(EXAMPLE / "language_model.py"))
    rows = example["windows"](example["read_text"](None))
    torch.manual_seed(1)
    dataset = torch.utils.data.Subset(rows, range(2 * BATCH * STEPS))
    return example["Transformer"](0.1), dataset, example["loss_of"]


def report(start: float, examples: int) -> None:
    os.write(1, f"{examples / (time.perf_counter() - start):f}\n".encode())


def ddp_worker(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    model, dataset, loss_of = prepare()
    net = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
    sampler: torch.utils.data.Sampler[int] = torch.utils.data.DistributedSampler(dataset)
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler)):
        if step == WARMUP_STEPS:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss_of(net(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    report(start, (STEPS - WARMUP_STEPS) * BATCH)
    dist.destroy_process_group()


def accrual_worker() -> None:
    """Its time runs until it has the final model, so it includes the last checkpoint."""
    model, dataset, loss_of = prepare()
    with accrual.join(model, dataset) as job:
        for step, (x, y) in enumerate(job.batches()):
            if step == WARMUP_STEPS:
                start = time.perf_counter()
            loss = loss_of(model(x), y)
            loss.backward()
            job.step(loss)
    report(start, (STEPS - WARMUP_STEPS) * BATCH)


def measure(*launcher: str) -> float:
    side = "accrual" if launcher else "ddp"
    command = [*launcher, sys.executable, "-m", "bench.transformer", side]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode != 0:
        sys.exit(run.stderr)
    speeds = [float(line) for line in re.findall(r"^[0-9.]+$", run.stdout, re.MULTILINE)]
    return 2 * min(speeds)


def through_accrual(push_every: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        settings = ["training.epochs=1", "schedule=null", f"training.push_every={push_every}"]
        flags = [f"--set={setting}" for setting in settings]
        flags += ["--insecure"]  # The peer speaks plain text too.
        return measure(BINARY, "train", str(EXAMPLE / "job.yaml"), f"--out={out}", *flags, "--")


def python_client(pairs: int) -> Table:
    each, ddp, eighth = in_turns(
        pairs, lambda: through_accrual(1), measure, lambda: through_accrual(8)
    )
    return [
        [f"{pairs} pairs with PyTorch {version('torch')}", "speed ratio", "rows/s"],
        *(
            [
                f"`push_every: {every}`",
                spread(ratios(ours, ddp), ".2f"),
                f"{median(ours, '.0f')} / {median(ddp, '.0f')}",
            ]
            for every, ours in [(1, each), (8, eighth)]
        ),
    ]


if __name__ == "__main__":
    if sys.argv[1] == "accrual":
        accrual_worker()
    else:
        with tempfile.TemporaryDirectory() as folder:
            start_processes(ddp_worker, (f"file://{folder}/store",), 2, start_method="fork")
