"""What each of the user's acts writes to the sessions, and what it never does."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import bnserve
from bnserve.torch import pull, push, recalibrate, revert
from testing.servers import wait_until
from tests.torch.nets import assert_stored, checkpoint_of, conv_net, images, train, values_of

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


@pytest.mark.parametrize("publish", [push, nn.Module.eval, nn.Module.state_dict])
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
    push(layer)
    assert bn.state().scale == 1


def test_a_deleted_session_fails_the_forward(layer, bn):
    bn.delete()
    with pytest.raises(bnserve.NotFound):
        layer(NINE_ELEVEN)


@pytest.fixture
def pair(convert):
    plain = conv_net()
    return plain, convert(copy.deepcopy(plain))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_functional_call_with_other_tensors_writes_nothing(
    pair, stored, other_client, model, training, frozen
):
    theirs, x = other_client.session(model, "1"), images()
    theirs.observe(torch.randn(5, 3))
    if frozen:
        theirs.freeze()
    before, state = values_of(stored()), checkpoint_of(conv_net())
    states = copy.deepcopy(state), copy.deepcopy(state)

    outputs = [functional_call(n.train(training), s, x) for n, s in zip(pair, states, strict=True)]

    assert_close((outputs[1], states[1]), (outputs[0], states[0]))
    assert values_of(stored()) == before
    pair[1].train()(x)
    assert stored()["1"].batches == before["1"][0] + (not frozen)


def test_an_evaluator_that_loads_an_old_checkpoint_leaves_the_job_alone(
    pair, stored, other_client, model
):
    old, x = checkpoint_of(pair[0]), images()
    train(*pair, steps=2)
    before = values_of(stored())
    evaluator = bnserve.torch.convert(conv_net(), other_client, model, state="server").eval()

    evaluator.load_state_dict(old)

    pair[0].load_state_dict(old)
    assert_close((evaluator(x), evaluator.eval().state_dict()), (pair[0].eval()(x), old))
    revert(evaluator)
    assert values_of(stored()) == before


@pytest.mark.parametrize("take", [push, lambda net: net(images())], ids=["push", "training"])
def test_a_load_overrules_what_the_net_has_not_seen_even_if_it_changes_nothing(
    pair, stored, other_client, model, take
):
    plain, served = pair
    start = checkpoint_of(served)
    other_client.session(model, "4").observe(torch.randn(5, 4))

    served.load_state_dict(start)

    assert stored()["4"].batches == 2
    torch.manual_seed(1), take(served)
    if take is not push:
        torch.manual_seed(1), take(plain)
    assert_stored(stored(), plain, affine=True)


def test_an_edit_of_a_layer_that_does_not_train_is_taken_with_the_pass(pair, stored):
    for net in pair:
        net[4].eval().running_mean.data.add_(3)
    train(*pair)
    assert_stored(stored(), pair[0])


def test_workers_that_load_the_same_values_replace_the_sessions_once(
    convert, stored, other_client, model
):
    plain, state = conv_net(), checkpoint_of(conv_net())
    first = convert(copy.deepcopy(plain))
    second = bnserve.torch.convert(copy.deepcopy(plain), other_client, model)
    for worker in (first, second, plain):
        worker.load_state_dict(state)

    for worker in (first, second):
        x = images()
        plain(x), worker(x), stored()

    assert_stored(stored(), plain)
    first.state_dict()
    first.load_state_dict(state)
    push(first)
    assert stored()["1"].batches == 1


def test_a_restore_is_not_given_the_scale_that_was_trained_before_it(
    pair, stored, other_client, model
):
    other_client.model(model).snapshot("start")
    start = values_of(stored())
    train(pair[1], steps=2)
    other_client.model(model).restore("start")

    pair[1].eval()(images())
    pair[1].state_dict()

    assert values_of(stored()) == start
    pull(pair[1])
    assert_close(pair[1][4].state_dict(), pair[0][4].state_dict())


def test_scale_and_bias_that_train_in_eval_mode_are_published(pair, stored):
    train(*(net.eval() for net in pair))
    pair[1].state_dict()
    assert_stored(stored(), pair[0], affine=True)


def test_only_pull_gives_a_net_another_clients_scale_and_drops_its_edits(layer, bn):
    bn.set(scale=[5], mean=[2])
    layer.eval()(NINE_ELEVEN)
    layer.running_var.fill_(7)
    assert (layer.weight, layer.running_mean) == (1, 2)

    pull(layer)

    assert (layer.weight, layer.running_var) == (5, 1)


def test_two_workers_that_each_zero_their_momentum_for_a_pass_both_count(
    convert, stored, other_client, model
):
    plain = conv_net()
    workers = (
        convert(copy.deepcopy(plain)),
        bnserve.torch.convert(copy.deepcopy(plain), other_client, model),
    )
    for momentum in (0.1, 0.0, 0.1, 0.0):
        for worker in workers:
            x = images()
            for net in (plain, worker):
                net[1].momentum = net[4].momentum = momentum
                net(x)
            stored()

    assert_stored(stored(), plain)
    assert other_client.session(model, "1").settings.decay == 0.9


def test_passes_that_share_a_write_count_as_they_would_one_by_one(local, stored):
    plain = conv_net()
    served = local(copy.deepcopy(plain), flush_every=math.inf)
    for momentum in (0.0, 0.3, 0.1, None, None, None, 1.0, 0.0, 0.2):
        x = torch.randn(torch.randint(2, 6, ()), 2, 5, 5, dtype=torch.float64)
        for net in (plain, served):
            net[1].momentum = net[4].momentum = momentum
            net(x)

    assert_stored(stored(), plain, rtol=1e-13, atol=1e-15)
    assert stored()["4"].version == 1 + 3


def test_update_bn_as_a_jobs_last_act_leaves_the_settings_alone(server, client, stored, model):
    plain, batches = conv_net(), [images(), images()]
    with server.connect() as own:
        served = bnserve.torch.convert(copy.deepcopy(plain), own, model, local=True)
        for net in (plain, served):
            torch.optim.swa_utils.update_bn(batches, net)

    assert_stored(stored(), plain)
    assert client.session(model, "1").settings.averaging == "exponential"


def test_settings_change_only_on_push(layer, bn, client, model):
    layer.eps, layer.momentum = 0.5, None
    layer(NINE_ELEVEN), layer.eval().state_dict()
    assert client.session(model).settings == bn.settings

    push(layer)

    settings = client.session(model).settings
    assert (settings.epsilon, settings.averaging) == (0.5, "cumulative")


def test_a_layer_keeps_its_own_epsilon_when_another_client_changes_the_sessions(
    layer, other_client, model
):
    other_client.session(model).configure(epsilon=3)
    assert layer(NINE_ELEVEN)[1].item() == pytest.approx(1, abs=1e-4)


def test_a_half_net_whose_variance_has_overflowed_loads_its_own_state(twins, stored):
    x = torch.tensor([[-3000.0], [3000.0]]).half()
    plain, served = twins(nn.BatchNorm1d(1).half())
    for net in (plain, served):
        net(x)
        net.load_state_dict(checkpoint_of(net))
        net(x)

    assert served.running_var.isinf()
    assert_close(served.eval()(x), plain.eval()(x))
    assert stored()["default"].variance == pytest.approx(0.9**2 + 18e6 * (1 - 0.9**2))


def test_a_load_into_a_pooled_session_keeps_its_weight(convert, client, model):
    bn = client.session(model, channels=1, convention="torch", averaging="pooled")
    layer = convert(nn.BatchNorm1d(1), state="server")
    layer.load_state_dict(layer.state_dict() | {"running_mean": torch.tensor([100.0])})

    layer(torch.tensor([[0.0], [2.0]]))

    assert (layer.running_mean.item(), bn.state().mean) == (pytest.approx(90.1),) * 2


def test_a_load_that_no_session_can_hold_writes_nothing_and_stops_nothing(pair, stored):
    before, state, x = values_of(stored()), checkpoint_of(conv_net()), images()
    state["4.running_var"][0] = -1e6
    for net in pair:
        net.load_state_dict(state)

    with pytest.warns(bnserve.UpdateWarning, match="variance.*'4'"):
        assert_close(*train(*pair))
    with pytest.raises(bnserve.InvalidArgument, match=r"variance.*'4'"):
        push(pair[1])

    assert_close(*((net.eval()(x), net.state_dict()) for net in pair), equal_nan=True)
    assert type(revert(pair[1])[4]) is nn.BatchNorm2d
    assert values_of(stored()) == before


def test_a_read_only_net_trains_as_a_plain_one_and_never_writes(pair, convert, stored):
    before, plain = values_of(stored()), pair[0]
    net = convert(copy.deepcopy(plain), state="server", read_only=True)

    assert_close(*train(plain, net, steps=2))
    assert_close(net.eval().state_dict(), plain.state_dict())
    for write in (push, lambda net: recalibrate(net, [images()])):
        with pytest.raises(bnserve.FailedPrecondition, match="read_only"):
            write(net)

    assert values_of(stored()) == before
    pull(net)
    assert_stored(stored(), net, affine=True)


def test_recalibrate_stores_the_exact_moments_of_unequal_batches(pair, stored):
    plain, served = pair
    batches = [images()[:size] + size for size in (4, 1, 3)]

    recalibrate(served.eval(), [(x, "labels") for x in batches])

    for index in (1, 4):
        inputs = torch.cat([plain[:index](x) for x in batches]).detach()
        variance, mean = torch.var_mean(inputs, (0, 2, 3))
        assert_close((served[index].running_mean, served[index].running_var), (mean, variance))
    assert (stored()["4"].count, served[4].num_batches_tracked) == (8 * 9, 3)
    assert_stored(stored(), served)
    assert not served[1].training


@pytest.mark.parametrize("last", [None, torch.ones(3).double()], ids=["no batch", "a bad batch"])
def test_a_recalibration_that_fails_changes_nothing(pair, stored, last):
    before = values_of(stored())
    with pytest.raises((bnserve.InvalidArgument, RuntimeError), match=r"batches|conv2d"):
        recalibrate(pair[1], [] if last is None else [images(), last])
    assert values_of(stored()) == before
    assert_close(pair[1].state_dict(), pair[0].state_dict())


def test_rounding_in_the_buffers_never_reaches_the_session(layer, bn):
    x = torch.tensor([[0.1], [0.7]], dtype=torch.float64)
    nn.init.constant_(layer.weight, 0.3)
    push(layer)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        layer.eval().to(dtype).train()(x)
        assert layer.running_mean.dtype == dtype

    state = bn.state()
    assert (state.mean, layer.running_mean.item()) == (
        pytest.approx(0.4 * (1 - 0.9**4), 1e-14),
    ) * 2
    assert state.scale == torch.tensor(0.3).item()


def test_an_evaluator_follows_other_clients(convert, other_client, model):
    layer = convert(nn.BatchNorm1d(1, eps=3), flush_every=0.01).eval()
    other_client.session(model).set(mean=[3])
    wait_until(lambda: layer(NINE_ELEVEN)[0] == 3)
    assert layer.running_mean == 3


def test_a_clients_own_write_shows_at_the_next_forward(layer, bn):
    bn.set(mean=[10])
    assert layer.eval()(NINE_ELEVEN)[0].item() == pytest.approx(-1, abs=1e-4)
    bn.reset()
    layer.train()(NINE_ELEVEN)
    assert (layer.running_mean, bn.state().batches) == (1, 1)


def test_buffers_that_are_swapped_out_for_validation_and_back_are_no_edit(
    local, stored, other_client, model
):
    net = local(conv_net(), flush_every=0.01)
    train(net)
    saved = [buffer.clone() for buffer in net.eval().buffers()]
    other_client.session(model, "1").observe(torch.randn(5, 3))
    wait_until(lambda: net[1]._binding.replica.is_unread)

    net(images())
    for buffer, value in zip(net.buffers(), saved, strict=True):
        buffer.data.copy_(value)

    train(net.train())
    assert stored()["1"].batches == 1 + 2 + 1


def test_a_pass_that_skips_a_layer_is_sent_without_another_call(local, other_client, model):
    first = local(nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1)), flush_every=0.01)[0]
    first(NINE_ELEVEN)
    wait_until(lambda: other_client.session(model, "0").state().batches == 1)


def test_with_no_interval_a_pass_is_stored_when_it_returns(convert, other_client, model):
    net = convert(nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(3))), flush_every=0)
    net[2].eval()
    net(NINE_ELEVEN)
    assert [summary.batches for summary in other_client.model(model).layers()] == [1, 1, 0]
    net[0](NINE_ELEVEN).sum().backward()
    assert [summary.batches for summary in other_client.model(model).layers()] == [2, 1, 0]
