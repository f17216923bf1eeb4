"""A streaming data set of Hugging Face's as a Stream."""

import functools
from collections.abc import Iterator
from typing import Any

from accrual._stream import Stream
from accrual.errors import UsageError


def _steps_of(source: Any) -> Iterator[str]:
    """The kinds of what has been applied to it."""
    yield type(source).__name__
    for inner in [getattr(source, "ex_iterable", None), *getattr(source, "ex_iterables", [])]:
        if inner is not None:
            yield from _steps_of(inner)


def _read(dataset: Any, shard: int, start: int) -> Any:
    return dataset.shard(dataset.num_shards, shard).skip(start)


def as_stream(dataset: Any) -> Any:
    """Any other data set stays as it is."""
    if not hasattr(dataset, "num_shards"):
        return dataset
    steps = set(_steps_of(dataset._ex_iterable))
    if dataset.num_shards > 1 and steps & {"SkipExamplesIterable", "TakeExamplesIterable"}:
        raise UsageError(
            "each shard of the training data would get a part of its skip() or take(), and so "
            "other rows; hold rows back by their files, or with filter()"
        )
    # Its own shuffle would be the same in every epoch.
    options = {} if "BufferShuffledExamplesIterable" in steps else {"shuffle": 0}
    return Stream(range(dataset.num_shards), functools.partial(_read, dataset), **options)  # type: ignore[arg-type]


def check_shards(stream: Stream, slots: int) -> None:
    if len(stream.shards) < slots:
        raise UsageError(
            f"an update has {slots} batches, and the streaming data set only {len(stream.shards)} "
            "shard(s) to read them from; give it more, or lower gradient_accumulation_steps"
        )
