"""What a worker changes in its process: signals, exit codes and PyTorch's switches."""

import contextlib
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType

import torch

from accrual._version import __version__
from accrual.errors import AccrualError, Interrupted, UsageError


def describe_platform(device: torch.device) -> str:
    """All that decides the bits of the results."""
    if device.type == "cuda":
        kind = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
        for name in ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
            kind += f", {name}={os.environ[name]}" if name in os.environ else ""
    elif device.type == "cpu":
        # The math libraries choose their kernels by the maker and the model too.
        info = Path("/proc/cpuinfo")
        text = info.read_text() if info.exists() else ""
        found = re.findall(r"^(?:vendor_id|cpu family|model)\s*: (.*)", text, re.MULTILINE)
        kind = f"{'-'.join(found[:3]) or platform.machine()} "
        kind += f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    else:
        kind = device.type
    return f"accrual {__version__}, PyTorch {torch.__version__}, {kind}"


@contextlib.contextmanager
def catching_sigterm() -> Iterator[None]:
    """Raises Interrupted at SIGTERM, unless the program has a handler of its own."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Interrupted

    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is interrupt:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """An operation with no deterministic form raises: if it only warned, attention would keep
    its other form too."""
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    before = cudnn.benchmark, memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("error")
    if "torch._dynamo" in sys.modules:
        # Also tells the compiler, which is slow to import.
        torch.use_deterministic_algorithms(True)
    cudnn.benchmark = memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if "torch._dynamo" in sys.modules:
            torch.use_deterministic_algorithms(mode > 0)
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, memory.fill_uninitialized_memory = before  # type: ignore[attr-defined]


class _ExitWithCode:
    """A scheduler tells from the exit code whether a retry can help."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, AccrualError) or hasattr(sys, "ps1") or sys.flags.inspect:
            self._previous(kind, error, traceback)
            return
        # Only a usage error has its cause in a line of the program.
        if not isinstance(error, UsageError):
            error.__traceback__ = traceback = None
        self._previous(kind, error, traceback)
        sys.exit(error.exit_code)


def use_exit_codes() -> None:
    if not isinstance(sys.excepthook, _ExitWithCode):
        sys.excepthook = _ExitWithCode()
