"""What convert accepts, what it seeds, and the ways back to plain layers."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve
from bnserve.torch import convert, revert


class BatchNormAct2d(nn.BatchNorm2d):
    """Stands in for timm's, which has a forward of its own and these two submodules."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(0.5), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))

    forward.__module__ = "timm.layers.norm_act"


class Doubling(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


def trained(**options):
    net = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, **options))
    net(torch.randn(5, 2) + 3)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    return net


def test_conversion_keeps_parameters_keys_and_hooks(client, model):
    net, seen = trained(), []
    parameters, before = list(net.parameters()), copy.deepcopy(net.state_dict())
    net[0].register_forward_hook(lambda *_: seen.append("hook"))

    assert convert(net, client, model) is net

    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    state = client.session(model, "1").state()
    assert state.variance.tolist() == before["1.running_var"].tolist()
    assert (state.scale.tolist(), state.batches) == (before["1.weight"].tolist(), 1)
    net(torch.randn(4, 2))
    assert seen == ["hook"]


def test_timms_layer_keeps_its_dropout_and_activation(twins):
    x, outputs = torch.randn(4, 3, 5, 5), []
    for net in twins(BatchNormAct2d(3)):
        torch.manual_seed(1)
        outputs.append((net(x), net.eval()(x)))
    assert_close(*outputs)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.BatchNorm1d(2), Doubling(2)], "'1', a Doubling that has a forward of its own"),
        ([nn.BatchNorm1d(2), nn.LazyBatchNorm1d()], "lazy"),
        ([nn.InstanceNorm1d(2)], "at least one"),
    ],
)
def test_a_net_that_cannot_be_converted_is_left_alone(client, model, layers, message):
    kinds = list(map(type, layers))
    with pytest.raises(bnserve.InvalidArgument, match=message):
        convert(nn.Sequential(*layers), client, model)
    assert list(map(type, layers)) == kinds
    assert model not in [summary.model for summary in client.models()]


def test_converting_twice_and_pushing_a_plain_net_are_errors(client, model):
    with pytest.raises(bnserve.InvalidArgument, match="converted already"):
        convert(convert(trained(), client, model), client, model)
    with pytest.raises(bnserve.InvalidArgument, match="converted layer"):
        bnserve.torch.push(trained())


@pytest.mark.parametrize("winner", ["server", "module"])
def test_a_session_that_differs_needs_a_winner(client, model, winner):
    first, second = trained(eps=0.01, momentum=0.3), trained(momentum=None)
    expected = copy.deepcopy(first if winner == "server" else second)
    convert(first, client, model)
    with pytest.raises(bnserve.Conflict, match=r"running_mean.*state='server'"):
        convert(second, client, model)

    convert(second, client, model, state=winner)

    assert (second[1].eps, second[1].momentum) == (expected[1].eps, expected[1].momentum)
    assert_close(second.state_dict(), expected.state_dict())
    x = torch.randn(6, 2)
    assert_close((second(x), second.state_dict()), (expected(x), expected.state_dict()))
    assert client.session(model, "1").state().scale.tolist() == expected[1].weight.tolist()


def test_a_conflict_in_a_later_layer_writes_no_earlier_one(client, model):
    client.session(model, "1", channels=3)
    with pytest.raises(bnserve.Conflict, match="channels"):
        convert(trained(), client, model, state="module")
    assert [summary.layer for summary in client.model(model).layers()] == ["1"]


def test_a_scale_that_the_layer_has_no_place_for_is_a_conflict(client, model):
    convert(trained(), client, model)
    with pytest.raises(bnserve.Conflict, match="has a weight and a bias"):
        convert(trained(affine=False), client, model, state="server")


def test_a_job_resumes_from_its_own_checkpoint_without_a_write(client, model):
    net = convert(trained(), client, model)
    net(torch.randn(6, 2))
    resumed = trained()
    resumed.load_state_dict(net.state_dict())
    version = client.session(model, "1").state().version

    convert(resumed, client, model)

    assert client.session(model, "1").state().version == version


def test_workers_that_start_together_seed_once(client, model):
    net = trained()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda own: convert(own, client, model), map(copy.deepcopy, [net] * 6)))
    assert [summary.version for summary in client.model(model).layers()] == [1, 1]


def saved_and_loaded(net):
    torch.save(net, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("leave", [copy.deepcopy, saved_and_loaded, revert])
def test_copies_and_reverted_nets_are_plain(twins, client, model, leave):
    plain, served = twins(trained())
    x = torch.randn(6, 2)
    plain(x), served(x)

    served.state_dict()
    left = leave(served)

    assert [type(layer) for layer in left] == [nn.BatchNorm1d] * 2
    assert b"bnserve" not in pickle.dumps(left)
    assert_close((left(x), left.state_dict()), (plain(x), plain.state_dict()))
    assert client.session(model, "0").state().batches == 2


def test_a_net_can_be_saved_after_its_client_has_closed(server, model):
    with server.connect() as client:
        net = convert(nn.BatchNorm1d(1), client, model, local=True)
        net(torch.tensor([[9.0], [11.0]]))
    assert net.state_dict()["running_mean"] == 1
    nn.init.zeros_(net.weight)
    with pytest.warns(bnserve.UpdateWarning, match="closed"):
        assert type(revert(net)) is nn.BatchNorm1d
