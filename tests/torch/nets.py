"""A small net, and ways to compare it with its plain twin and with its sessions."""

import copy

import torch
from torch import nn
from torch.testing import assert_close


def conv_net(dtype=torch.float64):
    """Return conv, BN, ReLU, conv, BN, with parameters and statistics that are not the initial."""
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
    net = nn.Sequential(*layers).to(dtype)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    net(images(dtype))
    return net


def images(dtype=torch.float64):
    return torch.randn(4, 2, 5, 5, dtype=dtype)


def checkpoint_of(net):
    return copy.deepcopy(net.state_dict())


def train(*nets, steps=1):
    """Take the same steps of gradient descent in each net. Returns the last outputs."""
    for _ in range(steps):
        x, outputs = images(), []
        for net in nets:
            net.zero_grad()
            outputs.append(net(x.to(next(net.parameters()).dtype)))
            outputs[-1].sin().mean().backward()
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter -= 0.1 * parameter.grad
    return outputs


def values_of(states):
    """Return all that sessions hold, in a form that `==` compares."""
    names = "mean", "variance", "scale", "bias"
    return {
        layer: [state.batches, *(getattr(state, name).tolist() for name in names)]
        for layer, state in states.items()
    }


def assert_stored(states, net, affine=False, **tolerance):
    """Assert that sessions hold a net's statistics, and with `affine` its scale and bias."""
    names = {"mean": "running_mean", "variance": "running_var", "batches": "num_batches_tracked"}
    names |= {"scale": "weight", "bias": "bias"} if affine else {}
    layers = {name: m for name, m in net.named_modules() if hasattr(m, "running_mean")}
    assert sorted(states) == sorted(layers)
    for layer, module in layers.items():
        for field, name in names.items():
            expected = getattr(module, name).detach().cpu()
            actual = torch.tensor(getattr(states[layer], field)).to(expected.dtype)
            assert_close(
                actual, expected, **tolerance, msg=lambda text, at=(layer, name): f"{at}: {text}"
            )
