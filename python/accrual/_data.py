"""From an assignment's rows and seed to minibatches on the model's device."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from accrual._messages import Assignment
from accrual.errors import UsageError


def count_rows(name: str, dataset: Any) -> int:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, IterableDataset):
        raise UsageError(
            f"the server picks the rows, so {name} needs __len__ and __getitem__; pass a map-style "
            f"Dataset, not a {type(dataset).__name__}"
        )
    if not 0 < len(dataset) < 2**32:
        raise UsageError(f"{name} has {len(dataset):,} rows; give it from 1 to {2**32 - 1:,}")
    return len(dataset)


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    if device.type == "cpu" and not torch.cuda.is_initialized():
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
        if torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def fetch(dataset: Any, rows: list[int]) -> Any:
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(rows) if at_once else [dataset[row] for row in rows]


def _to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: _to_device(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [_to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def minibatches(
    dataset: Any,
    assignment: Assignment,
    size: int,
    collate: Callable[[list[Any]], Any],
    device: torch.device,
) -> Iterator[tuple[Any, int]]:
    """Each with its number of rows."""
    for begin in range(0, len(assignment.rows), size):
        rows = list(assignment.rows[begin : begin + size])
        yield _to_device(collate(fetch(dataset, rows)), device), len(rows)
