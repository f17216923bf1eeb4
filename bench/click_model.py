"""The click model that Accrual and its peers train, and its batches.

26 fields share 10 million ids, drawn by Zipf's law. Rows of 16 floats feed an MLP 416-128-64-1.
Everything trains with Adagrad, and each worker takes its own batch in each step.
"""

import argparse

import torch
from torch import Tensor, nn

FIELDS = 26
DIM = 16
LR = 0.02
INIT = 0.01  # Rows start uniform within this of zero.
WARMUP_STEPS = 10
_SCATTER = 2_654_435_761  # A prime, which spreads the hot ids over a field.

Batch = tuple[Tensor, Tensor]  # Ids within each field [batch, FIELDS], and labels [batch].


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that the functions here read."""
    parser.add_argument("--ids", type=int, default=10_000_000, help="over all fields")
    parser.add_argument("--zipf", type=float, default=1.05, help="the exponent")
    parser.add_argument("--batch", type=int, default=2048, help="examples per worker per step")
    parser.add_argument("--steps", type=int, default=40, help="after the warm-up")


def field_starts(args: argparse.Namespace) -> Tensor:
    """Added to a batch's ids, these make them the keys of one table for all fields."""
    starts: Tensor = torch.arange(FIELDS) * (args.ids // FIELDS)
    return starts


def make_batches(args: argparse.Namespace, rank: int) -> list[Batch]:
    """Labels follow a hidden weight of each id, so the loss falls only if the table learns."""
    generator = torch.Generator().manual_seed(rank)
    rows = args.ids // FIELDS
    cumulative = torch.arange(1, rows + 1, dtype=torch.float64).pow(-args.zipf).cumsum(0)
    batches = []
    for _ in range(WARMUP_STEPS + args.steps):
        draws = torch.rand(args.batch, FIELDS, dtype=torch.float64, generator=generator)
        ids = (torch.searchsorted(cumulative, draws * cumulative[-1]) + 1) * _SCATTER % rows
        logits = 0.5 * torch.sin(ids * FIELDS + torch.arange(FIELDS)).sum(1)
        batches.append((ids.int(), torch.bernoulli(logits.sigmoid(), generator=generator)))
    return batches


def make_mlp() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Linear(FIELDS * DIM, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 1), nn.Flatten(0))
