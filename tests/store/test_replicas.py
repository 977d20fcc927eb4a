"""Three server processes on one PostgreSQL database."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
from bnserve.transport import connection, retry
from testing import reference
from testing.servers import ServerProcess, wait_until

X = np.float32([[9], [11]])
FRESH_SECONDS = 1.0


@pytest.fixture(scope="module")
def replicas(cluster, tmp_path_factory):
    url = cluster.create()
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(ServerProcess(tmp_path_factory.mktemp("replica"), store=url))
            for _ in range(3)
        ]


@pytest.fixture
def connect():
    """Connects to any one of the given replicas, as from another host."""
    with contextlib.ExitStack() as stack:
        yield lambda *replicas: stack.enter_context(
            bnserve.connect(
                "ipv4:" + ",".join(replica.address for replica in replicas), shared_memory=False
            )
        )


@pytest.fixture
def roam(monkeypatch):
    """Once called, clients choose a replica anew for each call, and not just each minute."""

    def start():
        monkeypatch.setattr(connection, "_LINK_SECONDS", 0)
        monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.01)

    return start


def calls(replica, method):
    return replica.metric("grpc_server_handled_total", grpc_method=method, grpc_code="OK")


def batch(*seed):
    return np.random.default_rng(seed).normal(seed[0], size=(1 + seed[0], 4))


def test_clients_spread_over_every_replica(replicas):
    before = [calls(replica, "Moments") for replica in replicas]
    for _ in range(60):
        with bnserve.connect("ipv4:" + ",".join(r.address for r in replicas)) as client:
            client.moments(X)
    wait_until(lambda: sum(calls(r, "Moments") for r in replicas) == sum(before) + 60)
    assert all(calls(r, "Moments") > count for r, count in zip(replicas, before, strict=True))


def test_a_read_is_never_more_than_a_second_old(replicas, connect, model):
    writer = connect(replicas[0]).session(model, channels=1)
    writer.set(mean=[0], variance=[1])
    reader = connect(replicas[1]).session(model)
    acknowledged = {}
    while len(acknowledged) < 50:
        version = writer.observe(X).version
        acknowledged[version] = time.monotonic()
        time.sleep(0.05)
        asked = time.monotonic()
        due = [version for version, at in acknowledged.items() if at < asked - FRESH_SECONDS]
        assert reader.forward(X).version >= max(due, default=1)

    writer.delete()
    time.sleep(FRESH_SECONDS)
    with pytest.raises(bnserve.NotFound):
        reader.forward(X)


@pytest.mark.parametrize(
    "write",
    [
        lambda client, bn: bn.observe(X),
        lambda client, bn: bn.forward(X, training=True),
        lambda client, bn: bn.set(bias=[1]),
        lambda client, bn: client.model(bn.model).restore("start"),
    ],
    ids=["observe", "forward", "set", "restore"],
)
def test_a_client_reads_its_own_writes_on_any_replica(replicas, connect, model, roam, write):
    roam()
    client = connect(*replicas)
    bn = client.session(model, channels=1)
    bn.set(mean=[0], variance=[1])
    client.model(model).snapshot("start")
    for version in range(2, 12):
        write(client, bn)
        assert bn.forward(X).version == version


def test_a_client_fails_over_and_later_finds_a_new_replica(replicas, connect, model, roam):
    first, second, _ = replicas
    second.kill()
    bn = connect(first, second).session(model, channels=1)
    trained = bn.forward(X, training=True)
    second.start()

    assert first.stop() == 0
    assert bn.backward(trained, np.ones_like(X)).dbias == [2]
    assert bn.observe(X).version == 2

    first.start()
    roam()
    wait_until(lambda: bn.state() and calls(first, "GetSession"))


def test_nothing_is_lost_or_doubled_while_replicas_and_postgresql_die(
    cluster, replicas, connect, model
):
    """Four clients feed one session, and three ranks, one on each replica, train another."""
    pooled = {"channels": 4, "averaging": "pooled"}
    writers = [connect(*replicas).session(model, "fed", **pooled) for _ in range(4)]
    ranks = [connect(replica).session(model, "synced", **pooled) for replica in replicas]
    versions, rounds, last_round = [[] for _ in writers], [0] * 3, None

    def feed(index):
        steps = itertools.takewhile(lambda _: last_round is None, range(100_000))
        batches, bn = (batch(index, step) for step in steps), writers[index]
        results = bn.stream(batches, training=True) if index == 0 else map(bn.observe, batches)
        for result in results:
            versions[index].append(result.version)
            time.sleep(0.002)

    def train(rank):
        while (round := rounds[rank]) != last_round:
            x, sync = batch(rank, round), bnserve.Sync("job", round, rank, size=3)
            result = ranks[rank].forward(x, training=True, sync=sync)
            dx = ranks[rank].backward(result, x**2).dx

            whole = np.concatenate([batch(other, round) for other in range(3)])
            mine = slice(*np.cumsum([0, 1, 2, 3])[rank : rank + 2])
            expected = reference.backward(whole, whole**2, whole.mean(0), whole.var(0))
            np.testing.assert_allclose(dx, expected.dx[mine].astype(float), atol=1e-9)
            assert result.version == round + 1
            rounds[rank] += 1

    def everyone_advances():
        def counts():
            return np.array([*map(len, versions), *rounds])

        before = counts()
        wait_until(lambda: (counts() > before + 3).all() or any(job.done() for job in jobs), 60)

    with ThreadPoolExecutor(7) as threads:
        jobs = [threads.submit(feed, index) for index in range(4)]
        jobs += [threads.submit(train, rank) for rank in range(3)]
        try:
            for replica, mode in zip(replicas, ["fast", "immediate", "immediate"], strict=True):
                everyone_advances()
                replica.restart()
                everyone_advances()
                cluster.stop(mode)
                cluster.start()
            everyone_advances()
        finally:
            last_round = max(rounds) + 3
        for job in jobs:
            job.result()

    assert all(seen == sorted(seen) for seen in versions)
    assert sorted(itertools.chain(*versions)) == list(range(1, sum(map(len, versions)) + 1))
    time.sleep(FRESH_SECONDS)
    for layer, steps in (("fed", list(map(len, versions))), ("synced", rounds)):
        sent = np.concatenate([batch(i, step) for i, n in enumerate(steps) for step in range(n)])
        for replica in replicas:
            state = connect(replica).session(model, layer).state()
            assert state.count == len(sent)
            np.testing.assert_allclose([state.mean, state.variance], [sent.mean(0), sent.var(0)])
