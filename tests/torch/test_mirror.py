"""A layer's buffers and its session follow each other."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve

NINE_ELEVEN = torch.tensor([[9.0], [11.0]])


@pytest.fixture
def layer(convert):
    return convert(nn.BatchNorm1d(1))


@pytest.fixture
def bn(layer, client, model):
    return client.session(model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.running_mean.fill_(5),
        lambda layer: layer.running_var.data.mul_(3),
        lambda layer: setattr(layer, "running_mean", torch.tensor([7.0])),
        lambda layer: layer.num_batches_tracked.fill_(9),
        lambda layer: setattr(layer, "momentum", 0.5),
        lambda layer: setattr(layer, "momentum", None),
        lambda layer: setattr(layer, "eps", 0.5),
        lambda layer: layer.reset_running_stats(),
        lambda layer: layer.load_state_dict({"running_var": torch.tensor([4.0])}, strict=False),
    ],
    ids=["fill", "data", "replace", "batches", "momentum", "cumulative", "eps", "reset", "load"],
)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_an_edit_reaches_the_session(twins, client, model, edit, momentum):
    plain, served = twins(nn.BatchNorm1d(1, momentum=momentum))
    outputs = []
    for net in (served, plain):
        net(NINE_ELEVEN)
        edit(net)
        outputs.append((net(2 * NINE_ELEVEN), net.eval()(NINE_ELEVEN), net.state_dict()))

    assert_close(*outputs)
    state = client.session(model).state()
    expected = [buffer.item() for buffer in plain.buffers()]
    assert [state.mean[0], state.variance[0], state.batches] == pytest.approx(expected)


def test_a_frozen_session_holds_the_buffers_still(layer, bn):
    bn.freeze()
    assert layer(NINE_ELEVEN)[1].item() == pytest.approx(1, abs=1e-4)
    assert (layer.running_mean, layer.num_batches_tracked) == (0, 0)


@pytest.mark.parametrize("publish", [bnserve.torch.push, nn.Module.eval, nn.Module.state_dict])
def test_scale_and_bias_are_published_once_they_have_changed(layer, bn, publish):
    nn.init.constant_(layer.bias, 2)
    layer(NINE_ELEVEN)
    assert bn.state().bias == 0
    publish(layer)
    version = bn.state().version
    publish(layer)
    assert (bn.state().bias, bn.state().version) == (2, version)


def test_only_push_overwrites_another_clients_scale_with_an_unchanged_one(layer, bn):
    bn.set(scale=[5])
    layer.eval().state_dict()
    assert (bn.state().scale, layer.weight) == (5, 1)
    bnserve.torch.push(layer)
    assert bn.state().scale == 1


def test_a_deleted_session_fails_the_forward(layer, bn):
    bn.delete()
    with pytest.raises(bnserve.NotFound):
        layer(NINE_ELEVEN)
