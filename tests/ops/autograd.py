"""Test data, and the gradients that PyTorch derives in float64 from an operator's formula."""

import numpy as np
import torch


def normal(shape, seed=0, dtype=np.float64):
    return (np.random.default_rng(seed).normal(size=shape) * 2 + 1).astype(dtype)


def positive(shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype(dtype)


def differentiate(formula, inputs, dy):
    """The output of `formula`, and the gradient of each input: 0 for one that it does not use."""
    leaves = [torch.tensor(np.asarray(a, np.float64), requires_grad=True) for a in inputs]
    y = formula(*leaves)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy), materialize_grads=True)
    return y.detach().numpy(), [gradient.numpy() for gradient in gradients]


def assert_close(actual, expected):
    """Two float64 arrays, or two sequences of them, agree in shape, dtype and value."""
    if isinstance(actual, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-11, strict=True)
    else:
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
