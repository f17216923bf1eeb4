"""The peer for recovery: DDP under torchrun, with checkpoints and the settings of ddp_train.py.

Appends "time rank pid steps" to a log after every step.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bench.common import keep_freed_memory
from bench.ddp_train import build_model, load_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the log")
    parser.add_argument("--model", default="lenet5")
    parser.add_argument("--steps", type=int, default=sys.maxsize)
    parser.add_argument("--checkpoint-every", type=int, default=100, help="steps")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    images, labels = load_split(args.data, "train")
    keep_freed_memory()
    model = build_model(args.model)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True)
    checkpoint = args.folder / "checkpoint.pt"
    first = 0
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    net = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )

    with (args.folder / "steps").open("a", buffering=1) as log:
        for step in range(first + 1, args.steps + 1):
            rows = torch.randint(len(labels), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images[rows] / 255), labels[rows]).backward()
            optimizer.step()
            print(time.time(), rank, os.getpid(), step, file=log)
            if rank == 0 and step % args.checkpoint_every == 0:
                partial = checkpoint.with_suffix(".partial")
                torch.save((step, model.state_dict(), optimizer.state_dict()), partial)
                partial.replace(checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
