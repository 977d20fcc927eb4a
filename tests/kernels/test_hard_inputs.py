"""Inputs that have broken other implementations, and their relatives."""

import ml_dtypes
import numpy as np
import pytest

import bnserve_kernels as kernels
from bnserve_kernels import machine
from testing import reference
from tests.kernels import verify
from tests.kernels.verify import channels_last, normal, same_bits

every_dtype = pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
both_layouts = pytest.mark.parametrize("layout", [np.ascontiguousarray, channels_last])


def column(values, dtype=np.float32):
    return np.array(values, dtype).reshape(-1, 1)


@pytest.mark.simulator
def test_a_small_spread_about_a_large_mean(device):
    result = kernels.forward(column([9999, 10001] * 4), device=device)
    assert result.variance == 1
    np.testing.assert_allclose(result.y, column([-0.999995, 0.999995] * 4), rtol=1e-6)


def test_noise_on_a_large_offset(device):
    x = normal((100000, 8), offset=1e4)
    assert abs(verify.forward(x, device).y - reference.forward(x).y).max() < 1e-5


@both_layouts
@pytest.mark.parametrize("values", [(0.1, 0.3), (1e9 + 0.1, 1e9 + 0.3), (-1 / 3, 1 / 7)])
@pytest.mark.parametrize("shape", [(8, 2, 20000), (700, 4, 63)], ids=str)
def test_long_two_valued_float64_data_does_not_drift(shape, values, layout, device):
    x = np.where(normal(shape) > 0.5, *values)
    verify.step(layout(x), device)


@both_layouts
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("outliers", [1, 64])
def test_the_first_values_may_be_far_from_the_rest(outliers, dtype, layout, device):
    x = normal((2, 3, 30000), dtype, spread=1e-3)
    x[:, :, :outliers] = 1e4
    verify.forward(layout(x), device)


@pytest.mark.generic_cpu
@every_dtype
@pytest.mark.parametrize("shape", [(262144, 4), (7, 4, 1000)], ids=str)
@pytest.mark.parametrize("value", [1001, 0.1])
def test_constant_data_gives_the_bias_exactly(value, shape, dtype, device):
    x, bias = np.full(shape, value, dtype), np.array([0.0, 0.5, -3.0, 100.0])
    result = kernels.forward(x, bias=bias, device=device)
    assert (result.mean == float(x.flat[0])).all() and (result.variance == 0).all()
    assert (np.moveaxis(result.y, 1, -1) == bias.astype(dtype)).all()


@pytest.mark.generic_cpu
@pytest.mark.parametrize(("value", "dtype"), [(0.1, "f8"), (1e200, "f8"), (3e38, "f4")])
def test_constant_data_behind_a_long_mask_gives_the_bias_exactly(value, dtype, device):
    x, mask = np.full((5001, 2), value, dtype), np.arange(5001)[:, None] > 4900
    result = kernels.forward(x, mask=mask, bias=[2, 3], device=device)
    assert (result.mean == x[0]).all() and (result.variance == 0).all()
    assert (result.y == mask * [2, 3]).all()


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [1e19, 1e30, 1e37, None], ids="{}".format)
def test_huge_values_do_not_overflow(size, dtype, device):
    size = dtype(size or ml_dtypes.finfo(dtype).max)
    result = verify.step(column([size, -size] * 2, dtype), device)
    assert result.variance == pytest.approx(float(size) ** 2, rel=1e-15)
    y = kernels.forward(column([size, -size] * 2, dtype), device=device).y
    np.testing.assert_allclose(y.astype(float), column([1, -1] * 2), rtol=3e-7)
    verify.step(column([size] * 40 + [-size], dtype), device)


@pytest.mark.generic_cpu
@both_layouts
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_channels_of_every_magnitude_side_by_side(dtype, layout, device):
    sizes = 10.0 ** np.arange(-38, 38).reshape(-1, 1)
    x = layout((normal((4, len(sizes), 20), np.float64, offset=2) * sizes).astype(dtype))
    for scale in (1.0, 1e-38, 1e-44, 1e30):
        result = verify.forward(x, device, scale=np.full(len(sizes), scale), epsilon=0.0)
    dy = layout((normal(x.shape, np.float64, seed=1) * sizes).astype(dtype))
    for training in (True, False):
        verify.backward(x, dy, result.mean, result.variance, device, epsilon=0.0, training=training)


@pytest.mark.simulator
def test_denormal_data_is_normalized(device):
    verify.forward(column([1e-45, 4e-45, 0, 7e-44]), device, epsilon=0.0)


@pytest.mark.simulator
def test_given_statistics_may_lie_outside_the_range_of_the_data(device):
    given = {"mean": np.array([1e100, -1e39, 1e-60]), "variance": np.array([1e200, 1e78, 1e-60])}
    verify.forward(normal((20, 3)), device, epsilon=0.0, **given)


@pytest.mark.simulator
def test_float16_whose_squares_overflow(device):
    result = kernels.forward(column([300, -300] * 2, np.float16), device=device)
    assert result.variance == 90000 and (result.y == column([1, -1] * 2)).all()


@pytest.mark.simulator
def test_two_bfloat16_values(device):
    x = np.array([[[1.3047, 0.8789]]], ml_dtypes.bfloat16)
    assert kernels.forward(x, device=device).y.tolist() == [[[1, -1]]]


@pytest.mark.generic_cpu
@pytest.mark.parametrize("dtype", reference.DTYPES[:2], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1.5, 2.0**-9, 1 + 2.0**-11])
def test_every_half_precision_value_is_read_and_rounded_to_nearest_even(scale, dtype, device):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    y = kernels.forward(x, mean=[0], variance=[1], scale=[scale], epsilon=0, device=device).y
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * np.float32(scale)).astype(dtype)
        np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


@pytest.mark.generic_cpu
@pytest.mark.simulator
@every_dtype
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("row", [0, 3])
def test_a_value_that_is_not_finite_spoils_only_its_own_channel(row, poison, dtype, device):
    x = normal((4, 2), dtype)
    x[row, 0] = poison
    result, expected = kernels.forward(x, device=device), reference.forward(x)
    reference.assert_within(result.y[:, 1], expected.y[:, 1], expected.tolerance[:, 1])
    assert np.isnan(result.y[:, 0].astype(float)).all()
    assert not np.isfinite(result.mean[0]) and np.isnan(result.variance[0])


@every_dtype
@pytest.mark.parametrize("name", ["mean", "variance", "scale", "bias"])
def test_a_nan_with_every_payload_bit_set_stays_nan(name, dtype, device):
    given = {"mean": [0], "variance": [1], name: np.array([2**63 - 1]).view(np.float64)}
    y = kernels.forward(normal((20, 1), dtype), device=device, **given).y
    assert np.isnan(y.astype(np.float32)).all()


@pytest.mark.simulator
def test_gradients_with_given_statistics_ignore_what_x_holds(device):
    x, dy = column([np.nan, np.inf] * 20), column([3] * 40)
    gradients = kernels.backward(x, dy, [0], [4], epsilon=0, training=False, device=device)
    assert (gradients.dx == 1.5).all() and gradients.dbias == 120


@pytest.mark.simulator
@pytest.mark.parametrize("shape", [(0, 5, 9), (4, 5, 0), (4, 0, 9)], ids=str)
def test_an_empty_batch_gives_an_empty_output(shape, device):
    result = verify.step(np.empty(shape, np.float32), device)
    assert result.y.shape == shape and result.mean.shape == shape[1:2]


@pytest.mark.simulator
def test_one_value_per_channel_gives_the_bias(device):
    y = kernels.forward(normal((1, 3, 1, 1)), bias=[1, 2, 3], device=device).y
    assert y.ravel().tolist() == [1, 2, 3]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "arrange",
    [
        channels_last,
        lambda dy: np.broadcast_to(dy[:1, :, :1], dy.shape),
        lambda dy: dy[::-1, ::-1, ::-1, ::-1],
        read_only,
        lambda dy: dy.astype(">f4"),
    ],
    ids=["channels last", "broadcast", "reversed", "read-only", "big-endian"],
)
def test_the_strides_of_dy_do_not_change_the_gradients(arrange, device):
    x, dy = normal((4, 3, 5, 6)), arrange(normal((4, 3, 5, 6), seed=1))
    own = kernels.moments(x, device=device)
    actual = kernels.backward(x, dy, own.mean, own.variance, device=device)
    expected = verify.backward(x, np.array(dy, "f4", order="C"), own.mean, own.variance, device)
    for name in ("dx", "dscale", "dbias"):
        assert same_bits(getattr(actual, name), getattr(expected, name))


def test_channels_last_with_65_channels(device):
    verify.step(normal((1, 100, 100, 65)), device, axes=-1)


@both_layouts
@pytest.mark.parametrize("channels", [1, 3, 7, 17, 4099])
def test_awkward_channel_counts(channels, layout, device):
    verify.step(layout(normal((2, channels, 3, 7))), device)


@pytest.mark.skipif(machine.memory_limit() < 6 << 30, reason="needs 4 GiB of memory for one tensor")
def test_more_than_two_billion_elements(device):
    x = np.zeros(2**31 + 2**16, np.float16)
    x[2**31 :] = 1
    share = 2**16 / x.size
    columns = kernels.moments(x.reshape(-1, 2), device=device)
    assert columns.count == x.size // 2
    np.testing.assert_allclose(columns.variance, share * (1 - share), rtol=1e-12)

    result = kernels.forward(x, axes=(), epsilon=0, out=x, device=device)
    assert result.count == x.size and result.mean == pytest.approx(share, rel=1e-12)
    assert (x[2**31 :] == np.float16(np.sqrt(2**15))).all()
    assert (x[: 2**31 : 4099] == np.float16(-np.sqrt(2**-15))).all()


def test_two_counts_of_two_billion_merge():
    a, b = (kernels.Moments(2**31, np.array([mean]), np.array([1.0])) for mean in (0.0, 2.0))
    both = a + b
    assert (both.count, both.mean, both.variance) == (2**32, 1, 2)


@pytest.mark.simulator
@both_layouts
def test_dead_channels_with_denormal_variance_and_scales(layout, device):
    x = layout(normal((2, 4, 5, 5), spread=1000))
    scale = np.array([1e-45, 3e-41, 1.0, 0.0])
    given = {"mean": np.full(4, 1e-42), "variance": np.full(4, 6e-45), "scale": scale}
    verify.forward(x, device, **given)
    verify.backward(x, x, device=device, training=False, **given)


def test_inference_gradient_does_not_subtract_the_batch_average(device):
    x, dy = normal((2, 3)), np.ones((2, 3), np.float32)
    dx = kernels.backward(x, dy, [0] * 3, [1] * 3, training=False, device=device).dx
    np.testing.assert_allclose(dx, 0.999995, rtol=2e-7)


@pytest.mark.simulator
@pytest.mark.parametrize("hidden", [0, np.nan, np.inf])
def test_masked_values_reach_neither_statistics_nor_gradients(hidden, device):
    x = column([1, 2, 3, 4, 5] + [hidden] * 5)
    mask = np.arange(10)[:, None] < 5
    result = kernels.forward(x, mask=mask, device=device)
    assert (result.count, result.mean, result.variance) == (5, 3, 2)
    gradients = verify.backward(x, x * x, result.mean, result.variance, device, mask=mask)
    assert not result.y[5:].any() and not gradients.dx[5:].any()


@pytest.mark.simulator
def test_a_mask_gives_each_channel_its_own_count(device):
    mask = np.array([[True, False, False], [True, True, False]])
    result = kernels.moments([[1, 2, 3], [5, 6, 7]], mask=mask, device=device)
    assert result.count.tolist() == [2, 1, 0]
    assert result.mean.tolist() == [3, 6, 0] and result.variance.tolist() == [4, 0, 0]


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("shards", "expected"), [([[0, 2], [10] * 6], (8, 7.75, 15.4375)), ([[], [1], [3]], (2, 2, 1))]
)
def test_unequal_and_empty_shards_merge(shards, expected, device):
    first, *rest = (kernels.moments(column(shard), device=device) for shard in shards)
    merged = sum(rest, first)
    assert (merged.count, merged.mean, merged.variance) == expected
