"""Rows that can be read only in order, shard by shard."""

import collections
import contextlib
import functools
import itertools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from accrual._data import (
    Collate,
    Loaded,
    Source,
    derive_seed,
    keeping_random_state,
    seed_everything,
)
from accrual._loader import batching_of
from accrual._loading_pool import LoadingPool
from accrual._messages import Cursor, Job, Lease
from accrual.errors import UsageError

_SAMPLED_ROWS = 8
_UNSHUFFLED_ROWS = 64  # Read at a time.

# A shard's place among its slot's, and the rows of it that are behind.
_Place = tuple[int, int]


class Stream(IterableDataset[Any]):
    """Training rows whose number need not be known.

    Args:
        shards: Any objects, such as file names, in the same order on every worker.
        read: `read(shard, start)` yields a shard's rows from number `start` on, always in the
            same order.
        transform: Makes of such a row what is collated, in a DataLoader's processes if it has any.
        shuffle: Rows are shuffled within blocks of so many. With 0, shards keep their order too.
    """

    def __init__(
        self,
        shards: Sequence[Any],
        read: Callable[[Any, int], Iterable[Any]],
        *,
        transform: Callable[[Any], Any] | None = None,
        shuffle: int = 1000,
    ) -> None:
        if isinstance(shards, str | bytes | set | frozenset) or not (shards := list(shards)):
            raise UsageError("give a Stream a list of shards, such as sorted(folder.glob('*.tar'))")
        if type(shuffle) is not int or shuffle < 0:
            raise UsageError(f"shuffle is {shuffle!r}; give the rows in a block, or 0")
        self.shards, self.read, self.transform, self.shuffle = shards, read, transform, shuffle

    def __iter__(self) -> Iterator[Any]:
        """All rows in order, for use outside a job."""
        for shard in self.shards:
            yield from map(self.transform or (lambda row: row), self.read(shard, 0))


def _load(transform: Callable[[Any], Any] | None, collate: Collate, rows: list[Any]) -> Any:
    return collate([transform(row) for row in rows] if transform else rows)


def _random_state() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


def _blocks(stream: Stream, shard: int, seed: int, first: int) -> Iterator[tuple[int, list[Any]]]:
    """From the block that starts at row `first`, each with its start and in its shuffled order."""
    size = stream.shuffle or _UNSHUFFLED_ROWS
    rows: Iterator[Any] | None = None
    for begin in itertools.count(first, size):
        block_seed = derive_seed(seed, shard, begin)
        with keeping_random_state():
            seed_everything(block_seed)
            before = _random_state() if begin == first > 0 else None
            rows = rows or iter(stream.read(stream.shards[shard], begin))
            block = list(itertools.islice(rows, size))
            drew = before is not None and before != _random_state()
        if drew:  # It may have drawn for the rows that it skipped, unlike a worker that reads on.
            yield from (each for each in _blocks(stream, shard, seed, 0) if each[0] >= first)
            return
        if stream.shuffle:
            random.Random(block_seed).shuffle(block)
        yield begin, block
        if len(block) < size:
            return


def _read_on(stream: Stream, shards: list[int], seed: int, start: _Place) -> Iterator[Any]:
    """Yields the place and the row of each of a slot's rows."""
    size = stream.shuffle or _UNSHUFFLED_ROWS
    for place in range(start[0], len(shards)):
        skipped = start[1] if place == start[0] else 0
        for begin, block in _blocks(stream, shards[place], seed, skipped // size * size):
            for offset, row in enumerate(block, begin):
                if offset >= skipped:
                    yield (place, offset), row


@dataclass
class _Batch:
    start: _Place
    rows: list[Any]
    end: _Place | None  # None if the slot has no more.


class _Slot:
    """One slot's minibatches in an epoch, from some place on."""

    def __init__(self, rows: Iterator[Any], start: _Place, size: int) -> None:
        self._rows, self._size = rows, size
        self._next = next(rows, None)  # One ahead, so that the last minibatch is known as such.
        self._start: _Place | None = start
        self.batches: collections.deque[_Batch] = collections.deque()

    def fill(self, count: int) -> None:
        while len(self.batches) < count and self._start is not None:
            rows: list[Any] = []
            while self._next is not None and len(rows) < self._size:
                rows.append(self._next[1])
                self._next = next(self._rows, None)
            end = None if self._next is None else self._next[0]
            self.batches.append(_Batch(self._start, rows, end))
            self._start = end


class StreamSource(Source):
    """Keeps reading the slots that stay with this worker, and seeks in any other."""

    def __init__(self, stream: Stream, collate: Collate, loader: DataLoader[Any] | None) -> None:
        super().__init__("dataset", stream, collate)
        self.shards = len(stream.shards)
        self._pool = LoadingPool(functools.partial(_load, stream.transform, collate), loader)
        self._slots: dict[int, tuple[_Slot, int, int]] = {}  # With its epoch and its latest step.
        if loader is not None:
            _, self.keys["training.batch_size"], drop_last = batching_of(loader)
            self.keys |= {"data.drop_last": True} if drop_last else {}

    def sample(self) -> Any:
        stream = self.dataset
        return _Sample(stream, sorted({0, len(stream.shards) - 1}))

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._pool.running()

    def minibatches(self, job: Job, lease: Lease) -> Iterator[Loaded]:
        assignment = lease.assignments[0]
        self.cursor = Cursor(ended=True)
        if assignment.cursor.ended:
            return
        slot = self._seek(job, lease)
        slot.fill(1 + self._pool.depth)
        tasks = [
            (derive_seed(job.seed, lease.epoch, assignment.slot, batch.start), batch.rows)
            for batch in slot.batches
        ]
        batch = slot.batches[0]
        if batch.end:
            self.cursor = Cursor(shard=batch.end[0], rows=batch.end[1])
        if batch.rows:
            yield Loaded(
                self._pool.get(tasks[0], tasks[1:], job.training.slots), len(batch.rows), True
            )

    def _count(self, name: str) -> int:
        return 0

    def _seek(self, job: Job, lease: Lease) -> _Slot:
        assignment, stream = lease.assignments[0], self.dataset
        start = assignment.cursor.shard, assignment.cursor.rows
        self._slots = {
            number: kept
            for number, kept in self._slots.items()
            if kept[1] == lease.epoch and 0 <= lease.step - kept[2] <= 1
        }
        slot, _, step = self._slots.pop(assignment.slot, (None, 0, 0))
        if slot is not None and step < lease.step:
            slot.batches.popleft()
            slot.fill(1)
        # The rows of a repeated step may have been changed in place.
        if slot is None or step == lease.step or not slot.batches or slot.batches[0].start != start:
            seed, order = derive_seed(job.seed, lease.epoch), list(range(len(stream.shards)))
            if stream.shuffle:
                random.Random(seed).shuffle(order)
            rows = _read_on(stream, order[assignment.slot :: job.training.slots], seed, start)
            slot = _Slot(rows, start, job.training.batch_size)
        self._slots[assignment.slot] = slot, lease.epoch, lease.step
        return slot


@dataclass
class _Sample:
    """The shards' names, and the first rows of some of them."""

    stream: Stream
    shards: list[int]

    def __len__(self) -> int:
        return 1 + len(self.shards)

    def __getitem__(self, index: int) -> Any:
        if index == 0:
            return self.stream.shuffle, tuple(self.stream.shards)
        rows = self.stream.read(self.stream.shards[self.shards[index - 1]], 0)
        return tuple(itertools.islice(rows, _SAMPLED_ROWS))
