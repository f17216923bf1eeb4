"""Fine-tunes MiniLM to classify texts, with two parameter groups and a linear warm-up.

python examples/minilm/train.py
accrual train --workers 2 -- python examples/minilm/train.py
"""

import argparse
import csv
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

import accrual

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

parser = argparse.ArgumentParser(description="Fine-tunes MiniLM to classify texts.")
parser.add_argument("--csv", type=Path, help="with `text` and `label`; default: Python's manual")
parser.add_argument("--updates", type=int, default=100)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

if args.csv:
    with args.csv.open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:
    chapters = ["debugger", "formatstrings", "string-methods", "types"]
    rows = [(text, name) for name in chapters for text in topics[name].split("\n\n") if text[60:]]
classes = sorted({label for _, label in rows})
held_back, training = rows[::10], [row for index, row in enumerate(rows) if index % 10]

torch.manual_seed(1)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    MODEL,
    num_labels=len(classes),
    hidden_dropout_prob=args.dropout,
    attention_probs_dropout_prob=args.dropout,
).train()
if torch.cuda.is_available():
    model.cuda(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def collate(rows: list[tuple[str, str]]) -> dict[str, Any]:
    texts = [text for text, _ in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
    return {**batch, "labels": torch.tensor([classes.index(label) for _, label in rows])}


def validate(batch: dict[str, Any]) -> dict[str, Any]:
    output = model(**batch)
    right = output.logits.argmax(1) == batch["labels"]
    return {"loss": output.loss, "accuracy": right.float().mean()}


groups = [
    {"params": model.base_model.parameters()},
    {"params": model.classifier.parameters(), "lr": 1e-3, "weight_decay": 0},
]
optimizer = torch.optim.AdamW(groups, lr=5e-5)
scheduler = transformers.get_linear_schedule_with_warmup(
    optimizer, args.updates // 10, args.updates
)

with accrual.join(
    model,
    DataLoader(training, 8, shuffle=True, collate_fn=collate),  # type: ignore[arg-type]
    optimizer=optimizer,
    scheduler=scheduler,
    max_updates=args.updates,
    slots=2,
    clip_norm=1.0,
    validation=held_back,
    validate=validate,
    out="runs/minilm",
) as job:
    for batch in job.batches():
        loss = model(**batch).loss
        loss.backward()
        job.step(loss)
