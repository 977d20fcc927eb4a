"""A layer's buffers and its session follow each other."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve
from tests.servers import wait_until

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


def test_loading_and_resetting_overrule_what_the_layer_has_not_seen(layer, bn):
    start = copy.deepcopy(layer.state_dict())
    for restart in (lambda: layer.load_state_dict(start), layer.reset_running_stats):
        bn.observe(NINE_ELEVEN)
        restart()
        assert (bn.state().mean, bn.state().batches) == (0, 0)
    assert layer.eval()(NINE_ELEVEN)[0].item() == pytest.approx(9, abs=1e-3)


def test_rounding_in_the_buffers_never_reaches_the_session(layer, bn):
    x = torch.tensor([[0.1], [0.7]], dtype=torch.float64)
    nn.init.constant_(layer.weight, 0.3)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        layer.eval().to(dtype).train()(x)
        assert layer.running_mean.dtype == dtype

    state = bn.state()
    assert state.mean == pytest.approx(0.4 * (1 - 0.9**4), rel=1e-14)
    assert (state.version, state.scale) == (1 + 1 + 4, torch.tensor(0.3).item())
    assert layer.running_mean.item() == state.mean


def test_other_clients_updates_show_in_the_buffers(layer, bn, server):
    bn.observe(NINE_ELEVEN)
    layer(NINE_ELEVEN)
    assert (layer.running_mean.item(), layer.num_batches_tracked) == (pytest.approx(1.9), 2)

    bn.configure(epsilon=3, decay=0.5)
    assert (layer.eval().eps, layer.momentum) == (3, 0.5)
    bn.set(mean=[1], variance=[1])
    assert (layer(NINE_ELEVEN)[0], layer.running_mean) == (4, 1)
    with server.connect() as other:
        other.session(bn.model).set(mean=[3])
    wait_until(lambda: layer(NINE_ELEVEN)[0] == 3)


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


def test_a_local_pass_is_acknowledged_when_it_returns(client, model):
    net = nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(3)))
    bnserve.torch.convert(net, client, model, local=True)[2].eval()
    net(NINE_ELEVEN)
    assert [summary.batches for summary in client.model(model).layers()] == [1, 1, 0]


def test_a_local_pass_that_skips_a_layer_loses_nothing(client, model):
    net = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    first, bn = bnserve.torch.convert(net, client, model, local=True)[0], client.session(model, "0")

    first(NINE_ELEVEN).sum().backward()
    assert bn.state().batches == first.num_batches_tracked == 1
    first(NINE_ELEVEN)
    wait_until(lambda: bn.state().batches == 2)
    first(NINE_ELEVEN)
    first.running_mean.fill_(5)
    assert (first.state_dict()["num_batches_tracked"], bn.state().mean) == (3, 5)


def test_a_local_pass_that_the_server_missed_is_an_error_and_is_sent_later(start_server, model):
    server, net = start_server(), nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    with server.connect() as client:
        bnserve.torch.convert(net, client, model, local=True)
        server.kill()
        client.connection.timeout = 0.2
        with pytest.raises((bnserve.Unavailable, bnserve.DeadlineExceeded)):
            net(NINE_ELEVEN)
        client.connection.timeout = 60
        server.start()
        net(NINE_ELEVEN)
        assert [summary.batches for summary in client.model(model).layers()] == [2, 2]
    assert net[0].running_mean.item() == pytest.approx(1.9)


def test_a_deleted_session_fails_the_forward(layer, bn):
    bn.delete()
    with pytest.raises(bnserve.NotFound):
        layer(NINE_ELEVEN)
