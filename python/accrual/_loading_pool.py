"""Loads minibatches ahead, in the processes that a DataLoader asks for."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from accrual._data import keeping_random_state, seed_everything

# A seed, which also names it, and what to load.
Task = tuple[int, Any]


class _Tasks(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, task: Task | None) -> tuple[int | None, list[Any]]:
        if task is None:
            return None, []
        seed_everything(task[0])
        try:
            return task[0], [self._load(task[1])]
        except Exception:  # It is loaded again when its turn comes, and raises then.
            return task[0], []


def _as_it_is(result: Any) -> Any:
    return result


class LoadingPool:
    """A minibatch has the same values in any process, since each has a seed of its own.

    A DataLoader always keeps its processes' queues full. Those get an empty task while no other
    is known.
    """

    def __init__(self, load: Callable[[Any], Any], like: DataLoader[Any] | None) -> None:
        self._load, self._like = load, like
        self.depth = like.num_workers * (like.prefetch_factor or 0) if like is not None else 0
        self._results: Iterator[Any] | None = None
        self._wanted: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._begun: set[int] = set()
        self._loaded: collections.OrderedDict[int, list[Any]] = collections.OrderedDict()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if (like := self._like) is not None and self.depth:
            self._results = iter(
                DataLoader(
                    _Tasks(self._load),
                    batch_size=None,
                    sampler=self._feed(),
                    collate_fn=_as_it_is,
                    num_workers=like.num_workers,
                    prefetch_factor=like.prefetch_factor,
                    pin_memory=like.pin_memory and torch.cuda.is_available(),
                    timeout=like.timeout,
                    worker_init_fn=like.worker_init_fn,
                    multiprocessing_context=like.multiprocessing_context,
                    generator=torch.Generator(),
                )
            )
        try:
            yield
        finally:
            self._results = None  # Which ends its processes.
            for tasks in self._wanted, self._begun, self._loaded:
                tasks.clear()

    def get(self, task: Task, ahead: list[Task], slots: int) -> Any:
        """`ahead` are the next of this slot, and the worker may hold any of `slots`."""
        seed = task[0]
        if self._results is not None:
            for key, work in [task, *ahead[: self.depth]]:
                if key not in self._begun and key not in self._loaded:
                    self._wanted[key] = work
            if seed in self._wanted:
                self._wanted.move_to_end(seed, last=False)
            while seed not in self._loaded:
                key, result = next(self._results)
                self._begun.discard(key)
                if key is not None:
                    self._loaded[key] = result
            result = self._loaded.pop(seed)
            # What was meant for a slot that has gone to another worker.
            for tasks in self._wanted, self._loaded:
                for key in list(itertools.islice(tasks, max(0, len(tasks) - 2 * self.depth - slots))):
                    del tasks[key]
            if result:
                return result[0]
        with keeping_random_state():
            seed_everything(seed)
            return self._load(task[1])

    def _feed(self) -> Iterator[Task | None]:
        while True:
            task = self._wanted.popitem(last=False) if self._wanted else None
            self._begun.update([task[0]] if task else [])
            yield task
