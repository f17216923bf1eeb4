"""Tensors that stay with the worker, and are known to the servers by their hashes."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from accrual._checksum import BANDED_BYTES, checksum
from accrual._messages import ConstantPiece, Graph, Parameter
from accrual._tensors import DTYPE_NAMES, Entry, Tensors, bytes_of, pieces_of

# A smaller buffer costs little to send, and is likely to be written to.
_LEAST_BUFFER_ELEMENTS = 1 << 16
_LEAST_SUMMED_BYTES = 1 << 16


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Contiguous, unless it has holes."""
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


class _Watch:
    """Notices a write to one tensor, also through `.data`, without keeping a copy."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._identity = self.identity()
        memory = bytes_of(_in_memory_order(entry.tensor))
        summed = len(memory) >= _LEAST_SUMMED_BYTES
        # Sums of 8 bytes must start at a multiple of 8.
        begin = -memory.storage_offset() % 8 if summed else 0
        end = begin + (len(memory) - begin) // BANDED_BYTES * BANDED_BYTES if summed else 0
        self._summed = memory[begin:end]
        self._rest = [part for part in (memory[:begin], memory[end:]) if len(part)]

    def identity(self) -> tuple[object, ...]:
        tensor = self.entry.tensor
        return tensor.data_ptr(), tensor._version, tensor.dtype

    def moved(self) -> bool:
        return self.identity() != self._identity

    def marks(self) -> list[Tensor]:
        sums = [checksum(self._summed).view(torch.uint8)] if len(self._summed) else []
        return sums + self._rest


class Constants:
    """A tensor that the script writes to leaves them, and travels with the weights from then on."""

    def __init__(self, tensors: Tensors) -> None:
        self._entries = {
            entry.spec.name: entry
            for entry in tensors.entries
            if not entry.trained
            and entry.tensor.numel() >= (1 if entry.is_parameter else _LEAST_BUFFER_ELEMENTS)
            and _in_memory_order(entry.tensor).is_contiguous()
        }
        self._device = tensors.device
        self._watches: list[_Watch] = []
        self._marks: list[Tensor] = []
        self._all_marks = torch.empty(0)
        self._arrived: dict[str, bytearray] = {}
        self._written: set[str] = set()

    def describe(self) -> None:
        """Gives their specs their present content."""
        for entry in self._entries.values():
            digest = hashlib.sha256()
            for piece in pieces_of(entry.tensor):
                digest.update(piece)
            entry.spec.content.dtype = DTYPE_NAMES[entry.tensor.dtype]
            entry.spec.content.sha256 = digest.digest()
        self._watch(list(self._entries.values()))

    def upload(self, graph: Graph) -> Iterator[bytes]:
        for constant in graph.constants:
            yield from pieces_of(self._entries[constant.name].tensor)

    def receive(self, piece: ConstantPiece) -> None:
        self._arrived.setdefault(piece.name, bytearray()).extend(piece.data)

    def forget_pieces(self) -> None:
        self._arrived.clear()

    def begin_session(self, graph: Graph) -> bool:
        """Takes the values that have come, and returns whether any spec has changed."""
        self._written = set(self.written()) - self._arrived.keys()
        for constant in graph.constants:
            if constant.name in self._arrived:
                self._replace(constant, self._arrived[constant.name])
        self._watch([self._entries[constant.name] for constant in graph.constants])
        names = {constant.name for constant in graph.constants}
        self._written &= names
        changed, self._arrived = bool(self._arrived), {}
        # These change with the weights, and are constants again if the run goes back far enough.
        for name in self._entries.keys() - names:
            content = self._entries[name].spec.content
            changed |= bool(content.sha256)
            content.sha256 = b""
        return changed

    def disown_written(self) -> bool:
        """Has the servers send those again in the next session. Returns whether there are any."""
        for name in self._written:
            self._entries[name].spec.content.sha256 = b""
        return bool(self._written)

    def written(self) -> list[str]:
        """The names of those that no longer hold the run's values."""
        self._written.update(watch.entry.spec.name for watch in self._watches if watch.moved())
        if self._watches and not self._read(self._watches).equal(self._all_marks):
            for watch, before in zip(self._watches, self._marks, strict=True):
                if not self._read([watch]).equal(before):
                    self._written.add(watch.entry.spec.name)
        return sorted(self._written)

    @torch.no_grad()
    def _replace(self, constant: Parameter, data: bytearray) -> None:
        entry = self._entries[constant.name]
        dtype = next(key for key, name in DTYPE_NAMES.items() if name == constant.content.dtype)
        entry.tensor.copy_(torch.frombuffer(data, dtype=torch.uint8).view(dtype).view(entry.shape))
        entry.spec.content.CopyFrom(constant.content)

    def _watch(self, entries: list[Entry]) -> None:
        self._watches = [_Watch(entry) for entry in entries]
        self._marks = [self._read([watch]) for watch in self._watches]
        self._all_marks = torch.cat(self._marks) if self._marks else torch.empty(0)

    def _read(self, watches: list[_Watch]) -> Tensor:
        return torch.cat([mark.to(self._device) for watch in watches for mark in watch.marks()])
