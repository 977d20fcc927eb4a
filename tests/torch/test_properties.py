"""A converted net beside a second writer, through random sequences of what users do."""

import contextlib
import copy
import math
import random
import signal

import pytest
import torch
from torch.testing import assert_close

from bnserve.torch import convert, pull, push, revert
from tests.torch.nets import assert_stored, checkpoint_of, conv_net, images, train
from tests.torch.test_failures import at_each_line

LAYERS = 1, 4
TOLERANCE = {"rtol": 2e-3, "atol": 2e-3}
"""The twin rounds its statistics to float32 at each step, and training magnifies that."""


class World:
    """The net, its plain twin, and plain layers that hold what the sessions should."""

    def __init__(self, client, other_client, model, local, seed):
        self.client, self.other_client, self.model, self.local = client, other_client, model, local
        self.random = random.Random(seed)
        self.twin = conv_net()
        self.sessions, self.edited = copy.deepcopy(self.twin), set()
        self.net = self.convert(copy.deepcopy(self.twin), None)

    def convert(self, net, state):
        options = {"local": self.local, "state": state, "flush_every": math.inf}
        return convert(net, self.client, self.model, **options)

    def both(self, act):
        return [act(net) for net in (self.twin, self.net)]

    def batch(self):
        return images(self.twin[1].weight.dtype)

    def store(self, layers):
        for index in layers:
            self.sessions[index].load_state_dict(self.twin[index].state_dict())
        self.edited -= set(layers)

    def follow(self):
        for index in set(LAYERS) - self.edited:
            for name, buffer in self.sessions[index].named_buffers():
                getattr(self.twin[index], name).copy_(buffer)

    def train(self):
        assert_close(*train(*self.both(torch.nn.Module.train)), **TOLERANCE)
        self.store(LAYERS)

    def evaluate(self):
        x = self.batch()
        assert_close(*self.both(lambda net: net.eval()(x)), **TOLERANCE)

    def load(self):
        state = checkpoint_of(conv_net())
        self.both(lambda net: net.load_state_dict(state))
        self.edited = set(LAYERS)

    def edit(self):
        index = self.random.choice(LAYERS)
        edit = self.random.choice(
            [
                lambda layer: layer.running_mean.data.add_(1),
                lambda layer: setattr(layer, "running_var", layer.running_var * 2),
                lambda layer: layer.reset_running_stats(),
            ]
        )
        self.both(lambda net: edit(net[index]))
        self.edited.add(index)

    def set_momentum(self):
        index, momentum = self.random.choice(LAYERS), self.random.choice([0.0, 0.1, 0.5, None])
        self.both(lambda net: setattr(net[index], "momentum", momentum))

    def copy(self):
        x = self.batch()
        assert_close(*self.both(lambda net: copy.deepcopy(net).train()(x)), **TOLERANCE)

    def cast(self):
        dtype = self.random.choice([torch.float32, torch.float64])
        self.both(lambda net: net.to(dtype))

    def interrupt(self):
        """Stop a pass at any line. The twin then runs the layers that have counted their batch."""
        push(self.net.train())
        self.store(LAYERS)
        x, before = self.batch(), [int(self.net[index].num_batches_tracked) for index in LAYERS]
        with contextlib.suppress(KeyboardInterrupt):
            line = self.random.randrange(250)
            at_each_line(lambda: signal.raise_signal(signal.SIGINT), line, lambda: self.net(x))
        for index, batches in zip(LAYERS, before, strict=True):
            if self.net[index].num_batches_tracked > batches:
                x = self.twin.train()[index - 1 - (index > 1) : index + 1](x)
        self.twin.train()
        self.store(LAYERS)

    def revert(self):
        self.client.model(self.model).states()
        assert_close(revert(self.net).state_dict(), self.twin.state_dict(), **TOLERANCE)
        self.convert(self.net, "module")
        self.store(LAYERS)

    def pull(self):
        if self.edited:
            pull(self.net)
            self.edited = set()
            self.follow()
            for index in LAYERS:
                state = self.client.session(self.model, str(index)).state()
                self.twin[index].weight.data.copy_(torch.tensor(state.scale))
                self.twin[index].bias.data.copy_(torch.tensor(state.bias))

    def write_beside(self):
        """The second writer adds a batch or repairs a layer, and the net hears of it."""
        index = self.random.choice(LAYERS)
        self.client.model(self.model).states()
        session, expected = self.other_client.session(self.model, str(index)), self.sessions[index]
        if self.random.random() < 0.7:
            x, settings = torch.randn(6, expected.num_features, 1, 1).double(), session.settings
            session.observe(x)
            expected.momentum = 1 - settings.decay if settings.averaging == "exponential" else None
            expected(x)
        else:
            session.set(mean=expected.running_mean.normal_(), batches=3)
            expected.num_batches_tracked.fill_(3)
        self.net.state_dict()
        self.follow()

    def check(self):
        own = (
            dict(net.named_buffers()) | dict(net.named_parameters())
            for net in self.both(lambda net: net)
        )
        assert_close(*own, **TOLERANCE)
        if self.random.random() < 0.5:
            assert_stored(self.client.model(self.model).states(), self.sessions, **TOLERANCE)


ACTS = [
    *[World.train, World.write_beside] * 3,
    *(World.evaluate, World.load, World.edit, World.set_momentum, World.copy, World.cast),
    *(World.interrupt, World.revert, World.pull),
]


@pytest.mark.parametrize("seed", range(8))
def test_a_net_equals_its_twin_and_its_sessions_get_only_what_trains(
    client, other_client, model, seed
):
    torch.manual_seed(seed)
    world = World(client, other_client, model, local=seed % 4 > 0, seed=seed)
    for act in world.random.choices(ACTS, k=40):
        print(act.__name__)
        act(world)
        world.check()
    push(world.net)
    assert_stored(client.model(model).states(), world.twin, affine=True, **TOLERANCE)
