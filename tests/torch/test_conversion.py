"""What convert accepts, what it seeds, and the ways back to plain layers."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import bnserve
from bnserve.torch import convert, push, revert
from tests.torch.nets import assert_stored, checkpoint_of, conv_net, images, train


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
        ([nn.BatchNorm1d(2), nn.BatchNorm1d(2, device="meta")], "meta device"),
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


def test_a_job_resumes_from_an_earlier_checkpoint_with_its_own_parameters(client, model, stored):
    net = convert(conv_net(), client, model, local=True)
    train(net)
    earlier = checkpoint_of(net)
    train(net)
    push(net)
    (resumed := conv_net()).load_state_dict(earlier)
    with pytest.raises(bnserve.Conflict, match="state='module' to resume"):
        convert(resumed, client, model, local=True)

    convert(resumed, client, model, local=True, state="module")

    assert_close(resumed.state_dict(), earlier, rtol=0, atol=0)
    assert_stored(stored(), resumed, affine=True)


def test_joining_a_model_that_does_not_exist_stores_nothing_unless_asked(client, model, stored):
    net = trained()
    with pytest.raises(bnserve.NotFound, match=r"'0', '1'.*create=True"):
        convert(net, client, model, state="server")
    with pytest.raises(bnserve.NotFound, match="'0', '1'"):
        convert(net, client, model, read_only=True)
    assert model not in [summary.model for summary in client.models()]

    assert_stored((convert(net, client, model, state="server", create=True), stored())[1], net)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_load_and_convert_leave_out_the_names_of_wrappers(client, model, stored, tmp_path, prefix):
    plain, path = trained(), tmp_path / "net.safetensors"
    safetensors.torch.save_file({prefix + k: v for k, v in plain.state_dict().items()}, path)
    client.model(model).load(path, convention="torch")
    net = trained()

    convert(
        nn.DataParallel(nn.Sequential(net[0], checkpoint_wrapper(net[1]))),
        client,
        model,
        state="server",
    )

    assert_close(net.state_dict(), plain.state_dict())
    assert_stored(stored(), plain)


@pytest.mark.parametrize("local", [False, True])
def test_a_layers_own_epsilon_beats_one_that_load_assumed(client, model, tmp_path, local):
    plain, x, path = trained(eps=0.5).eval(), torch.randn(4, 2), tmp_path / "net.safetensors"
    safetensors.torch.save_file(plain.state_dict(), path)
    client.model(model).load(path, convention="torch")

    net = convert(trained(eps=0.5), client, model, state="server", local=local).eval()

    assert_close(net(x), plain(x))
    push(net)
    assert convert(trained(), client, model, state="server")[1].eps == 0.5


@pytest.mark.parametrize(
    ("untie", "advice"),
    [
        (nn.SyncBatchNorm.convert_sync_batchnorm, "sync=True"),
        (ForkingPickler.dumps, "convert it there"),
        (torch.jit.script, "deepcopy"),
    ],
)
def test_what_would_untie_a_net_in_silence_raises(local, stored, untie, advice):
    net = local(conv_net())
    with pytest.raises(bnserve.FailedPrecondition, match=advice):
        untie(net)
    net(images())
    assert [state.batches for state in stored().values()] == [2, 2]


def test_pruned_and_parametrized_layers_train_and_revert(twins, stored):
    plain, served = twins(conv_net())
    for net in (plain, served):
        prune.l1_unstructured(net[1], "weight", 1)
        parametrize.register_parametrization(net[4], "weight", nn.Tanh())

    assert_close(*train(plain, served, steps=2))
    copy.deepcopy(served[4])(torch.randn(2, 4, 3, 3).double())

    assert_stored(stored(), plain)
    assert_close(*train(plain, revert(served)))
