"""A job's servers and workers, started by hand."""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket

from tests.harness import TIMEOUT, accrual


def reserve_port():
    """A socket and its address. Bound but not listening, it is ours and refuses connections."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port, f"127.0.0.1:{port.getsockname()[1]}"


class Cluster:
    """Each shard has a folder of its own, and keeps its port across restarts."""

    def __init__(self, start, folder, job, shards, *args):
        self._start, self.job, self.args = start, job, args
        self.folders = [folder / f"shard{index}" for index in range(shards)]
        self.out = self.folders[0]
        self._ports, self.addresses = zip(*(reserve_port() for _ in range(shards)), strict=True)
        self.shards = [None] * shards

    def close(self):
        for port in self._ports:
            port.close()

    @property
    def leader(self):
        return self.shards[0]

    def serve(self, index, *args, out=None):
        self.shards[index] = self._start(
            "server",
            *([self.job] if self.job else []),
            *("--out", out or self.folders[index], "--shard", index),
            *("--peers", ",".join(self.addresses), *self.args, *args),
        )
        return self.shards[index]

    def serve_all(self, *args):
        for index in range(len(self.shards)):
            self.serve(index, *args)

    def worker(self, *args, lanes=1, **options):
        arguments = [*args, "--lanes", lanes] if lanes else args
        return self._start("worker", "--server", self.addresses[0], *arguments, **options)

    def status(self, shard=0):
        return json.loads(accrual("status", self.addresses[shard], "--json").stdout)


class Twins(Cluster):
    """Each shard has two servers on one folder. The second ones come last in `servers`."""

    def __init__(self, start, folder, job, shards, *args):
        super().__init__(start, folder, job, shards, *args)
        ports, seconds = zip(*(reserve_port() for _ in range(shards)), strict=True)
        self._ports += ports
        self.all_addresses = self.addresses + seconds
        self.servers = [None] * 2 * shards
        self.primaries = list(range(shards))

    def launch(self, index):
        shard = index % len(self.shards)
        second = ["--standby-for", self.addresses[shard], "--listen", self.all_addresses[index]]
        self.servers[index] = self.serve(shard, *(second if index != shard else ()))
        return self.servers[index]

    def launch_all(self):
        for index in range(len(self.servers)):
            self.launch(index)

    def primary(self, shard):
        return self.servers[self.primaries[shard]]

    def standby_index(self, shard):
        return (self.primaries[shard] + len(self.shards)) % len(self.servers)

    def standby(self, shard):
        return self.servers[self.standby_index(shard)]

    def await_takeover(self, shard):
        """Returns the index of the server that was the primary."""
        old, self.primaries[shard] = self.primaries[shard], self.standby_index(shard)
        self.primary(shard).expect(f"took shard {shard} over")
        self.primary(0).expect("going on from update .* with none undone")
        return old

    def rejoin(self, index):
        self.launch(index).expect("ready to take over")


def await_checkpoint(process, out, count=1):
    """Follows a job's epochs until it has written that many checkpoints since its last start."""
    process.expect(r"epoch \d+/")
    metrics = out / "metrics.jsonl"
    while metrics.read_text().split('"resume"')[-1].count('"checkpoint"') < count:
        process.expect(r"epoch \d+/")


def pidfd_open(pid):
    """A descriptor that is readable once the process has ended. This Python lacks os.pidfd_open."""
    handle = ctypes.CDLL(None).syscall(434, pid, 0)
    assert handle >= 0
    return handle


def kill(process):
    process.popen.kill()
    process.popen.wait()


def freeze(process):
    process.popen.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def thaw(process):
    process.popen.send_signal(signal.SIGCONT)


def trap(path):
    """Makes whoever writes this file wait in the middle of it, by way of a named pipe."""
    pipe = path.with_name(path.name + ".partial")
    os.mkfifo(pipe)
    return pipe


@contextlib.contextmanager
def caught_in(pipe):
    """Waits for the writer, which goes on, or fails, once the block ends."""
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        assert select.select([file], [], [], TIMEOUT)[0], f"nobody writes {pipe}"
        os.set_blocking(file.fileno(), True)
        assert file.read(8)
        yield
        pipe.unlink()
        file.read()
