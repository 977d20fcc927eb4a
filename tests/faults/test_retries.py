"""Exactly once, and nothing from half a call: cuts and lost replies, one at a time."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import bnserve
from bnserve_protos import v1 as pb
from testing.faults import bad_clients, raw
from testing.faults.proxy import Proxy
from testing.faults.raw import MiB
from testing.servers import wait_until

X = np.array([[9.0], [11.0]])


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def far_client(proxy):
    with bnserve.connect(proxy.address, shared_memory=False) as client:
        yield client


def with_the_reply_lost(proxy, write, is_made, meanwhile=lambda: None):
    with ThreadPoolExecutor(1) as thread:
        proxy.drop_replies()
        outcome = thread.submit(write)
        wait_until(is_made)
        meanwhile()
        proxy.cut()
        return outcome.result()


def test_a_replay_returns_the_first_output_and_version(proxy, far_client, client, model):
    far, near = far_client.session(model, channels=1, epsilon=0), client.session(model)

    result = with_the_reply_lost(
        proxy,
        lambda: far.forward(X, training=True),
        lambda: near.state().version == 1,
        lambda: near.set(scale=[5.0], bias=[5.0]),
    )

    assert (result.y.tolist(), result.version, result.updated) == ([[-1], [1]], 1, True)
    assert (near.state().version, near.state().batches) == (2, 1)


def test_a_replayed_reset_spares_what_came_after(proxy, far_client, client, model):
    far, near = far_client.session(model, channels=1), client.session(model)
    version = with_the_reply_lost(
        proxy, far.reset, lambda: near.state().version == 1, lambda: near.observe(X)
    )
    assert (version, near.state().batches) == (1, 1)


def test_a_replayed_delete_spares_a_new_session_of_that_name(proxy, far_client, client, model):
    far = far_client.session(model, channels=1)
    with_the_reply_lost(
        proxy,
        far.delete,
        lambda: not client.model(model).layers(),
        lambda: client.session(model, channels=1).observe(X),
    )
    assert client.session(model).state().batches == 1
    with pytest.raises(bnserve.NotFound):
        far.state()


def test_a_request_id_cannot_be_used_for_another_write(any_client, model):
    bn = any_client.session(model, channels=1)
    bn.observe(X, request_id="once")
    with pytest.raises(bnserve.Conflict, match="'once' was already used"):
        bn.observe(X + 1, request_id="once")
    assert bn.state().version == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("keep", [True, False])
def test_out_may_be_x_when_the_connection_is_cut(proxy, far_client, model, training, keep):
    bn = far_client.session(model, channels=2, epsilon=0)
    bn.set(mean=[10, 10], variance=[1, 1], bias=[3, 3])
    x = bad_clients.ramp(24 * MiB)
    expected = x - 7
    # Inference has answered the first rows by then.
    proxy.cut_after(20 * MiB)

    bn.forward(x, training=training, keep=keep, out=x)

    assert proxy.faults["cut"] == 1
    np.testing.assert_array_equal(x, expected)
    assert bn.state().batches == training


def test_backward_sends_x_again_on_a_new_connection(proxy, far_client):
    x = bad_clients.ramp(MiB)
    dy = np.random.default_rng(0).random(x.shape, np.float32)
    result = far_client.forward(x)
    expected = far_client.backward(result, dy).dx
    proxy.cut()
    x[:] = 0
    np.testing.assert_array_equal(far_client.backward(result, dy).dx, expected)


@pytest.mark.parametrize("ending", ["cancel", "half-close", "new call"])
def test_half_a_tensor_changes_nothing(server, client, model, ending):
    bn = client.session(model, channels=2)
    with bad_clients.stalled_sender(server, session={"model": model}, training=True) as stream:
        wait_until(lambda: raw.reserved(server) >= 8 * MiB)
        if ending == "new call":
            stream.send(pb.Call(id=2, get_session={"session": {"model": model}}))
        if ending != "cancel":
            stream.hang_up()
            (cut, *others), code = stream.replies(), stream.rpc.code()
            assert "the rest of the call's attachments" in cut.failure.message
            assert [other.get_session.session.id for other in others] == [bn.id] * len(others)
            assert (code, len(others)) == (grpc.StatusCode.OK, ending == "new call")
    wait_until(lambda: raw.reserved(server) == 0)
    assert bn.state().version == 0


def test_a_write_counts_once_though_its_retry_comes_after_the_retention(start_server):
    server = start_server(retention_seconds=1)
    with (
        Proxy(server) as proxy,
        bnserve.connect(proxy.address, shared_memory=False) as far_client,
        server.connect() as client,
    ):
        far, near = far_client.session("m", channels=1), client.session("m")
        update = with_the_reply_lost(
            proxy,
            lambda: far.observe(X, request_id="lost"),
            lambda: near.state().version == 1,
            lambda: time.sleep(2.2),
        )
        assert (update.version, update.updated) == (1, True)
        assert far.state().batches == 1

        # Once the retention is over, the id is forgotten and the same write counts anew.
        assert near.observe(X, request_id="a").version == 2
        wait_until(lambda: near.observe(X, request_id="a").version == 3)
