"""When a local copy's batches reach the server, and that each does so once."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
from testing.servers import wait_until


@pytest.fixture
def bn(client, model):
    return client.session(model, channels=1, convention="running")


def test_pooled_batches_wait_for_a_flush_and_go_as_one_write(bn):
    with bn.local(flush_every=math.inf) as near:
        for value in (1.0, 2.0, 6.0):
            near.forward([value], update=True)
        assert (near.state().count, bn.state().count) == (3, 0)
        assert near.flush() == 1
        state = bn.state()
        assert (state.count, state.batches, state.mean) == (3, 3, 3)
        near.observe([7.0])
    assert (bn.state().count, bn.state().version) == (4, 2)


@pytest.mark.parametrize(("averaging", "flush_every"), [("exponential", 100), ("pooled", 0)])
def test_other_batches_are_sent_one_by_one(client, model, averaging, flush_every):
    bn = client.session(model, channels=1, averaging=averaging)
    with bn.local(flush_every=flush_every) as near:
        for version in (1, 2):
            assert near.forward([[9.0], [11.0]], training=True).version == version
            assert bn.state().batches == version


def test_an_idle_copy_flushes_and_refreshes(bn):
    with bn.local(flush_every=0.02) as near:
        near.observe([1.0])
        wait_until(lambda: bn.state().count == 1)
        bn.observe([5.0])
        wait_until(lambda: near.state().mean == 3)


def test_an_error_in_the_block_still_flushes(bn):
    with pytest.raises(KeyError), bn.local() as near:
        near.observe([1.0])
        raise KeyError
    assert bn.state().count == 1


def test_a_write_comes_after_the_buffered_batches(bn):
    with bn.local(flush_every=math.inf) as near:
        near.observe([100.0])
        near.reset()
        near.observe([2.0])
        near.freeze()
        assert not near.forward([50.0], update=True).updated
        near.unfreeze()
        near.configure(epsilon=3)
        assert near.forward([4.0], update=True).y == 0.5
    assert (bn.state().count, bn.state().mean) == (2, 3)


def test_another_clients_freeze_holds_for_buffered_batches_too(bn):
    bn.observe([[1.0], [3.0]])
    with bn.local(flush_every=math.inf) as near:
        near.observe([100.0])
        bn.freeze()
        near.flush()
        result = near.forward([3.0], update=True)
        assert (result.updated, result.mean) == (False, 2)
    assert bn.state().count == 2


def test_a_pinned_copy_neither_follows_nor_changes_the_session(bn):
    bn.observe([[1.0], [3.0]])
    with bn.local(pinned=True, flush_every=0.01) as near:
        bn.observe([50.0])
        assert near.flush() == 1
        result = near.forward([3.0], update=True)
        assert (result.updated, result.mean, result.version) == (False, 2, 1)
        with pytest.raises(bnserve.FailedPrecondition, match="read-only"):
            near.reset()
    assert bn.state().version == 2


def test_a_flush_that_timed_out_counts_once_when_it_is_tried_again(start_server, model):
    server = start_server()
    with server.connect(timeout=0.5) as client, server.connect() as patient:
        bn = patient.session(model, channels=1, convention="running")
        with client.session(model).local(flush_every=math.inf) as near:
            near.observe([1.0])
            server.process.send_signal(signal.SIGSTOP)
            with pytest.raises(bnserve.DeadlineExceeded):
                near.flush()
            near.observe([2.0])
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: bn.state().count == 1)  # It got through after all.
            near.flush()
            assert (near.state().count, bn.state().count) == (2, 2)

            server.kill()
            assert near.forward([6.0], update=True).mean == 3
            with pytest.raises(bnserve.Unavailable):
                near.flush()
            server.start()
            client.connection.timeout = 60
        assert (bn.state().count, bn.state().mean) == (3, 3)


def test_a_background_flush_that_cannot_succeed_fails_the_next_call(bn):
    def is_refused():
        try:
            near.observe([1.0])
        except bnserve.NotFound:
            return True

    with pytest.raises(bnserve.NotFound), bn.local(flush_every=0.01) as near:
        bn.delete()
        wait_until(is_refused)


def test_a_copy_can_delete_its_session(bn):
    with bn.local() as near:
        near.observe([1.0])
        near.delete()
        with pytest.raises(bnserve.NotFound):
            near.state()
    with pytest.raises(bnserve.NotFound):
        bn.state()


def test_a_batch_that_nothing_would_flush_is_refused(bn):
    near = bn.local()
    with pytest.raises(bnserve.FailedPrecondition, match="with block"):
        near.forward([1.0], update=True)
    with near:
        pass
    with pytest.raises(bnserve.FailedPrecondition, match="closed"):
        near.forward([1.0], update=True)
    with pytest.raises(bnserve.InvalidArgument, match="flush_every"):
        bn.local(flush_every=-1)


def test_a_forked_child_is_refused_at_once(bn):
    with bn.local() as near:
        near.observe([1.0])
        if (child := os.fork()) == 0:
            try:
                near.forward([2.0], update=True)
            except bnserve.FailedPrecondition as error:
                os._exit(0 if error.reason == "FORKED" else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_threads_share_one_copy_while_it_flushes(bn):
    seen = np.random.default_rng(0).normal(5, 3, (4, 1500, 1))

    def act(rows):
        for index, x in enumerate(rows):
            near.forward(x, update=True)
            if index % 100 == 0:
                near.flush()

    with bn.local(flush_every=0.01) as near, ThreadPoolExecutor(4) as pool:
        list(pool.map(act, seen))
        assert near.state().count == 6000

    state = bn.state()
    assert (state.count, state.batches) == (6000, 6000)
    np.testing.assert_allclose([state.mean, state.variance], [[seen.mean()], [seen.var()]], 1e-12)


def test_sixteen_actors_end_with_the_exact_moments_of_all_their_frames(server, client, model):
    frames = np.random.default_rng(0).integers(0, 256, (16, 300, 8, 8), np.uint8)

    def act(own):
        with server.connect() as connected:
            bn = connected.session(model, channels=(8, 8), convention="running")
            with bn.local(flush_every=0.01) as near:
                for index, frame in enumerate(own):
                    near.forward(frame, update=True)
                    if index % 70 == 0:
                        near.flush()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(act, frames))

    state, count = client.session(model).state(), 16 * 300
    total, squares = (np.sum(frames.astype(np.int64) ** power, (0, 1)) for power in (1, 2))
    assert state.count == count
    np.testing.assert_allclose(state.mean, total / count, rtol=1e-13)
    np.testing.assert_allclose(state.variance, (count * squares - total**2) / count**2, rtol=1e-13)


def test_a_copy_loses_nothing_to_an_outage_longer_than_the_retention(start_server):
    server = start_server(retention_seconds=0.2)
    with server.connect(timeout=0.3) as client:
        bn = client.session("m", channels=1, convention="running")
        with bn.local(flush_every=math.inf) as near:
            server.kill()
            near.observe([1.0])
            with pytest.raises(bnserve.Unavailable):
                near.flush()
            near.observe([5.0])
            server.start()
            client.connection.timeout = 30
        assert (bn.state().count, bn.state().mean) == (2, 3)
