"""What every store must do, on SQLite and on PostgreSQL."""

import contextlib
import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
from bnserve_server.callers import EVERY_MODEL
from bnserve_server.config import Config
from bnserve_server.store import open_database
from bnserve_server.store.receipt_table import Receipt
from bnserve_server.store.transaction import Arrival, Transaction

X = np.float32([[9, 0], [11, 4]])
NAMES = ["a", "B", "a b", "a/b", "100%s?", "'; --", "\\", "é", "z", "模型", "🙂" * 64]


def opened(store):
    return contextlib.closing(open_database(store))


def transaction_on(database, **options):
    return Transaction(database, Config(**options), cached=lambda model, layer: None)


def contents(client):
    """Everything that a client can see of a store."""
    listed = [(entry.model, entry.snapshot, entry.layers) for entry in client.models()]
    states = {
        (model, layer): dataclasses.asdict(state)
        for model in {model for model, *_ in listed}
        for layer, state in client.model(model).states().items()
    }
    return listed, states


def test_a_session_outlives_its_server_bit_for_bit(served, store):
    scale = np.array([np.nextafter(1, 2), 5e-324])
    with served(store) as client:
        bn = client.session("net", "bn1", channels=2, convention="torch", epsilon=0.25)
        bn.set(scale=scale, count=2**40)
        bn.forward(X, training=True)
        bn.freeze()

    with served(store) as client:
        bn = client.session("net", "bn1")
        state = bn.state()
        assert not bn.observe(X).updated

    assert (bn.settings.convention, bn.settings.epsilon) == ("torch", 0.25)
    assert (state.count, state.batches, state.version) == (2**40 + 2, 1, 3)
    assert state.scale.tobytes() == scale.tobytes()
    np.testing.assert_allclose([state.mean, state.variance], [[1, 0.2], [1.1, 1.7]])


def test_a_replay_after_a_restart_gets_the_first_answer(served, store):
    with served(store) as client:
        bn = client.session("net", channels=2)
        first = bn.forward(X, training=True, request_id="step 1")
        bn.set(scale=[2, 3])

    with served(store) as client:
        bn = client.session("net")
        again = bn.forward(X, training=True, request_id="step 1")
        with pytest.raises(bnserve.Conflict):
            bn.forward(X + 1, training=True, request_id="step 1")
        assert (again.version, bn.state().version, bn.state().batches) == (1, 2, 1)
    np.testing.assert_array_equal(again.y, first.y)


def test_any_name_is_stored_and_listed_in_the_order_of_its_bytes(served, store):
    with served(store) as client:
        for name in NAMES:
            client.session(name, name, channels=1)
        listed = [(session.model, session.layer) for session in client.sessions()]
    assert listed == [(name, name) for name in sorted(NAMES, key=str.encode)]


def test_a_listing_continues_after_its_last_entry(served, store):
    with served(store) as client:
        for model, layer in ("a1", "a2", "b1"):
            client.session(model, layer, channels=1)
        client.model("a").snapshot("old")

    with opened(store) as database:
        transaction = transaction_on(database)
        everywhere = transaction.summaries(None, EVERY_MODEL, ["a", "1"], 5)
        in_snapshot = transaction.summaries(("a", "old"), EVERY_MODEL, ["a", "1"], 5)
        assert transaction.models(EVERY_MODEL, ["a", ""], 5) == [("a", "old", 2), ("b", "", 1)]
    assert [row[:2] for row in everywhere] == [("a", "2"), ("b", "1")]
    assert [row[:2] for row in in_snapshot] == [("a", "2")]


def test_a_long_stream_is_counted_once_and_in_order(served, store):
    batches = np.random.default_rng(0).normal(size=(700, 3, 2))
    with served(store) as client:
        bn = client.session("net", channels=2, averaging="pooled")
        versions = [result.version for result in bn.stream(batches, training=True)]
        state = bn.state()
    assert (versions, state.count) == (list(range(1, 701)), 2100)
    np.testing.assert_allclose(state.variance, batches.var((0, 1)))


def test_a_model_is_restored_copied_and_deleted_whole(served, store):
    with served(store) as client:
        layers = [client.session("net", name, channels=2) for name in ("bn1", "bn2")]
        model = client.model("net")
        model.snapshot("fresh")
        for bn in layers:
            bn.observe(X)
        model.copy("trained")
        model.restore("fresh")

        assert [(bn.state().batches, bn.state().version) for bn in layers] == [(0, 2), (0, 2)]
        assert [state.batches for state in client.model("trained").states().values()] == [1, 1]
        client.model("trained").delete()
        assert {session.model for session in client.sessions()} == {"net"}


def test_a_limit_refuses_one_write_and_deleting_makes_room(served, store):
    with served(store, max_sessions=1) as client:
        first = client.session("first", channels=1)
        with pytest.raises(bnserve.ResourceExhausted, match="--max-sessions"):
            client.session("second", channels=1)
        first.delete()
        client.session("second", channels=1)
        assert [session.model for session in client.sessions()] == ["second"]


def test_ranks_meet_in_the_store_and_a_missing_one_is_named(served, store):
    shards = [np.float32([[0], [2]]), np.full((6, 1), 10, np.float32)]
    with served(store) as client, ThreadPoolExecutor(2) as threads:
        bn = client.session("net", channels=1)

        def step(rank, round=0, timeout=30):
            sync = bnserve.Sync("job", round, rank, size=2, timeout=timeout)
            return bn.forward(shards[rank], training=True, sync=sync)

        for result in threads.map(step, range(2)):
            assert (*result.mean, *result.variance, result.version) == (7.75, 15.4375, 1)
        with pytest.raises(bnserve.DeadlineExceeded, match="waiting for rank 1"):
            step(0, round=1, timeout=0.05)


def test_a_rollback_leaves_nothing(store):
    with opened(store) as database:
        database.begin(["net"])
        transaction = transaction_on(database)
        transaction.receipts.put(b"key", Receipt(b"digest", b"answer"), transaction.expires)
        transaction.flush()
        database.rollback()
        assert transaction_on(database).receipts.get(b"key") is None


def test_a_sweep_deletes_only_what_has_expired(store):
    with opened(store) as database:
        for key, seconds in ((b"old\0", -1), (b"new\0", 600)):
            transaction = transaction_on(database, retention_seconds=seconds)
            transaction.receipts.put(key, Receipt(b"digest", b"answer"), transaction.expires)
            transaction.arrive(key, Arrival(0, 0.0, "terms", b"digest"), b"shard")
            transaction.flush()
        transaction_on(database).sweep()

        assert database.execute("SELECT key FROM bnserve_receipts") == [(b"new\0",)]
        assert database.execute("SELECT round FROM bnserve_ranks") == [(b"new\0",)]


def test_white_space_around_its_name_opens_the_same_store_and_a_new_one_is_logged(store, caplog):
    caplog.set_level("INFO", "bnserve_server")
    with opened(store) as database:
        database.execute("UPDATE bnserve_store SET sessions = 7")
    for name in (store + "\r", store + "\r\n", f" {store} ", store + "\xa0"):
        with opened(name) as database:
            assert database.execute("SELECT sessions FROM bnserve_store") == [(7,)]
    assert caplog.messages == ["created a new store"]


@pytest.mark.parametrize("name", ['"new"', "new  # a comment", "new\rBNSERVE_DEVICE=cpu", "old\r"])
def test_a_name_that_is_in_doubt_starts_no_new_store(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old\r").touch()
    with pytest.raises(bnserve.Error, match=re.escape(repr(name))):
        open_database(name)
    assert [file.name for file in tmp_path.iterdir()] == ["old\r"]


def test_a_newer_format_is_refused(store):
    with opened(store) as database:
        database.execute("UPDATE bnserve_store SET version = 999")
    with pytest.raises(bnserve.FailedPrecondition, match="format version 999"):
        open_database(store)


def test_a_backup_moves_everything_from_sqlite_to_postgresql_and_back(served, cluster, tmp_path):
    with served(tmp_path / "first.sqlite") as client:
        for name in NAMES[:5]:
            bn = client.session(name, "bn1", channels=2, averaging="pooled")
            bn.observe(X, mask=[[True, True], [True, False]])
        client.model("a").snapshot("old")
        original = contents(client)
        client.backup(tmp_path / "backup")

    for store in (cluster.create(), tmp_path / "second.sqlite"):
        with served(store) as client:
            client.recover(tmp_path / "backup")
            np.testing.assert_equal(contents(client), original)
            client.backup(tmp_path / "backup", overwrite=True)
    assert len(original[0]) == 6
