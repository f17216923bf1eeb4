"""The peer: PyTorch DistributedDataParallel over gloo on Fashion-MNIST. Prints one JSON line.

It has every setting that was found to make it faster: channels-last, pooling before ReLU, a fused
optimizer, gradients as bucket views, flushed denormals, and an allocator that keeps freed memory.
torch.compile made it slower.
"""

import argparse
import ctypes
import gzip
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

WARMUP_STEPS = 10


def build_model(name: str) -> nn.Module:
    def conv(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU(True)]

    def dense(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.ReLU(True)]

    if name == "lenet":
        head = [*dense(3136, 512), nn.Dropout(0.5), nn.Linear(512, 10)]
        return nn.Sequential(*conv(1, 32, 2), *conv(32, 64, 2), nn.Flatten(), *head)
    if name == "lenet5":
        head = [*dense(400, 120), *dense(120, 84), nn.Linear(84, 10)]
        return nn.Sequential(*conv(1, 6, 2), *conv(6, 16, 0), nn.Flatten(), *head)
    return nn.Sequential(nn.Flatten(), *dense(784, 1024), *dense(1024, 1024), nn.Linear(1024, 10))


def load_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Returns uint8 images (N, 1, 28, 28) and int64 labels."""

    def read(name: str, header: int) -> Tensor:
        raw = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def keep_freed_memory() -> None:
    """Stops glibc returning large blocks to the kernel, which costs page faults on every step."""
    m_trim_threshold, m_mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, 1 << 30)
    libc.mallopt(m_mmap_threshold, 32 << 20)


def train(rank: int, args: argparse.Namespace, init_method: str) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method, rank=rank, world_size=args.workers)
    images, labels = load_split(args.data, "train")
    keep_freed_memory()

    torch.manual_seed(1)
    model = build_model(args.model)
    torch.manual_seed(1000 + rank)  # Each worker draws its own dropout masks.
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True)
    net = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    global_batch = args.batch * args.workers
    per_epoch = len(labels) // global_batch
    ends: list[float] = []
    for step in range(args.steps):
        epoch, index = divmod(step, per_epoch)
        if index == 0:
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
            batches = order[: per_epoch * global_batch].view(per_epoch, args.workers, -1)[:, rank]
        optimizer.zero_grad()
        rows = batches[index]
        loss = nn.functional.cross_entropy(net(images.index_select(0, rows) / 255), labels[rows])
        loss.backward()
        optimizer.step()
        ends.append(time.time())

    dist.destroy_process_group()
    if rank == 0:
        speed = (args.steps - WARMUP_STEPS) * global_batch / (ends[-1] - ends[WARMUP_STEPS - 1])
        print(json.dumps({"examples_per_second": speed, "first_update": ends[0]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["lenet5", "lenet", "mlp"], required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64, help="examples for each worker and step")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(train, (args, f"file://{folder}/store"), args.workers, start_method="fork")


if __name__ == "__main__":
    main()
