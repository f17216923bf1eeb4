"""Modules whose rows lie on the servers, under any 64-bit keys."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from accrual._messages import RowOptimizer, TableSettings
from accrual._optimizers import plain
from accrual.errors import UsageError

# From flat int64 keys on the CPU, which it may keep, to their rows on the module's device.
Rows = Callable[[Tensor], Tensor]

_ADAGRAD = ["eps", "lr_decay", "initial_accumulator_value"]
_OWN_SETTINGS = {
    "sgd": [],
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "sparse_adam": ["eps", "betas"],
}


def _whole_number(name: str, value: Any, least: int, most: int) -> int:
    value = plain(value)
    if type(value) is not int or not least <= value <= most:
        raise UsageError(f"{name} is {value!r}; give a whole number from {least:,} to {most:,}")
    return value


def _row_optimizer(given: Any) -> RowOptimizer:
    """The server checks the numbers' ranges."""
    if not isinstance(given, Mapping):
        raise UsageError(
            f'a table\'s optimizer is a {type(given).__name__}; give a dict, such as {{"type": '
            '"adagrad", "lr": 0.02}, or give accrual.join an optimizer of the module\'s parameters'
        )
    settings = {name: plain(value) for name, value in given.items()}
    kind = settings.pop("type", None)
    if kind is not None and kind not in list(_OWN_SETTINGS):
        raise UsageError(f"a table has no optimizer {kind!r}; use {', '.join(_OWN_SETTINGS)}")
    known = ["lr", "weight_decay", *(_OWN_SETTINGS[kind] if kind else [*_ADAGRAD, "betas"])]
    for name in settings.keys() - known:
        raise UsageError(f"a table's {kind or 'optimizer'} has no {name}; use {', '.join(known)}")
    try:
        return RowOptimizer(type=kind and kind.upper(), **settings)
    except (TypeError, ValueError):
        raise UsageError(f"a table's optimizer is {given}; give numbers, and two betas") from None


def flat_keys(keys: Any) -> Tensor:
    """A copy on the CPU."""
    if not isinstance(keys, Tensor):
        raise UsageError(f"a table's keys are a {type(keys).__name__}; give a tensor of integers")
    if keys.is_floating_point() or keys.is_complex() or keys.dtype == torch.bool:
        raise UsageError(f"a table's keys are {keys.dtype}; keep them as integers all the way")
    return keys.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1)


class TableModule(nn.Module):
    """What Embedding and EmbeddingBag share.

    Its one parameter, `handle`, is empty and not in the state_dict. It stands for the table in
    an optimizer, `to`, `requires_grad_` and `zero_grad`.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        optimizer: Mapping[str, Any] | None = None,
        min_count: int = 1,
        evict_after_rounds: int | None = None,
        init_range: float = 0.01,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_dim = _whole_number("embedding_dim", embedding_dim, 1, 65536)
        self.settings = TableSettings(min_count=_whole_number("min_count", min_count, 1, 10**6))
        if optimizer is not None:
            self.settings.optimizer.CopyFrom(_row_optimizer(optimizer))
        if evict_after_rounds is not None:
            rounds = _whole_number("evict_after_rounds", evict_after_rounds, 1, 2**31 - 1)
            self.settings.evict_after_rounds = rounds
        if not isinstance(plain(init_range), int | float) or not 0 <= init_range < math.inf:
            raise UsageError(f"init_range is {init_range!r}; give a number of 0 or more")
        self.init_range = float(init_range)
        if padding_idx is not None:
            padding_idx = _whole_number("padding_idx", padding_idx, -(2**63), 2**63 - 1)
        self.padding_idx = padding_idx
        self.handle = nn.Parameter(torch.empty(0, device=device, dtype=dtype))
        # A job's, or a finished run's.
        self.live_rows: Rows | None = None
        self.stored_rows: Rows | None = None

    def extra_repr(self) -> str:
        return str(self.embedding_dim)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is no part of the job. The settings' class is in no module that pickle finds."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"live_rows": None, "settings": self.settings.SerializeToString()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state | {"settings": TableSettings.FromString(state["settings"])}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, *arguments: Any) -> None:
        super()._save_to_state_dict(*arguments)
        destination, prefix = arguments[:2]
        del destination[f"{prefix}handle"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state | {f"{prefix}handle": self.handle}, prefix, *rest)

    def _rows(self, keys: Tensor) -> Tensor:
        """One for each of the flat keys."""
        if self.live_rows is not None:
            return self.live_rows(keys)
        if self.stored_rows is not None:
            return self.stored_rows(keys).to(self.handle)
        raise UsageError(
            f"an accrual.{type(self).__name__} has its rows only in the loop and the `validate` of "
            "the job whose model it is part of; elsewhere, first call accrual.load_tables(model, "
            "FOLDER) with the folder of a finished run"
        )

    def _places(self, keys: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The indices, the weight and the padding_idx that PyTorch's functions need for these."""
        flat = flat_keys(keys)
        if self.padding_idx is None:
            rows = self._rows(flat)
            return torch.arange(len(flat), device=rows.device).view(keys.shape), rows, None
        real = flat != self.padding_idx
        rows = functional.pad(self._rows(flat[real]), (0, 0, 1, 0))
        return (real.cumsum(0) * real).view(keys.shape).to(rows.device), rows, 0


class Embedding(TableModule):
    """As nn.Embedding, for any int64 keys and with no declared size.

    Args:
        embedding_dim: The floats in a row.
        optimizer: Such as {"type": "adagrad", "lr": 0.02}. The types are sgd, adagrad,
            rowwise_adagrad and sparse_adam. By default, the nearest to that of the optimizer which
            has this module's parameter.
        min_count: A key reads as zeros until training has looked it up so often.
        evict_after_rounds: A row that no update has touched for so long is forgotten.
        init_range: A new row's values are uniform within this of zero.
        padding_idx: A key that reads as zeros, and has no row.
    """

    def forward(self, input: Tensor) -> Tensor:
        """The keys may be on any device. The rows are on the module's."""
        if self.padding_idx is None:
            return self._rows(flat_keys(input)).view(*input.shape, self.embedding_dim)
        return functional.embedding(*self._places(input))


class EmbeddingBag(TableModule):
    """As nn.EmbeddingBag with `mode` "sum" or "mean". It takes Embedding's arguments too."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(embedding_dim, **options)
        if mode not in ("sum", "mean"):
            raise UsageError(f'mode is {mode!r}; give "sum" or "mean", or use accrual.Embedding')
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, mode={self.mode!r}"

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        unadorned = offsets is None and per_sample_weights is None and self.padding_idx is None
        if unadorned and isinstance(input, Tensor) and input.dim() == 2 and input.shape[1]:
            # The general way sorts the places in its backward pass.
            rows = self._rows(flat_keys(input)).view(*input.shape, self.embedding_dim)
            if input.shape[1] == 1:
                return rows.squeeze(1)
            return rows.sum(1) if self.mode == "sum" else rows.mean(1)
        places, rows, padding = self._places(input)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.to(rows),
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def named_as_tables(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the name that its table would have, compiled or not."""
    for path, module in model.named_modules():
        parts = [part for part in path.split(".") if part != "_orig_mod"]
        yield ".".join(parts) or "embedding", module
