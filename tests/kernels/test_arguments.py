"""A bad argument is refused by name, before anything is written."""

import numpy as np
import pytest
import torch

import bnserve_kernels as kernels
from bnserve_kernels import GradientSums, InvalidArgument
from tests.kernels.verify import normal, same_bits

X, ONES = normal((4, 3, 5)), np.ones(3)
STATISTICS = {"mean": ONES, "variance": ONES}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": None}, "x: expected dtype .* got None"),
        ({"x": X.astype(np.complex64)}, "x: expected dtype .* got complex64"),
        ({"x": [[1, 2], [3]]}, "x: expected an array"),
        ({"x": np.ma.masked_array(X)}, "x: expected a plain array"),
        ({"x": ONES}, r"axes: expected .* rank 1 .* got 1"),
        ({"axes": -4}, "axes: expected .* rank 3 .* got -4"),
        ({"axes": (1, -2)}, "axes: expected distinct"),
        ({"axes": 1.0}, "axes: expected an integer"),
        ({"axes": None}, "axes: expected an integer"),
        ({"scale": np.ones(4)}, r"scale: expected shape \(3,\).* got shape \(4,\)"),
        ({"bias": 1.0}, r"bias: expected shape \(3,\).* got shape \(\)"),
        ({"bias": ["a", "b", "c"]}, "bias: expected dtype"),
        ({"mean": ONES}, "mean and variance: expected both or neither"),
        ({"variance": ONES}, "mean and variance: expected both or neither"),
        ({"mean": np.ones((3, 1)), "variance": ONES}, "mean: expected shape"),
        ({"epsilon": -1e-5}, "epsilon: expected a finite number ≥ 0, got -1e-05"),
        ({"epsilon": float("nan")}, "epsilon: expected .* got nan"),
        ({"epsilon": float("inf")}, "epsilon: expected .* got inf"),
        ({"epsilon": "small"}, "epsilon: expected .* got 'small'"),
        ({"mask": np.ones(5)}, "mask: expected dtype bool, got float64"),
        ({"mask": np.ones(3, bool)}, r"mask: expected a shape that broadcasts .* \(3,\)"),
        ({"mask": np.ones((1, 4, 3, 5), bool)}, "mask: expected a shape that broadcasts"),
        ({"out": np.empty((4, 3), np.float32)}, "out: expected the shape of x"),
        ({"out": np.empty(X.shape)}, "out: expected dtype float32, got float64"),
        ({"out": np.broadcast_to(X, X.shape)}, "out: expected a writable array"),
        ({"out": X.tolist()}, "out: expected .* got list"),
        ({"device": "tpu"}, "device: expected 'cpu' or 'cuda', got 'tpu'"),
    ],
)
def test_forward_names_the_bad_argument(arguments, message, device):
    with pytest.raises(InvalidArgument, match=message):
        kernels.forward(**{"x": X, "device": device, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dy": None}, "dy: expected an array, got None"),
        ({"dy": X[:2]}, r"dy: expected the shape of x, \(4, 3, 5\), got shape \(2, 3, 5\)"),
        ({"mean": None}, "mean: expected .* got None"),
        ({"variance": ONES[:2]}, "variance: expected shape"),
        ({"sums": GradientSums(-1, ONES, ONES)}, "sums.count: expected whole numbers"),
        ({"sums": GradientSums(5, ONES[:1], ONES)}, "dscale: expected shape"),
        ({"recenter": True, "training": False}, "training: expected True"),
    ],
)
def test_backward_names_the_bad_argument(arguments, message, device):
    with pytest.raises(InvalidArgument, match=message):
        kernels.backward(**{"x": X, "dy": X, **STATISTICS, "device": device, **arguments})


@pytest.mark.simulator
@pytest.mark.parametrize(
    "operation",
    [
        kernels.forward,
        lambda x, out, **given: kernels.gradient_sums(x, x, **given),
        lambda x, **given: kernels.backward(x, x, **given),
        lambda x, **given: kernels.backward(x, x, sums=GradientSums(9, ONES, ONES), **given),
    ],
)
def test_a_negative_variance_is_refused_before_anything_is_written(operation, device):
    out = np.full_like(X, 7)
    with pytest.raises(InvalidArgument, match="variance: expected values ≥ 0, got -2"):
        operation(X, mean=ONES, variance=[1, np.nan, -2], out=out, device=device)
    assert (out == 7).all()


@pytest.mark.parametrize(
    "scale",
    [
        [1, 2, 3],
        np.array([1, 2, 3], np.float16),
        np.array([1, 2, 3], np.float32),
        np.array([1, 2, 3], ">f8"),
        np.array([3.0, 2.0, 1.0])[::-1],
        np.array([1.0, 0.0, 2.0, 0.0, 3.0])[::2],
        np.frombuffer(b"?" + np.array([1.0, 2.0, 3.0]).tobytes(), offset=1),
        torch.tensor([1.0, 2.0, 3.0], requires_grad=True),
    ],
)
def test_a_vector_may_come_in_any_form(scale, device):
    y = kernels.forward(
        np.ones((1, 3)), mean=0 * ONES, variance=ONES, scale=scale, epsilon=0, device=device
    ).y
    assert y.tolist() == [[1, 2, 3]]


def test_a_torch_bfloat16_tensor_is_read_as_it_is(device):
    y = kernels.forward(torch.tensor([[1.0], [3.0]], dtype=torch.bfloat16), device=device).y
    assert y.dtype.name == "bfloat16" and y.tolist() == [[-1], [1]]


def test_inputs_are_left_as_they_were(device):
    x, vector = X.copy(), ONES.copy()
    kernels.forward(x, mean=vector, variance=vector, scale=vector, bias=vector, device=device)
    kernels.backward(x, x, vector, vector, scale=vector, device=device)
    assert same_bits(x, X) and same_bits(vector, ONES)
