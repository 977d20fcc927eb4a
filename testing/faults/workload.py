"""A fixed round of work, much of it given up halfway, that must leave nothing behind."""

import contextlib
import functools
import time

import bnserve
from bnserve_protos import v1 as pb
from testing.faults import bad_clients, raw
from testing.faults.raw import MiB

MODEL = "workload"


def one_round(server, rng):
    for shared_memory in (False, True):
        with server.connect(shared_memory=shared_memory) as client:
            _finished_work(client, rng)
        _abandoned_work(server, shared_memory, rng)
    for kind in raw.CHANNELS:
        _cancelled_streams(server, kind, rng)
    _cancelled_unary_calls(server, rng)


def _finished_work(client, rng):
    bn, name = client.session(MODEL, channels=2), rng.randbytes(8).hex()
    x = bad_clients.ramp(8 * rng.randrange(1, MiB // 4))
    bn.backward(bn.forward(x, training=True), x)
    for _ in bn.stream([x[:64]] * 100, training=True):
        pass
    bn.set(scale=[1.0, rng.random()])
    client.session(name, channels=rng.randrange(1, 2000)).delete()
    client.model(MODEL).snapshot(name)
    client.model(MODEL).delete(snapshot=name)


def _abandoned_work(server, shared_memory, rng):
    x = bad_clients.ramp(8 * MiB)
    with server.connect(shared_memory=shared_memory) as client:
        bn = client.session(MODEL)
        client.connection.timeout = rng.uniform(0.001, 0.01)
        for _ in range(3):
            with contextlib.suppress(bnserve.DeadlineExceeded, bnserve.Unavailable):
                bn.forward(x, training=True)


def _cancelled_streams(server, kind, rng):
    update = {"session": {"model": MODEL}, "training": True, "keep": True}
    sync = {"group": rng.randbytes(8).hex(), "size": 2, "timeout": 1}
    with (
        bad_clients.stalled_sender(server, kind, 2 * MiB, **update),
        bad_clients.stalled_sender(server, kind, 2 * MiB, sync=sync, **update) as rank,
        bad_clients.stalled_reader(server, kind, calls=4),
    ):
        rank.send(chunk=bytes(MiB))
        time.sleep(rng.uniform(0, 0.03))


def _cancelled_unary_calls(server, rng):
    with _unary_forward(server) as forward:
        for _ in range(5):
            forward(timeout=rng.uniform(0.001, 0.01)).code()


def keep_inputs(server, mebibytes):
    """Have the server keep inputs that no stream owns, until it evicts them or they expire."""
    with _unary_forward(server) as forward:
        for _ in range(mebibytes):
            forward().result()


@contextlib.contextmanager
def _unary_forward(server):
    """Yield a function that starts a training Forward on 1 MiB, which it asks to be kept."""
    x = raw.inline(bad_clients.ramp(MiB))
    request = pb.ForwardRequest(x=x, session={"model": MODEL}, training=True, keep=True)
    with raw.channel(server) as channel:
        forward = channel.unary_unary(bad_clients.FORWARD, pb.ForwardRequest.SerializeToString)
        yield functools.partial(forward.future, request)
