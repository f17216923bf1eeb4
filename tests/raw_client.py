"""Sends bytes that no worker would, through Python's own gRPC, and prints what came of each.

It runs in the environment of the cluster tools: raw_client.py ADDRESS DIR, with the files of
`accrual credentials DIR`.
"""

import json
import queue
import sys
from pathlib import Path

import grpc

address, folder = sys.argv[1:]
SERVICE = "/accrual.v1.ParameterServer/"
HELLO = bytes([0x0A, 2, 0x08, 3])


def connect():
    """A connection of its own, since a server counts a stream for a moment after its end."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    options += [("grpc.ssl_target_name_override", "accrual")]
    files = [Path(folder, f"{name}.pem").read_bytes() for name in ("ca", "key", "cert")]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def outcome(call):
    try:
        call()
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return "OK"


def open_stream(channel, *messages, headers=(), **options):
    """The stream stays open after these messages, so that only the server can end it."""
    outbox = queue.Queue()
    for message in messages:
        outbox.put(message)
    work = channel.stream_stream(SERVICE + "Work")
    return work(iter(outbox.get, None), metadata=headers, **options)


def stream(*messages, **options):
    with connect() as channel:
        return outcome(lambda: list(open_stream(channel, *messages, **options)))


def status(request, beside=0, **options):
    """Asks on a connection that already has so many streams."""
    with connect() as channel:
        held = [open_stream(channel, HELLO) for _ in range(beside)]
        for one in held:
            next(one)
        call = channel.unary_unary(SERVICE + "GetStatus")
        return outcome(lambda: call(request, **options))


results = {
    "malformed": stream(b"\xff\xff\xff"),
    "malformed later": stream(HELLO, b"\x1a\x7f\x00"),
    "not UTF-8": stream(bytes([0x0A, 5, 0x08, 1, 0x12, 1, 0xFF])),
    "malformed status": status(b"\xff"),
    "no hello": stream(b""),
    "oversized": stream(HELLO, bytes((4 << 20) + 1)),
    "oversized status": status(bytes((4 << 20) + 1)),
    "compressed": stream(bytes(64 << 20), compression=grpc.Compression.Gzip),
    "long header": stream(HELLO, headers=[("padding", "x" * 17000)]),
    "16th stream": status(b"", beside=15),
    "17th stream": status(b"", beside=16, timeout=2),
}
print(json.dumps(results))
