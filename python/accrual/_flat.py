"""Copies between a model's tensors and flat buffers, in few calls, since each costs a GPU time."""

import torch
from torch import Tensor

from accrual._messages import Graph
from accrual._session import Buffer
from accrual._tensors import Entry, Tensors

_LARGE_ELEMENTS = 1 << 16


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One tensor with other strides or another type would have a GPU take each by itself."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        alike = target.is_cpu or target.stride() == source.stride()
        group = groups.setdefault((target.dtype, source.dtype, alike), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def is_large_and_plain(tensor: Tensor) -> bool:
    """Whether its memory is as a flat buffer on the host would hold it, and worth sparing."""
    large = tensor.numel() >= _LARGE_ELEMENTS and type(tensor) in (Tensor, torch.nn.Parameter)
    return large and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


class Flat:
    """A float32 buffer in the servers' layout, on any device."""

    def __init__(self, values: Tensor, layout: "Layout") -> None:
        self.values = values
        # In the order of the graph's parameters.
        self.views = [
            values[offset : offset + entry.count].view(-1 if entry.words else entry.shape)
            for entry, offset in zip(layout.entries, layout.offsets, strict=False)
        ]


class Layout:
    """Where a run keeps the tensors that are no constants. Indices are those of its graph."""

    def __init__(self, tensors: Tensors, graph: Graph) -> None:
        by_name = {entry.spec.name: entry for entry in tensors.entries}
        self.device = tensors.device
        self.entries: list[Entry] = [by_name[tensor.name] for tensor in graph.parameters]
        self.offsets = [*(tensor.offset for tensor in graph.parameters), graph.size]
        self.trained = [i for i, entry in enumerate(self.entries) if entry.trained]
        self.frozen = [i for i, entry in enumerate(self.entries) if entry.spec.frozen]
        self.words = [i for i, entry in enumerate(self.entries) if entry.words]
        self._floats = [i for i, entry in enumerate(self.entries) if not entry.words]
        self.averaged = sorted({*self._floats} - {*self.trained, *self.frozen})
        # The tensors of words lie together, and pass through these bytes.
        self._word_range = self.range_of(self.words)
        begin, end = self._word_range.start, self._word_range.stop
        self._raw = torch.zeros(end - begin, dtype=torch.int16, device=self.device)
        self._typed = [self._typed_view(i, self.offsets[i] - begin) for i in self.words]

    def range_of(self, indices: list[int]) -> slice:
        """From the first of them to the end of the last."""
        return (
            slice(self.offsets[indices[0]], self.offsets[indices[-1] + 1])
            if indices
            else slice(0, 0)
        )

    def tensors(self, indices: list[int]) -> list[Tensor]:
        return [self.entries[index].tensor for index in indices]

    def on_device(self) -> Flat:
        return Flat(torch.zeros(self.offsets[-1], dtype=torch.float32, device=self.device), self)

    def shared(self, buffer: Buffer, private: bool = False, pin: bool = True) -> Flat:
        """With `private`, as Region.private_floats."""
        region, key = buffer.region, (self, buffer.offset, private)
        if key not in region.cache:
            if pin:
                region.pin(self.device)
            floats = region.private_floats() if private else region.floats
            region.cache[key] = Flat(floats[buffer.offset :][: self.offsets[-1]], self)
        flat: Flat = region.cache[key]
        return flat

    @torch.no_grad()
    def store(self, flat: Flat) -> None:
        for entry, view in zip(self.entries, flat.views, strict=True):
            view.copy_(entry.values)

    @torch.no_grad()
    def load(self, flat: Flat, origin: Buffer | None) -> None:
        """`flat` is on the model's device. `origin` is the same, if that is shared memory."""
        tensors, views = [], []
        for index, tensor in zip(self._floats, self.tensors(self._floats), strict=True):
            if origin and is_large_and_plain(tensor):
                origin.region.read_into(tensor, origin.offset + self.offsets[index])
            else:
                tensors.append(tensor)
                views.append(flat.views[index])
        copy_all(tensors, views)
        if self.words:
            self._raw.copy_(flat.values[self._word_range].int())
            copy_all(self.tensors(self.words), self._typed)
        # An autocast around the whole loop would keep its casts of the old weights.
        torch.clear_autocast_cache()

    @torch.no_grad()
    def write_falls(self, indices: list[int], start: Flat, flat: Flat) -> None:
        """How far those tensors lie below the values that they were given."""
        if not indices:
            return
        tensors, falls = self.tensors(indices), [flat.views[index] for index in indices]
        given = [start.views[index] for index in indices]
        copy_all(falls, tensors)
        torch._foreach_neg_(falls)
        rounded = zip(given, tensors, strict=True)
        torch._foreach_add_(falls, [g if t.dtype == g.dtype else g.to(t.dtype) for g, t in rounded])

    @torch.no_grad()
    def write_word_falls(self, start: Flat, flat: Flat, moves: bool) -> None:
        falls = flat.values[self._word_range]
        if self.words and moves:
            copy_all(self._typed, self.tensors(self.words))
            torch.sub(start.values[self._word_range], self._raw.int() & 0xFFFF, out=falls)
        elif self.words:
            falls.zero_()

    def _typed_view(self, index: int, offset: int) -> Tensor:
        entry = self.entries[index]
        raw = self._raw[offset:].view(torch.uint8)[: entry.shape.numel() * entry.dtype.itemsize]
        return raw.view(entry.dtype).view(entry.shape)
