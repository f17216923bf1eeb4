"""A validation's outputs on their way to the worker that scores them.

A lease's travel as one safetensors file. Its tensor "index" is JSON, and describes the others.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from accrual.errors import UsageError

# One value for each row.
_Column = Tensor | list[Any]


def _split(value: Any, place: str, rows: int, columns: list[_Column]) -> Any:
    """Appends copies of the columns, and returns the structure around them, fit for JSON."""
    column: _Column
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return [
            "dict",
            [[k, _split(v, f"{place}[{k!r}]", rows, columns)] for k, v in value.items()],
        ]
    if isinstance(value, list | tuple):
        if not all(isinstance(item, str | int | float) for item in value):
            items = [_split(item, f"{place}[{i}]", rows, columns) for i, item in enumerate(value)]
            return ["tuple" if isinstance(value, tuple) else "list", items]
        kind, column = "values", list(value)
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        kind, column = "tensor", value.detach().to("cpu", copy=True)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        kind, column = "array", torch.from_numpy(value.copy())
    else:
        raise UsageError(
            f"{place} is a {type(value).__name__} that cannot be sent; use tensors, arrays of "
            "numbers or lists of texts, in tuples, lists and dicts"
        )
    shape = list(column.shape) if isinstance(column, Tensor) else [len(column)]
    if shape[:1] != [rows]:
        raise UsageError(
            f"{place} has shape {shape} for a batch of {rows}; give one row for each example"
        )
    columns.append(column)
    return [kind, None]


def _join(structure: Any, columns: Iterator[list[Any]]) -> Any:
    """Each column comes as its pieces."""
    kind, items = structure
    if kind == "dict":
        return {key: _join(item, columns) for key, item in items}
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(_join(item, columns) for item in items)
    pieces = next(columns)
    if kind != "values" and len({piece.shape[1:] for piece in pieces}) == 1:
        whole = torch.cat(pieces)
        return whole.numpy() if kind == "array" else whole
    # Padding would invent values, which a score could count.
    return [row for piece in pieces for row in (piece.numpy() if kind == "array" else piece)]


def _check_same(structure: Any, other: Any) -> None:
    if structure != other:
        raise UsageError(
            'the "outputs" of two batches are built differently; let validate always return the '
            "same keys and types, with the examples along each tensor's first dimension"
        )


class Outputs:
    """Those of one lease."""

    def __init__(self) -> None:
        self._structure: Any = None
        self._batches: list[list[_Column]] = []

    def add(self, outputs: Any, rows: int) -> None:
        self._batches.append([])
        structure = _split(outputs, "outputs", rows, self._batches[-1])
        self._structure = self._structure or structure
        _check_same(self._structure, structure)

    def encode(self, metrics: list[str]) -> bytes:
        """`metrics` are the names that the validation has used."""
        tensors: dict[str, Tensor] = {}
        columns: list[list[Any]] = []  # A piece is a tensor's name, or a list of values.
        for parts in zip(*self._batches, strict=True):
            if isinstance(parts[0], list):
                columns.append(list(parts))
                continue
            columns.append([])
            for _, alike in itertools.groupby(parts, lambda part: part.shape[1:]):
                columns[-1].append(str(len(tensors)))
                tensors[columns[-1][-1]] = torch.cat(list(alike)).contiguous()
        index = json.dumps({"structure": self._structure, "columns": columns, "metrics": metrics})
        tensors["index"] = torch.frombuffer(bytearray(index.encode()), dtype=torch.uint8)
        return safetensors.torch.save(tensors)


def decode(leases: Sequence[bytes]) -> tuple[Any, set[str]]:
    """All outputs as one, and the names that the validation has used."""
    structure, metrics, parts = None, set(), []
    for data in leases:
        if not data:
            raise UsageError("another worker has no `score`; run the same program on every worker")
        tensors = safetensors.torch.load(data)
        index = json.loads(tensors["index"].numpy().tobytes())
        structure = structure or index["structure"]
        _check_same(structure, index["structure"])
        metrics.update(index["metrics"])
        parts.append(
            [[tensors[p] if isinstance(p, str) else p for p in c] for c in index["columns"]]
        )
    columns = (list(itertools.chain(*column)) for column in zip(*parts, strict=True))
    return _join(structure, columns), metrics
