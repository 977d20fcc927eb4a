"""Converted nets on a real GPU, against plain PyTorch there."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve
from testing.resnet import ResNet18
from tests.torch.nets import assert_stored, checkpoint_of, conv_net

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for it"),
]
ORDERS = [torch.contiguous_format, torch.channels_last]
BUSY_CYCLES = 100_000_000
# Each needs blocks that wait for each other: in a strip, through mergers, and over many waves.
WAITING = [(40, 3, 1000), (5000, 64), (1_500_001, 3), (70, 100, 1024), (64, 2, 65536), (40, 60000)]


def images(*shape, order=torch.contiguous_format):
    return torch.randn(shape, dtype=torch.float64, device="cuda").to(memory_format=order)


def step(net, x):
    """Take a step of gradient descent. Returns y and all the gradients."""
    net.zero_grad()
    x = x.clone().requires_grad_()
    y = net(x)
    y.sin().mean().backward()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter -= 0.01 * parameter.grad
    return y.detach(), x.grad, [parameter.grad for parameter in net.parameters()]


def assert_same_steps(plain, served, shape, order=torch.contiguous_format, steps=2):
    for _ in range(steps):
        x = images(*shape, order=order)
        ours, theirs = step(served, x), step(plain, x)
        assert_close(ours, theirs)
        assert ours[0].stride() == theirs[0].stride()
    assert_close(dict(served.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_a_resnet_trains_evaluates_and_fine_tunes_like_its_twin(convert, stored, order):
    plain = ResNet18(10, 8).to("cuda", torch.float64, memory_format=order)
    served, shape = convert(copy.deepcopy(plain)), (8, 3, 64, 64)
    assert_same_steps(plain, served, shape, order)
    plain.eval(), served.eval()
    assert_stored(stored(), plain, affine=True)
    with torch.inference_mode():
        x = images(*shape, order=order)
        assert_close(served(x), plain(x))
    assert_same_steps(plain, served, shape, order)


def test_a_job_resumes_from_its_checkpoint_and_moves_between_devices(convert, stored):
    plain = conv_net()
    served, shape = convert(copy.deepcopy(plain)).cuda(), (4, 2, 9, 9)
    assert_same_steps(plain.cuda(), served, shape)
    checkpoint = checkpoint_of(served)
    step(served, images(*shape))
    bnserve.torch.revert(served)

    resumed = conv_net().cuda()
    resumed.load_state_dict(checkpoint)
    convert(resumed, state="module")
    assert_same_steps(plain, resumed, shape)
    assert_stored(stored(), plain)
    assert_close(resumed.cpu().state_dict(), plain.cpu().state_dict())


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_is_within_its_roundings_of_float64(convert, dtype, order, autocast):
    exact = nn.BatchNorm2d(24).to("cuda", torch.float64)
    served = convert(copy.deepcopy(exact).to(torch.float32 if autocast else dtype))
    x, dy = (images(16, 24, 14, 14, order=order).to(dtype).requires_grad_() for _ in range(2))
    tolerance = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 2 * torch.finfo(dtype).eps}
    for training in (True, False):
        with torch.autocast("cuda", dtype, enabled=autocast):
            y = served.train(training)(x)
        expected = exact.train(training)(x.double())
        ours = torch.autograd.grad(y, (x, *served.parameters()), dy)
        theirs = torch.autograd.grad(expected, (x, *exact.parameters()), dy.double())
        assert (y.dtype, y.stride(), ours[1].dtype) == (dtype, x.stride(), served.weight.dtype)
        assert_close((y, ours), (expected, theirs), check_dtype=False, **tolerance)
        assert_close(served.state_dict(), exact.state_dict(), check_dtype=False, **tolerance)


def test_a_net_trains_on_other_streams_behind_slow_work(convert):
    plain = conv_net().cuda()
    served = convert(copy.deepcopy(plain))
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        values = images(32, 2, 64, 64)
        expected, x = step(plain, values), torch.zeros_like(values)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            actual = step(served, x.copy_(values))
        stream.synchronize()
        assert_close(actual, expected)
    assert_close(served.state_dict(), plain.state_dict())


def untracked(local, shape):
    plain = nn.BatchNorm1d(shape[1]).to("cuda", torch.float64)
    served = local(nn.ModuleDict({str(shape): copy.deepcopy(plain)}))[str(shape)]
    plain.track_running_stats = served.track_running_stats = False
    return plain, served


def both_passes(layer, x, dy):
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)


def test_kernels_whose_blocks_wait_for_each_other_can_share_the_gpu(local):
    cases = [(*untracked(local, s), images(*s).requires_grad_(), images(*s)) for s in WAITING]
    streams, results = [torch.cuda.Stream(priority=-n) for n in range(4)], []
    torch.cuda.synchronize()
    for (_, served, x, dy), stream in zip(cases * 8, itertools.cycle(streams)):
        with torch.cuda.stream(stream):
            results.append(both_passes(served, x, dy))
    torch.cuda.synchronize()
    assert_close(results, [both_passes(plain, x, dy) for plain, _, x, dy in cases] * 8)


@pytest.mark.parametrize("multiprocessors", [8, 24])
def test_a_green_context_of_few_multiprocessors_gives_the_same_bits(local, multiprocessors):
    from cuda.bindings import driver as cu

    from bnserve_kernels.cuda.target.driver import checked

    cases = [(untracked(local, s)[1], images(*s).requires_grad_(), images(*s)) for s in WAITING]
    whole = [both_passes(*case) for case in cases]
    torch.cuda.synchronize()
    sms = checked(*cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts = checked(*cu.cuDevSmResourceSplitByCount(1, sms, 0, multiprocessors))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(
        *cu.cuGreenCtxCreate(checked(*cu.cuDevResourceGenerateDesc(parts, 1)), 0, flags)
    )
    stream = checked(*cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        part = [both_passes(*case) for case in cases]
        torch.cuda.current_stream().synchronize()
    assert_close(part, whole, rtol=0, atol=0)


def test_a_cuda_graph_replays_a_layer_that_tracks_nothing(local):
    (plain, served), x = untracked(local, WAITING[1]), images(*WAITING[1])
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        served(x)
        with torch.cuda.graph(graph):
            y = served(x)
        for offset in range(20):
            x.normal_(offset)
            graph.replay()
            assert_close(y, plain(x))


def test_a_synced_layer_runs_on_the_gpu(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "a").as_uri(), world_size=1, rank=0)
    try:
        plain = conv_net().cuda()
        assert_same_steps(plain, convert(copy.deepcopy(plain), sync=True), (4, 2, 9, 9))
    finally:
        torch.distributed.destroy_process_group()
