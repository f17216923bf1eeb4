"""A hash of some rows, by which a server tells a worker with other data.

Equal data must give an equal hash on every host, or none. So it leaves out a path's folders and
objects of unknown types, and takes only a coarse outline of the numbers that a processor may round
in its own way.
"""

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from accrual._data import fetch, keeping_random_state, seed_everything

_ROWS = 32
_MAX_ELEMENTS = 1 << 14  # Of one tensor in one row.
# The outline is so many random projections, each rounded to a step.
_PROJECTIONS = 4
_STEP = 1 / 16
# Rounding moves a projection by less than this. Closer to a step's edge there is no hash, so that
# two hosts cannot land on its two sides.
_MARGIN = 3e-5
# A few numbers in full precision are steady enough to be magnified.
_FEW, _MAGNIFICATION = 1 << 14, 16
_MAX_PATH = 4096
_PATH = re.compile(r"([/~.]|[A-Za-z]:\\)[^\n]*[/\\][^\n]*|\S*[/\\]\S*")

_Floats = npt.NDArray[np.float64]


def _is_path(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= _MAX_PATH and bool(_PATH.fullmatch(value))
    return isinstance(value, os.PathLike)


class _Reading:
    """What one pass over the rows has seen."""

    def __init__(self, dataset: Any, progress: Callable[[], None]) -> None:
        self._exact = hashlib.sha256()
        self._rounded: dict[str, list[_Floats]] = {}  # By their place in a row.
        self._coarse: set[str] = set()
        self._known = False
        seed_everything(0)
        last = len(dataset) - 1
        for row in sorted({last * i // (_ROWS - 1) for i in range(_ROWS)}):
            self._add(fetch(dataset, [row]), "", True)
            progress()

    def bits(self) -> bytes:
        parts = (part.tobytes() for parts in self._rounded.values() for part in parts)
        return self._exact.digest() + b"".join(parts)

    def hash(self) -> int | None:
        outline = np.zeros(_PROJECTIONS)
        random = np.random.RandomState(0)  # Its numbers are the same in every release of NumPy.
        for place, parts in self._rounded.items():
            values = np.arcsinh(np.concatenate(parts))  # So that no large column hides the others.
            size = math.sqrt(1 + np.square(values).sum())  # The 1 keeps noise around 0 small.
            values = np.append(values / size, math.log(size))
            if len(values) <= _FEW and place not in self._coarse:
                values *= _MAGNIFICATION
            outline += [(random.uniform(-1, 1, len(values)) * values).sum() for _ in outline]
        steps = outline / math.sqrt(len(self._rounded) or 1) / _STEP
        if not self._known or (0.5 - abs(steps - steps.round()) < _MARGIN / _STEP).any():
            return None
        digest = hashlib.sha256(self._exact.digest() + steps.round().astype("<i8").tobytes())
        return int.from_bytes(digest.digest()[:8], "little")

    def _note(self, *facts: object) -> None:
        self._exact.update(ascii(facts).encode())

    def _add(self, value: Any, place: str, rows: bool = False) -> None:
        if _is_path(value):
            name = re.split(r"[/\\]", os.fsdecode(value))[-1]
            value = name if "." in name else None  # Without a suffix it may be a folder.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

        if isinstance(value, str | bytes | int):
            self._known = True
            self._note(value.encode(errors="replace") if isinstance(value, str) else value)
        elif isinstance(value, Mapping):
            for key in sorted((key for key in value if isinstance(key, str | int)), key=str):
                self._add(value[key], f"{place}/{key}")
        elif isinstance(value, list | tuple):
            self._note(len(value))
            if isinstance(value, list) and not rows and all(type(item) is str for item in value):
                value = sorted(value)  # It may come from a set, whose order is each process's own.
            for index, item in enumerate(value[:_MAX_ELEMENTS]):
                alike = rows or isinstance(item, float)
                self._add(item, place if alike else f"{place}/{index}")
        elif isinstance(value, Tensor):
            half = value.is_floating_point() and value.element_size() < 4
            # A copy, since a tensor that NumPy has seen can never be resized.
            copy = value.detach().to("cpu", torch.float32 if half else value.dtype, copy=True)
            self._add_array(copy.numpy(), place, half)
        elif isinstance(value, float) or hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            self._add_array(array, place, array.dtype == np.float16)

    def _add_array(self, array: npt.NDArray[Any], place: str, half: bool) -> None:
        if array.dtype.kind not in "biufc":
            return self._add(array.tolist(), place)
        self._known = True
        self._note(array.shape)
        values = array.reshape(-1)[:: array.size // _MAX_ELEMENTS | 1]
        pixels = array.dtype == np.uint8 and array.ndim > 1
        if array.dtype.kind in "biu" and not pixels:
            return self._exact.update(values.astype("<i8").tobytes())
        if half or pixels:
            self._coarse.add(place)
        values = values.real.astype(np.float64)
        self._exact.update(np.isfinite(values).tobytes())
        self._rounded.setdefault(place, []).append(np.nan_to_num(values, posinf=0, neginf=0))


def hash_sample(dataset: Any, progress: Callable[[], None] = lambda: None) -> int | None:
    """None if the rows cannot be hashed, or a seed does not decide them."""
    with keeping_random_state():
        try:
            first, second = _Reading(dataset, progress), _Reading(dataset, progress)
        except Exception:  # A row that cannot be loaded raises again when its turn comes.
            return None
    return first.hash() if first.bits() == second.bits() else None
