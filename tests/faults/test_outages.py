"""Batches count once through outages that outlast the retention, and whatever the clock does."""

import contextlib
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import bnserve
from testing.faults.proxy import Proxy
from testing.faults.raw import MiB
from testing.servers import ServerProcess, wait_until

X = np.array([[9.0], [11.0]])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outages")
    with ServerProcess(folder, retention_seconds=0.5) as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    with server.connect() as connected:
        yield connected


class Link(Proxy):
    """A proxy that can also stay down."""

    def __init__(self, server):
        self._target = SimpleNamespace(address=server.address)
        super().__init__(self._target)

    def connect(self, **options):
        return bnserve.connect(self.address, shared_memory=False, **options)

    @contextlib.contextmanager
    def down(self):
        address = self._target.address
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            self._target.address = f"127.0.0.1:{deaf.getsockname()[1]}"
            self.cut()
            yield
            self._target.address = address


@pytest.fixture
def link(server):
    with Link(server) as link:
        yield link


def test_a_flush_whose_reply_was_lost_counts_once_after_the_retention(server, client, link, model):
    bn = client.session(model, channels=1, convention="running")
    with (
        link.connect() as far,
        far.session(model).local(flush_every=0.3) as near,
        ThreadPoolExecutor(1) as thread,
    ):
        near.flush()
        near.observe(bnserve.Moments(100, np.ones(1), np.ones(1)))
        link.drop_replies()
        wait_until(lambda: bn.state().count == 100)
        with link.down():
            time.sleep(0.1)  # The client notices.
            flushed = thread.submit(near.flush)
            server.outlast_retention()
        flushed.result()
    assert bn.state().count == 100


def test_the_end_of_a_block_waits_for_a_server_that_is_back_after_the_retention(server, model):
    restart = threading.Timer(0.5, server.start)
    with server.connect() as client:
        bn = client.session(model, channels=1, convention="running")
        with bn.local(flush_every=math.inf) as near:
            for _ in range(1000):
                near.observe([1.0])
            server.kill()
            restart.start()
        restart.join()
        assert bn.state().count == 1000


def test_a_write_counts_once_if_the_clock_jumps_while_its_reply_is_lost(start_server):
    server = start_server(movable_clock=True)

    def write_across(jump):
        version = bn.state().version
        with ThreadPoolExecutor(1) as thread:
            link.drop_replies()
            write = thread.submit(remote.observe, X)
            wait_until(lambda: bn.state().version > version)
            server.outlast_retention(lambda: server.move_clock(jump))
            link.cut()
            return write.result()

    with Link(server) as link, link.connect() as far, server.connect() as client:
        bn, remote = client.session("m", channels=1), far.session("m")
        assert write_across(3600).version == 1

        # After a month the server has forgotten the client, and can no longer tell.
        with pytest.raises(bnserve.Unavailable) as refusal:
            write_across(30 * 86400)
        assert refusal.value.reason == "RETRY_EXPIRED"
        assert remote.observe(X).version == bn.observe(X).version - 1 == 3


def test_a_local_net_steps_at_once_after_a_long_outage(server, client, link, model):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(6)))
    x = torch.arange(8.0).reshape(4, 2)
    with link.connect(timeout=1) as far:
        bnserve.torch.convert(net, far, model, local=True)
        net(x)
        link.drop_replies()
        with contextlib.suppress(bnserve.Unavailable, bnserve.DeadlineExceeded):
            net(x)
        with link.down():
            server.outlast_retention()

        for _ in range(6):
            net(x)
        bnserve.torch.push(net)

    assert [state.batches for state in client.model(model).states().values()] == [8] * 6


def test_a_stream_resumes_exactly_after_the_retention(server, client, model):
    bn, batches = client.session(model, channels=1), [X + index for index in range(10)]
    list(bn.stream(batches[:5], training=True, request_id="epoch-1"))
    server.outlast_retention()

    with server.connect() as later:
        results = list(later.session(model).stream(batches, training=True, request_id="epoch-1"))

    assert [result.mean.item() for result in results] == list(range(10, 20))
    assert bn.state().batches == 10


def test_remote_updates_leave_the_store_near_the_size_of_their_session(start_server):
    server, frame = start_server(), np.ones((4, 84, 84), np.uint8)
    with server.connect() as client:
        bn = client.session("agent", channels=frame.shape, convention="running")
        for _ in range(100):
            bn.forward(frame, update=True)
        assert bn.state().count == 100
    assert server.store_bytes() < 25 * MiB
