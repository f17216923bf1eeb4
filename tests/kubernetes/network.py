"""A network namespace for each Pod, on a bridge. None has a name, or a route to the host."""

import contextlib
import ipaddress
import os
import socket
import socketserver
import subprocess
import threading


@contextlib.contextmanager
def returning(kind):
    """Brings this thread back to its present namespace of that kind."""
    with open(f"/proc/thread-self/ns/{kind}") as home:
        try:
            yield
        finally:
            os.setns(home)


@contextlib.contextmanager
def inside(namespace):
    with returning("net"):
        os.setns(namespace)
        yield


def ip(namespace, *commands):
    with inside(namespace):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections from an address in a namespace to the same port of the host's loopback."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, namespace, host, port):
        with inside(namespace):
            super().__init__((host, port), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with socket.create_connection(("127.0.0.1", self.server_address[1])) as server:
            for end in (request, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=pump, args=[server, request], daemon=True)
            answers.start()
            pump(request, server)
            answers.join()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # No address is used twice, so a replaced Pod can only be found by its name.
        self._addresses = ipaddress.ip_network("10.77.0.0/16").hosts()
        self.node = self._new_namespace()
        self.address = str(next(self._addresses))
        ip(self.node, "link add pods up type bridge", f"address add {self.address}/16 dev pods")

    def _new_namespace(self):
        with returning("net"):
            os.unshare(os.CLONE_NEWNET)
            return self.enter_context(open("/proc/thread-self/ns/net"))

    def attach(self):
        """Returns a new namespace and its address."""
        namespace, address = self._new_namespace(), next(self._addresses)
        peer = f"peer name eth0 netns /proc/{os.getpid()}/fd/{namespace.fileno()}"
        ip(self.node, f"link add pod{int(address) & 0xFFFF} master pods up type veth {peer}")
        ip(namespace, f"address add {address}/16 dev eth0", "link set eth0 up", "link set lo up")
        return namespace, str(address)

    def detach(self, namespace):
        ip(namespace, "link delete eth0")
