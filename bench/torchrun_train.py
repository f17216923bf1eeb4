"""The peer for recovery: DDP on lenet5 under torchrun, with a checkpoint every 100 steps.

Appends "time rank pid" to a log after every step, and runs until it is stopped.
"""

import argparse
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from bench.ddp_train import build_model, load_split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="for the checkpoint and the log")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    images, labels = load_split(args.data, "train")
    model = build_model("lenet5")
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, fused=True)
    checkpoint = args.folder / "checkpoint.pt"
    first = 0
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    net = nn.parallel.DistributedDataParallel(model)

    with (args.folder / "steps").open("a", buffering=1) as log:
        for step in itertools.count(first):
            rows = torch.randint(len(labels), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images[rows] / 255), labels[rows]).backward()
            optimizer.step()
            print(time.time(), rank, os.getpid(), file=log)
            if rank == 0 and step % 100 == 99:
                partial = checkpoint.with_suffix(".partial")
                torch.save((step + 1, model.state_dict(), optimizer.state_dict()), partial)
                partial.replace(checkpoint)


if __name__ == "__main__":
    main()
