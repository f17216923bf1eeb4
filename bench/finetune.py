"""A fine-tune of MiniLM, whole or with LoRA, through the Python client and under DDP.

Run as a program, it is one side's workers. Both sides have the same model, rows and AdamW, and DDP
has a fused optimizer and bucket views.
"""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import accrual
from bench.common import BINARY, Table, in_turns, keep_freed_memory, median, ratios, spread
from bench.network import hosts
from bench.processes import job, memory_mb, peak_mb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TOKENS, STEPS, WARMUP_STEPS = 8, 64, 30, 5


def prepare(kind: str, slots: int) -> tuple[Any, Any, torch.optim.Optimizer]:
    import peft
    import transformers

    torch.set_num_threads(1)
    if os.environ.get("KEEP_FREED_MEMORY"):
        keep_freed_memory()
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8))
    count = slots * BATCH * STEPS
    rows = TensorDataset(torch.randint(1000, 30000, (count, TOKENS)), torch.arange(count) % 2)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model.train(), DataLoader(rows, BATCH), torch.optim.AdamW(trained, 2e-5, fused=True)


def own_peak_mb() -> float:
    """With what the process's children, such as its agent, do not share with anyone."""
    tasks = Path("/proc/self/task").iterdir()
    children = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    return peak_mb(os.getpid()) + sum(memory_mb(pid, "RssAnon") for pid in children)


def ddp_steps(kind: str) -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    model, loader, optimizer = prepare(kind, 1)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for ids, labels in loader:
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        yield


def accrual_steps(kind: str, slots: int) -> Iterator[None]:
    model, loader, optimizer = prepare(kind, slots)
    with accrual.join(model, loader, optimizer=optimizer, slots=slots) as joined:
        for ids, labels in joined.batches():
            loss = model(ids, labels=labels).loss
            loss.backward()
            joined.step(loss)
            yield


def report(steps: Iterator[None]) -> None:
    ends, peak = [], 0.0
    for _ in steps:
        ends.append(time.perf_counter())
        peak = own_peak_mb()
    timed = ends[WARMUP_STEPS:]
    step = statistics.median(after - before for before, after in itertools.pairwise(timed))
    os.write(1, f"{json.dumps([1000 * step, peak])}\n".encode())


def measure(side: str, kind: str, keeps_memory: bool) -> tuple[float, float]:
    """The milliseconds of a step, and a worker's peak megabytes."""
    with tempfile.TemporaryDirectory() as out:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        if side == "accrual":
            launcher = [BINARY, "train", f"--out={out}", "--insecure", "--", sys.executable]
        run = subprocess.run(
            [*launcher, "-m", "bench.finetune", side, kind, "2"],
            capture_output=True,
            text=True,
            env=os.environ
            | {"KEEP_FREED_MEMORY": "1" if keeps_memory else "", "HF_HUB_OFFLINE": "1"},
        )
    if run.returncode != 0:
        sys.exit(run.stderr)
    times, peaks = zip(
        *map(json.loads, re.findall(r"^\[.*", run.stdout, re.MULTILINE)), strict=True
    )
    return max(times), max(peaks)


def finetune(pairs: int) -> Table:
    def row(label: str, kind: str, keeps_memory: bool) -> list[str]:
        runs = in_turns(
            pairs,
            lambda: measure("accrual", kind, keeps_memory),
            lambda: measure("ddp", kind, keeps_memory),
        )
        (ours, our_mb), (ddp, ddp_mb) = (map(list, zip(*side, strict=True)) for side in runs)
        return [
            label,
            spread(ratios(ddp, ours), ".2f"),
            f"{median(ours, '.0f')} / {median(ddp, '.0f')}",
            spread(ratios(our_mb, ddp_mb), ".2f"),
            f"{median(our_mb, '.0f')} / {median(ddp_mb, '.0f')}",
        ]

    heads = ["speed ratio", "ms a step", "memory ratio", "a worker's MB"]
    return [
        [f"{pairs} pairs with PyTorch {version('torch')}", *heads],
        row("all of MiniLM", "full", False),
        row("LoRA", "lora", False),
        row("all, keeping freed memory", "full", True),
    ]


def between_hosts(together: bool) -> tuple[float, float]:
    """The megabytes through the server's link in a round, and its seconds."""
    workers = ["left", "left", "right", "right"]
    with hosts(dict.fromkeys(["server", *workers], 1000)) as network, job(None) as run:
        run.servers_on(network, ["server"], "--min-workers=4")
        variables = ["ACCRUAL_SERVER=server:7070", "ACCRUAL_INSECURE=1", "HF_HUB_OFFLINE=1"]
        variables += [] if together else ["ACCRUAL_TRANSPORT=grpc"]
        for host in workers:
            program = [sys.executable, "-m", "bench.finetune", "accrual", "full", "4"]
            run.start(*network.on(host), "env", *variables, *program)
        marks = []
        for update in 2, 8:
            run.wait_for_updates(update, network.on("server"))
            marks.append((network.bytes_through("server"), time.perf_counter()))
    return (marks[1][0] - marks[0][0]) / 6e6, (marks[1][1] - marks[0][1]) / 6


def host_push(pairs: int) -> Table:
    runs = in_turns(pairs, lambda: between_hosts(True), lambda: between_hosts(False))
    columns = [[list(values) for values in zip(*side, strict=True)] for side in runs]
    return [
        [f"a round, {pairs} pairs", "ratio", "one push for a host / for each worker"],
        *(
            [
                label,
                spread(ratios(ours, each), ".2f"),
                f"{median(ours, style)} / {median(each, style)}",
            ]
            for label, style, ours, each in zip(["MB", "s"], [".0f", ".1f"], *columns, strict=True)
        ),
    ]


if __name__ == "__main__":
    side, kind, slots = sys.argv[1:]
    report(accrual_steps(kind, int(slots)) if side == "accrual" else ddp_steps(kind))
