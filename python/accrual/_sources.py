"""Chooses the source of minibatches for what a script gives as its data."""

import math
import os
from typing import Any

from torch.utils.data import DataLoader, default_collate

from accrual._data import Collate, Source
from accrual._loader import Loader
from accrual._settings import default_slots, names_server
from accrual._stream import Stream, StreamSource
from accrual.errors import UsageError


def open_source(name: str, given: Any, collate: Collate | None) -> Source:
    """`collate` is for what is no DataLoader."""
    loader = given if isinstance(given, DataLoader) else None
    dataset = given if loader is None else loader.dataset
    collate = collate or default_collate if loader is None else loader.collate_fn
    if isinstance(dataset, Stream) and name != "validation":
        return StreamSource(dataset, collate, loader)
    return Source(name, dataset, collate) if loader is None else Loader(name, loader)


def updates(
    loader: Any, *, epochs: int = 1, slots: int | None = None, batch_size: int | None = None
) -> int:
    """The number of updates in a job, for building a scheduler.

    The arguments are those of `join`. Without `slots`, it counts the workers of `accrual train`,
    or 1 for a script that runs alone.
    """
    source = open_source("dataset", loader, None)
    batch_size = int(source.keys.get("training.batch_size", 0)) or batch_size
    slots = slots or default_slots() or (None if names_server(dict(os.environ)) else 1)
    if source.rows == 0:
        raise UsageError(
            "a stream's length is not known; choose a number, and give it as max_updates"
        )
    if batch_size is None or slots is None:
        missing = "slots" if slots is None else "batch_size"
        raise UsageError(f"the number of updates depends on {missing}=; give it here and to join")
    if source.keys.get("data.drop_last"):
        return epochs * (source.rows // slots // batch_size)
    return epochs * math.ceil(source.rows / (slots * batch_size))
