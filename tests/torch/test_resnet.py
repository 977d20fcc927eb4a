"""Whole networks, converted and not."""

import copy

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import bnserve
from testing.resnet import ResNet18


def test_resnet18_follows_the_unconverted_one_for_twenty_steps(client, model):
    plain = ResNet18(classes=10).double()
    nets = [plain] + [
        bnserve.torch.convert(copy.deepcopy(plain), client, f"{model}-{local}", local=local)
        for local in (False, True)
    ]
    # At 1e-3, rounding triples every step, even between two of torch's own memory formats.
    optimizers = [torch.optim.SGD(net.parameters(), lr=1e-4) for net in nets]

    for _ in range(20):
        x, labels = torch.randn(8, 3, 16, 16, dtype=torch.float64), torch.randint(10, (8,))
        steps = []
        for net, optimizer in zip(nets, optimizers, strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(x), labels)
            loss.backward()
            optimizer.step()
            steps.append([loss.detach(), *(p.grad for p in net.parameters())])
        for served in steps[1:]:
            for actual, expected in zip(served, steps[0], strict=True):
                assert torch.dist(actual, expected) <= 1e-10 * expected.norm()

    for net in nets[1:]:
        assert_close(net.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("source", ["module", "file"])
def test_the_published_resnet18_gives_the_same_logits(
    convert, client, model, resnet18_file, source
):
    plain, x = ResNet18().eval(), torch.randn(2, 3, 96, 96)
    plain.load_state_dict(safetensors.torch.load_file(resnet18_file))
    if source == "file":
        client.model(model).load(resnet18_file, convention="torch")

    served = convert(copy.deepcopy(plain))

    with torch.no_grad():
        assert_close(served(x), plain(x), rtol=1e-5, atol=1e-5)
