"""A local copy answers as its session does."""

import asyncio
import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
from testing import reference

RNG = np.random.default_rng(0)
X, DY = RNG.normal(3, 2, (2, 6, 3, 5)).astype(np.float32)
MASK = RNG.random((6, 3, 1)) < 0.7
SCALE, BIAS = RNG.normal(size=(2, 3))


def assert_same(actual, expected, names):
    for name in names.split():
        one, other = getattr(actual, name), getattr(expected, name)
        assert np.shape(one) == np.shape(other), name
        assert np.asarray(one).dtype == np.asarray(other).dtype, name
        if other is not None:
            rtol = 1e-6 if name in ("y", "dx") else 1e-12
            np.testing.assert_allclose(one, other, rtol=rtol, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {"convention": "torch"},
        {"averaging": "cumulative"},
        {"averaging": "pooled"},
        {"averaging": "pooled", "unbiased": True},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
@pytest.mark.parametrize(
    "options",
    [
        {"keep": True},
        {"training": True},
        {"training": True, "update": False},
        {"update": True, "keep": True},
        {"training": True, "mask": MASK, "scale": SCALE, "bias": BIAS},
        {"update": True, "mask": MASK, "keep": True},
        {"training": True, "axes": -2, "request_id": "one"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_step_gives_the_answers_of_the_server(client, model, settings, options):
    far, other = (client.session(model, name, channels=3, **settings) for name in "ab")
    for bn in (far, other):
        bn.set(mean=BIAS, variance=SCALE**2, scale=BIAS, bias=SCALE, count=9, batches=2)
    expected = far.forward(X, **options)

    with other.local() as near:
        result = near.forward(X, **options)
        gradients = near.backward(result, DY)
        assert_same(near.state(), far.state(), "mean variance count batches")

    assert_same(result, expected, "y mean variance inv_std count updated")
    assert_same(gradients, far.backward(expected, DY), "dx dscale dbias dmean dvariance")
    assert_same(other.state(), far.state(), "mean variance scale bias count batches version")


def test_flat_vectors_serve_statistics_on_several_axes(client, model):
    far, other = (client.session(model, name, channels=15, convention="singa") for name in "ab")
    with other.local() as near:
        for options in ({"training": True, "mask": MASK}, {"update": True}, {}):
            expected = far.forward(X, **options)
            assert_same(near.forward(X, **options), expected, "y mean inv_std count version")


@pytest.mark.parametrize("dtype", ["u1", "i8", "?", "f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda x: x[None]])
def test_one_observation_is_normalized_with_all_so_far(client, model, dtype, arrange):
    seen = np.random.default_rng(1).integers(0, 200, (5, 4, 3)).astype(dtype)
    bn = client.session(model, channels=(4, 3), convention="running")
    scale, bias = RNG.normal(size=(2, 4, 3))
    bn.set(scale=scale, bias=bias)

    with bn.local() as near:
        for count, x in enumerate(map(arrange, seen), 1):
            result = near.forward(x, update=True)

            moments = reference.moments(seen[:count], (1, 2))
            statistics = {"mean": moments.mean, "variance": moments.variance, "epsilon": 1e-8}
            expected = reference.forward(x, axes=(-2, -1), scale=scale, bias=bias, **statistics)
            reference.assert_within(result.y, expected.y, expected.tolerance)
            assert (result.y.dtype, result.updated) == (reference.output_dtype(x), True)
        dx = near.backward(result, np.ones_like(result.y), x=x).dx

    gain = (scale * expected.inv_std).astype(float).reshape(x.shape)
    np.testing.assert_allclose(dx, gain, rtol=1e-3)


def test_a_scalar_reward_has_running_statistics(client, model):
    bn = client.session(model, channels=(), convention="running")
    with bn.local() as near:
        near.forward(1.0, update=True)
        assert near.forward(3.0, update=True).y == pytest.approx(1)
    assert (bn.state().mean, bn.state().variance) == (2, 1)


def test_the_caller_may_overwrite_whatever_it_gave_or_got(client, model):
    x, scale, mask = X.copy(), SCALE.copy(), MASK.copy()
    with client.session(model, channels=3).local() as near:
        result = near.forward(x, training=True, scale=scale, mask=mask, out=x)
        for array in (x, scale, mask, result.mean, result.variance, near.state().mean):
            array[...] = 0
        dx, state = near.backward(result, DY).dx, near.state()

    moments = reference.moments(X, mask=MASK)
    expected = reference.backward(X, DY, moments.mean, moments.variance, scale=SCALE, mask=MASK)
    reference.assert_within(dx, expected.dx, expected.tolerance)
    np.testing.assert_allclose(state.mean, 0.1 * moments.mean.astype(float))


def test_overwriting_one_observations_statistics_leaves_the_pool_alone(client, model):
    with client.session(model, channels=1, convention="running").local() as near:
        near.forward([4.0], update=True).mean[:] = 100
        assert near.forward([6.0], update=True).mean == 5


@pytest.mark.parametrize("averaging", ["pooled", "exponential"])
def test_empty_and_non_finite_batches_are_left_out(client, model, averaging):
    bn = client.session(model, channels=2, averaging=averaging)
    with bn.local() as near:
        near.observe([[1.0, 2.0], [3.0, 6.0]])
        before = near.state()
        assert not near.forward(np.empty((0, 2)), training=True).updated
        for bad in ([[np.nan, 1.0]], [[1.0, 1.0], [np.inf, 2.0]], [[1e160, 1.0], [-1e160, 2.0]]):
            with pytest.warns(bnserve.UpdateWarning, match="finite"):
                assert not near.forward(np.array(bad), update=True).updated
    assert_same(bn.state(), before, "mean variance count batches")


def test_a_count_that_would_overflow_is_left_out(client, model):
    bn = client.session(model, channels=1, convention="running")
    bn.set(mean=[0], variance=[1], count=2**62 - 1)
    with bn.local() as near, pytest.warns(bnserve.UpdateWarning, match="overflow"):
        assert not near.forward([1.0], update=True).updated


def test_inference_is_refused_until_someone_primes_the_session(client, model):
    bn = client.session(model, channels=1)
    with bn.local(flush_every=1000) as near:
        with pytest.raises(bnserve.FailedPrecondition, match="no running statistics"):
            near.forward([[3.0]])
        bn.set(mean=[1], variance=[4])
        assert near.forward([[3.0]]).y == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("x", {"x": X[:, :2]}),
        ("x", {"x": "text"}),
        ("scale", {"scale": [1, 2]}),
        ("bias", {"bias": [1, 2]}),
        ("mask", {"mask": MASK[:2]}),
        ("axes", {"axes": 7}),
        ("keep", {"keep": "sever"}),
        ("out", {"out": np.empty(X.shape)}),
        ("sync", {"update": False, "sync": bnserve.Sync("job", 0, 0, 1)}),
    ],
)
def test_a_bad_argument_is_named_and_counts_nothing(client, model, name, options):
    bn = client.session(model, channels=3, averaging="pooled")
    with bn.local() as near, pytest.raises(bnserve.InvalidArgument, match=f"^{name}: "):
        near.forward(**{"x": X, "update": True} | options)
    assert bn.state().version == 0


def test_moments_from_elsewhere_are_checked_and_pooled(client, model):
    bn = client.session(model, channels=1, convention="running")
    with bn.local() as near:
        for bad in ((2, [1.0, 1.0], [1.0]), (2, [1.0], [-1.0]), (-2, [1.0], [1.0])):
            with pytest.raises(bnserve.InvalidArgument):
                near.observe(bnserve.Moments(*bad))
        near.observe(bnserve.Moments(2, [1], [1]))
        near.observe(np.full((6, 1), 10))
    assert (bn.state().mean, bn.state().variance) == (7.75, 15.4375)


def test_a_stream_that_is_replayed_counts_once(client, model):
    bn = client.session(model, channels=1, convention="running")
    with bn.local() as near:
        for _ in range(2):
            results = list(near.stream([[1.0], [3.0]], update=True, request_id="epoch"))
            assert [result.version for result in results] == [1, 2]
    assert (bn.state().count, bn.state().mean) == (2, 2)


@pytest.mark.parametrize("update", [True, False])
def test_local_and_remote_ranks_share_a_round(client, model, update):
    bn = client.session(model, channels=3, averaging="pooled")
    shards = [slice(0, 1), slice(1, 1), slice(1, 6)]

    def step(runner, rank):
        sync = bnserve.Sync("job", 0, rank, 3)
        result = runner.forward(X[shards[rank]], training=True, update=update, sync=sync)
        again = dataclasses.replace(sync, round=1)
        runner.backward(result, -DY[shards[rank]], sync=again)
        return result, runner.backward(result, DY[shards[rank]])

    with bn.local() as near, ThreadPoolExecutor(3) as pool:
        results, gradients = zip(*pool.map(step, [bn, near, near], range(3)), strict=True)

    whole = reference.forward(X)
    reference.assert_within(np.concatenate([r.y for r in results]), whole.y, whole.tolerance)
    assert [(r.count, r.updated) for r in results] == [(30, update)] * 3
    expected = reference.backward(X, DY, whole.mean, whole.variance)
    dx = np.concatenate([g.dx for g in gradients])
    reference.assert_within(dx, expected.dx, expected.tolerance)
    np.testing.assert_allclose(gradients[2].dbias, DY[1:].sum((0, 2), float))
    assert bn.state().count == 30 * update


def test_the_async_client_has_the_same_calls(server, model):
    seen = RNG.normal(size=(40, 3))

    async def main():
        async with bnserve.aio.connect(server.address) as client:
            bn = await client.session(model, channels=3, convention="running")
            async with bn.local() as near:
                await near.set(scale=SCALE)
                step = functools.partial(near.forward, update=True)
                await asyncio.gather(*map(step, seen[:20]), near.flush(), near.flush())
                results = [r async for r in near.stream(seen[20:], update=True, keep=True)]
                gradients = await near.backward(results[-1], np.ones(3))
            return await bn.state(), gradients

    state, gradients = asyncio.run(main())

    assert (state.count, state.batches) == (40, 40)
    np.testing.assert_allclose(state.variance, seen.var(0))
    np.testing.assert_allclose(gradients.dx, SCALE / seen.std(0))
