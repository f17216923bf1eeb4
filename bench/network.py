"""Hosts on one machine: network namespaces on a bridge, with names. Needs iproute2, but no root."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

OWN_ADDRESS = "10.79.255.254"


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def isolated() -> bool:
    return "ACCRUAL_BENCH_ISOLATED" in os.environ


def isolate() -> None:
    """Starts this program again in namespaces of its own, where it may mount and make links."""
    if isolated():
        return run("ip link set lo up")
    os.environ["ACCRUAL_BENCH_ISOLATED"] = "1"
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--mount", *sys.orig_argv])


class Network:
    """Call isolate() first. What is not closed goes with the program."""

    def __init__(self, folder: Path) -> None:
        self._names = folder / "hosts"
        self._names.touch()
        self._addresses: dict[str, str] = {}
        self._next = 1
        run("mount -t tmpfs tmpfs /run")
        run(f"mount --bind {self._names} /etc/hosts")
        run("ip link add switch up type bridge")

    def close(self) -> None:
        for link in [*self._addresses, "switch"]:
            run(f"ip link delete {link}")
        run("umount --lazy /etc/hosts /run")

    def join(self) -> None:
        """Puts this program on the network too, at OWN_ADDRESS."""
        # Or the bridge would take a host's hardware address, and change it at that one's partition.
        run("ip link set switch address 02:00:00:00:00:01")
        run(f"ip addr add {OWN_ADDRESS}/16 dev switch")

    def add(self, host: str) -> None:
        run(f"ip netns add {host}")
        run(f"ip link add {host} up master switch type veth peer name eth0 netns {host}")
        run(f"ip -n {host} link set eth0 up")
        run(f"ip -n {host} link set lo up")
        self.move(host)

    def move(self, host: str) -> None:
        """Gives the host a new address behind its name."""
        self._next += 1
        self._addresses[host] = f"10.79.{self._next // 200}.{self._next % 200 + 1}"
        run(f"ip -n {host} addr flush dev eth0")
        run(f"ip -n {host} addr add {self._addresses[host]}/16 dev eth0")
        lines = (f"{address} {name}\n" for name, address in self._addresses.items())
        self._names.write_text("".join(lines))

    def shape(self, host: str, megabits: int) -> None:
        """Limits the host's link in each direction."""
        limit = f"root tbf rate {megabits}mbit burst 128kb latency 20ms"
        run(f"tc qdisc add dev {host} {limit}")
        run(f"tc -n {host} qdisc add dev eth0 {limit}")

    def bytes_through(self, host: str) -> int:
        """So far on its link, in both directions."""
        output = subprocess.check_output(["ip", "-json", "-stats", "link", "show", host])
        counts = json.loads(output)[0]["stats64"]
        return int(counts["rx"]["bytes"] + counts["tx"]["bytes"])

    def cut(self, host: str) -> None:
        """Its packets vanish, and nobody is told."""
        run(f"ip link set {host} nomaster")

    def heal(self, host: str) -> None:
        run(f"ip link set {host} master switch")

    def on(self, host: str) -> list[str]:
        return ["nsenter", f"--net=/run/netns/{host}"]


@contextlib.contextmanager
def hosts(megabits: Mapping[str, int | None]) -> Iterator[Network]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Network(Path(folder))) as network,
    ):
        for host, rate in megabits.items():
            network.add(host)
            if rate:
                network.shape(host, rate)
        yield network
