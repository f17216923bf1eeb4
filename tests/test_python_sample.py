"""The hash of some rows, by which other data is noticed and the same data never refused."""

import dataclasses
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import accrual
from accrual._sample import hash_sample
from tests.external import external_job, fit, regression
from tests.harness import TIMEOUT, fashion, summary


@dataclasses.dataclass
class Row:
    text: str
    label: int


class Made:
    def __init__(self, make, rows=100):
        self._make, self._rows = make, rows

    def __len__(self):
        return self._rows

    def __getitem__(self, row):
        return self._make(row)


def augmented(row):
    return row + random.random(), np.random.randint(99), torch.rand(3)


def test_other_data_has_another_hash():
    x, y = regression(32).tensors
    images, labels = (torch.from_numpy(array[:500]) for array in fashion("train"))
    edited = x.clone()
    edited[17, 1] += 1
    datasets = [
        TensorDataset(x, y),
        TensorDataset(edited, y),
        TensorDataset(x * 1.1, y),
        TensorDataset(x, -y),
        TensorDataset(x.flip(0), y.flip(0)),
        *(
            TensorDataset(torch.cat([each, torch.full_like(y, 1.7e9)], 1))
            for each in (x, x.flip(1))
        ),
        TensorDataset(images / 255, labels),
        TensorDataset(images / 255, (labels + 1) % 10),
        TensorDataset(images.flip(2) / 255, labels),
        TensorDataset(images / 127.5 - 1, labels),
        TensorDataset((images / 255).bfloat16()),
        TensorDataset((images / 255).bfloat16().flip(0)),
        Made(lambda row: Image.fromarray(images[row, 0].numpy())),
        Made(lambda row: Image.fromarray(images[row + 1, 0].numpy())),
        Made(lambda row: Row("either/or, he said", row)),
        Made(lambda row: Row("neither/or, he said", row)),
        Made(lambda row: {"ids": [row, 1], "object": object()}),
        Made(lambda row: {"ids": [row, 2], "object": object()}),
        Made(lambda row: f"/data/{row}.png"),
        Made(lambda row: f"/data/{row + 1}.png"),
        Made(augmented),
    ]
    hashes = [hash_sample(dataset) for dataset in datasets]
    assert None not in hashes
    assert len(set(hashes)) == len(datasets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_numbers_that_were_rounded_differently_are_never_told_apart(dtype):
    hashed = 0
    for width in [1, 10, 3000] * 30:
        x = torch.rand(8, 2, width) * 200 + 1
        pair = [hash_sample(each.to(dtype)) for each in (x, x * (1 + 2e-7 * torch.randn_like(x)))]
        assert pair[0] == pair[1] or None in pair
        hashed += None not in pair
    assert hashed > 80


def test_folders_and_the_order_of_keys_do_not_count():
    here = Made(lambda row: {"a": f"/mnt/my data/{row}.png", "b": Path("/mnt/one"), "c": "x/y.z"})
    there = Made(lambda row: {"c": "y.z", "b": Path("/two"), "a": Path(f"data/{row}.png")})
    assert hash_sample(here) == hash_sample(there) is not None


def test_another_process_finds_the_same_hash():
    rows = "[({*'abcdef'}, list({*'abcdef'}), dict.fromkeys({*'abcdef'}, i), object()) for i in R]"
    program = f"from accrual._sample import hash_sample; R = range(9); print(hash_sample({rows}))"
    other = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        stdout=subprocess.PIPE,
        timeout=TIMEOUT,
    )
    assert int(other.stdout) == hash_sample(eval(rows, {"R": range(9)}))


def test_rows_that_no_seed_decides_or_that_cannot_be_read_have_no_hash():
    own = np.random.default_rng()
    assert hash_sample(Made(lambda row: (row, 1 + 1e-9 * own.random()))) is None
    assert hash_sample(Made(lambda _: object())) is None
    assert hash_sample(Made(lambda row: 1 / row)) is None


def test_the_scripts_random_state_is_kept():
    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    def join():
        accrual.join(model, Made(augmented), server="127.0.0.1:1")

    model = nn.Linear(1, 1)
    assert draws(join) == draws(lambda: None)


def test_a_resumed_run_refuses_changed_rows(serving, tmp_path):
    model, (x, y) = nn.Linear(3, 1), regression().tensors
    usual = {"dataset": regression(), "validation": range(5), "validate": lambda _: 1}
    servers = serving(external_job(tmp_path, {"epochs": 3}))
    with accrual.join(model, **usual) as job:
        for batch, _ in itertools.islice(job.batches(), 3):
            model(batch).sum().backward()
            job.step(0)
    servers.leader.popen.terminate()
    servers.leader.finish(75)
    servers.serve(0).expect("resuming")
    for change in [{"dataset": TensorDataset(x, -y)}, {"validation": range(1, 6)}]:
        with pytest.raises(accrual.RefusedError, match="differs"):
            fit(model, **usual | change)
    fit(model, **usual)
    assert summary(servers.out)["status"] == "finished"


def test_a_fingerprint_stands_in_place_of_the_sample(serving, tmp_path):
    model, (x, y) = nn.Linear(3, 1), regression().tensors
    servers = serving(external_job(tmp_path))
    with accrual.join(model, regression(), fingerprint="v1") as job:
        next(job.batches())
    fit(model, TensorDataset(x, -y), fingerprint="v1")
    assert summary(servers.out)["status"] == "finished"
