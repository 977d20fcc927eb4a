"""A converted layer computes what torch's own does."""

import copy
import ctypes
import importlib
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bnserve
from bnserve.torch import function, internals
from bnserve_kernels.cpu.jit import dlpack

NINE_ELEVEN = torch.tensor([[9.0], [11.0]])


def step(net, x, run=lambda net, x: net(x)):
    """The output, every gradient and the buffers after one pass."""
    x = x.clone().requires_grad_()
    y = run(net, x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    y.backward(dy.to(y.dtype))
    return y, x.grad, [p.grad for p in net.parameters()], dict(net.named_buffers())


def small_net():
    layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.BatchNorm1d(3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (nn.BatchNorm1d, (6, 3), {}),
        (nn.BatchNorm1d, (6, 3, 4), {"affine": False}),
        (nn.BatchNorm2d, (6, 3, 4, 5), {"momentum": None}),
        (nn.BatchNorm2d, (6, 3, 40, 50), {"bias": False, "eps": 0.1, "momentum": 0.3}),
        (nn.BatchNorm3d, (2, 3, 4, 5, 2), {"track_running_stats": False}),
        (nn.SyncBatchNorm, (6, 3, 4), {}),
    ],
)
def test_training_and_evaluation_match_torch(twins, kind, shape, options):
    plain, served = twins(kind(3, **options).double())
    for training in (True, True, False, True):
        x = torch.randn(shape, dtype=torch.float64) * 2 + 1
        actual, expected = (step(net.train(training), x) for net in (served, plain))
        assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    assert isinstance(served, nn.modules.batchnorm._BatchNorm if kind is nn.SyncBatchNorm else kind)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_output_has_the_dtype_and_memory_format_of_the_input(twins, dtype):
    plain, served = twins(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(inplace=True)))
    x = torch.randn(8, 4, 20, 30).to(dtype, memory_format=torch.channels_last)

    y, dx, gradients, buffers = step(served, x)

    expected = step(plain.double(), x.double(), lambda net, x: net(x).to(dtype))
    assert (y.dtype, y.stride(), dx.stride()) == (dtype, x.stride(), x.stride())
    assert_close((y, dx), (expected[0], expected[1].to(dtype)))
    assert_close(gradients, [gradient.float() for gradient in expected[2]])
    assert_close(buffers["0.running_var"], expected[3]["0.running_var"].float())


def test_autocast_runs_the_layer_in_the_precision_that_torch_does(twins):
    plain, served = twins(nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)))
    x = torch.randn(4, 2, 5, 5)

    def run(net, x):
        with torch.autocast("cpu"):
            return net(x)

    assert_close(step(served, x, run)[:2], step(plain, x, run)[:2], rtol=0.02, atol=0.02)


def test_gradients_accumulate_over_batches_calls_and_a_retained_graph(twins):
    plain, served = twins(small_net())

    def run(net, x):
        y = net(net(x))
        y.square().sum().backward(retain_graph=True)
        return y

    for x in torch.randn(2, 8, 3, dtype=torch.float64):
        assert_close(step(served, x, run), step(plain, x, run))


def test_a_layer_in_two_places_has_one_session(twins, client, model):
    shared = nn.BatchNorm1d(3).double()
    plain, served = twins(nn.Sequential(shared, nn.Tanh(), shared))
    x = torch.randn(8, 3, dtype=torch.float64)

    assert_close(step(served, x), step(plain, x))
    assert [(s.layer, s.batches) for s in client.model(model).layers()] == [("0", 2)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_does_not_count_its_batch_again(twins, reentrant):
    plain, served = twins(small_net())
    x = torch.randn(8, 3, dtype=torch.float64)

    actual = step(served, x, lambda net, x: checkpoint(net, x, use_reentrant=reentrant))

    assert_close(actual, step(plain, x))


def test_the_graph_does_not_hold_the_output(convert):
    y = convert(nn.BatchNorm1d(1))(NINE_ELEVEN)
    loss, storage = y.sum(), weakref.ref(y.untyped_storage())
    del y
    assert storage() is None
    loss.backward()


def test_overwriting_the_input_before_backward_is_torchs_usual_error(convert):
    x = NINE_ELEVEN.clone()
    y = convert(nn.BatchNorm1d(1))(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_empty_and_non_finite_batches_are_not_counted(convert):
    layer = convert(nn.BatchNorm1d(1))
    layer(torch.empty(0, 1)).sum().backward()
    with pytest.warns(bnserve.UpdateWarning):
        assert layer(torch.tensor([[1.0], [torch.inf]])).isnan().all()
    layer(NINE_ELEVEN)
    assert (layer.num_batches_tracked, layer.running_mean, layer.weight.grad) == (1, 1, 0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 3), "more than 1 value"),
        (torch.ones(2, 4), "channels"),
        (torch.ones(3), "2D or 3D"),
        (torch.ones(2, 3, dtype=torch.int64), "floating"),
    ],
)
def test_bad_input_is_a_value_error(convert, x, message):
    with pytest.raises(ValueError, match=message):
        convert(nn.BatchNorm1d(3))(x)


def test_tracking_can_be_switched_off_after_conversion(twins):
    plain, served = twins(nn.BatchNorm1d(3))
    x = torch.randn(8, 3)
    for change in ({"track_running_stats": False}, {"running_mean": None, "running_var": None}):
        for training in (True, False):
            for net in (plain, served):
                for name, value in change.items():
                    setattr(net.train(training), name, value)
            assert_close(step(served, x), step(plain, x))


def test_inference_mode_does_not_spoil_later_training(twins):
    plain, served = twins(nn.BatchNorm1d(3))
    x = torch.randn(8, 3)
    with torch.inference_mode():
        assert_close(served(x), plain(x))
        assert_close(served.eval()(x), plain.eval()(x))
    assert_close(step(served.train(), x), step(plain.train(), x))


@pytest.mark.parametrize("shape", [(8, 32, 30, 30), (50_000, 3)])
def test_a_local_layer_gives_the_same_bits_on_any_number_of_torchs_threads(client, model, shape):
    x, steps = torch.randn(shape), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        layer = nn.SyncBatchNorm(shape[1])
        steps.append(step(bnserve.torch.convert(layer, client, f"{model}{threads}", local=True), x))
    assert_close(steps[0][:2], step(nn.SyncBatchNorm(shape[1]), x)[:2], rtol=1e-4, atol=1e-4)
    assert_close(steps[1:], steps[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(9, 40, 12, 12), (8, 1100, 3, 3), (8, 1100, 4, 5), (50, 3, 9, 9)]
)
def test_inference_that_is_cut_by_rows_matches_torch(local, shape, channels_last):
    torch.set_num_threads(2)
    plain, x = nn.BatchNorm2d(shape[1]), torch.randn(shape)
    x = x.to(memory_format=torch.channels_last) if channels_last else x
    plain(x + torch.randn(shape[1], 1, 1))
    assert_close(
        step(local(copy.deepcopy(plain)).eval(), x), step(plain.eval(), x), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x[::2, :, 1:],
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, 1:],
        lambda x: x[:1].expand(4, -1, -1, -1),
        lambda x: x[:, :, 0].transpose(1, 2)[:, :3],
    ],
)
def test_any_strides_give_torchs_values_and_memory_format(twins, view):
    plain, served = twins(nn.SyncBatchNorm(3).double())
    x = torch.randn(4, 3, 5, 5, dtype=torch.float64)
    served(x), plain(x)
    actual, expected = (step(net, x, lambda net, x: net(view(x))) for net in (served, plain))
    assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()


def test_parameters_and_buffers_that_the_kernels_cannot_read_in_place(twins, stored):
    plain, served = twins(nn.BatchNorm1d(3).double())
    x = torch.randn(8, 3, dtype=torch.float64)
    for net in (plain, served):
        net(x)
    for tensor in (served.weight, served.running_var):
        tensor.data = tensor.data.repeat_interleave(2)[::2]

    assert_close(step(served, x), step(plain, x))
    assert_close(served.eval()(x), plain.eval()(x))
    assert stored()["default"].batches == 2


def test_a_layer_that_has_lost_channels_refuses_to_train_but_evaluates_and_reverts(local):
    layer = local(nn.BatchNorm1d(3, affine=False))
    layer(torch.randn(4, 3))
    layer.running_mean, layer.running_var = torch.ones(2), torch.ones(2)
    for channels in (2, 3):
        with pytest.raises(bnserve.InvalidArgument, match="3"):
            layer(torch.randn(4, channels))
    assert not layer.eval()(torch.ones(1, 2)).any()
    assert bnserve.torch.revert(layer).state_dict()["running_mean"].tolist() == [1, 1]


def test_a_checkpoint_that_tracks_only_while_recomputing_counts_once(twins, stored):
    plain, served = twins(small_net())
    for layer in (served[1], served[3]):
        layer.register_forward_pre_hook(
            lambda layer, _: setattr(layer, "track_running_stats", torch.is_grad_enabled())
        )

    for x in torch.randn(2, 8, 3, dtype=torch.float64):
        actual = step(served, x, lambda net, x: checkpoint(net, x, use_reentrant=True))
        assert_close(actual, step(plain, x))

    assert [state.batches for state in stored().values()] == [2, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ctypes, "CDLL"),
        (torch.Tensor, "__dlpack_c_exchange_api__"),
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C, "_is_tracing"),
        (torch.autograd.forward_ad, "_current_level"),
    ],
)
def test_layers_work_without_each_of_torchs_private_parts(local, stored, request, owner, name):
    request.addfinalizer(lambda: importlib.reload(internals))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        importlib.reload(internals)
    torch.set_num_threads(2)
    plain, x = nn.BatchNorm1d(40).double(), torch.randn(2000, 40, dtype=torch.float64)
    served = local(copy.deepcopy(plain))

    for training in (True, False):
        assert_close(step(served.train(training), x), step(plain.train(training), x))
    assert stored()["default"].batches == 1


def test_a_dlpack_exchange_api_of_another_form_is_not_called():
    assert dlpack.exporter_of(types.SimpleNamespace(__dlpack_c_exchange_api__=1234)) == 0


def test_a_function_is_applied_in_the_usual_way_if_torch_has_no_direct_one(monkeypatch):
    monkeypatch.setattr(torch.autograd, "Function", object)
    assert internals.direct_apply(function.Normalize) == function.Normalize.apply
