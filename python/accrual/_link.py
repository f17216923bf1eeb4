"""The socket to an agent: the process that speaks to the servers for this script."""

import contextlib
import logging
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Mapping

from accrual._child import Child
from accrual._memory import Region
from accrual._messages import ToAgent, ToScript

_log = logging.getLogger("accrual")
_LENGTH = struct.Struct("=Q")
_CREDENTIALS = struct.Struct("3i")  # Process, user and group.
_HEARTBEAT_SECONDS = 0.1


class Broken(Exception):
    """The agent has gone."""


def close_in_forks(connection: socket.socket) -> None:
    """Or a forked process would keep the other end from noticing that the script has gone."""
    reference = weakref.ref(connection)

    def close() -> None:
        if alive := reference():
            alive.close()

    os.register_at_fork(after_in_child=close)


def _relay(_: str, text: str) -> None:
    _log.log(logging.INFO if text.startswith("joined") else logging.WARNING, "accrual: %s", text)


class Link:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, agent: Child | None) -> None:
        close_in_forks(connection)
        self._socket, self.agent = connection, agent
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._sending = threading.Lock()
        self._silent = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="accrual heartbeat", daemon=True)
        self._heart.start()
        self.regions: dict[int, Region] = {}

    @classmethod
    def start_agent(cls, variables: Mapping[str, str]) -> "Link":
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        theirs.setblocking(True)
        with theirs:
            return cls(ours, Child(["agent"], variables, theirs.fileno(), _relay))

    @classmethod
    def connect(cls, name: str) -> "Link | None":
        """To the agent of another script on this host, if that is still there."""
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(True)
        with contextlib.suppress(OSError):
            connection.connect(f"\0{name}")
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                return cls(connection, None)
        connection.close()
        return None

    def send(self, message: ToAgent) -> None:
        """The next `receive` tells if the agent has gone."""
        data = message.SerializeToString()
        with self._sending, contextlib.suppress(OSError):
            try:
                self._socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)
            except BaseException:  # Such as a signal's. Nothing can follow half a message.
                self._socket.shutdown(socket.SHUT_WR)
                raise

    def readable(self, seconds: float = 0) -> bool:
        return bool(self._readable.poll(1000 * seconds))

    def receive(self, meanwhile: Callable[[], None]) -> ToScript:
        """Calls `meanwhile` now and then while it waits."""
        while not self.readable(_HEARTBEAT_SECONDS):
            meanwhile()
        try:
            start, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            (size,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
            message = ToScript.FromString(self._read(size))
        except ConnectionError:
            raise Broken from None
        if message.HasField("region"):
            region = message.region
            self.regions[region.id] = Region(descriptors[0], region.bytes, region.writable)
        elif message.HasField("retired"):
            self.regions.pop(message.retired).close()
        elif message.lost:
            self._close_regions()
        return message

    def fall_silent(self) -> None:
        self._silent.set()

    def close(self, patience: float = 0) -> None:
        """Gives the agent that long to hang up first."""
        if patience:
            hung_up = select.poll()
            hung_up.register(self._socket, select.POLLRDHUP)
            hung_up.poll(1000 * patience)
        self._silent.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        # The collector may close a link on any thread.
        if self._heart is not threading.current_thread():
            self._heart.join()
        self._socket.close()
        self._close_regions()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._socket.recv(size, socket.MSG_WAITALL)):
                raise Broken
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _beat(self) -> None:
        while not self._silent.wait(_HEARTBEAT_SECONDS):
            self.send(ToAgent())

    def _close_regions(self) -> None:
        while self.regions:
            self.regions.popitem()[1].close()
