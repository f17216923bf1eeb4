"""The memory that the agent shares with the script."""

import contextlib
import ctypes
import mmap
import os
import warnings
from typing import Any

import torch
from torch import Tensor

_CUDA_READ_ONLY = 8  # A flag of cudaHostRegister.


def _floats(memory: mmap.mmap) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a tensor cannot be read-only.
        return torch.frombuffer(memory, dtype=torch.float32)


class Region:
    """A mapped file. It stays mapped for as long as any tensor refers to it."""

    def __init__(self, descriptor: int, size: int, writable: bool) -> None:
        """Takes the descriptor over."""
        self._file = os.fdopen(descriptor, "rb", buffering=0)
        self._writable = writable
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._memory = mmap.mmap(descriptor, size, access=access)
        self._copy: mmap.mmap | None = None
        self._device: torch.device | None = None
        self.floats = _floats(self._memory)
        # What its users have derived from it.
        self.cache: dict[object, Any] = {}

    def read_into(self, tensor: Tensor, offset: int) -> None:
        """Copies the floats from `offset` on, without mapping their pages into this process."""
        target = memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
        done = 0
        while done < len(target):
            done += os.preadv(self._file.fileno(), [target[done:]], 4 * offset + done)
        torch.autograd.graph.increment_version(tensor)

    def private_floats(self) -> Tensor:
        """The same values. What is written to these goes nowhere, and lasts until `revert`."""
        self._copy = self._copy or mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        return _floats(self._copy)

    def revert(self) -> None:
        if self._copy:
            self._copy.madvise(mmap.MADV_DONTNEED)

    def pin(self, device: torch.device) -> None:
        """So that a GPU copies it at full speed, and without the host. It may fail to."""
        if device.type != "cuda" or self._device:
            return
        self._device = device
        flags = 0 if self._writable else _CUDA_READ_ONLY
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(*self._place(), flags)):
                self._device = torch.device("cpu")
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)  # The next launch reports the error.

    def close(self) -> None:
        if self._device and self._device.type == "cuda":
            with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
                torch.cuda.synchronize()
                torch.cuda.cudart().cudaHostUnregister(self._place()[0])
        self.cache.clear()
        self._file.close()

    def _place(self) -> tuple[int, int]:
        return self.floats.data_ptr(), len(self._memory)
