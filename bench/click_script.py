"""The click model as a script: `accrual train --workers 2 -- python -m bench.click_script`.

The worker with LOCAL_RANK 0 prints one JSON line.
"""

import argparse
import json
import os
import statistics
import time

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as click_loss
from torch.utils.data import DataLoader, Dataset

import accrual
from bench import click_model
from bench.click_model import DIM, INIT, LR, WARMUP_STEPS, Batch
from bench.common import keep_freed_memory


class Clicks(Dataset[Batch]):
    """Rows are dealt to the slots in turn, so each gets the batches of that rank of a peer's."""

    def __init__(self, args: argparse.Namespace) -> None:
        ranks = [click_model.make_batches(args, rank) for rank in range(args.slots)]
        ids = [torch.cat([ids for ids, _ in batches]) for batches in ranks]
        labels = [torch.cat([labels for _, labels in batches]) for batches in ranks]
        self._ids, self._labels = (torch.stack(each, 1).flatten(0, 1) for each in (ids, labels))
        self._starts = click_model.field_starts(args)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> Batch:
        return self._ids[row] + self._starts, self._labels[row]

    def __getitems__(self, rows: list[int]) -> Batch:
        places = torch.tensor(rows)
        return self._ids.index_select(0, places) + self._starts, self._labels[places]


def make_table(args: argparse.Namespace) -> nn.Module:
    if args.table == "torch":
        torch.manual_seed(0)
        weight = torch.empty(args.ids, DIM).uniform_(-INIT, INIT)
        return nn.Embedding(args.ids, DIM, sparse=True, _weight=weight)
    return accrual.Embedding(DIM, optimizer={"type": args.table, "lr": LR}, init_range=INIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    click_model.add_arguments(parser)
    parser.add_argument("--slots", type=int, default=os.environ.get("ACCRUAL_DEFAULT_SLOTS", "1"))
    parser.add_argument(
        "--table",
        choices=["adagrad", "rowwise_adagrad", "torch"],
        default="adagrad",
        help="an accrual.Embedding with that rule, or nn.Embedding(sparse=True) under Adagrad",
    )
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    keep_freed_memory()
    table = make_table(args)
    model = nn.Sequential(table, nn.Flatten(), click_model.make_mlp())
    began: dict[int, tuple[float, float]] = {}  # By update: the clock, and this process's time.
    losses: list[Tensor] = []
    with accrual.join(
        model,
        DataLoader(Clicks(args), args.batch, collate_fn=lambda batch: batch),
        optimizer=torch.optim.Adagrad(model.parameters(), LR),
        slots=args.slots,
        keys=lambda batch: {table: batch[0]},
    ) as job:
        for keys, labels in job.batches():
            began.setdefault(job.update, (time.monotonic(), time.process_time()))
            loss = click_loss(model(keys), labels)
            loss.backward()
            job.step(loss)
            losses.append(loss.detach())
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    # From the start of one round to that of another, since the last is followed by the output.
    first, last = min(update for update in began if update >= WARMUP_STEPS - 1), max(began)
    seconds, cpu_seconds = (
        (b - a) / (last - first) for a, b in zip(began[first], began[last], strict=True)
    )
    result = {
        "torch": torch.__version__,
        **vars(args),
        "examples_per_second": round(args.batch * args.slots / seconds),
        "step_ms": round(1e3 * seconds, 2),
        "script_cpu_ms_per_step": round(1e3 * cpu_seconds, 2),
        "last_loss": statistics.mean(map(float, losses[-20:])),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
