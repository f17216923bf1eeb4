"""Makes a worker faulty from outside: a proxy that flips a bit in some of its contributions."""

import concurrent.futures
import contextlib

import grpc

SERVICE = "accrual.v1.ParameterServer"
# The numbers of ClientMessage.contribution and .trailer, and of Chunk.data.
CONTRIBUTION, TRAILER, DATA = 3, 4, 2


def read_varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def fields_of(data, at, end):
    """Where each of a message's fields with a length begins and ends, by its number."""
    found = {}
    while at < end:
        tag, at = read_varint(data, at)
        if tag & 7 == 0:
            at = read_varint(data, at)[1]
        elif tag & 7 == 2:
            size, at = read_varint(data, at)
            found[tag >> 3] = (at, at := at + size)
        else:
            at += 8 if tag & 7 == 1 else 4
    return found


class FlippingProxy(contextlib.ExitStack):
    """For one shard in plain text, and a worker with --transport=grpc and --no-overlap."""

    def __init__(self, server, every):
        super().__init__()
        self._every, self.contributions = every, 0
        channel = self.enter_context(grpc.insecure_channel(server, [("grpc.enable_http_proxy", 0)]))
        self._work = channel.stream_stream(f"/{SERVICE}/Work")
        handlers = {"Work": grpc.stream_stream_rpc_method_handler(self._forward)}
        proxy = grpc.server(
            concurrent.futures.ThreadPoolExecutor(8),
            [grpc.method_handlers_generic_handler(SERVICE, handlers)],
        )
        self.address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        self.callback(proxy.stop, None)

    def _flip(self, message):
        fields = fields_of(message, 0, len(message))
        if CONTRIBUTION not in fields or TRAILER not in fields:
            return message
        self.contributions += 1
        if self.contributions % self._every:
            return message
        begin, _ = fields_of(message, *fields[CONTRIBUTION])[DATA]
        flipped = bytearray(message)
        flipped[begin + 2] ^= 0x40  # The highest bit of the first value's mantissa.
        return bytes(flipped)

    def _forward(self, messages, context):
        token = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
        try:
            yield from self._work(map(self._flip, messages), metadata=token)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
