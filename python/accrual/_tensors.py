"""A module's tensors, as the servers know them."""

import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from accrual._embedding import TableModule
from accrual._messages import Parameter
from accrual._optimizers import Groups
from accrual.errors import RefusedError, UsageError

_PIECE_BYTES = 1 << 21
_AVERAGED = (torch.float32, torch.float16, torch.bfloat16)
DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.float32: "F32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def pieces_of(tensor: Tensor) -> Iterator[bytes]:
    for piece in bytes_of(tensor).split(_PIECE_BYTES):
        # A copy, since a tensor that NumPy has seen can never be resized.
        yield piece.to("cpu", copy=True).numpy().tobytes()


def _to_words(tensor: Tensor) -> Tensor:
    raw = bytes_of(tensor).float()
    raw = nn.functional.pad(raw, (0, len(raw) % 2))
    return raw[0::2] + 256 * raw[1::2]


@dataclass
class Entry:
    spec: Parameter
    # A module may replace its buffer, so the tensor is looked up each time.
    owner: nn.Module
    attribute: str
    count: int  # Of elements in the flat buffer.
    shape: torch.Size
    dtype: torch.dtype
    # It takes gradients, but is in none of the script's optimizers.
    left_out: bool
    # The attributes that lead from a tensor subclass, such as a quantised one, to this part of it.
    inner: tuple[str, ...] = ()
    on_servers: bool = False  # As a table, in the present run.

    @property
    def tensor(self) -> Tensor:
        return (
            functools.reduce(getattr, self.inner, self._member()) if self.inner else self._member()
        )

    def _member(self) -> Tensor:
        for members in self.owner._parameters, self.owner._buffers:  # Far quicker than getattr.
            if self.attribute in members and (found := members[self.attribute]) is not None:
                return found
        tensor: Tensor = getattr(self.owner, self.attribute)
        return tensor

    @property
    def values(self) -> Tensor:
        """In the shape of its part of the flat buffer."""
        return _to_words(self.tensor) if self.words else self.tensor.detach()

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.owner._parameters

    @functools.cached_property
    def words(self) -> bool:
        return self.spec.kind == Parameter.WORDS

    @functools.cached_property
    def trained(self) -> bool:
        return self.spec.kind == Parameter.WEIGHT and not self.spec.frozen


def _is_finite(tensor: Tensor) -> bool:
    """Without a temporary of the tensor's size."""
    return tensor.numel() == 0 or all(math.isfinite(bound) for bound in tensor.aminmax())


def _describe(names: list[str], tensor: Tensor, is_parameter: bool, trained: bool) -> Parameter:
    name = names[0]
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise UsageError(
            f"{name} has no values yet; load them, or run a batch, before accrual.join"
        )
    spec = Parameter(name=name, aliases=names[1:], shape=tensor.shape)
    if tensor.layout != torch.strided or tensor.dtype not in (
        _AVERAGED if trained else DTYPE_NAMES
    ):
        raise UsageError(
            f"{name} is {tensor.dtype} in {tensor.layout}, and the servers hold dense float32; "
            "convert it, as with model.float()"
        )
    finite = tensor.dtype in _AVERAGED and _is_finite(tensor.detach())
    if trained and not finite:
        raise UsageError(f"{name} holds NaN or infinity; initialize it")
    if not finite:
        spec.kind, spec.dtype = Parameter.WORDS, DTYPE_NAMES[tensor.dtype]
    elif is_parameter:
        spec.frozen = not trained
    else:
        spec.kind = Parameter.VARIANCE if name.endswith("running_var") else Parameter.MEAN
    return spec


def _locate(model: nn.Module) -> list[tuple[list[str], nn.Module, str]]:
    """What the state_dict has, and any other parameter that trains: names, owner and attribute."""
    names: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        names.setdefault(id(value), []).append(name)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            names.setdefault(id(parameter), [name])
    return [
        (names.pop(id(tensor)), module, attribute)
        for module in model.modules()
        for attribute, tensor in [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]
        if id(tensor) in names and not (isinstance(module, TableModule) and attribute == "handle")
    ]


def _owners(model: nn.Module) -> dict[tuple[str, ...], nn.Module]:
    return {tuple(names): owner for names, owner, _ in _locate(model)}


def _parts_of(tensor: Tensor) -> list[tuple[str, ...]]:
    if tensor.requires_grad or not hasattr(tensor, "__tensor_flatten__"):
        return [()]
    names = tensor.__tensor_flatten__()[0]
    return [(name, *rest) for name in names for rest in _parts_of(getattr(tensor, name))]


def _locate_parts(model: nn.Module) -> list[tuple[list[str], nn.Module, str, tuple[str, ...]]]:
    return [(*place, part) for place in _locate(model) for part in _parts_of(getattr(*place[1:]))]


def _members(modules: list[nn.Module]) -> list[object]:
    """While these stay the same objects, _locate finds the same. This is far quicker."""
    return [
        member
        for module in modules
        for members in (module._modules, module._parameters, module._buffers)
        for member in members.values()
    ]


def _find_entries(model: nn.Module, groups: Groups | None) -> list[Entry]:
    entries = []
    starts: dict[tuple[torch.device, int], str] = {}
    for outer_names, module, attribute, inner in _locate_parts(model):
        names = [".".join([name, *inner]) for name in outer_names]
        tensor = functools.reduce(getattr, inner, getattr(module, attribute))
        is_parameter = attribute in module._parameters
        group = 0 if groups is None else groups.by_parameter.get(id(tensor))
        trained = is_parameter and tensor.requires_grad and group is not None
        spec = _describe(names, tensor, is_parameter, trained)
        spec.group = group or 0 if trained else 0
        count = tensor.numel()
        if count and tensor.requires_grad:
            first = starts.setdefault((tensor.device, tensor.data_ptr()), spec.name)
            if first != spec.name:
                raise UsageError(
                    f"{first} and {spec.name} are two parameters in one memory; tie them by "
                    "giving both modules the same Parameter"
                )
        if spec.kind == Parameter.WORDS:
            count = math.ceil(count * tensor.element_size() / 2)
        left_out = tensor.requires_grad and group is None
        entries.append(
            Entry(spec, module, attribute, count, tensor.shape, tensor.dtype, left_out, inner)
        )
    return entries


class Tensors:
    def __init__(self, model: nn.Module, groups: Groups | None) -> None:
        """With `groups`, only their parameters train."""
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise UsageError(
                "Accrual stands in place of DistributedDataParallel; pass the bare model"
            )
        # torch.compile's wrapper would put its own name in front of every tensor's.
        self.model: nn.Module = getattr(model, "_orig_mod", model)
        self.entries = _find_entries(self.model, groups)
        self.handles = [m.handle for m in self.model.modules() if isinstance(m, TableModule)]
        own = self.ids()
        for parameter in groups.parameters if groups else []:
            if parameter.requires_grad and id(parameter) not in own:
                raise UsageError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's; make it one, as by joining an nn.ModuleList of both"
                )
        self._owners = _owners(self.model)
        self._modules = list(self.model.modules())
        self._members = _members(self._modules)
        if not (self.trains_dense() or any(handle.requires_grad for handle in self.handles)):
            raise UsageError("the model has nothing to train; let a parameter require a gradient")
        self.device = next(model.parameters()).device

    def ids(self) -> set[int]:
        return {id(entry.tensor) for entry in self.entries} | {*map(id, self.handles)}

    def trains_dense(self) -> bool:
        return any(entry.trained for entry in self.entries)

    def fingerprint(self) -> int:
        digest = hashlib.sha256()
        for entry in sorted(self.entries, key=lambda entry: entry.spec.name):
            for piece in pieces_of(entry.tensor):
                digest.update(piece)
        return int.from_bytes(digest.digest()[:8], "little")

    def check(self) -> None:
        """That the model still consists of these tensors."""
        members = _members(self._modules)
        if len(members) != len(self._members) or any(map(operator.is_not, members, self._members)):
            before = self._owners
            now = _owners(self.model)
            for names in now | before:
                if now.get(names) is not before.get(names):
                    raise UsageError(
                        f"{' = '.join(names)} was added, removed, tied or replaced after "
                        "accrual.join; finish the model before, if need be by running a batch. "
                        "Register a cache with persistent=False"
                    )
            self._modules = list(self.model.modules())
            self._members = _members(self._modules)
        for entry in self.entries:
            _check_form(entry)

    def gradients(self) -> list[Tensor]:
        """Those that the trained parameters have, apart from tables."""
        gradients = []
        for entry in self.entries:
            tensor = entry.tensor
            if not tensor.is_leaf or tensor.grad is None or entry.left_out:
                continue
            if not entry.trained:
                raise UsageError(
                    f"{entry.spec.name} was frozen at accrual.join, and has a gradient now; "
                    "to train other tensors, start a new run with --resume-from"
                )
            if entry.on_servers:
                continue
            if tensor.grad.is_sparse:
                tensor.grad = tensor.grad.to_dense()
            gradients.append(tensor.grad)
        return gradients

    def clear_gradients(self) -> None:
        for entry in self.entries:
            if (tensor := entry.tensor).is_leaf:
                tensor.grad = None

    @torch.no_grad()
    def load_file(self, model_file: bytes, constants: Collection[str]) -> None:
        """The file may leave out `constants`."""
        stored = safetensors.torch.load(model_file)
        entries = [e for e in self.entries if e.spec.name in stored or e.spec.name not in constants]
        for entry in entries:
            name = entry.spec.name
            if name not in stored or stored[name].shape != entry.tensor.shape:
                raise RefusedError(
                    f"the job has finished, and its model has no {name} of shape "
                    f"{list(entry.tensor.shape)}; run the same program on every worker"
                )
        for entry in entries:
            entry.tensor.copy_(stored.pop(entry.spec.name))
        self.clear_gradients()
        torch.clear_autocast_cache()


def _check_form(entry: Entry) -> None:
    tensor = entry.tensor
    if tensor.shape != entry.shape:
        raise UsageError(
            f"{entry.spec.name} has changed its shape from {list(entry.shape)} to "
            f"{list(tensor.shape)}; if it takes its size from the first batch, run one through the "
            "model before accrual.join. If it is a cache, register it with persistent=False"
        )
    if tensor.dtype != entry.dtype and (entry.words or not tensor.is_floating_point()):
        raise UsageError(
            f"{entry.spec.name} has changed its type from {entry.dtype} to {tensor.dtype}; give it "
            "that type before accrual.join"
        )


def _suspects(known: list[tuple[Entry, Tensor]], indices: list[int]) -> list[int]:
    """Rules out most of a GPU's tensors with a few calls for all."""
    alike: dict[int, tuple[Tensor, Tensor]] = {}
    for index in indices:
        tensor, values = known[index][0].tensor, known[index][1]
        if not values.is_cuda or tensor.device != values.device or not tensor.numel():
            continue
        if tensor.dtype == values.dtype and tensor.shape == values.shape:
            alike[index] = tensor, values
    if not alike:
        return indices
    with torch.no_grad():
        gaps = torch._foreach_sub(*map(list, zip(*alike.values(), strict=True)))
        sizes = dict(zip(alike, torch.stack(torch._foreach_norm(gaps, 1)).tolist(), strict=True))
    return [index for index in indices if sizes.get(index) != 0]


def changed(known: list[tuple[Entry, Tensor]], indices: list[int]) -> list[int]:
    """Those of the indices whose tensors no longer hold the known values."""
    indices = _suspects(known, indices)
    differ: list[Any] = []
    for index in indices:
        entry, values = known[index]
        now = entry.values.to(values.device)
        values = values.to(now.dtype)
        differ.append(not now.equal(values) if now.is_cpu else (now != values).any())
    if differ and isinstance(differ[0], Tensor):
        differ = torch.stack(differ).tolist()  # The host waits for the GPU only once.
    return [index for index in itertools.compress(indices, differ) if not _diverged(*known[index])]


def _diverged(entry: Entry, values: Tensor) -> bool:
    """Whether it differs from those values only in that NaN never equals itself."""
    now = entry.values.to(values.device)
    return torch.allclose(now, values.to(now.dtype), rtol=0, atol=0, equal_nan=True)
