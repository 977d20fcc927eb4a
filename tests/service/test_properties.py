"""Random ranks, axes, dtypes, strides, conventions and masks, through a session."""

import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bnserve
from testing import reference, running_reference
from testing.reference import assert_within
from tests.kernels.test_properties import rearranged

pytestmark = pytest.mark.filterwarnings("ignore:.*use averaging='pooled':bnserve.UpdateWarning")
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)
DTYPES = [*reference.DTYPES, np.dtype(np.uint8), np.dtype(np.int32)]


@st.composite
def layers(draw, dtypes=DTYPES, stretches=(1, 1, 1, 9000)):
    """A session's settings and a batch. A stretched one is too large to travel inline."""
    shape = draw(st.lists(st.sampled_from([3, 2, 5, 1]), min_size=1, max_size=5))
    rank, rng = len(shape), np.random.default_rng(draw(st.integers(0, 99)))
    reduced = draw(st.integers(0, rank - 1))
    kept = [axis for axis in range(rank) if axis != reduced and draw(st.booleans())]
    shape[reduced] = (shape[reduced] + 3) * max(
        draw(st.sampled_from(stretches)) // np.prod(shape), 1
    )
    channels = [shape[axis] for axis in kept]
    axes = draw(st.permutations([axis - rank * draw(st.booleans()) for axis in kept]))

    convention = draw(st.sampled_from(list(running_reference.CONVENTIONS)))
    _, epsilon, outside, _, decay, unbiased = running_reference.CONVENTIONS[convention]
    averaging = draw(st.sampled_from(running_reference.AVERAGINGS))
    mask = None
    if draw(st.booleans()):
        sizes = [draw(st.sampled_from([size, 1])) for size in shape]
        mask = rng.random(sizes[draw(st.integers(0, rank - 1)) :]) < 0.7
    x = abs(rng.normal(draw(st.sampled_from([0, 100])), 5, shape))
    x = x.astype(draw(st.sampled_from(dtypes)))
    return SimpleNamespace(
        settings={
            "channels": draw(st.sampled_from([channels, int(np.prod(channels))])),
            "convention": convention,
            "axes": axes,
            "averaging": averaging,
        },
        formula={"axes": kept, "epsilon": epsilon, "epsilon_outside": outside, "mask": mask},
        rule={"averaging": averaging, "decay": decay, "unbiased": unbiased},
        values=running_reference.by_channel(x, kept, mask),
        x=draw(rearranged(x)),
        dy=draw(rearranged(rng.normal(size=shape).astype(reference.output_dtype(x)))),
        mask=None if mask is None else draw(rearranged(mask)),
        scale=rng.normal(size=channels),
        bias=rng.normal(size=channels),
    )


def opened(client, layer):
    bn = client.session(f"model-{uuid.uuid4().hex}", **layer.settings)
    bn.set(scale=layer.scale.ravel(), bias=layer.bias.ravel())
    return bn


def assert_step(bn, layer, result, state=None):
    """y and the gradients are right: from the batch's own statistics, or else those of `state`."""
    options = {"scale": layer.scale, **layer.formula}
    given = {"mean": state.mean, "variance": state.variance} if state else {}
    expected = reference.forward(layer.x, bias=layer.bias, **given, **options)
    assert result.y.dtype == reference.output_dtype(layer.x)
    assert_within(result.y, expected.y, expected.tolerance)

    gradients = bn.backward(result, layer.dy)

    expected = reference.backward(
        layer.x, layer.dy, result.mean, result.variance, training=not state, **options
    )
    assert_within(gradients.dx, expected.dx, expected.tolerance)
    for name in ("dscale", "dbias", *(("dmean", "dvariance") if state else ())):
        wanted = np.asarray(getattr(expected, name), float)
        np.testing.assert_allclose(getattr(gradients, name), wanted, 1e-9, 1e-9, strict=True)


@quick
@given(layer=layers())
def test_training_and_then_inference_match_the_reference(any_client, layer):
    bn, counts = opened(any_client, layer), set(map(len, layer.values))
    if 1 in counts and layer.rule["unbiased"] and layer.rule["averaging"] != "pooled":
        with pytest.raises(bnserve.InvalidArgument, match="more than one value"):
            bn.forward(layer.x, training=True, mask=layer.mask)
        return

    result = bn.forward(layer.x, training=True, mask=layer.mask)

    assert_step(bn, layer, result)
    assert result.updated == (counts != {0})
    if result.updated:
        state = bn.state()
        running_reference.assert_state(state, [layer.values], **layer.rule)
        assert_step(bn, layer, bn.forward(layer.x, mask=layer.mask, keep=True), state)


@quick
@given(layer=layers([np.dtype(np.float64)], stretches=[1]))
def test_gradients_match_finite_differences(client, layer):
    bn, rng, step = opened(client, layer), np.random.default_rng(0), 1e-6
    point = {"x": layer.x, "scale": layer.scale, "bias": layer.bias}

    def forward(**moved):
        return bn.forward(**(point | moved), training=True, update=False, mask=layer.mask)

    gradients = bn.backward(forward(), layer.dy)

    for name, value in point.items():
        direction = rng.normal(size=value.shape)
        ahead, behind = (forward(**{name: value + h * direction}).y for h in (step, -step))
        slope = ((ahead - behind) * layer.dy).sum() / (2 * step)
        derived = (getattr(gradients, f"d{name}") * direction).sum()
        assert derived == pytest.approx(slope, rel=1e-5, abs=1e-5)


@quick
@given(layer=layers(), data=st.data())
def test_shards_pool_to_the_moments_of_the_whole(client, layer, data):
    axes, x = layer.formula["axes"], layer.x
    mask = np.broadcast_to(True if layer.mask is None else layer.mask, x.shape)
    along = data.draw(st.sampled_from([axis for axis in range(x.ndim) if axis not in axes]))
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[along]), max_size=3)))
    layer.settings |= {"averaging": "pooled", "unbiased": False}
    bn = opened(client, layer)

    for shard, counted in zip(np.split(x, cuts, along), np.split(mask, cuts, along), strict=True):
        bn.observe(shard, mask=counted)

    expected = reference.moments(x, axes, mask)
    seen = np.ravel(expected.count) > 0
    for found in (bn.state(), client.moments(x, axes=axes, mask=layer.mask)):
        assert (np.ravel(found.count) == np.ravel(expected.count)).all()
        for name in ("mean", "variance"):
            actual, wanted = (np.ravel(getattr(m, name))[seen] for m in (found, expected))
            np.testing.assert_allclose(actual, wanted.astype(float), rtol=1e-10, atol=1e-12)
