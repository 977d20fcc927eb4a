"""PyTorch's tensors and streams on a real GPU."""

import numpy as np
import pytest
import torch

import bnserve_kernels as kernels
from bnserve_kernels import InvalidArgument

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for it"),
]
BUSY_CYCLES = 200_000_000


def expected_y(x, scale=None):
    return torch.nn.functional.batch_norm(x.double(), None, None, scale, training=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_parameters_and_tensors_of_any_dtype_and_order(order, dtype):
    x = torch.randn(8, 24, 7, 7, device="cuda").to(dtype, memory_format=order).requires_grad_()
    scale = torch.nn.Parameter(torch.rand(24, device="cuda"))
    for _ in range(2):
        y = kernels.forward(x, scale=scale, device="cuda").y
        y = torch.as_tensor(y.view(f"i{dtype.itemsize}"), device="cuda").view(dtype)
        assert y.stride() == x.stride()
        torch.testing.assert_close(y, expected_y(x, scale.double()).to(dtype))


def test_a_misaligned_tensor_like_an_earlier_aligned_one():
    room = torch.randn(65, device="cuda")
    for x in (room[:64].view(8, 8), room[1:].view(8, 8)):
        y = torch.as_tensor(kernels.forward(x, device="cuda").y, device="cuda")
        torch.testing.assert_close(y, expected_y(x).float())


@pytest.mark.parametrize("through", ["torch", "the array interface"])
def test_a_call_takes_its_turn_on_the_callers_stream_without_waiting_for_it(through):
    values, stream = torch.randn(4000, 64, device="cuda"), torch.cuda.Stream()
    x, y = torch.zeros_like(values), torch.zeros_like(values)

    def described(tensor):
        interface = {**tensor.__cuda_array_interface__, "version": 3, "stream": stream.cuda_stream}
        return (
            tensor
            if through == "torch"
            else type("A", (), {"__cuda_array_interface__": interface})()
        )

    kernels.forward(x, out=y, device="cuda")
    y.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        seen = torch.empty_like(y)
        torch.cuda._sleep(BUSY_CYCLES)
        x.copy_(values)
        kernels.forward(described(x), out=described(y), device="cuda")
        assert not stream.query()
        seen.copy_(y)
    stream.synchronize()
    torch.testing.assert_close(seen, expected_y(values).float())


def test_a_repeated_call_on_another_stream_still_waits_for_it():
    x = torch.zeros(100, 8, device="cuda")
    kernels.moments(x, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(3)
        assert (np.asarray(kernels.moments(x, device="cuda").mean) == 3).all()


def test_a_changed_tensor_is_read_afresh_and_a_subclass_is_served():
    x, scale = torch.randn(6, 4, 4, device="cuda"), torch.rand(4, device="cuda")
    subclass = type("Subclass", (torch.Tensor,), {})
    for change in (lambda: x, lambda: x.transpose_(1, 2), lambda: x[:3], x.double) * 2:
        for tensor in (changed := change(), changed.as_subclass(subclass)):
            y = torch.as_tensor(
                kernels.forward(tensor, scale=scale, device="cuda").y, device="cuda"
            )
            torch.testing.assert_close(y, expected_y(changed, scale.double()).to(y.dtype))
    with pytest.raises(InvalidArgument, match="scale: expected shape"):
        kernels.forward(x, scale=scale[:3], device="cuda")


@pytest.mark.parametrize("change", [torch.Tensor.to_sparse, torch.Tensor.cfloat])
def test_a_tensor_that_the_kernels_cannot_read_is_refused(change):
    with pytest.raises(InvalidArgument, match="x: expected a strided tensor"):
        kernels.moments(change(torch.ones(3, 3, device="cuda")), device="cuda")


@pytest.mark.parametrize("shape", [(2**28 + 2**13, 8), (1, 2, 2**30 + 2**15), (2**20 + 32, 4, 512)])
def test_more_than_two_billion_elements_in_both_directions(shape):
    x = torch.zeros(shape, dtype=torch.float16, device="cuda")
    last = (slice(-1, None), slice(None), slice(-8, None))[: len(shape)]
    x[last] = 1
    share = x[last][:, 0].numel() / (x.numel() / shape[1])
    result = kernels.forward(x, epsilon=1.0, device="cuda")
    np.testing.assert_allclose(result.variance, share * (1 - share), rtol=1e-12)
    grads = kernels.backward(x, x, result.mean, result.variance, epsilon=1.0, device="cuda")
    assert (np.asarray(grads.dbias) == x[last][:, 0].numel()).all()
    assert torch.equal(torch.as_tensor(result.y, device="cuda"), x)
    assert torch.equal(torch.as_tensor(grads.dx, device="cuda"), x)
