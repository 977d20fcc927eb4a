"""Caffe2's SpatialBN and BatchMoments."""

import numpy as np
import pytest
import torch

import bnserve
from bnserve.ops import caffe2
from testing import reference
from tests.ops.autograd import assert_close, differentiate, normal, positive

LAYOUTS = [
    ("NCHW", (4, 3, 5, 2)),
    ("NHWC", (4, 5, 2, 3)),
    ("NCHW", (6, 3)),
    ("nhwc", (2, 4, 2, 5, 3)),
]


def parameters(dtype=np.float64):
    vectors = {name: normal(3, seed, dtype) for seed, name in enumerate(("scale", "bias", "mean"))}
    return vectors | {"var": positive(3, dtype=dtype)}


def rows(x, order):
    """x as (values, channels)."""
    return np.moveaxis(x, 1 if order == "NCHW" else -1, -1).reshape(-1, 3)


def in_torch(order, mean=None, var=None, epsilon=1e-5):
    def formula(x, scale, bias):
        axis = 1 if order == "NCHW" else -1
        given = [None if vector is None else torch.tensor(vector) for vector in (mean, var)]
        y = torch.nn.functional.batch_norm(
            x.movedim(axis, 1), *given, scale, bias, training=mean is None, eps=epsilon
        )
        return y.movedim(1, axis)

    return formula


@pytest.mark.parametrize(("order", "shape"), LAYOUTS)
def test_training_and_its_gradient_match_autograd(any_client, order, shape):
    x, dy, p = normal(shape), normal(shape, 1), parameters()

    y, _, _, *saved = caffe2.spatial_bn(any_client, x, **p, epsilon=0.01, order=order)
    gradients = caffe2.spatial_bn_gradient(any_client, x, p["scale"], dy, *saved, order=order)

    expected = differentiate(in_torch(order, epsilon=0.01), [x, p["scale"], p["bias"]], dy)
    assert_close((y, gradients), expected)
    assert_close(saved, (rows(x, order).mean(0), 1 / np.sqrt(rows(x, order).var(0) + 0.01)))
    assert gradients._fields == ("dx", "dscale", "dbias")


@pytest.mark.parametrize(("order", "shape"), LAYOUTS)
def test_test_mode_returns_y_alone_and_changes_nothing(client, order, shape):
    x, p = normal(shape), parameters()

    y = caffe2.spatial_bn(client, x, **p, is_test=True, order=order, num_batches=4)

    formula = in_torch(order, p["mean"], p["var"])
    assert_close(y, differentiate(formula, [x, p["scale"], p["bias"]], x)[0])
    np.testing.assert_equal(p, parameters())


@pytest.mark.parametrize(
    ("options", "mean", "var"),
    [
        ({}, 0.25, 1.025),
        ({"unbiased": True}, 0.25, 0.9 + 0.5 / 3),
        ({"momentum": 0}, 2.5, 1.25),
        ({"momentum": 1}, 0, 1),
    ],
)
def test_momentum_weighs_the_old_statistics_in_place(client, options, mean, var):
    old = np.zeros(1), np.ones(1)
    result = caffe2.spatial_bn(client, [[1], [2], [3], [4]], [1], [0], *old, **options)

    assert result._fields == ("y", "mean", "var", "saved_mean", "saved_var")
    assert result.mean is old[0]
    assert result.var is old[1]
    assert (old[0].item(), old[1].item()) == pytest.approx((mean, var))


def test_torch_tensors_and_strided_views_are_updated_in_place(client):
    mean, both = torch.zeros(1), np.ones((1, 2), np.float32)
    caffe2.spatial_bn(client, torch.tensor([[8.0], [12.0]]), [1], [0], mean, both[:, 1])
    assert [mean.item(), *both[0]] == pytest.approx([1, 1, 1.3])


@pytest.mark.parametrize("is_test", [False, True])
@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (8, 3, 40, 40)])
def test_out_normalizes_in_place(client, shape, is_test):
    x, p = normal(shape), parameters()
    given = {"mean": p["mean"], "variance": p["var"]} if is_test else {}
    expected = reference.forward(x, scale=p["scale"], bias=p["bias"], **given)

    result = caffe2.spatial_bn(client, x, **p, is_test=is_test, out=x)

    assert (result if is_test else result.y) is x
    reference.assert_within(x, expected.y, expected.tolerance)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_vectors_are_float32_unless_x_is_float64(client, dtype):
    wide = np.float64 if dtype == np.float64 else np.float32
    x, p = normal((4, 3, 2, 2), dtype=dtype), parameters(wide)

    result = caffe2.spatial_bn(client, x, **p)
    gradients = caffe2.spatial_bn_gradient(client, x, p["scale"], x, *result[3:])
    moments = caffe2.batch_moments(client, x)
    dx = caffe2.batch_moments_gradient(client, *moments, x)

    assert {array.dtype for array in (result.y, gradients.dx, dx)} == {dtype}
    assert {array.dtype.type for array in (*result[1:], *gradients[1:], *moments)} == {wide}


@pytest.mark.parametrize(("order", "shape"), LAYOUTS[:2])
def test_shards_with_sums_act_as_one_batch(client, order, shape):
    x, dy, p = normal(shape), normal(shape, 1), parameters()
    values, options = rows(x, order), {"order": order, "num_batches": 2}
    y, (dx, dscale, dbias) = differentiate(in_torch(order), [x, p["scale"], p["bias"]], dy)

    for shard in (slice(0, 2), slice(2, 4)):
        totals = {"sums": values.sum(0), "sumsq": (values**2).sum(0)}
        result = caffe2.spatial_bn(
            client, x[shard], **parameters(), **totals, unbiased=True, **options
        )
        gradients = caffe2.spatial_bn_gradient(
            client, x[shard], p["scale"], dy[shard], *result[3:], dscale, dbias, **options
        )

        assert_close(result.y, y[shard])
        assert_close(result.mean, 0.9 * p["mean"] + 0.1 * values.mean(0))
        assert_close(result.var, 0.9 * p["var"] + 0.1 * values.var(0, ddof=1))
        assert_close(gradients, (dx[shard], dscale / 2, dbias / 2))


def test_sums_that_give_a_negative_variance_are_clamped(client):
    old = np.zeros(1), np.ones(1)
    result = caffe2.spatial_bn(
        client, [[3], [3]], [1], [7], *old, [12], [35.9], num_batches=2, epsilon=0.25
    )
    assert (result.y.tolist(), result.saved_var.item(), result.var.item()) == ([[7], [7]], 2, 0.9)


def test_a_single_batch_ignores_sums(client):
    result = caffe2.spatial_bn(client, [[9], [11]], [1], [0], np.zeros(1), np.ones(1), [0], [1])
    assert result.saved_mean.item() == 10


@pytest.mark.parametrize("sharded", [{}, {"sums": [1] * 3, "sumsq": [1] * 3, "num_batches": 2}])
def test_an_empty_batch_changes_nothing_and_saves_zeros(client, sharded):
    x, p, zeros = np.empty((0, 3, 2, 2)), parameters(), np.zeros(3)

    result = caffe2.spatial_bn(client, x, **p, **sharded)
    gradients = caffe2.spatial_bn_gradient(client, x, p["scale"], x, *result[3:])

    assert_close(result, (x, parameters()["mean"], parameters()["var"], zeros, zeros))
    assert_close(gradients, (x, zeros, zeros))
    assert_close(caffe2.batch_moments(client, x), (zeros, zeros))


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30], ids=["nan", "inf", "beyond float32"])
def test_statistics_that_would_not_be_finite_stay_as_they_were(client, poison):
    x, p = normal((4, 3), dtype=np.float32), parameters(np.float32)
    x[0, 0] = poison

    with pytest.warns(bnserve.UpdateWarning, match="finite") as caught:
        y = caffe2.spatial_bn(client, x, **p).y

    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_equal(p, parameters(np.float32))
    expected = reference.forward(x[:, 1:], scale=p["scale"][1:], bias=p["bias"][1:])
    reference.assert_within(y[:, 1:], expected.y, expected.tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(3)}, r"x: expected rank ≥ 2, got shape \(3,\)"),
        ({"x": np.ones((2, 3), int)}, "x: expected dtype float16 or .*, got int64"),
        ({"x": np.ones((1, 3)), "unbiased": True}, "x: expected more than one value .*, got one"),
        ({"order": "CHWN"}, "order: expected 'NCHW' or 'NHWC', got 'CHWN'"),
        ({"order": "NHWC"}, r"scale: expected shape \(2,\), got shape \(3,\)"),
        ({"bias": np.ones((1, 3))}, r"bias: expected shape \(3,\), got shape \(1, 3\)"),
        ({"bias": None}, "bias: expected .*, got None"),
        ({"mean": [0, 0, 0]}, "mean: expected a writable array .* in place, got list"),
        ({"mean": np.zeros(3, ">f4")}, "mean: expected .* native byte order.*, got >f4"),
        ({"mean": np.zeros(3, int)}, "mean: expected dtype .*, got int64"),
        ({"var": np.broadcast_to(1.0, 3)}, "var: expected a writable .*, got a read-only"),
        ({"var": torch.ones(1).expand(3)}, "var: expected a writable .*, got .* broadcast one"),
        ({"x": np.ones((2, 0))}, r"x: expected .* at least one channel, got shape \(2, 0\)"),
        ({"var": -np.ones(3)}, "var: expected values ≥ 0, got -1"),
        (dict.fromkeys(("mean", "var"), np.ones(3)), "var: expected memory of its own"),
        ({"epsilon": 0}, "epsilon: expected a finite number > 0, got 0"),
        ({"epsilon": np.nan}, "epsilon: expected a finite number .*, got nan"),
        ({"momentum": 1.5}, "momentum: expected a number from 0 to 1, got 1.5"),
        ({"num_batches": 0}, "num_batches: expected an integer ≥ 1, got 0"),
        ({"num_batches": 2.5}, "num_batches: expected an integer ≥ 1, got 2.5"),
        ({"num_batches": 2}, "sums and sumsq: expected both, as num_batches is 2, got neither"),
        ({"sums": np.ones(3)}, "sums and sumsq: expected both or neither, got only one"),
        ({"sums": np.ones(3), "sumsq": np.ones(4)}, r"sumsq: expected shape \(3,\), got .*4"),
        ({"out": np.ones(3)}, "out: expected the shape of x"),
    ],
)
def test_spatial_bn_names_a_bad_argument_and_changes_nothing(client, change, message):
    x, p = normal((4, 3, 2, 2)), parameters()
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        caffe2.spatial_bn(client, **({"x": x, "out": x} | p | change))
    np.testing.assert_equal((x, p), (normal(x.shape), parameters()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dy": np.ones((3, 4))}, r"dy: expected shape \(4, 3\), got shape \(3, 4\)"),
        ({"saved_mean": np.ones(4)}, r"saved_mean: expected shape \(3,\), got shape \(4,\)"),
        ({"saved_var": -np.ones(3)}, "saved_var: expected values ≥ 0, got -1"),
        ({"dbias": np.ones(3)}, "dscale and dbias: expected both or neither"),
        ({"num_batches": 3}, "dscale and dbias: expected both, as num_batches is 3"),
    ],
)
def test_spatial_bn_gradient_names_a_bad_argument(client, change, message):
    arguments = dict.fromkeys(("scale", "saved_mean", "saved_var"), np.ones(3))
    arguments |= dict.fromkeys(("x", "dy"), np.ones((4, 3)))
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        caffe2.spatial_bn_gradient(client, **(arguments | change))


@pytest.mark.parametrize(("order", "shape"), LAYOUTS)
def test_shape_inference_matches_the_outputs(client, order, shape):
    outputs = caffe2.spatial_bn(client, normal(shape), **parameters(), order=order)
    assert caffe2.spatial_bn_shapes(shape, order=order) == [array.shape for array in outputs]
    assert caffe2.spatial_bn_shapes(shape, order=order, is_test=True) == [shape]


def test_cost_counts_four_flops_an_element_and_every_input():
    shape = 2, 3, 4, 5
    expected = {"flops": 480, "bytes_read": 528, "bytes_written": 480, "params_bytes": 24}
    assert bnserve.ops.caffe2.spatial_bn_cost(shape)._asdict() == expected
    assert caffe2.spatial_bn_cost(shape, order="NHWC", num_batches=2) == (480, 600, 480, 40)
    assert caffe2.spatial_bn_cost(shape, dtype=np.float16) == (480, 264, 240, 24)
    with pytest.raises(bnserve.InvalidArgument, match=r"^x_shape: expected sizes ≥ 0"):
        caffe2.spatial_bn_cost((-1, 3))


@pytest.mark.parametrize(("order", "shape"), LAYOUTS)
def test_batch_moments_are_not_centred_and_match_autograd(any_client, order, shape):
    def formula(x):
        values = x.movedim(1 if order == "NCHW" else -1, -1).reshape(-1, 3)
        return torch.stack([values.mean(0), values.square().mean(0)])

    x, dmoments = normal(shape), normal((2, 3), 1)
    expected, (dx,) = differentiate(formula, [x], dmoments)

    moments = caffe2.batch_moments(any_client, x, order=order)

    assert_close((moments.mu, moments.var), expected)
    assert_close(caffe2.batch_moments_gradient(any_client, *dmoments, x, order=order), dx)


def test_batch_moments_name_a_bad_argument(client):
    with pytest.raises(bnserve.InvalidArgument, match=r"^order: expected .*, got None"):
        caffe2.batch_moments(client, np.ones((2, 3)), order=None)
    with pytest.raises(bnserve.InvalidArgument, match=r"^dvar: expected shape \(3,\), got .*2"):
        caffe2.batch_moments_gradient(client, np.ones(3), np.ones(2), np.ones((2, 3)))
