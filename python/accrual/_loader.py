"""A DataLoader as a source of minibatches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from accrual._data import Collate, Loaded, Source, count_rows, cut, derive_seed, fetch
from accrual._loading_pool import LoadingPool, Task
from accrual._messages import Job, Lease
from accrual.errors import UsageError

_IN_ORDER = {"data.shuffle": False, "data.partition": "disjoint_round_robin"}
_SHUFFLED = {"data.shuffle": True}


def _load(dataset: Any, collate: Collate, rows: list[int]) -> Any:
    return collate(fetch(dataset, rows))


def batching_of(loader: data.DataLoader[Any]) -> tuple[Any, int, bool]:
    """Its sampler, batch size and drop_last."""
    batches = loader.batch_sampler
    if type(batches) is not data.BatchSampler:
        found = "batch_size=None" if batches is None else f"a {type(batches).__name__}"
        raise UsageError(
            f"the server cuts the rows into batches, so a DataLoader cannot have {found}; give it "
            "a batch_size"
        )
    return batches.sampler, batches.batch_size, batches.drop_last


class Loader(Source):
    """The server deals places in the sampler's output, and each worker knows the rows there."""

    def __init__(self, name: str, loader: data.DataLoader[Any]) -> None:
        self._sampler, self._batch_size, drop_last = batching_of(loader)
        self._validates = name == "validation"
        super().__init__(name, loader.dataset, loader.collate_fn)
        self._pool = LoadingPool(functools.partial(_load, self.dataset, self.collate), loader)
        self._drawn: tuple[object, Tensor | None] = None, None
        self.lookahead = self._pool.depth
        self.keys = {"training.batch_size": self._batch_size}
        kind = type(self._sampler)
        plain = kind is data.DistributedSampler and not self._sampler.shuffle
        self.keys |= _IN_ORDER if plain or kind is data.SequentialSampler else _SHUFFLED
        self.keys |= {"data.drop_last": True} if drop_last else {}

    def sample(self) -> Any:
        if type(self._sampler) is data.SubsetRandomSampler:
            return data.Subset(self.dataset, [int(row) for row in self._sampler.indices])
        return self.dataset

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._pool.running()

    def minibatches(self, job: Job, lease: Lease) -> Iterator[Loaded]:
        assignment = lease.assignments[0]
        # Every validation has the same rows.
        rows = self._rows(job.seed, 0 if self._validates else lease.epoch)
        size = self._batch_size if self._validates else job.training.batch_size

        def tasks_of(seed: int, places: Any) -> list[Task]:
            return [
                (derive_seed(seed, part[0], index), part if rows is None else rows[part].tolist())
                for index, part in enumerate(cut(places, size))
            ]

        own = tasks_of(assignment.seed, assignment.rows)
        tasks = own + [
            task for later in assignment.ahead for task in tasks_of(later.seed, later.rows)
        ]
        for index, task in enumerate(own):
            ahead = tasks[index + 1 : index + 1 + self.lookahead]
            batch = self._pool.get(task, ahead, job.training.slots)
            yield Loaded(batch, len(task[1]), task is own[-1])

    def _count(self, name: str) -> int:
        rows, kind = count_rows(name, self.dataset), type(self._sampler)
        if kind is data.DistributedSampler:  # It would give only one rank's.
            return rows
        drawing = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
        if kind is not data.SequentialSampler and kind not in drawing:
            raise UsageError(
                f"the server picks the rows, and cannot follow a {kind.__name__}; use shuffle=, "
                "a RandomSampler, SubsetRandomSampler or WeightedRandomSampler, or a Subset"
            )
        return len(self._sampler)

    def _rows(self, seed: int, epoch: int) -> Tensor | None:
        """By place. None if each place is its own row."""
        sampler, kind = self._sampler, type(self._sampler)
        if self._drawn[0] == (seed, epoch):
            return self._drawn[1]
        generator = torch.Generator().manual_seed(derive_seed(seed, epoch))
        rows = None
        if kind is data.SubsetRandomSampler:
            rows = torch.as_tensor(sampler.indices, device="cpu")
        elif kind is data.WeightedRandomSampler:
            weights = sampler.weights.cpu()
            rows = torch.multinomial(weights, self.rows, sampler.replacement, generator=generator)
        elif kind is data.RandomSampler and (sampler.replacement or self.rows != len(self.dataset)):
            own = data.RandomSampler(sampler.data_source, sampler.replacement, self.rows, generator)
            rows = torch.tensor(list(own), device="cpu")
        self._drawn = (seed, epoch), rows
        return rows
