"""The peer: PyTorch DistributedDataParallel over gloo on Fashion-MNIST. Prints one JSON line.

It has every setting that was found to make it faster: channels-last, pooling before ReLU, a fused
optimizer, gradients as bucket views, no broadcast of buffers, flushed denormals, and an allocator
that keeps freed memory. torch.compile made the small models slower.
"""

import argparse
import ctypes
import gzip
import json
import math
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.multiprocessing.spawn import start_processes

from bench.common import FASHION_MNIST, keep_freed_memory
from bench.resnets import resnet20

WARMUP_STEPS = 10
CHECK_EVERY = 16


def build_model(name: str) -> nn.Module:
    def conv(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU(True)]

    def dense(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.ReLU(True)]

    if name == "resnet20":
        return resnet20()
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


def move_to(host: str) -> None:
    with open(f"/run/netns/{host}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0) != 0:
            raise OSError(f"cannot enter the network namespace {host}")


def distribute(model: nn.Module, args: argparse.Namespace) -> nn.Module:
    if args.average_every:
        return model
    if not args.powersgd_rank:
        return nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    # One bucket, since the hook's collectives would cross under gloo.
    net = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=1000
    )
    net.register_comm_hook(PowerSGDState(None, args.powersgd_rank, 2), powerSGD_hook)
    return net


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Each worker scores its part, and all get the result."""
    part = slice(dist.get_rank(), None, dist.get_world_size())
    correct = (model.eval()(images[part] / 255).argmax(1) == labels[part]).sum()
    model.train()
    dist.all_reduce(correct)
    return float(correct / len(labels))


def train(rank: int, args: argparse.Namespace, init_method: str) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    if args.hosts:
        move_to(args.hosts[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if args.hosts else "lo"
    dist.init_process_group("gloo", init_method, rank=rank, world_size=args.workers)
    images, labels = load_split(Path(FASHION_MNIST), "train")
    validation = load_split(Path(FASHION_MNIST), "t10k") if args.target else None
    keep_freed_memory()

    torch.manual_seed(args.seed)
    model = build_model(args.model)
    torch.manual_seed(1000 + rank)  # Each worker draws its own dropout masks.
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), args.lr, 0.9, nesterov=args.tuned, fused=True)
    net = distribute(model, args)

    global_batch = args.batch * args.workers
    per_epoch = len(labels) // global_batch
    seconds: list[float] = []
    first_update, reached = 0.0, False
    for step in range(args.steps):
        started = time.time()
        epoch, index = divmod(step, per_epoch)
        if index == 0:
            generator = torch.Generator().manual_seed(1000 * args.seed + epoch)
            order = torch.randperm(len(labels), generator=generator)
            batches = order[: per_epoch * global_batch].view(per_epoch, args.workers, -1)[:, rank]
        if args.cosine_steps:
            cosine = (1 + math.cos(math.pi * min(1, step / args.cosine_steps))) / 2
            optimizer.param_groups[0]["lr"] = args.lr * min(1, (step + 1) / 20) * cosine
        optimizer.zero_grad()
        rows = batches[index]
        loss = nn.functional.cross_entropy(net(images.index_select(0, rows) / 255), labels[rows])
        loss.backward()
        if args.tuned:
            nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        if args.average_every and (step + 1) % args.average_every == 0:
            average_parameters(model.parameters(), dist.distributed_c10d._get_default_group())
        first_update = first_update or time.time()
        seconds.append(time.time() - started)
        due = (step + 1) % (args.average_every or CHECK_EVERY) == 0
        if validation and due and (reached := accuracy(model, *validation) >= args.target):
            break

    dist.destroy_process_group()
    if rank == 0:
        steady = seconds[WARMUP_STEPS:]
        result = {"examples_per_second": len(steady) * global_batch / sum(steady)}
        result |= {"first_update": first_update, "reached": reached}
        print(json.dumps(result | {"steps": len(seconds), "seconds": sum(seconds)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["lenet5", "lenet", "mlp", "resnet20"], required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64, help="examples for each worker and step")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--tuned", action="store_true", help="Nesterov momentum, and clipping")
    parser.add_argument("--cosine-steps", type=int, help="warm up, and decay the rate by then")
    parser.add_argument("--target", type=float, help="stop at this validation accuracy")
    parser.add_argument("--hosts", nargs="+", help="each worker's network namespace")
    parser.add_argument("--powersgd-rank", type=int, help="compress with PowerSGD")
    parser.add_argument("--average-every", type=int, help="local SGD, in place of DDP")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(train, (args, f"file://{folder}/store"), args.workers, start_method="fork")


if __name__ == "__main__":
    main()
