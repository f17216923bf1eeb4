"""Catches the uses of a weight that do not go through __torch_function__.

Constructors such as torch.tensor, torch.func and extensions in C++ still call PyTorch's dispatcher,
or else ask for the memory's address. A covered weight has a dispatch key that leads here, and no
memory. Other tensors pay nothing for that, as they would under a mode.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.library import Library
from torch.utils._pytree import tree_leaves

from accrual.errors import UsageError

CAN_COVER = hasattr(Library, "fallback")
# The key of __torch_dispatch__ cannot be added to a tensor that exists. PyTorch leaves this one
# free, and it comes before autograd.
_KEY = "TESTING_ONLY_GenericWrapper"
_C: Any = torch._C
_on_use: dict[int, Callable[[], None]] = {}  # By the id of each covered weight.


def _dispatch(operator: Any, *arguments: Any, **options: Any) -> Any:
    with DisableTorchFunctionSubclass():
        for tensor in tree_leaves([arguments, options]):
            if on_use := _on_use.get(id(tensor)):
                on_use()
            if isinstance(tensor, Tensor) and _C._dispatch_keys(tensor).has(_key()):
                raise UsageError(
                    "this tensor was made of the weight of an embedding with sparse=True in a way "
                    "that cannot fetch its rows; make it of weight.detach(), or drop sparse=True"
                )
        return operator(*arguments, **options)


@functools.cache
def _key() -> Any:
    return _C._dispatch_key_parse(_KEY)


@functools.cache
def _library() -> Library:
    library = Library("_", "IMPL")
    library.fallback(_dispatch, _KEY)
    return library


class _Empty(Tensor):
    """Only a class with __torch_dispatch__ can make a tensor that has a shape and no memory."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


class Cover:
    """Unless lifted, an operation on the weight first calls `on_use`, which must remove it."""

    def __init__(self, weight: Tensor, on_use: Callable[[], None]) -> None:
        _library()
        self._keys = _C.DispatchKeySet(_key())
        self._lock, self._lifts = threading.Lock(), 0
        with DisableTorchFunctionSubclass(), torch.inference_mode(False):
            values = weight.data
            empty = Tensor._make_wrapper_subclass(
                _Empty,
                values.shape,
                values.stride(),
                dtype=values.dtype,
                device=values.device,
                _extra_dispatch_keys=self._keys,
            )
            _C._set_throw_on_mutable_data_ptr(empty)
        self._tensors: tuple[Tensor, Tensor, Tensor] | None = weight, values, empty
        _on_use[id(weight)] = on_use
        self._change(0)

    def lift(self, *_: object) -> None:
        self._change(1)

    def lower(self, *_: object) -> None:
        self._change(-1)

    def remove(self) -> None:
        """Also lets go of the memory, which would count as held while a graph keeps this."""
        self.lift()
        with self._lock:
            if self._tensors:
                del _on_use[id(self._tensors[0])]
            self._tensors = None

    def _change(self, lifts: int) -> None:
        with (
            self._lock,
            _C.DisableTorchFunction(),
            _C._DisableTorchDispatch(),
            _C._DisableFuncTorch(),
            _C._ExcludeDispatchKeyGuard(self._keys),
        ):
            self._lifts += lifts
            if self._tensors:
                weight, values, empty = self._tensors
                weight.data = values if self._lifts else empty
