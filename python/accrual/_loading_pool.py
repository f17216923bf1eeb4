"""Loads minibatches ahead, in the processes that a DataLoader asks for."""

import collections
import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, get_worker_info

from accrual._data import keeping_random_state, seed_everything

# A seed, which also names it, and what to load.
Task = tuple[int, Any]


class _Tasks(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any], like: DataLoader[Any]) -> None:
        self._load, self.dataset, self.initialize = load, like.dataset, like.worker_init_fn

    def __getitem__(self, task: tuple[int, bytes] | None) -> tuple[int | None, Any, Any]:
        """The seed, the minibatch, and any error, which must wait for that minibatch's turn."""
        if task is None:
            return None, None, None
        seed_everything(task[0])
        try:
            return task[0], self._load(pickle.loads(task[1])), None
        except Exception:
            return task[0], None, ExceptionWrapper(where="in a loading process")


def _initialize(number: int) -> None:
    """The script's code expects its own data set there."""
    info: Any = get_worker_info()
    tasks = info.dataset
    object.__setattr__(info, "dataset", tasks.dataset)
    if tasks.initialize:
        tasks.initialize(number)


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
                    _Tasks(self._load, like),
                    batch_size=None,
                    sampler=self._feed(),
                    collate_fn=_as_it_is,
                    num_workers=like.num_workers,
                    prefetch_factor=like.prefetch_factor,
                    pin_memory=like.pin_memory and torch.cuda.is_available(),
                    timeout=like.timeout,
                    worker_init_fn=_initialize,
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
                if not any(key in tasks for tasks in (self._wanted, self._begun, self._loaded)):
                    # Here, since the queue's thread would drop the task on an error.
                    self._wanted[key] = pickle.dumps(work)
            if seed in self._wanted:
                self._wanted.move_to_end(seed, last=False)
            while seed not in self._loaded:
                key, *result = next(self._results)
                self._begun.discard(key)
                if key is not None:
                    self._loaded[key] = result
            batch, error = self._loaded.pop(seed)
            # What was meant for a slot that has gone to another worker.
            for tasks in self._wanted, self._loaded:
                for key in list(
                    itertools.islice(tasks, max(0, len(tasks) - 2 * self.depth - slots))
                ):
                    del tasks[key]
            if error:
                error.reraise()
            return batch
        with keeping_random_state():
            seed_everything(seed)
            return self._load(task[1])

    def _feed(self) -> Iterator[Task | None]:
        while True:
            task = self._wanted.popitem(last=False) if self._wanted else None
            self._begun.update([task[0]] if task else [])
            yield task
