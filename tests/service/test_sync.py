"""Several workers normalizing as one batch."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
from bnserve import Sync
from testing import reference
from testing.servers import wait_until

pytestmark = pytest.mark.quick


def together(step, size):
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(step, range(size)))


def column(*values):
    return np.array(values, np.float32).reshape(-1, 1)


@pytest.mark.parametrize("rows", [(3, 0, 8), (900, 1, 2000)])
def test_unequal_shards_act_as_the_whole_batch(any_client, model, rows):
    x, dy = np.random.default_rng(0).normal(2, size=(2, sum(rows), 3, 7))
    edges = np.cumsum(rows)[:-1]
    xs, dys = np.split(x, edges), np.split(dy, edges)
    bn = any_client.session(model, channels=3, convention="torch")

    def step(rank):
        result = bn.forward(xs[rank], training=True, sync=Sync("job", 0, rank, 3))
        return result, bn.backward(result, dys[rank])

    results, gradients = zip(*together(step, 3), strict=True)

    whole = reference.forward(x)
    reference.assert_within(np.concatenate([r.y for r in results]), whole.y, whole.tolerance)
    expected = reference.backward(x, dy, whole.mean, whole.variance)
    np.testing.assert_allclose(
        np.concatenate([g.dx for g in gradients]), expected.dx.astype(float), atol=1e-12
    )
    for shard, own in zip(dys, gradients, strict=True):
        np.testing.assert_allclose(own.dbias, shard.sum((0, 2)))
    state = bn.state()
    assert {r.version for r in results} == {state.version} == {state.batches} == {1}
    np.testing.assert_allclose(state.variance, 0.9 + 0.1 * x.var((0, 2), ddof=1))


def test_the_order_of_arrival_changes_no_bit(client, model):
    shards = np.random.default_rng(0).normal(size=(3, 5, 40)) * [[[1]], [[1e3]], [[1e-3]]]
    bn = client.session(model, channels=40)
    means = set()
    with ThreadPoolExecutor(3) as threads:
        for round, order in enumerate(itertools.permutations(range(3))):
            calls = [
                threads.submit(
                    bn.forward, shards[rank], training=True, sync=Sync("g", round, rank, 3)
                )
                for rank in order
            ]
            means |= {call.result().mean.tobytes() for call in calls}
    assert len(means) == 1


def test_a_finished_round_answers_a_late_retry_across_a_restart(start_server):
    server, shards = start_server(), [column(0, 2), column(*[10] * 6)]
    with server.connect() as client:
        bn = client.session("m", channels=1)

        def step(rank):
            return bn.forward(shards[rank], training=True, sync=Sync("g", 7, rank, 2))

        first = together(step, 2)[0]
        bn.set(scale=[5.0])
        server.restart()

        again = step(0)

        assert (again.mean, again.variance, again.version) == ([7.75], [15.4375], 1)
        np.testing.assert_array_equal(again.y, first.y)
        assert bn.state().batches == 1
        shards[1] += 1
        with pytest.raises(bnserve.Conflict, match="differs from what that round finished with"):
            step(1)


def test_a_waiting_rank_outlasts_a_restart(start_server):
    server = start_server()
    with server.connect() as one, server.connect() as other, ThreadPoolExecutor() as threads:
        bn = one.session("m", channels=1)
        waiting = threads.submit(bn.observe, column(1), sync=Sync("g", 0, 0, 2))
        wait_until(lambda: server.metric("bnserve_phase_seconds_count", phase="commit") == 2)
        server.restart()

        assert other.session("m").observe(column(3), sync=Sync("g", 0, 1, 2)).version == 1
        assert waiting.result().version == 1
        assert bn.state().mean == pytest.approx([0.2])


def test_a_missing_rank_is_named_and_cannot_finish_the_round_late(any_client, model):
    bn = any_client.session(model, channels=1)

    def step(rank, missing):
        with pytest.raises(bnserve.DeadlineExceeded, match=f"waiting for {missing}, and"):
            bn.forward(column(1, 2), training=True, sync=Sync("g", 0, rank, 3, timeout=0.4))

    together(lambda rank: step(2 * rank, "rank 1"), 2)
    step(1, "ranks 0, 2")
    assert bn.state().version == 0


def test_ranks_must_agree_on_the_size(server, client, model):
    bn = client.session(model, channels=1)
    outcomes = []

    def step(rank):
        try:
            bn.observe(column(1, 2), sync=Sync("g", 0, rank, 2 + rank, timeout=0.5))
        except bnserve.Error as error:
            outcomes.append(type(error))

    together(step, 2)
    assert outcomes == [bnserve.Conflict, bnserve.DeadlineExceeded]


def test_every_rank_hears_that_one_value_has_no_unbiased_variance(client, model):
    bn = client.session(model, channels=1, convention="torch")

    def step(rank):
        with pytest.raises(bnserve.InvalidArgument, match="more than one value"):
            bn.forward(column(*[1] * rank), training=True, sync=Sync("g", 0, rank, 2))

    together(step, 2)


def test_a_synced_stream_takes_a_round_for_each_batch(client, model):
    bn = client.session(model, channels=1)

    def step(rank):
        shards = (column(index + 10 * rank) for index in range(20))
        return [r.mean.item() for r in bn.stream(shards, training=True, sync=Sync("g", 0, rank, 2))]

    assert together(step, 2) == [[index + 5 for index in range(20)]] * 2


@pytest.mark.parametrize(
    "sync",
    [Sync("g", 0, 2, 2), Sync("g", 0, 0, 0), Sync("", 0, 0, 1), Sync("g", 0.5, 0, 1), (1, 2)],
)
def test_an_impossible_place_is_refused(client, model, sync):
    with pytest.raises(bnserve.InvalidArgument, match=r"^sync"):
        client.session(model, channels=1).forward(column(1, 2), training=True, sync=sync)
