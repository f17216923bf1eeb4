"""Stands between a script and the weight of an nn.Embedding that has become a table.

The weight keeps its memory, in which most rows are out of date. Each operation on it first gets
the rows that it reads. PyTorch then computes as always, and leaves its own sparse gradient.
While something else holds that memory, and could read it unseen, all rows are fetched.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._guards import CompileContext
from torch.nn import functional

from accrual._cover import CAN_COVER, Cover
from accrual._embedding import flat_keys
from accrual._holders import is_held
from accrual._messages import RowOptimizer, Table
from accrual._row_exchange import Gradient, RowExchange, uncompiled
from accrual._tensors import Entry
from accrual.errors import UsageError

_PIECE_FLOATS = 1 << 22
# The functions and attributes that read none of a tensor's values.
_BLIND = frozenset(
    """
    __len__ _base _grad _is_view _version device dim dtype element_size empty_like full_like
    get_device grad grad_dtype grad_fn itemsize layout names nbytes ndim ndimension nelement
    new_empty new_full new_ones new_zeros numel ones_like output_nr rand_like randn_like
    register_hook register_post_accumulate_grad_hook requires_grad requires_grad_ retain_grad
    retains_grad shape size storage_offset stride zeros_like
    """.split()  # noqa: SIM905
)
_LOOKUPS = (functional.embedding, functional.embedding_bag)


def _is_blind(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(function.__self__, "__name__", "")
    if name == "untyped_storage":  # The compiler only looks at its size.
        return CompileContext.try_get() is not None
    return name in _BLIND or (name.startswith("is_") and name != "is_nonzero")


def _weights_in(value: Any) -> Iterator["_Weight"]:
    if isinstance(value, _Weight):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _weights_in(item)


def _run(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    with DisableTorchFunctionSubclass():
        blind = _is_blind(function)
        looks_up = function in _LOOKUPS and options.get("max_norm") is None
        covers = []
        try:
            for weight in _weights_in([arguments, *options.values()]):
                if cover := weight.table.cover:
                    cover.lift()
                    covers.append(cover)
                if looks_up and weight is arguments[1]:
                    weight.table.load_rows(arguments[0])
                elif not blind:
                    weight.table.load_all()
            result = function(*arguments, **options)
        finally:
            for cover in covers:
                cover.lower()
        # Their gradient reads the same rows again.
        if looks_up and options.get("per_sample_weights") is not None and result.grad_fn:
            for cover in covers:
                result.grad_fn.register_prehook(cover.lift)
                result.grad_fn.register_hook(cover.lower)
        return result


@functools.cache
def _watch_torchscript() -> None:
    """It takes a weight as an argument without calling __torch_function__."""

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def load_and_call(*arguments: Any, **options: Any) -> Any:
            with DisableTorchFunctionSubclass():
                for weight in _weights_in([arguments, options]):
                    weight.table.load_all()
            return call(*arguments, **options)

        return uncompiled(load_and_call)

    kinds: list[Any] = [torch.ScriptFunction, torch.ScriptMethod]
    for kind in kinds:
        kind.__call__ = watched(kind.__call__)


class _Weight(nn.Parameter):
    """The class that the weight has while the script has a minibatch."""

    table: "WeightTable"
    run: Callable[..., Any]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return cls.run(func, args, kwargs or {})

    def _plain(self) -> nn.Parameter:
        return nn.Parameter(self.data, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.data.clone(), self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class WeightTable:
    def __init__(
        self,
        table: Table,
        index: int,
        entry: Entry,
        exchange: RowExchange,
        hooks: contextlib.ExitStack,
    ) -> None:
        self.name, self.index, self._entry, self._exchange = entry.spec.name, index, entry, exchange
        self._adam = table.settings.optimizer.type == RowOptimizer.SPARSE_ADAM
        self._weight: Any = None  # While it is a _Weight.
        self.cover: Cover | None = None  # While the script runs, and rows are out of date.
        self._all: Tensor | None = None  # A copy of all rows, once the script has needed them.
        self._mark: tuple[Tensor | None, int] | None = None  # Its gradient at the step.
        # The rows that this minibatch has looked up, as a mask and as keys.
        self._fresh = torch.zeros(entry.shape[0], dtype=torch.bool, device="cpu")
        self._looked_up: list[Tensor] = []
        self._warned = False
        _watch_torchscript()
        # Not before it is needed, since this imports the compiler.
        _Weight.run = staticmethod(uncompiled(_run))
        entry.on_servers = True
        hooks.callback(self._release)

    def begin_pass(self) -> None:
        self._all = None

    def begin_minibatch(self) -> None:
        self._release()  # A task that was cut short has not ended its minibatch.
        weight = self._weight = self._entry.tensor
        weight.grad, self._mark = None, None
        while self._looked_up:
            self._fresh.index_fill_(0, self._looked_up.pop(), False)
        if self._all is None and (not CAN_COVER or is_held(weight)):
            self.load_all()
        if self._all is None:
            self.cover = Cover(weight, self.load_all)
        weight.__class__ = _Weight
        self._weight.table = self

    def end_minibatch(self) -> None:
        weight = self._entry.tensor
        replaced = weight is not self._weight
        self._release()
        now, weight.grad = weight.grad, None
        if replaced or (self._all is not None and not weight.equal(self._all.to(weight))):
            raise UsageError(
                f"the script wrote to {self.name}, which only the servers' optimizer may change; "
                "clamp or mask the rows that it looks up, or put the values back with copy_"
            )
        if self._mark is None or now is None:
            return
        if (now is not self._mark[0] or now._version != self._mark[1]) and (
            now._values() if now.is_sparse else now
        ).any():
            raise UsageError(
                f"the gradient of {self.name} changed after job.step had taken it; call backward, "
                "and clip or edit gradients, before job.step"
            )

    def wanted(self, keys: Tensor) -> Tensor:
        """The script may announce keys that it never looks up, such as a padding of -1."""
        if self._out_of_range(keys) is None:
            return keys
        return keys[(keys >= 0) & (keys < self._entry.shape[0])]

    def _out_of_range(self, keys: Tensor) -> int | None:
        bounds = map(int, keys.aminmax() if len(keys) else ())
        return next((key for key in bounds if not 0 <= key < self._entry.shape[0]), None)

    def take(self) -> list[Gradient]:
        pieces = self._gradient()
        for keys, _ in pieces if self._all is None else []:
            if not self._fresh.index_select(0, keys.cpu()).all():
                raise UsageError(
                    f"{self.name} has a gradient for rows that were not fetched, so the script "
                    "may have read old values; use it through its module, or drop sparse=True"
                )
        return pieces

    def _gradient(self) -> list[Gradient]:
        gradient = self._entry.tensor.grad
        self._mark = gradient, 0 if gradient is None else gradient._version
        if gradient is None or not self._entry.trained:
            return []
        gradient = gradient.detach()
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            return [(gradient._indices()[0], gradient._values())]
        if self._adam:
            raise UsageError(
                f"{self.name} has a dense gradient, which SparseAdam does not take; use it only "
                "through its module, or give it to Adam"
            )
        # A gradient of zeros leaves a row as it is.
        keys = gradient.to_dense().any(1).nonzero().view(-1)
        return [(keys, gradient.to_dense()[keys])]

    def load_rows(self, indices: Any) -> None:
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            return  # PyTorch says what is wrong with them.
        if self._all is None:
            keys = flat_keys(indices.values() if indices.is_nested else indices)
            if (key := self._out_of_range(keys)) is not None:
                count = self._entry.shape[0]
                raise IndexError(f"index {key} is out of range for the {count} rows of {self.name}")
            # Through `data`, since an earlier lookup's backward pass may need the weight unchanged.
            values = self._weight.data
            with self._exchange.lock:
                rows = self._exchange.rows(self.index, keys)
                values.index_copy_(0, keys.to(values.device), rows.to(values))
                self._fresh.index_fill_(0, keys, True)
                self._looked_up.append(keys)

    def load_all(self) -> None:
        with self._exchange.lock, DisableTorchFunctionSubclass():
            if self._all is not None:
                return
            self.fetch_all()
            self._all = self._weight.data.clone()
        if self._entry.owner.training and not self._warned:
            self._warned = True
            logging.getLogger("accrual").warning(
                "accrual: the script uses %s other than by a lookup, or keeps a view of it, so "
                "such a step fetches all of its rows; if most steps do, it is faster "
                "without sparse=True"
                if CAN_COVER
                else "accrual: this PyTorch cannot guard the old rows of %s, so every step "
                "fetches all of them; upgrade PyTorch, or drop sparse=True",
                self.name,
            )

    def fetch_all(self) -> bool:
        """Returns whether the task lasted until the weight had all rows."""
        with self._exchange.lock, DisableTorchFunctionSubclass():
            self._uncover()
            values = self._entry.tensor.data
            count, step = len(values), max(_PIECE_FLOATS // values.shape[1], 1)
            for begin in range(0, count, step):
                self._exchange.forget()
                keys = torch.arange(begin, min(begin + step, count), device="cpu")
                rows = self._exchange.rows(self.index, keys)
                if self._exchange.is_void:
                    return False
                values[begin : begin + step] = rows
        return True

    def _uncover(self) -> None:
        cover, self.cover = self.cover, None
        if cover is not None:
            cover.remove()

    def _release(self) -> None:
        self._uncover()
        weight, self._weight = self._weight, None
        if getattr(weight, "table", None) is self:
            del weight.table
            weight.__class__ = nn.Parameter
