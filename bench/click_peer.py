"""The click model in PyTorch's ways to train a large table. Prints one JSON line.

rpc: the table is a RemoteModule on a server, and the MLP is under DDP, as in PyTorch's tutorial.
  Each worker has its own optimizer state on the server, and updates race.
torchrec: the tables are sharded over the workers, with FBGEMM's fused Adagrad.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed import rpc
from torch.distributed.nn.api.remote_module import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.multiprocessing.spawn import start_processes
from torch.nn.functional import binary_cross_entropy_with_logits as click_loss
from torch.nn.parallel import DistributedDataParallel

from bench import click_model
from bench.click_model import DIM, FIELDS, INIT, LR, WARMUP_STEPS, make_mlp
from bench.common import keep_freed_memory

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TP_SOCKET_IFNAME"] = "lo"

Step = Callable[[Tensor, Tensor], Tensor]  # Trains on a batch, and returns its loss.


class Table(nn.Module):
    """All fields in one EmbeddingBag, so that a step makes one lookup."""

    def __init__(self, ids: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        weight = torch.empty(ids, DIM).uniform_(-INIT, INIT)
        self.bag = nn.EmbeddingBag(ids, DIM, mode="sum", sparse=True, _weight=weight)
        self.starts = torch.arange(FIELDS) * (ids // FIELDS)

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.bag((ids + self.starts).view(-1, 1))
        return rows.view(len(ids), -1)


server_table: Table  # Set in the server process only.


class SharedTable(nn.Module):
    """RemoteModule builds a module for each worker, and all must use one table."""

    def __init__(self) -> None:
        super().__init__()
        self.table = server_table

    def forward(self, ids: Tensor) -> Tensor:
        return self.table.forward(ids)


def rpc_step(args: argparse.Namespace) -> Step:
    table = RemoteModule("server/cpu", SharedTable)
    mlp = DistributedDataParallel(make_mlp())
    parameters = table.remote_parameters() + [rpc.RRef(p) for p in mlp.parameters()]
    optimizer = DistributedOptimizer(torch.optim.Adagrad, parameters, lr=LR)

    def step(ids: Tensor, labels: Tensor) -> Tensor:
        with dist_autograd.context() as context:
            loss = click_loss(mlp(table.forward(ids)), labels)
            dist_autograd.backward(context, [loss])  # type: ignore[attr-defined]
            optimizer.step(context)
        return loss

    return step


def torchrec_step(args: argparse.Namespace) -> Step:
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    names = [f"field{i}" for i in range(FIELDS)]
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name,
            feature_names=[name],
            num_embeddings=args.ids // FIELDS,
            embedding_dim=DIM,
            weight_init_min=-INIT,
            weight_init_max=INIT,
        )
        for name in names
    ]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": LR, "eps": 1e-10})
    sharder = EmbeddingBagCollectionSharder()
    places = {name: table_wise(rank=i % args.workers) for i, name in enumerate(names)}
    plan = construct_module_sharding_plan(
        bags, places, sharder, local_size=args.workers, device_type="cpu"
    )
    torch.manual_seed(dist.get_rank())
    tables = DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )
    mlp = DistributedDataParallel(make_mlp())
    lengths = torch.ones(FIELDS * args.batch, dtype=torch.int32)
    optimizer = torch.optim.Adagrad(mlp.parameters(), LR)

    def step(ids: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        features = torchrec.KeyedJaggedTensor(names, ids.t().flatten().long(), lengths=lengths)
        loss = click_loss(mlp(tables(features).values()), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(rank: int, args: argparse.Namespace) -> None:
    batches = click_model.make_batches(args, rank)
    step = (rpc_step if args.mode == "rpc" else torchrec_step)(args)
    for batch in batches[:WARMUP_STEPS]:
        step(*batch)
    dist.barrier()
    start = time.monotonic()
    losses = [step(*batch).item() for batch in batches[WARMUP_STEPS:]]
    speed = args.steps * args.batch * args.workers / (time.monotonic() - start)
    if rank == 0:
        print(
            json.dumps({"examples_per_second": speed, "last_loss": statistics.mean(losses[-20:])})
        )


def run(rank: int, args: argparse.Namespace, folder: str) -> None:
    global server_table
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.sparse.check_sparse_tensor_invariants.disable()
    keep_freed_memory()
    is_server = rank == args.workers
    if is_server:
        server_table = Table(args.ids)
    if args.mode == "rpc":
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{folder}/rpc", _transports=["uv"], _channels=["basic"]
        )
        name = "server" if is_server else f"worker{rank}"
        rpc.init_rpc(name, rank=rank, world_size=args.workers + 1, rpc_backend_options=options)
    if not is_server:
        dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=args.workers)
        train(rank, args)
    if args.mode == "rpc":
        rpc.shutdown()
    if not is_server:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["rpc", "torchrec"])
    parser.add_argument("--workers", type=int, default=2)
    click_model.add_arguments(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        count = args.workers + (args.mode == "rpc")
        start_processes(run, (args, folder), count, start_method="fork")


if __name__ == "__main__":
    main()
