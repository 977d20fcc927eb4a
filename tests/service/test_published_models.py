"""The batch normalization layers of timm/resnet18.a1_in1k, against PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

FIELDS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


@pytest.fixture(scope="module")
def layers(resnet18_file):
    """Each layer's state dict, by name."""
    weights = load_file(resnet18_file)
    names = [key.removesuffix(".running_var") for key in weights if key.endswith(".running_var")]
    keys = *FIELDS.values(), "num_batches_tracked"
    return {name: {key: weights[f"{name}.{key}"] for key in keys} for name in names}


def twins(client, model, name, weights, momentum=0.1):
    """A layer as a float64 PyTorch module, and as a session."""
    channels = len(weights["weight"])
    module = torch.nn.BatchNorm2d(channels, momentum=momentum, dtype=torch.float64)
    module.load_state_dict(weights)
    averaging = "cumulative" if momentum is None else None
    bn = client.session(model, name, channels=channels, convention="torch", averaging=averaging)
    vectors = {field: weights[key] for field, key in FIELDS.items()}
    bn.set(**vectors, batches=int(weights["num_batches_tracked"]))
    return module, bn


def activations(weights, seed):
    """A float32 batch with about the statistics that the layer was trained on."""
    mean, variance = weights["running_mean"], weights["running_var"]
    noise = torch.randn(4, len(mean), 7, 7, generator=torch.Generator().manual_seed(seed))
    return noise * (variance[:, None, None] + 1e-5).sqrt() + mean[:, None, None]


def assert_close(actual, expected):
    """Within two float32 roundings of the largest value in its channel."""
    expected = expected.detach().numpy()
    largest = abs(expected).max((0, 2, 3), keepdims=True)
    assert actual.dtype == np.float32
    assert (abs(actual - expected) <= np.maximum(largest * 2.0**-22, 2.0**-148)).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_all_20_layers_infer_as_pytorch_does(client, model, layers, memory_format):
    assert len(layers) == 20
    for name, weights in layers.items():
        module, bn = twins(client, model, name, weights)
        x = activations(weights, 0).contiguous(memory_format=memory_format)
        assert_close(bn.forward(x).y, module.eval()(x.double()))


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("name", ["bn1", "layer2.0.downsample.1", "layer4.1.bn2"])
def test_training_steps_follow_pytorch(client, model, layers, name, momentum):
    module, bn = twins(client, model, name, layers[name], momentum)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    for step in range(8):
        x = activations(layers[name], step)
        dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(100 + step))
        leaf = x.double().requires_grad_()
        optimizer.zero_grad()
        y = module(leaf)
        y.backward(dy.double())
        optimizer.step()

        result = bn.forward(x, training=True)
        gradients, old = bn.backward(result, dy), bn.state()
        bn.set(scale=old.scale - 1e-3 * gradients.dscale, bias=old.bias - 1e-3 * gradients.dbias)

        assert_close(result.y, y)
        assert_close(gradients.dx, leaf.grad)
        np.testing.assert_allclose(gradients.dscale, module.weight.grad, rtol=1e-9)
        np.testing.assert_allclose(gradients.dbias, module.bias.grad, rtol=1e-9)
        state, expected = bn.state(), module.state_dict()
        for field, key in FIELDS.items():
            np.testing.assert_allclose(getattr(state, field), expected[key], rtol=1e-9)
        assert state.batches == expected["num_batches_tracked"]
