"""A small click log with a job that embeds it, and readers of a run's tables."""

import csv

import numpy as np
from safetensors.torch import load_file

from tests.harness import model_bytes, save_job

COLUMNS = ["user", "item"]
DIM = 6


def make_clicks(count, seed=0):
    """Both columns draw on the same keys, which span all 64 bits. Returns keys, numbers, labels."""
    pool = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 300)
    pool[:4] = [0, -1, 2**63 - 1, 2**63 - 2]
    random = np.random.default_rng(seed + 1)
    places = (random.zipf(1.3, (count, 2)) - 1) % len(pool)
    numbers = random.normal(size=(count, 1)).astype("f4")
    odds = 2 * np.sin(places[:, 0]) + 2 * np.cos(places[:, 1]) + numbers[:, 0]
    return pool[places], numbers, (odds + random.logistic(size=count) > 0).astype(int)


def write_clicks(path, keys, numbers, labels):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["user", "price", "item", "click"])
        for (user, item), (price,), label in zip(keys, numbers, labels, strict=True):
            table.writerow([user, repr(float(price)), item, label])
    return path


def click_job(folder, rows=960, **changes):
    folder.mkdir(exist_ok=True)
    write_clicks(folder / "clicks.csv", *make_clicks(rows))
    layers = [{"linear": {"out_features": 8}}, "tanh", {"linear": {"out_features": 1}}]
    job = {
        "model": {"layers": [{"embedding": {"name": "ids", "dim": DIM}}, *layers]},
        "loss": "bce_with_logits",
        "data": {
            "train": {"path": "clicks.csv"},
            "label": "click",
            "categorical": COLUMNS,
            "standardize": False,
            "validation_split": 0.2,
        },
        "training": {"epochs": 2, "slots": 3, "batch_size": 16},
        "optimizer": {"type": "adagrad", "lr": 0.1, "clip_norm": 0.15},
        "tables": {"ids": {"min_count": 2, "evict_after_rounds": 5}},
    }
    return save_job(folder, job | changes)


def read_table(out, column, folder="tables"):
    """Returns the keys and the values."""
    (path,) = (out / folder / "ids").glob(f"{column}.*.safetensors")
    table = load_file(path)
    return table["keys"], table["values"]


def results(out):
    """The bytes of the last and the best model, with their tables."""
    files = [*out.glob("tables/**/*.*"), *out.glob("best*.safetensors"), *out.glob("best-*/**/*.*")]
    assert len(files) >= 3
    return {path.relative_to(out): path.read_bytes() for path in files} | {"": model_bytes(out)}
