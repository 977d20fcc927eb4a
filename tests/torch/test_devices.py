"""Layers on a GPU, and what can be checked of that path without one."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bnserve.torch import buffers, internals, kernels, push, synced
from bnserve_kernels.results import Moments
from tests.torch.nets import assert_stored, checkpoint_of, conv_net, images, train

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and torch built for it"
)


@pytest.fixture
def waits(monkeypatch):
    """Makes every layer act as on a device without our kernels, and lists the waits for it."""
    seen = []
    monkeypatch.setattr(internals, "EXPORTER", 0)
    monkeypatch.setattr(buffers, "_wait_for", seen.append)
    return seen


def test_a_pass_on_a_device_waits_once_and_keeps_every_rule(
    local, stored, waits, other_client, model
):
    plain = conv_net()
    served = local(copy.deepcopy(plain))
    waits.clear()
    assert_close(*train(plain, served, steps=3))
    assert len(waits) == 3

    state = checkpoint_of(conv_net())
    for change in (
        lambda net: net.load_state_dict(state),
        lambda net: net[4].running_var.data.mul_(2),
    ):
        change(plain), change(served)
        train(plain, served)
        assert_close(dict(served.named_buffers()), dict(plain.named_buffers()))
        assert_stored(stored(), plain)

    other_client.session(model, "4").set(mean=[1, 2, 3, 4])
    assert served.eval().float()[4].running_mean.tolist() == [1, 2, 3, 4]


def test_a_pass_on_a_device_that_skips_a_layer_ends_in_backward(local, stored, waits):
    served = local(conv_net())
    served[:2](images()).sum().backward()
    assert [state.batches for state in stored().values()] == [2, 1]


@pytest.mark.parametrize("size", [0, 3])
def test_a_synced_shard_in_torchs_operators_agrees_with_one_in_our_kernels(size):
    x, dy = torch.randn(2, size, 4, 5, dtype=torch.float64)
    weight, bias, mean, variance = torch.rand(4, 4, dtype=torch.float64)
    batch, results = Moments(40, mean.numpy(), variance.numpy()), []
    for shard in (synced._KernelShard(x), synced._OperatorShard(x)):
        own, sums = shard.moments(), shard.gradient_sums(dy, batch, 0.1)
        y, dx = (
            shard.normalize(batch, weight, bias, 0.1),
            shard.input_gradient(dy, batch, weight, 0.1, sums),
        )
        results.append(
            [own.count, own.mean, own.variance, sums.count, sums.dscale, sums.dbias, y, dx]
        )
    assert_close(*results)


def check_cuda_kernel(device):
    """Compare the CUDA back end's calls with torch's operators, in training and in inference."""
    from bnserve_kernels.layout import layout_of

    x, dy = torch.randn(2, 2, 4, 2, 2, device=device)
    weight, bias, *given = torch.rand(4, 4, device=device) + 0.5
    x = x.contiguous(memory_format=torch.channels_last)
    layout = layout_of(x.shape, tuple(4 * s for s in x.stride()), x.cpu().numpy().dtype, 1)
    kernel = kernels.CudaKernel(layout, x.stride(), x.device)
    for training in (True, False):
        mean, variance = (None, None) if training else given
        y, statistics, count = kernel.forward(x, (weight, bias, mean, variance), 0.1)
        gradients = kernel.backward(x, weight, bias, statistics, 0.1, training, dy)

        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
        expected = nn.functional.batch_norm(
            leaves[0], mean, variance, *leaves[1:], training, eps=0.1
        )
        assert_close(
            (y, gradients, count), (expected, torch.autograd.grad(expected, leaves, dy), 8)
        )
        if training:
            assert_close(
                tuple(statistics[[1, 0]]), torch.var_mean(x.double(), (0, 2, 3), correction=0)
            )
    assert kernel.forward(x[:1], (weight, bias, None, None), 0.1) is None
    assert kernel.forward(x, (weight[:3], bias, None, None), 0.1) is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs numba-cuda")
def test_the_cuda_kernels_run_on_torchs_memory_in_the_simulator():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = [sys.executable, "-m", __name__]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)


@pytest.mark.gpu
@needs_gpu
def test_the_cuda_kernels_run_on_torchs_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        check_cuda_kernel("cuda")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_net_on_a_gpu_matches_its_twin_and_sends_no_activation_to_the_host(
    local, stored, monkeypatch, has_kernels
):
    if not has_kernels:
        monkeypatch.setattr(kernels, "kernel_for", lambda *_: None)
    plain, x = conv_net().cuda(), torch.randn(64, 2, 64, 64, dtype=torch.float64, device="cuda")
    served, copied, wait = local(copy.deepcopy(plain)), [], buffers._wait_for
    monkeypatch.setattr(buffers, "_wait_for", lambda device: (copied.append(device), wait(device)))

    with torch.profiler.profile(record_shapes=True) as profile:
        outputs = [net(x) for net in (served, plain)]
        for y in outputs:
            y.sin().mean().backward()

    copies = [e.input_shapes[0] for e in profile.events() if e.name == "aten::_to_copy"]
    assert len(copied) == 1
    assert all(len(shape) < 4 for shape in copies)
    assert_close(*outputs)
    assert_close(*([p.grad for p in net.parameters()] for net in (served, plain)))
    push(served)
    assert_stored(stored(), plain, affine=True)


if __name__ == "__main__":
    # The simulated GPU's memory is the host's, so CPU tensors can stand in.
    torch._C._cuda_getCurrentRawStream, kernels._is_capturing = lambda _: 0, lambda: False
    check_cuda_kernel("cpu")
