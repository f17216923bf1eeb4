"""A validation's outputs, as `compute_metrics` expects them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_PADDING = -100


def _padded(rows: list[Tensor]) -> Tensor:
    shape = np.max([row.shape for row in rows], 0)
    whole = rows[0].new_full((len(rows), *shape), _PADDING)
    for place, row in zip(whole, rows, strict=True):
        place[tuple(map(slice, row.shape))] = row
    return whole


def as_tuples(outputs: Any) -> Any:
    """So that a list in what comes back is always one of rows."""
    if isinstance(outputs, list | tuple):
        return tuple(as_tuples(item) for item in outputs if item is not None)
    if isinstance(outputs, dict):
        return {key: as_tuples(item) for key, item in outputs.items() if item is not None}
    return outputs


def as_arrays(outputs: Any) -> Any:
    """Rows of different widths are padded, as transformers pads them."""
    if isinstance(outputs, tuple):
        return tuple(map(as_arrays, outputs))
    if isinstance(outputs, dict):
        return {key: as_arrays(item) for key, item in outputs.items()}
    whole = _padded(outputs) if isinstance(outputs, list) else outputs
    return (whole.float() if whole.dtype == torch.bfloat16 else whole).numpy()
