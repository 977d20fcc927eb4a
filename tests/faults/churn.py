"""A fixed round of work, much of it given up halfway, that must leave nothing behind."""

import contextlib
import time

import bnserve
from bnserve_protos import v1 as pb
from tests.faults import crowds, raw
from tests.faults.raw import MiB

MODEL = "churn"


def one_round(server, chance):
    for shared_memory in (False, True):
        with server.connect(shared_memory=shared_memory) as client:
            _finished_work(client, chance)
        _abandoned_work(server, shared_memory, chance)
    for kind in raw.CHANNELS:
        _cancelled_streams(server, kind, chance)
    _cancelled_unary_calls(server, chance)


def _finished_work(client, chance):
    bn, name = client.session(MODEL, channels=2), chance.randbytes(8).hex()
    x = crowds.ramp(8 * chance.randrange(1, MiB // 4))
    bn.backward(bn.forward(x, training=True), x)
    for _ in bn.stream([x[:64]] * 100, training=True):
        pass
    bn.set(scale=[1.0, chance.random()])
    client.session(name, channels=chance.randrange(1, 2000)).delete()
    client.model(MODEL).snapshot(name)
    client.model(MODEL).delete(snapshot=name)


def _abandoned_work(server, shared_memory, chance):
    x = crowds.ramp(8 * MiB)
    with server.connect(shared_memory=shared_memory) as client:
        bn = client.session(MODEL)
        client.connection.timeout = chance.uniform(0.001, 0.01)
        for _ in range(3):
            with contextlib.suppress(bnserve.DeadlineExceeded, bnserve.Unavailable):
                bn.forward(x, training=True)


def _cancelled_streams(server, kind, chance):
    update = {"session": {"model": MODEL}, "training": True, "keep": True}
    sync = {"group": chance.randbytes(8).hex(), "size": 2, "timeout": 1}
    with (
        crowds.staller(server, kind, 2 * MiB, **update),
        crowds.staller(server, kind, 2 * MiB, sync=sync, **update) as rank,
        crowds.never_reader(server, kind, calls=4),
    ):
        rank.send(chunk=bytes(MiB))
        time.sleep(chance.uniform(0, 0.03))


def _cancelled_unary_calls(server, chance):
    x = raw.inline(crowds.ramp(MiB))
    request = pb.ForwardRequest(x=x, session={"model": MODEL}, training=True, keep=True)
    with raw.channel(server) as channel:
        forward = channel.unary_unary(crowds.FORWARD, pb.ForwardRequest.SerializeToString)
        for _ in range(5):
            forward.future(request, timeout=chance.uniform(0.001, 0.01)).code()
