"""`stream()` and the async client."""

import asyncio
import itertools
import queue
import time

import numpy as np
import pytest

import bnserve
from testing.servers import wait_until

pytestmark = pytest.mark.quick


def batches(count, shape=(4, 3)):
    rng = np.random.default_rng(0)
    return [rng.normal(index, size=shape).astype(np.float32) for index in range(count)]


def primed(client, model, **options):
    bn = client.session(model, channels=3, **options)
    bn.set(mean=[1.0, 2, 3], variance=[1.0, 4, 9], scale=[2.0, 1, -1], count=1)
    return bn


@pytest.mark.parametrize(("count", "shape"), [(600, (4, 3)), (12, (100, 3, 1000))])
@pytest.mark.parametrize("training", [False, True])
def test_a_stream_gives_what_single_calls_give(any_client, model, count, shape, training):
    data = batches(count, shape)
    one, other = primed(any_client, model), primed(any_client, model + "2")

    def from_one_buffer():
        buffer = np.empty(shape, np.float32)
        for x in data:
            buffer[:] = x
            yield buffer

    results = list(one.stream(from_one_buffer(), training=training))

    for x, result in zip(data, results, strict=True):
        expected = other.forward(x, training=training)
        np.testing.assert_array_equal(result.y, expected.y)
        assert result.version == expected.version
    np.testing.assert_array_equal(one.state().mean, other.state().mean)


def test_alike_inferences_keep_their_own_shapes_and_are_each_counted(server, client, model):
    bn = primed(client, model)
    shapes = [(2, 3, 2), (4, 3), (2, 3, 2), (1, 3, 4)]
    data = [x for shape in shapes for x in batches(100, shape)]
    data += [x.astype(np.int32) for x in data[:100]] + [np.asfortranarray(x) for x in data[:100]]
    expected = [bn.forward(x).y for x in data]
    before = server.metric("grpc_server_handled_total", grpc_method="Forward", grpc_code="OK")

    for result, y in zip(bn.stream(data), expected, strict=True):
        np.testing.assert_array_equal(result.y, y, strict=True)

    counted = {"grpc_method": "Forward", "grpc_code": "OK"}
    wait_until(lambda: server.metric("grpc_server_handled_total", **counted) == before + 600)


@pytest.mark.parametrize(("shape", "most"), [((4, 3), 257), ((1 << 20, 3), 4)])
def test_a_stream_reads_only_so_far_ahead(client, model, shape, most):
    x, taken = np.zeros(shape, np.float32), itertools.count()
    results = primed(client, model).stream(x for _ in taken)

    next(results)
    time.sleep(0.3)
    results.close()

    assert 2 <= next(taken) <= most


def test_a_result_is_not_held_back_while_the_source_waits(any_client, model):
    source = queue.SimpleQueue()
    source.put(np.ones((1, 3)))
    seen = 0
    for result in primed(any_client, model).stream(
        iter(lambda: source.get(timeout=20).tolist(), 0)
    ):
        seen += 1
        source.put(result.y if seen < 5 else np.array(0))
    assert seen == 5


def test_the_sources_error_comes_after_the_results_before_it(any_client, model):
    def source():
        yield from batches(3)
        raise KeyError("from the source")

    versions = []
    with pytest.raises(KeyError, match="from the source"):
        for result in primed(any_client, model).stream(source(), training=True):
            versions.append(result.version)
    assert versions == [2, 3, 4]


def test_a_bad_batch_raises_in_its_place_and_the_client_goes_on(any_client, model):
    bn = primed(any_client, model)
    results = bn.stream([*batches(2), np.ones((4, 5)), *batches(2)])

    assert len(list(itertools.islice(results, 2))) == 2
    with pytest.raises(bnserve.InvalidArgument, match=r"\(5,\)"):
        next(results)
    assert bn.forward(np.ones((1, 3))).y.shape == (1, 3)


def test_nothing_counts_after_a_misshapen_batch(client, model):
    bn = client.session(model, channels=3)
    with pytest.raises(bnserve.InvalidArgument, match=r"\(5,\)"):
        list(bn.stream([*batches(3), np.ones((4, 5)), *batches(200)], training=True))
    assert bn.state().batches == 3


def test_a_stream_with_a_request_id_can_be_replayed_whole(client, model):
    bn = client.session(model, channels=3)
    for _ in range(2):
        results = bn.stream(batches(20), training=True, request_id="epoch-1")
        assert [result.version for result in results] == list(range(1, 21))
    assert bn.state().batches == 20


def test_dropped_results_free_the_servers_copies(start_server):
    server = start_server()
    with server.connect(shared_memory=False) as client:
        bn = client.session("m", channels=3)
        results = list(bn.stream(batches(10, (100, 3, 100)), training=True))
        assert server.metric("bnserve_kept_inputs") == 10
        sent = server.metric("bnserve_transferred_bytes_total", direction="received")

        bn.backward(results[0], results[0].y)

        more = server.metric("bnserve_transferred_bytes_total", direction="received") - sent
        assert more == pytest.approx(results[0].y.nbytes, abs=1000)
        del results
        next(bn.stream(batches(300), training=True))
        wait_until(lambda: server.metric("bnserve_kept_inputs") == 0)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_async_client_offers_the_same_calls(server, client, model, shared_memory):
    data = batches(40, (30, 3, 100))
    twin = client.session(model + "2", channels=3)
    expected = [twin.forward(x, training=True) for x in data]

    async def source():
        for x in data[20:]:
            await asyncio.sleep(0)
            yield x

    async def main():
        async with bnserve.aio.connect(server.address, shared_memory=shared_memory) as remote:
            bn = await remote.session(model, channels=3)
            results = [await bn.forward(data[0], training=True)]
            for part in (data[1:10], iter(data[10:20]), source()):
                results += [result async for result in bn.stream(part, training=True)]
            gradients = await asyncio.gather(*(bn.backward(r, data[0]) for r in results))
            with pytest.raises(bnserve.NotFound):
                await remote.session(model, "absent")
            return results, gradients, await bn.state()

    results, gradients, state = asyncio.run(main())

    for result, gradient, other in zip(results, gradients, expected, strict=True):
        np.testing.assert_array_equal(result.y, other.y)
        np.testing.assert_array_equal(gradient.dx, twin.backward(other, data[0]).dx)
    np.testing.assert_array_equal(state.mean, twin.state().mean)


def test_the_async_client_has_every_method_of_the_blocking_one():
    for name in ("Client", "Session", "Model"):
        blocking, asynchronous = (dir(getattr(module, name)) for module in (bnserve, bnserve.aio))
        assert [n for n in blocking if n[0] != "_"] == [n for n in asynchronous if n[0] != "_"]


def test_a_cancelled_async_call_leaves_the_client_working(server, model):
    async def main():
        async with bnserve.aio.connect(server.address, shared_memory=False) as remote:
            large = asyncio.create_task(
                remote.forward(np.ones((4000, 3, 4000), np.float32), keep=False)
            )
            await asyncio.sleep(0.02)
            large.cancel()
            return await remote.moments([[1.0], [3.0]])

    assert asyncio.run(main()).mean == [2]
