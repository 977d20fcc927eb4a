"""Random ranks, axes, dtypes, strides, conventions and masks, against the reference."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bnserve_kernels as kernels
from testing import reference
from testing.reference import assert_within
from tests.kernels import verify

INTEGERS = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@st.composite
def rearranged(draw, values):
    """The same values in some other memory."""
    order = draw(st.permutations(range(values.ndim)))
    steps = draw(st.just(()) | st.tuples(*[st.sampled_from([1, -1, 2])] * values.ndim))
    steps = steps or (1,) * values.ndim
    swapped = values.dtype.kind != "V" and draw(st.sampled_from([False, False, True]))
    dtype = values.dtype.newbyteorder() if swapped else values.dtype
    room = np.empty([values.shape[axis] * abs(steps[axis]) for axis in order], dtype)
    array = room.transpose(np.argsort(order))[(..., *(slice(None, None, step) for step in steps))]
    array[...] = values
    array.flags.writeable = draw(st.booleans())
    return array


@st.composite
def calls(draw, dtypes=(*reference.DTYPES * 3, *INTEGERS), sizes=(1, 2, 3, 5, 16, 17, 40, 0)):
    shape = draw(st.lists(st.sampled_from(sizes), max_size=5).filter(lambda s: np.prod(s) < 9000))
    rank, rng = len(shape), np.random.default_rng(draw(st.integers(0, 99)))
    axes = [axis - rank * draw(st.booleans()) for axis in range(rank) if draw(st.booleans())]
    channels = tuple(shape[axis] for axis in axes)
    dtype = draw(st.sampled_from(dtypes))
    x = np.asarray(rng.normal(draw(st.sampled_from([0, 5, 100])), 3, shape))
    x = np.asarray(x > x.sum() / max(x.size, 1) if dtype.kind == "b" else abs(x)).astype(dtype)
    dy_dtype = draw(st.just(reference.output_dtype(x)) | st.sampled_from(dtypes[:4]))
    mask = None
    if draw(st.booleans()):
        mask_shape = [draw(st.sampled_from([size, 1])) for size in shape]
        mask = np.asarray(rng.random(mask_shape[draw(st.integers(0, rank)) :]) < 0.7)
    vector = st.just(None) | st.builds(lambda: np.asarray(rng.normal(size=channels)))
    return SimpleNamespace(
        x=draw(rearranged(x)),
        dy=draw(rearranged(np.asarray(rng.normal(size=shape)).astype(dy_dtype))),
        mean=np.asarray(rng.normal(size=channels)),
        variance=np.asarray(rng.uniform(0.5, 4, channels)),
        bias=draw(vector),
        where={"axes": axes, "mask": mask},
        options={
            "axes": axes,
            "mask": mask,
            "scale": draw(vector),
            "epsilon": draw(st.sampled_from([1e-5, 1e-3, 0.5])),
            "epsilon_outside": draw(st.booleans()),
        },
    )


smooth_calls = calls(dtypes=(np.dtype(np.float64),), sizes=(2, 3, 5, 17))


@quick
@given(call=calls())
def test_training_forward_matches_the_reference(call, device):
    verify.forward(call.x, device, bias=call.bias, **call.options)


@quick
@given(call=calls())
def test_inference_matches_the_reference(call, device):
    statistics = {"mean": call.mean, "variance": call.variance}
    verify.forward(call.x, device, bias=call.bias, **statistics, **call.options)


@quick
@given(call=calls(), training=st.booleans())
def test_backward_matches_the_reference(call, training, device):
    own = kernels.moments(call.x, device=device, **call.where)
    statistics = own if training else call
    options = {"training": training, **call.options}
    verify.backward(call.x, call.dy, statistics.mean, statistics.variance, device, **options)


@quick
@given(call=calls())
def test_forward_is_moments_then_normalize_to_the_bit(call, device):
    fused = kernels.forward(call.x, device=device, **call.options)
    own = kernels.moments(call.x, device=device, **call.where)
    apart = kernels.forward(
        call.x, mean=own.mean, variance=own.variance, device=device, **call.options
    )
    for name in ("y", "mean", "variance", "inv_std"):
        assert verify.same_bits(getattr(fused, name), getattr(apart, name))


@quick
@given(call=calls(), data=st.data())
def test_out_may_have_any_strides(call, data, device):
    expected = kernels.forward(call.x, device=device, **call.options).y
    out = data.draw(rearranged(np.zeros_like(expected)).filter(lambda a: a.dtype.isnative))
    out.flags.writeable = True
    assert kernels.forward(call.x, out=out, device=device, **call.options).y is out
    assert verify.same_bits(out, expected)


@quick
@given(call=calls())
def test_moments_backward_is_the_gradient_of_mean_and_mean_square(call, device):
    dx = kernels.moments_backward(call.x, call.mean, call.variance, device=device, **call.where)
    channels = reference.Channels(call.x.shape, **call.where)
    count = channels.spread(np.maximum(channels.count, 1))
    constant = channels.spread(call.mean) / count
    linear = 2 * reference.wide(call.x) * channels.spread(call.variance) / count
    tolerance = reference.roundings(np.maximum(abs(constant), abs(linear)), dx.dtype)
    assert dx.dtype == reference.output_dtype(call.x)
    assert_within(dx, np.where(channels.mask, constant + linear, 0), tolerance)


@settings(quick, max_examples=60)
@given(call=smooth_calls, training=st.booleans())
def test_gradients_match_finite_differences(call, training, device):
    scale = np.ones_like(call.mean) if call.options["scale"] is None else call.options["scale"]
    options = {**call.options, "scale": scale, "epsilon": 0.5}
    point = {"x": call.x, "scale": scale, "bias": np.zeros_like(scale)}
    if not training:
        point |= {"mean": call.mean, "variance": call.variance}
    result = kernels.forward(**options | point, device=device)
    gradients = kernels.backward(
        call.x, call.dy, result.mean, result.variance, training=training, device=device, **options
    )
    for name, value in point.items():
        nudge = verify.normal(value.shape, np.float64, spread=1e-6, seed=7)
        ahead, behind = (
            reference.forward(**options | point | {name: value + step}).y
            for step in (nudge, -nudge)
        )
        terms = getattr(gradients, f"d{name}") * nudge
        assert_within(terms.sum(), ((ahead - behind) * call.dy).sum() / 2, 1e-11 * call.x.size)


@settings(quick, max_examples=60)
@given(call=smooth_calls)
def test_training_gradients_match_autograd(call, device):
    options = {**call.options, "mask": None, "epsilon_outside": False}
    x = torch.tensor(call.x.astype(np.float64, order="C"), requires_grad=True)
    rows = x.movedim(options["axes"], list(range(call.mean.ndim))).reshape(1, call.mean.size, -1)
    scale = torch.tensor(np.ones_like(call.mean) if options["scale"] is None else options["scale"])
    scale, bias = scale.requires_grad_(), torch.zeros_like(scale, requires_grad=True)
    y = torch.native_batch_norm(
        rows, scale.flatten(), bias.flatten(), None, None, True, 0.0, options["epsilon"]
    )[0]
    dy = np.moveaxis(call.dy.astype(np.float64), options["axes"], range(call.mean.ndim))
    y.backward(torch.tensor(dy.copy()).reshape(y.shape))

    own = kernels.moments(call.x, axes=options["axes"], device=device)
    ours = kernels.backward(call.x, call.dy, own.mean, own.variance, device=device, **options)
    for actual, leaf in ((ours.dx, x), (ours.dscale, scale), (ours.dbias, bias)):
        np.testing.assert_allclose(actual, leaf.grad, rtol=1e-8, atol=1e-8)
