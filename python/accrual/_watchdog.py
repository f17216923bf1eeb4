"""Tells the server where a lease has stalled, and ends the process once it has hung."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from accrual import _sentinel
from accrual._messages import Lease, Stall

_DEBUGGERS = ("bdb", "pdb")
# Work that may take long without any sign of progress: seeking in a stream, and compiling.
_SLOW = (
    "accrual._stream",
    "torch._dynamo",  # While it is imported.
    "torch._dynamo.convert_frame",
    "torch._inductor.async_compile",
    "torch._inductor.compile_fx",
    "torch._inductor.runtime.triton_heuristics",
    "torch.utils.cpp_extension",
    "triton.compiler.compiler",
    "triton.runtime.autotuner",
)
# Times the lease's limit. A compiler can hang too, as on the lock file of one that was killed.
_PATIENCE = 10
# Most steps are over before this, and cost no look at the stacks.
_LOOK_AFTER_SECONDS = 1
_START_WARN_SECONDS = 30
_MAX_FRAMES = 50
_MAX_STACK_CHARACTERS = 7500


def _runs_in(modules: tuple[str, ...]) -> bool:
    """Whether any thread does, since a GPU's backward pass has one of its own."""
    for innermost in sys._current_frames().values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_globals.get("__name__") in modules:
                return True
            frame = frame.f_back
    return False


def _is_debugged() -> bool:
    if _sentinel.is_held(os.getpid()) or _runs_in(_DEBUGGERS):
        return True
    if "debugpy" in sys.modules:
        return "pydevd" in sys.modules and bool(sys.modules["debugpy"].is_client_connected())
    return "pydevd" in sys.modules


def _is_interactive() -> bool:
    """Nothing would start a prompt or a notebook again, and its user would lose all in it."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _stack_of(thread: int) -> str:
    """Without the lines' text, whose files may be on the disk that hangs."""
    frames = list(traceback.walk_stack(sys._current_frames().get(thread)))[:_MAX_FRAMES]
    text = "\n".join(
        f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in reversed(frames)
    )
    return text[-_MAX_STACK_CHARACTERS:].encode(errors="replace").decode()


@functools.cache
def _obey_sentinel() -> None:
    """Both handlers are in C, and need no GIL."""
    libc = ctypes.CDLL(None)
    libc.signal(_sentinel.HUNG, libc._exit)
    faulthandler.register(_sentinel.HUNG, file=2, chain=True)
    faulthandler.register(_sentinel.STALLED, file=2)


@dataclass
class _Step:
    """A stretch of a lease between two signs of progress."""

    lease: Lease
    thread: int
    seconds: float = 0
    slow_seconds: float = 0
    fresh: bool = True  # It began after the last tick, so the time since then is not its own.


class Watchdog:
    """Watches one loop. Time does not count while the process is suspended or debugged, nor
    while it waits for the servers. `send` is called on a thread of its own."""

    def __init__(self, send: Callable[[Stall], None]) -> None:
        self._send = send
        self._step: _Step | None = None
        self._waiting = False
        self._limits = (0.0, 0.0)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._sentinel: subprocess.Popen[bytes] | None = None
        # These two belong to the thread.
        self._told: bool | None = None  # Once it has told of a stall: whether that was debugged.
        self._seconds_since_told = 0.0

    @contextlib.contextmanager
    def over(self, lease: Lease) -> Iterator[None]:
        """While the calling thread works on that lease."""
        if lease.warn_seconds and not self._closed.is_set():
            self._step = _Step(lease, threading.get_ident())
            if self._thread is None:
                self._start()
            if (limits := (lease.warn_seconds, lease.hang_seconds)) != self._limits:
                self._limits = limits
                self._beat()  # Now, since the thread may not get another turn.
        try:
            yield
        finally:
            self._step = None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While the work waits for a server."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    def progress(self) -> None:
        """The work has moved, as to its next minibatch."""
        if step := self._step:
            self._step = _Step(step.lease, threading.get_ident())

    def close(self) -> None:
        self._closed.set()
        # The collector may close a session on any thread.
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        if sentinel := self._sentinel:
            self._sentinel = None
            with sentinel:
                sentinel.kill()

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="accrual watchdog", daemon=True)
        self._thread.start()
        if sys.platform != "linux" or _is_interactive():
            return
        _obey_sentinel()
        program = [sys.executable, "-I", "-S", _sentinel.__file__]
        sentinel = subprocess.Popen(
            [*program, str(os.getpid()), str(self._thread.native_id)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # So that Ctrl-C does not reach it.
        )
        assert sentinel.stdin is not None
        os.set_blocking(sentinel.stdin.fileno(), False)
        self._sentinel = sentinel

    def _beat(self) -> None:
        # That debugger stops every thread, this one too.
        warn, hang = (0, 0) if "pydevd" in sys.modules else self._limits
        if (sentinel := self._sentinel) and sentinel.stdin:
            with contextlib.suppress(BrokenPipeError):
                sentinel.stdin.write(f"{warn} {hang}\n".encode())

    def _run(self) -> None:
        start = time.monotonic()
        while not self._closed.wait(_sentinel.TICK_SECONDS):
            passed, start = _sentinel.elapsed_since(start), time.monotonic()
            self._beat()
            self._seconds_since_told += passed
            if step := self._step:
                self._tick(step, 0 if self._waiting or step.fresh else passed)
                step.fresh = False

    def _tick(self, step: _Step, passed: float) -> None:
        warn, hang = step.lease.warn_seconds, step.lease.hang_seconds
        debugged = False
        if step.seconds + passed > min(warn, _LOOK_AFTER_SECONDS):
            debugged = _is_debugged()
            patience = _PATIENCE * (hang or warn)
            if debugged and step.seconds > warn:
                passed = 0
            elif not debugged and step.slow_seconds < patience and _runs_in(_SLOW):
                step.slow_seconds += passed
                step.seconds = passed = 0  # Also ends any stall, which the server is timing.
        step.seconds += passed

        if step.seconds <= warn:
            if self._told is not None or self._seconds_since_told > warn / 2:
                self._told = None
                self._tell(step, "", False)
        elif self._told != debugged:
            self._told = debugged
            self._tell(step, _stack_of(step.thread), debugged)
        elif hang and step.seconds > hang and not debugged and not _is_interactive():
            _sentinel.say(f"{_sentinel.ending(step.seconds)}\n{_stack_of(step.thread)}")
            os._exit(_sentinel.HUNG)

    def _tell(self, step: _Step, stack: str, debugged: bool) -> None:
        self._seconds_since_told = 0
        self._send(Stall(lease=step.lease.id, stack=stack, debugged=debugged))


@contextlib.contextmanager
def watching_start(hang_seconds: float) -> Iterator[Callable[[], None]]:
    """For work before the worker has a server to tell. Yields what to call after each step."""

    def tell(stall: Stall) -> None:
        if stall.stack:
            _sentinel.say(f"this worker has stalled before it joined. It is at:\n{stall.stack}")

    warn_seconds = min(_START_WARN_SECONDS, hang_seconds / 2 or _START_WARN_SECONDS)
    with (
        contextlib.closing(Watchdog(tell)) as watchdog,
        watchdog.over(Lease(warn_seconds=warn_seconds, hang_seconds=hang_seconds)),
    ):
        yield watchdog.progress
