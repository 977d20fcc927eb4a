"""The memory budget, and clients that stall or never read."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import bnserve
from bnserve_kernels import machine
from bnserve_protos import v1 as pb
from bnserve_server.budget import default_total
from testing.clients import TRANSPORTS
from testing.faults import bad_clients, raw
from testing.faults.raw import MiB
from testing.servers import ServerProcess, wait_until

BUDGET = 64 * MiB
STALLED = grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    options = {"memory_budget": BUDGET, "max_tensor_bytes": "2TiB"}
    with ServerProcess(tmp_path_factory.mktemp("small"), **options) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    options = {"memory_budget": BUDGET, "stall_seconds": 0.5, "retention_seconds": 0.5}
    with ServerProcess(tmp_path_factory.mktemp("impatient"), **options) as server:
        yield server


def is_at_rest(server):
    return server.metric("bnserve_open_streams") == raw.reserved(server) == 0


def evictions(server, kind):
    return server.metric("bnserve_evictions_total", kind=kind)


@pytest.mark.parametrize("kind", raw.CHANNELS)
def test_a_header_that_declares_a_terabyte_is_refused_with_no_wait(server, small, kind):
    for refuser, reason in ((server, "MAX_TENSOR_BYTES"), (small, "MEMORY_BUDGET")):
        # A call that waited for room would outlast this deadline.
        with raw.stream(refuser, kind, timeout=20) as stream:
            assert stream.ask(raw.chunked_forward((1 << 37, 2))).failure.reason == reason
            assert stream.ask(pb.Call(list_models={})).HasField("list_models")


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_ten_times_the_budget_waits_or_is_refused(start_server, transport):
    server = start_server(memory_budget=BUDGET)
    idle = server.memory()

    outcomes = bad_clients.overload(server, TRANSPORTS[transport], clients=40, nbytes=BUDGET // 4)

    assert outcomes["right"] >= 8
    assert outcomes["right"] + outcomes["refused"] == 40
    # gRPC holds two frames and two windows of each stream, which no budget can refuse.
    assert server.memory("VmHWM") - idle < BUDGET + 40 * 2 * (MiB + (64 << 10))
    wait_until(lambda: is_at_rest(server))


def test_a_unary_reply_that_would_not_fit_is_refused(small, model):
    with small.connect() as client, TRANSPORTS["unary"](small.address) as unary:
        for layer in ("bn1", "bn2"):
            client.session(model, layer, channels=300_000)
        with pytest.raises(bnserve.ResourceExhausted):
            unary.model(model).states()
        assert len(client.model(model).states()) == client.model(model).delete() == 2


def test_backward_sends_an_evicted_input_again_unasked(small):
    x = bad_clients.ramp(10 * MiB)
    with small.connect(shared_memory=False) as client:
        resends = small.metric("bnserve_resends_total")
        results = [client.forward(x * scale, epsilon=0) for scale in range(1, 9)]
        assert small.metric("bnserve_kept_inputs") < 6

        dy = np.zeros_like(x)
        dy[0] = len(x)
        for scale, result in enumerate(results, start=1):
            # (dy − avg dy − y · avg(dy · y)) / std, where both averages are of size 1
            assert client.backward(result, dy).dx[1:3, 0] == pytest.approx(
                [0, -2 / scale], abs=1e-6
            )
        assert small.metric("bnserve_resends_total") > resends

        del results, result
        wait_until(lambda: small.metric("bnserve_kept_inputs") == 0)


def test_shared_memory_that_the_budget_needs_back_gives_way_to_the_socket(small):
    x, before = bad_clients.ramp(40 * MiB), evictions(small, "shared_memory")
    with small.connect() as one, small.connect() as other:
        for client in (one, other, one, other):
            assert client.moments(x).mean.tolist() == [10, 10]
    assert evictions(small, "shared_memory") > before


@pytest.mark.parametrize("shared_memory", [False, True])
def test_ranks_that_wait_never_keep_the_last_one_out(small, model, shared_memory):
    shard = np.ones((3 * MiB, 1), np.float32)

    def train(rank):
        with small.connect(shared_memory=shared_memory) as client:
            bn = client.session(model, channels=1, epsilon=0)
            result = bn.forward(shard * rank, training=True, sync=bnserve.Sync("g", 0, rank, 7))
            gradients = bn.backward(result, shard)
            return result.y[-1, 0], result.version, gradients.dx[-1, 0]

    with ThreadPoolExecutor(7) as threads:
        outcomes = list(threads.map(train, range(7)))
    assert outcomes == [((rank - 3) / 2, 1, 0) for rank in range(7)]
    wait_until(lambda: is_at_rest(small))


def test_a_staller_and_a_never_reader_hold_up_nobody_else(small, model):
    with contextlib.ExitStack() as stack, small.connect(timeout=20) as client:
        bn = client.session(model, channels=2)
        for kind in ("grpc", "tcp"):
            update = {"session": {"model": model}, "training": True}
            stack.enter_context(bad_clients.stalled_sender(small, kind, 4 * MiB, **update))
            stack.enter_context(bad_clients.stalled_reader(small, kind, calls=80))
        wait_until(lambda: raw.reserved(small) >= 24 * MiB)

        assert bn.forward(bad_clients.ramp(4 * MiB), training=True).version == 1
        assert raw.reserved(small) < 48 * MiB
    wait_until(lambda: is_at_rest(small))


@pytest.mark.parametrize("kind", raw.CHANNELS)
def test_a_staller_and_a_never_reader_are_cancelled_and_an_idle_stream_is_not(impatient, kind):
    with (
        raw.stream(impatient, kind) as idle,
        bad_clients.stalled_sender(impatient, kind) as sender,
        bad_clients.stalled_reader(impatient, kind) as deaf,
    ):
        assert sender.ending() == (
            STALLED,
            "the client stopped in the middle of a tensor for 0.5 s",
        )
        wait_until(lambda: impatient.metric("bnserve_open_streams") == 1)
        assert raw.reserved(impatient) == 0
        assert deaf.ending() == (STALLED, "the client read nothing for 0.5 s")
        assert idle.ask(pb.Call(list_models={})).HasField("list_models")


def test_empty_frames_are_no_progress(impatient):
    with bad_clients.stalled_sender(impatient) as sender:
        wait_until(lambda: sender.send() or sender.rpc.done())
        assert sender.rpc.code() == STALLED


def test_a_unary_call_that_never_sends_its_request_is_cancelled(impatient):
    with (
        raw.stream(impatient, path=bad_clients.FORWARD) as silent,
        TRANSPORTS["unary"](impatient.address) as client,
    ):
        assert client.moments([[1.0]]).count == 1
        assert silent.ending()[0] == STALLED


def test_a_unary_call_whose_reply_is_never_read_is_cancelled(impatient):
    with raw.stream(impatient, path=bad_clients.FORWARD, timeout=20) as deaf:
        deaf.send_bytes(pb.ForwardRequest(x=raw.inline(bad_clients.ramp(MiB))).SerializeToString())
        wait_until(lambda: "to read its response" in impatient.log.read_text())
        wait_until(lambda: is_at_rest(impatient))
    assert [event for event in impatient.events() if event["level"] == "error"] == []


def test_a_call_gives_up_waiting_for_memory(impatient):
    with (
        bad_clients.stalled_sender(impatient, nbytes=40 * MiB) as trickler,
        raw.stream(impatient) as late,
    ):
        wait_until(lambda: raw.reserved(impatient) >= 40 * MiB)
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(late.ask, raw.chunked_forward((5 * MiB, 2)))
            while not reply.done():
                trickler.send(chunk=b"1")
                time.sleep(0.01)
    assert reply.result().failure.reason == "MEMORY_BUDGET"


def test_the_kept_input_of_a_unary_call_expires(impatient):
    with TRANSPORTS["unary"](impatient.address) as client:
        result = client.forward([[9.0], [11.0]], epsilon=0)
        assert result.saved.kept
        wait_until(lambda: impatient.metric("bnserve_kept_inputs") == 0)
        assert client.backward(result, [[0.0], [1.0]]).dscale == [1]


@pytest.mark.parametrize("memory", [512 * MiB, 1024 * MiB, 24 << 30])
def test_twice_the_default_budget_fits_beside_an_idle_server(server, memory):
    assert server.metric("bnserve_memory_budget_bytes") == default_total(machine.memory_limit())
    assert 0.1 * memory < default_total(memory) < (memory - 300 * MiB) / 2


@pytest.mark.parametrize("update", [True, False])
def test_a_local_rank_outlasts_its_eviction(small, model, update):
    def evictions():
        return small.metric("bnserve_evictions_total", kind="waiting_rank")

    def step(near, rank):
        sync = bnserve.Sync("g", 0, rank, 2)
        return near.forward([[2.0 * rank]], training=True, update=update, sync=sync).mean

    with small.connect(shared_memory=False) as client, ThreadPoolExecutor() as threads:
        bn, before, kept = client.session(model, channels=1), evictions(), []
        with bn.local() as near:
            waiting = threads.submit(step, near, 0)
            x = np.ones((MiB, 1), np.float32)
            wait_until(lambda: kept.append(client.forward(x)) or evictions() > before)

            assert step(near, 1) == waiting.result() == [1]
        assert bn.state().batches == update
