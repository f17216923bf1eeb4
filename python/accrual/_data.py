"""What the sources of minibatches share, and the source for a bare data set."""

import contextlib
import copy
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from accrual._messages import Cursor, Job, Lease
from accrual.errors import UsageError

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Loaded:
    batch: Any
    examples: int
    last: bool  # Of its assignment.


def count_rows(name: str, dataset: Any) -> int:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset):
        stream = "" if name == "validation" else " or an accrual.Stream"
        raise UsageError(
            f"the server picks the rows, so {name} needs __len__ and __getitem__; pass a map-style "
            f"Dataset{stream}, not a {type(dataset).__name__}"
        )
    if not 0 < len(dataset) < 2**32:
        raise UsageError(f"{name} has {len(dataset):,} rows; give it from 1 to {2**32 - 1:,}")
    return len(dataset)


def derive_seed(*parts: object) -> int:
    """From numbers and texts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Without a device, only for the CPU."""
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    if device is None or (device.type == "cpu" and not torch.cuda.is_initialized()):
        torch.default_generator.manual_seed(seed)  # The other way notes a traceback for each call.
    else:
        torch.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Of all that seed_everything seeds for the CPU."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def fetch(dataset: Any, rows: list[int]) -> Any:
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(rows) if at_once else [dataset[row] for row in rows]


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=batch.is_cpu and device.type == "cuda")
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def cut(rows: Any, size: int) -> list[list[int]]:
    return [list(rows[begin : begin + size]) for begin in range(0, len(rows), size)]


class Source:
    """A data set, whose rows are loaded under the assignment's own seed."""

    def __init__(self, name: str, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate = dataset, collate
        self.rows = self._count(name)  # 0 for a stream.
        self.shards = 0
        self.lookahead = 0  # As in Ready.
        # The job's keys that follow from it.
        self.keys: dict[str, Any] = {}
        self.cursor: Cursor | None = None  # Of a stream, after the latest assignment.

    def sample(self) -> Any:
        """A data set that stands for the content."""
        return self.dataset

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Around all calls of `minibatches`."""
        return contextlib.nullcontext()

    def minibatches(self, job: Job, lease: Lease) -> Iterator[Loaded]:
        """Those of the lease's one assignment."""
        parts = cut(lease.assignments[0].rows, job.training.batch_size)
        for rows in parts:
            yield Loaded(self.collate(fetch(self.dataset, rows)), len(rows), rows is parts[-1])

    def _count(self, name: str) -> int:
        return count_rows(name, self.dataset)
