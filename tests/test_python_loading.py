"""DataLoaders and streams."""

import collections
import io
import itertools
import os
import random
import tarfile
import threading

import datasets
import numpy as np
import pytest
import torch
import webdataset
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils import data

import accrual
from tests.external import assert_same_state
from tests.harness import lines_of, model_bytes, summary


def linear():
    torch.manual_seed(0)
    return nn.Linear(1, 1)


def loss_of(model, rows):
    x = torch.as_tensor(rows).float()[:, None] / 50
    return mse_loss(model(x), 2 * x)


def train(source, out, rows_of=lambda batch: batch, model=None, **options):
    """Returns the batches by epoch and update."""
    model = model or linear()
    seen = collections.defaultdict(lambda: collections.defaultdict(list))
    optimizer = optim.SGD(model.parameters(), 0.1, 0.5)
    with accrual.join(model, source, optimizer=optimizer, out=out, **{"slots": 3} | options) as job:
        for batch in job.batches():
            (loss := loss_of(model, rows_of(batch))).backward()
            job.step(loss)
            seen[job.epoch][job.update].append(batch)
    return seen


def rows_in(epoch, rows_of=lambda batch: batch):
    return [int(row) for batches in epoch.values() for batch in batches for row in rows_of(batch)]


class Noisy(data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return row + (torch.rand(()).item() + random.random() + np.random.rand()) / 4, os.getpid()


def test_loading_processes_change_no_bit(tmp_path):
    def run(workers):
        out = tmp_path / str(workers)
        loader = data.DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
        seen = train(loader, out, lambda batch: batch[0], epochs=2, fingerprint="noisy")
        assert sorted(rows_in(seen[0], lambda batch: batch[0])) == list(range(50))
        noise = {float(x) for e in seen.values() for u in e.values() for b in u for x in b[0]}
        assert len(noise) == 100
        return model_bytes(out), set(rows_in(seen[1], lambda batch: batch[1]))

    here, own = run(0)
    there, others = run(2)
    assert here == there
    assert own == {os.getpid()}
    assert len(others - own) == len(others) == 2


class Broken(data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, row):
        return {}[row] if row == self.missing else row


def open_broken(_):
    data.get_worker_info().dataset.missing = 30


def test_a_loading_processs_error_is_raised_at_its_batch(tmp_path):
    with pytest.raises(KeyError, match="30"):
        train(
            data.DataLoader(Broken(), 2, num_workers=1, worker_init_fn=open_broken),
            tmp_path,
            slots=1,
        )
    assert summary(tmp_path)["updates"] == 15


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rows", [24, 25, 35])
def test_updates_counts_what_the_job_makes(tmp_path, rows, drop_last):
    loader = data.DataLoader(range(rows), 4, shuffle=True, drop_last=drop_last)
    seen = train(loader, tmp_path, epochs=2)
    assert summary(tmp_path)["updates"] == accrual.updates(loader, epochs=2, slots=3)
    first, second = rows_in(seen[0]), rows_in(seen[1])
    assert first != second
    assert len(set(first)) == len(first) == (rows // 12 * 12 if drop_last else rows)


def test_samplers_carry_over(tmp_path):
    def run(name, sampler):
        seen = train(data.DataLoader(range(40), 5, sampler=sampler), tmp_path / name, epochs=2)
        return rows_in(seen[0]), rows_in(seen[1])

    first, second = run("weighted", data.WeightedRandomSampler([9, 1] + [0] * 38, 300))
    assert len(first) == 300
    assert set(first) == {0, 1}
    assert 250 < first.count(0) < 290
    assert first != second
    assert sorted(run("subset", data.SubsetRandomSampler([3, 9, 27, 33]))[1]) == [3, 9, 27, 33]
    first, second = run("some", data.RandomSampler(range(40), num_samples=20))
    assert len(set(first)) == 20
    assert set(first) != set(second)
    assert sorted(run("ranks", data.DistributedSampler(range(40), 2, 1))[0]) == list(range(40))
    with pytest.raises(accrual.UsageError, match="cannot follow a list"):
        run("list", [1, 2])
    with pytest.raises(accrual.UsageError, match="batch_size=None"):
        train(data.DataLoader(range(4), None), tmp_path)


SHARDS = [range(0, 23), range(23, 23), range(23, 31), range(31, 70), range(70, 71)]


def stream(shuffle=8, **options):
    return accrual.Stream(SHARDS, lambda shard, start: shard[start:], shuffle=shuffle, **options)


@pytest.mark.parametrize("slots", [1, 3, 6])
def test_a_stream_gives_every_row_once_and_equals_one_process(tmp_path, slots):
    model, expected = linear(), linear()
    seen = train(stream(), tmp_path, model=model, epochs=2, slots=slots, batch_size=4)
    assert [sorted(rows_in(epoch)) for epoch in seen.values()] == [list(range(71))] * 2
    assert rows_in(seen[0]) != rows_in(seen[1])
    optimizer = optim.SGD(expected.parameters(), 0.1, 0.5)
    updates = [batches for epoch in seen.values() for batches in epoch.values()]
    for batches in updates:
        optimizer.zero_grad()
        loss_of(expected, torch.cat(batches)).backward()
        optimizer.step()
    assert_same_state(model, expected)
    result = summary(tmp_path)
    assert (result["updates"], result["examples"], result["epochs"]) == (len(updates), 142, 2)
    assert len(lines_of(tmp_path, "epoch")) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_goes_on_from_any_update_with_the_same_bytes(tmp_path, workers):
    def loader(workers):
        noisy = stream(transform=lambda row: row + random.random() / 2)
        return data.DataLoader(noisy, 4, num_workers=workers)

    train(loader(0), tmp_path / "whole", max_updates=30)
    for updates in 1, 4, 11, 12, 13, 30:
        train(loader(workers), tmp_path / "parts", max_updates=updates)
    assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


def test_a_read_that_draws_while_it_skips_gives_the_same_rows(tmp_path):
    def read(shard, start):
        return itertools.islice((row + random.random() for row in shard), start, None)

    source = accrual.Stream(SHARDS, read, shuffle=4)
    train(source, tmp_path / "whole", batch_size=4, max_updates=6)
    for updates in 3, 6:
        train(source, tmp_path / "parts", batch_size=4, max_updates=updates)
    assert model_bytes(tmp_path / "parts") == model_bytes(tmp_path / "whole")


def test_a_counter_follows_a_slot_that_still_reads(tmp_path):
    model = linear()
    model.register_buffer("steps", torch.tensor(0))
    model.register_forward_pre_hook(lambda module, _: setattr(module, "steps", module.steps + 1))
    train(stream(shuffle=0), tmp_path, model=model, batch_size=4, slots=5)
    assert model.steps == summary(tmp_path)["updates"] == 10


def test_a_row_that_cannot_reach_a_loading_process_is_an_error(tmp_path):
    source = accrual.Stream([0], lambda shard, start: [threading.Lock()][start:])
    with pytest.raises(TypeError, match="pickle"):
        train(data.DataLoader(source, num_workers=1), tmp_path)


def test_a_stream_reads_a_hugging_face_data_set(tmp_path):
    files = [tmp_path / f"{index}.parquet" for index in range(4)]
    for index, file in enumerate(files):
        datasets.Dataset.from_dict({"row": range(10 * index, 10 * index + 10)}).to_parquet(file)
    rows = datasets.IterableDataset.from_parquet(list(map(str, files)), cache_dir=tmp_path)

    def read(shard, start):
        return rows.shard(rows.num_shards, shard).skip(start)

    source = accrual.Stream(range(rows.num_shards), read, shuffle=4)
    seen = [
        train(source, tmp_path / "out", lambda batch: batch["row"], batch_size=3, max_updates=count)
        for count in (2, 7)
    ]
    found = [rows_in(part[0], lambda batch: batch["row"]) for part in seen]
    assert sorted(found[0] + found[1]) == list(range(40))


def test_a_stream_reads_webdatasets_tar_files(tmp_path):
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for row in range(7 * shard, 7 * shard + 7):
                member = tarfile.TarInfo(f"{row:03}.cls")
                member.size = len(text := str(row).encode())
                archive.addfile(member, io.BytesIO(text))

    def read(shard, start):
        return itertools.islice(webdataset.WebDataset(str(shard), shardshuffle=False), start, None)

    source = accrual.Stream(
        sorted(tmp_path.glob("*.tar")), read, transform=lambda row: int(row["cls"]), shuffle=2
    )
    seen = [train(source, tmp_path / "out", batch_size=2, max_updates=count) for count in (3, 4)]
    assert sorted(rows_in(seen[0][0]) + rows_in(seen[1][0])) == list(range(21))


def test_streams_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(accrual.JobFailedError, match="the stream has no rows"):
        train(accrual.Stream([0], lambda shard, start: []), tmp_path / "empty", max_updates=5)
    with pytest.raises(accrual.RefusedError, match="a stream needs bsp"):
        train(stream(), tmp_path / "asp", settings={"training.consistency": "asp"})
    with pytest.raises(accrual.UsageError, match="max_updates"):
        accrual.updates(stream())
    train(stream(), tmp_path / "out", max_updates=1)
    other = accrual.Stream(SHARDS[::-1], lambda shard, start: shard[start:], shuffle=8)
    with pytest.raises(accrual.RefusedError, match="content of its data set differs"):
        train(other, tmp_path / "out", max_updates=2)
