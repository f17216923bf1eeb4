"""Finds out what may compute with a weight where Python does not see it."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _references(weight: Tensor) -> tuple[int, int]:
    """To the tensor and to its memory, in PyTorch's C++."""
    # Autograd's node for the weight is one, and lives as long as any loss. This makes it exist.
    with torch.inference_mode(False), torch.enable_grad():
        _node = weight.view_as(weight).grad_fn
    storage = weight.untyped_storage()
    count: int = weight._use_count()  # type: ignore[attr-defined]
    return count, torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _own_references(requires_grad: bool) -> tuple[int, int]:
    with torch.inference_mode(False):
        return _references(nn.Parameter(torch.empty(1, device="cpu"), requires_grad))


def is_held(weight: Tensor) -> bool:
    """Whether a view, a `.data`, a state_dict or a TorchScript module of it is alive."""
    (tensor, memory), own = _references(weight), _own_references(weight.requires_grad)
    return tensor > own[0] or memory > own[1]


def _contexts(module: nn.Module) -> Iterator[Any]:
    """Among them that of any torch.compile around the module, in it, or on its `forward`."""
    members = vars(module)
    yield members.get("dynamo_ctx")
    forward = members.get("forward") or getattr(type(module), "forward", None)
    for function in members.get("_compiled_call_impl"), forward:
        if hasattr(function, "_torchdynamo_orig_callable"):
            for cell in getattr(function, "__closure__", None) or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    yield cell.cell_contents


def in_whole_graphs() -> set[int]:
    """The ids of the modules within one that is compiled with fullgraph=True.

    It looks at all modules, since a script may join the bare model and call the compiled one.
    """
    return {
        id(inner)
        for module in gc.get_objects()
        if issubclass(type(module), nn.Module)
        and any(getattr(context, "fullgraph", None) is True for context in _contexts(module))
        for inner in module.modules()
    }
