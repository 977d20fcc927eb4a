"""Outages, signals and exits lose no batch, count none twice, and never stop a net being saved."""

import copy
import gc
import itertools
import math
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve
from bnserve.torch import convert, push, revert
from testing.servers import wait_until
from tests.torch.nets import assert_stored, conv_net, images, train


def at_each_line(action, nth, function):
    """Call `function`, and `action` as this thread reaches the nth line of ours. Say if it did."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "/bnserve/torch/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == nth:
            action()
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return next(lines) > nth


def test_ctrl_c_at_any_line_of_a_pass_is_not_taken_for_an_edit(local, stored, other_client, model):
    # A timed flush could bring their batch into the buffers, where it would pass for ours.
    net = local(nn.Sequential(nn.BatchNorm1d(2)), flush_every=math.inf)
    theirs = other_client.session(model, "0")
    x, interrupted = torch.randn(4, 2), 0
    for nth in itertools.count():
        before = net[0].num_batches_tracked.item()
        theirs.observe(x)
        try:
            at_each_line(lambda: signal.raise_signal(signal.SIGINT), nth, lambda: net(x))
            break
        except KeyboardInterrupt:
            interrupted += 1
        counted = net[0].num_batches_tracked.item() - before
        net(x)
        assert net.state_dict()["0.num_batches_tracked"] == before + 1 + counted + 1
    assert interrupted > 50
    assert_stored(stored(), (push(net), net)[1])


@pytest.mark.parametrize("call", ["forward", "state_dict"])
def test_state_dict_works_in_a_signal_handler_at_any_line(local, stored, call):
    plain, saved = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)), []
    net = local(copy.deepcopy(plain))
    previous = signal.signal(signal.SIGUSR1, lambda *_: saved.append(net.state_dict()))
    try:
        for nth in itertools.count(0, 3):
            x = torch.randn(4, 2)
            plain(x)
            if call == "state_dict":
                net(x)
            function = net.state_dict if call == "state_dict" else lambda x=x: net(x)
            if not at_each_line(lambda: signal.raise_signal(signal.SIGUSR1), nth, function):
                break
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(saved) > 30
    assert_stored(stored(), plain)


def test_a_net_trains_saves_and_reverts_through_an_outage_and_loses_nothing(start_server, model):
    server, plain = start_server(), conv_net()
    with server.connect() as client:
        net = convert(copy.deepcopy(plain), client, model, local=True, flush_every=0.01)
        waiting = convert(conv_net(), client, "waiting", local=True, flush_every=0)
        idle = convert(conv_net(), client, "idle", local=True, flush_every=math.inf)
        train(plain, net)
        server.kill()
        client.connection.timeout = 0.2

        assert_close(*train(plain, net, steps=3))
        assert_close(net.eval().state_dict(), plain.state_dict())
        idle.eval()
        for call in (lambda: push(net), lambda: waiting(images())):
            with pytest.raises((bnserve.Unavailable, bnserve.DeadlineExceeded)):
                call()
        assert type(revert(net)[1]) is nn.BatchNorm2d

        client.connection.timeout = 60
        server.start()
        train(waiting)
        assert client.session("waiting", "4").state().batches == 3
        wait_until(lambda: not idle[1]._binding.net.replica.is_away)
    with server.connect() as client:
        assert_stored(client.model(model).states(), plain, affine=True)


def test_a_net_that_is_dropped_sends_its_batches(local, other_client, model):
    local(conv_net(), flush_every=1000)(images())
    gc.collect()
    wait_until(lambda: other_client.session(model, "4").state().batches == 2)


def test_a_net_whose_model_is_deleted_refuses_to_train_but_evaluates_and_reverts(
    local, other_client, model
):
    plain, x = conv_net(), images()
    net = local(copy.deepcopy(plain))
    other_client.model(model).delete()

    assert_close(net.eval()(x), plain.eval()(x))
    with pytest.raises(bnserve.NotFound, match=model):
        net.train()(x)
    assert_close(revert(net).state_dict(), plain.state_dict())


def test_a_net_whose_client_is_closed_refuses_to_train(server, model):
    with server.connect() as client:
        net = convert(conv_net(), client, model, local=True)
    with pytest.raises(bnserve.FailedPrecondition, match="closed"):
        net(images())


def test_by_default_a_local_pass_is_stored_before_it_returns(client, other_client, model):
    net = bnserve.torch.convert(nn.Sequential(nn.BatchNorm1d(2)), client, model, local=True)
    for passes in (1, 2, 3):
        net(torch.randn(4, 2))
        assert other_client.session(model, "0").state().batches == passes
