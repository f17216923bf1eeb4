"""The jobs that are struck. Each takes a few seconds, in short epochs that show it running."""

import random
from pathlib import Path

import numpy as np

KINDS = ["dense", "tables", "Python"]
DENSE = """
model:
  input: [1, 16, 16]
  layers:
    - conv2d: {out_channels: 8, kernel_size: 5}
    - batch_norm
    - relu
    - max_pool2d: {kernel_size: 2}
    - flatten
    - linear: {out_features: 64}
    - relu
    - dropout: {p: 0.2}
    - linear: {out_features: 4}
data: {train: {features: x.npy, labels: y.npy}, validation_split: 0.1}
training: {epochs: 60, slots: 4, batch_size: 16}
optimizer: {type: sgd, lr: 0.01, momentum: 0.9, clip_norm: 2}
schedule: {type: cosine}
"""
TABLES = """
model:
  layers:
    - embedding: {name: ids, dim: 8}
    - linear: {out_features: 32}
    - relu
    - linear: {out_features: 1}
loss: bce_with_logits
data: {train: {path: clicks.csv}, label: click, categorical: [user, item], validation_split: 0.1}
training: {epochs: 60, slots: 4, batch_size: 32}
optimizer: {type: adagrad, lr: 0.05, clip_norm: 0.2}
tables: {ids: {min_count: 2, evict_after_rounds: 5}}
"""


def write_jobs(folder: Path) -> None:
    """A file KIND.yaml for each kind but Python, whose script brings its job, and their data."""
    folder.mkdir()
    (folder / "dense.yaml").write_text(DENSE)
    (folder / "tables.yaml").write_text(TABLES)
    images = np.random.default_rng(0).normal(size=(560, 1, 16, 16)).astype(np.float32)
    np.save(folder / "x.npy", images)
    np.save(folder / "y.npy", images.reshape(len(images), 4, -1).sum(2).argmax(1))
    dice = random.Random(0)
    lines = ["user,item,click"]
    for _ in range(1100):
        user, item = (int(dice.paretovariate(0.25)) % 100_000 for _ in range(2))
        lines.append(f"{user},{item},{int(user % 3 + item % 2 + dice.gauss() > 1.5)}")
    (folder / "clicks.csv").write_text("\n".join(lines))
