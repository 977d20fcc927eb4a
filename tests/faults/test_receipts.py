"""Numbered writes at the wire, and the bounds on what the store keeps to answer retries."""

import sqlite3
import time

import numpy as np
import pytest

import bnserve
from bnserve.drivers import threads
from bnserve.transport.call import Call
from bnserve_protos import v1 as pb
from testing.faults import raw
from testing.servers import wait_until

X = np.array([[9.0], [11.0]])
WEEK = 7 * 86400


def observe(client, model, writer, number, settled=0, first_sent=None, resent=False):
    """The version that a write with this number is answered with."""
    call = Call()
    call.message.observe.CopyFrom(pb.ObserveRequest(session={"model": model}, x=raw.inline(X)))
    first_sent = time.time() if first_sent is None else first_sent
    call.message.write.CopyFrom(
        pb.WriteNumber(
            writer=writer, number=number, settled=settled, first_sent=first_sent, resent=resent
        )
    )

    def plan():
        return (yield call).reply.observe.update.version

    return threads.run(client.connection, plan())


@pytest.mark.parametrize("seed", range(3))
def test_each_number_counts_once_in_any_order_and_never_after_it_is_settled(client, model, seed):
    chance, bn = np.random.default_rng(seed), client.session(model, channels=1)
    writer, versions, floor = model[-16:].encode(), {}, 0
    settled = np.minimum(np.sort(chance.integers(0, 30, 30)), np.arange(30)).tolist()
    for number in (np.arange(90) // 3 + chance.integers(-4, 5, 90)).clip(0, 29).tolist():
        try:
            version = observe(client, model, writer, number, settled[number], resent=True)
        except bnserve.FailedPrecondition as error:
            assert (error.reason, number < floor) == ("WRITE_SETTLED", True)
        else:
            assert version == versions.setdefault(number, len(versions) + 1)
            floor = max(floor, settled[number])
    assert bn.state().batches == len(versions) > 15


@pytest.mark.parametrize(
    "wrong", [{"writer": b"short"}, {"settled": 2}, {"first_sent": float("nan")}]
)
def test_a_malformed_number_is_refused(client, model, wrong):
    bn = client.session(model, channels=1)
    with pytest.raises(bnserve.InvalidArgument, match=f"^write.{next(iter(wrong))}: "):
        observe(client, model, **{"writer": bytes(16), "number": 1} | wrong)
    assert bn.state().version == 0


def test_the_retry_of_a_forgotten_writer_is_refused_and_its_new_writes_count(start_server):
    server, writer, then = start_server(), bytes(16), time.time() - 2 * WEEK
    with server.connect() as client:
        client.session("m", channels=1)
        observe(client, "m", writer, 1, first_sent=then)
    server.stop()
    with sqlite3.connect(server.options["store"]) as store:
        store.execute("UPDATE bnserve_receipts SET expires = ?", [then + WEEK])
    store.close()

    def is_refused():
        try:
            assert observe(client, "m", writer, 1, first_sent=then, resent=True) == 1
        except bnserve.Unavailable as error:
            return error.reason == "RETRY_EXPIRED"

    with server.start().connect() as client:
        wait_until(is_refused)
        assert observe(client, "m", writer, 2, resent=True) == 2
        assert is_refused()


def test_a_replay_has_the_scale_of_its_first_run(client, model):
    for channels in (1, 300):
        bn = client.session(model, str(channels), channels=channels, convention="running")
        x = np.random.default_rng(0).random((3, channels))
        first = bn.forward(x, update=True, request_id="a")
        bn.set(scale=np.full(channels, 5.0), bias=np.arange(channels))
        bn.observe(x + 7)
        np.testing.assert_array_equal(bn.forward(x, update=True, request_id="a").y, first.y)


def test_receipts_stay_within_their_limit_and_nothing_counts_twice(start_server):
    server = start_server(max_receipt_bytes=1 << 20)
    with server.connect() as client:
        bn = client.session("m", channels=4096, convention="running")
        x = np.random.default_rng(0).random((200, 4096))
        for index, row in enumerate(x):
            last = bn.forward(row, update=True, request_id=str(index))

        again = bn.forward(x[-1], update=True, request_id="199")
        np.testing.assert_array_equal(again.y, last.y)
        with pytest.raises(bnserve.FailedPrecondition, match="has been made") as refusal:
            bn.forward(x[0], update=True, request_id="0")
        assert (refusal.value.reason, bn.state().count) == ("OUTPUT_GONE", 200)
    server.stop()
    assert server.options["store"].stat().st_size < 2 << 20  # The outputs came to 13 MB.


def test_request_ids_are_refused_while_they_fill_the_limit_and_other_writes_go_on(start_server):
    server = start_server(max_receipt_bytes=1 << 20, retention_seconds=600)
    with server.connect() as client:
        bn = client.session("m", channels=1)
        early = {"request_id": "early"}, {"sync": bnserve.Sync("job", 0, 0, 1)}
        versions = [bn.observe(X, **options).version for options in early]
        with pytest.raises(bnserve.ResourceExhausted, match="--max-receipt-bytes"):
            for _ in bn.stream([X] * 5000, training=True, request_id="x" * 250):
                pass
        version = bn.state().version
        assert bn.observe(X).version > version > 1500
        assert [bn.observe(X, **options).version for options in early] == versions
        with pytest.raises(bnserve.ResourceExhausted, match="--max-receipt-bytes"):
            bn.observe(X, sync=bnserve.Sync("job", 1, 0, 1))


def test_a_series_takes_its_batches_in_order_and_ends_with_its_session(client, model):
    bn = client.session(model, channels=1, convention="torch")
    with pytest.raises(bnserve.InvalidArgument):
        list(bn.stream([X, X, X], training=True, request_id="a", scale=[1, 2]))
    assert len(list(bn.stream([X, X + 1], training=True, request_id="a"))) == 2
    with pytest.raises(bnserve.Conflict, match="already used"):
        next(bn.stream([X + 5], training=True, request_id="a"))

    late = bnserve.calls.requests.BatchId("a", 3)
    with pytest.raises(bnserve.FailedPrecondition, match="before batch 2 had counted"):
        bn.observe(X, request_id=late)
    assert bn.state().batches == 2


def test_a_synced_stream_resumes_exactly_after_the_retention(start_server):
    with start_server(retention_seconds=0.05).connect() as client:
        bn, batches = client.session("m", channels=1), [X + index for index in range(6)]
        options = {"training": True, "request_id": "a", "sync": bnserve.Sync("job", 7, 0, 1)}
        list(bn.stream(batches[:3], **options))
        wait_until(lambda: not next(bn.stream(batches[:1], **options)).updated)
        list(bn.stream(batches, **options))
        assert bn.state().batches == 6
