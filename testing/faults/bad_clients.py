"""Clients, in bounded numbers, that ask for too much, have no token, stall or never read."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import bnserve
from bnserve_protos import v1 as pb
from bnserve_protos.wire.channel import STREAM_METHOD
from testing.faults import raw
from testing.faults.raw import MiB

FORWARD = "/bnserve.v1.BatchNormService/Forward"


def ramp(nbytes):
    """Return a float32 batch of two channels whose y is −1, 1, −1, 1, … down the rows."""
    return np.resize(np.float32([[9], [9], [11], [11]]), (nbytes // 8, 2))


def overload(server, transport, clients, nbytes, calls=1):
    """Have `clients` train on `nbytes` each, at once. Count "right", "wrong" and "refused"."""
    x = ramp(nbytes)

    def train(_):
        with transport(server.address) as client:
            return [outcome(client) for _ in range(calls)]

    def outcome(client):
        try:
            y = client.forward(x, epsilon=0, keep="server").y
        except bnserve.ResourceExhausted:
            return "refused"
        return "right" if (y[::2] == -1).all() and (y[1::2] == 1).all() else "wrong"

    with ThreadPoolExecutor(clients) as threads:
        return sum(map(Counter, threads.map(train, range(clients))), Counter())


def flood(server, connections, messages, nbytes):
    """Send `messages` with no token on each connection, eight at once, and count the codes."""
    request = pb.ForwardRequest(x=raw.inline(ramp(nbytes))).SerializeToString()

    def send(index):
        codes = Counter()
        with raw.channel(server) as channel:
            method = channel.unary_unary(STREAM_METHOD if index % 2 else FORWARD)
            while codes.total() < messages:
                futures = [method.future(request, timeout=60) for _ in range(8)]
                codes.update(future.code().name for future in futures)
        return codes

    with ThreadPoolExecutor(connections) as threads:
        return sum(threads.map(send, range(connections)), Counter())


@contextlib.contextmanager
def stalled_sender(server, kind="grpc", nbytes=8 * MiB, **fields):
    """Open a stream that sends half of a tensor, and then nothing."""
    with raw.stream(server, kind) as stream:
        stream.send(raw.chunked_forward((nbytes // 8, 2), **fields))
        stream.send_chunks(ramp(nbytes // 2).tobytes())
        yield stream


@contextlib.contextmanager
def stalled_reader(server, kind="grpc", calls=40):
    """Open a stream that asks for a MiB of output in each call, and reads none."""
    with raw.stream(server, kind) as stream:
        frame = pb.StreamRequest(calls=[raw.chunked_forward((MiB // 8, 2))], chunk=bytes(MiB))
        for data in [frame.SerializeToString()] * calls:
            stream.send_bytes(data)
        yield stream


@contextlib.contextmanager
def idle_streams(server, count):
    """Open `count` streams, as a client would, and send nothing more on them."""
    with contextlib.ExitStack() as stack:
        for index in range(count):
            stack.enter_context(raw.stream(server, raw.CHANNELS[index % 3])).offers()
        yield
