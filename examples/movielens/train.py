"""Predicts whether a user likes a film, with a table of users, films and their traits.

python examples/movielens/train.py ratings.csv
accrual train --workers 2 -- python examples/movielens/train.py ratings.csv
"""

import argparse
import csv
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as click_loss
from torch.utils.data import DataLoader, TensorDataset

import accrual

COLUMNS = ["user", "age", "gender", "occupation", "zip", "item", "year", "genres"]
DIM = 16

parser = argparse.ArgumentParser(description="Trains a click model on MovieLens.")
parser.add_argument("csv", type=Path, help="as prepare.py writes it")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()


def key_of(column: str, value: str) -> int:
    """Any 64-bit number is a key, so no vocabulary is needed."""
    digest = hashlib.blake2b(f"{column}={value}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


with args.csv.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
keys = torch.tensor([[key_of(column, row[column]) for column in COLUMNS] for row in rows])
clicks = torch.tensor([float(row["click"]) for row in rows])
held = torch.arange(len(rows)) % 5 == 4

torch.manual_seed(1)
table = accrual.Embedding(DIM)
mlp = nn.Sequential(nn.Flatten(), nn.Linear(len(COLUMNS) * DIM, 64), nn.ReLU(), nn.Linear(64, 1))
model = nn.Sequential()
model.add_module("ids", table)
model.add_module("mlp", mlp.append(nn.Flatten(0)))


def validate(batch: list[Tensor]) -> dict[str, Any]:
    logits = model(batch[0])
    return {"loss": click_loss(logits, batch[1]), "outputs": (logits, batch[1])}


def score(outputs: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    """The share of pairs of a click and another row that are in order. Ties count half."""
    logits, labels = outputs
    negatives, positives = logits[labels == 0].sort().values, logits[labels == 1]
    below = torch.searchsorted(negatives, positives)
    through = torch.searchsorted(negatives, positives, right=True)
    return {"auc": (below + through).double().mean() / 2 / len(negatives)}


with accrual.join(
    model,
    DataLoader(TensorDataset(keys[~held], clicks[~held]), 128, shuffle=True),
    optimizer=torch.optim.Adagrad(model.parameters(), lr=0.02),
    epochs=args.epochs,
    slots=2,
    keys=lambda batch: {table: batch[0]},
    validation=DataLoader(TensorDataset(keys[held], clicks[held]), 1024),
    validate=validate,
    score=score,
    settings={"best.metric": "auc"},
    out="runs/movielens",
) as job:
    for x, y in job.batches():
        loss = click_loss(model(x), y)
        loss.backward()
        job.step(loss)
