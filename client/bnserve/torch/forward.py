"""A converted layer's forward pass: which back end computes it, and whether its batch counts."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch import exported, function, internals, kernels, operators
from bnserve.torch.binding import LayerBinding
from bnserve.torch.function import Backend
from bnserve.torch.operators import Vectors
from bnserve.torch.remote import Remote
from bnserve.torch.synced import Synced
from bnserve_kernels.errors import FailedPrecondition, invalid

_TRACED_IN_TRAINING = (
    "the trace of a converted net never updates running statistics: call eval() before tracing, "
    "or trace a copy.deepcopy of the net to train the result"
)


def eager(layer: _BatchNorm, binding: LayerBinding, x: Tensor) -> Tensor:
    """Run the layer on real tensors, in our kernels or on the server wherever they can serve."""
    parameters, held, own = layer._parameters, layer._buffers, binding.buffers
    try:  # A module's attributes take as long to find as a small kernel takes to run.
        weight, bias = parameters["weight"], parameters["bias"]
        mean, variance = held["running_mean"], held["running_var"]
    except KeyError:  # Pruning and parametrizations compute a weight.
        weight, bias = layer.weight, layer.bias
        mean, variance = layer.running_mean, layer.running_var
    if mean is not own.mean or variance is not own.variance:
        return _plain(layer, binding, x)
    training, epsilon = layer.training or mean is None, layer.eps
    if binding.is_traced and binding.is_updating:
        if internals.is_checking_trace():
            return _on_copies(layer, x)
        binding.note_traced(False)
    if not training and binding.is_outdated():
        binding.net.catch_up()
    has_backward = torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    vectors: Vectors = (weight, bias, None, None) if training else (weight, bias, mean, variance)

    # The last call's kernel serves again if x is like that call's, which passed every check.
    backend = binding.last_kernels[training]
    if not (backend and (outcome := backend.forward(x, vectors, epsilon))):
        if x.is_meta:
            return _plain(layer, binding, x)
        _check_input(layer, binding, x, training)
        x = kernels.dense(x)
        for backend in _backends(binding, x, training, has_backward):
            if outcome := backend.forward(x, vectors, epsilon):
                break
        else:
            if not training:
                return _BatchNorm.forward(layer, x)
            backend, outcome = None, operators.normalize(x, vectors, epsilon)
    y, statistics, count = outcome

    is_counted = training and mean is not None and layer.track_running_stats
    if backend and has_backward:
        note = None if is_counted else binding.note_training
        y = function.record(x, weight, bias, (y, backend, statistics, epsilon, training, note))
    if is_counted:
        if binding.track(statistics, count) and has_backward:
            y.register_hook(binding.net.end_unfinished_pass)  # type: ignore[no-untyped-call]
    elif training:
        binding.note_untracked()
    return y


def traced(layer: _BatchNorm, binding: LayerBinding, x: Tensor) -> Tensor:
    """Run the layer in torch's own operators, and one of ours that counts a training batch.

    What is exported or traced for use elsewhere holds torch's operators alone.
    """
    mean = layer.running_mean
    if mean is not None and not torch.compiler.is_compiling():
        mean = torch.func.debug_unwrap(mean) if isinstance(mean, Tensor) else mean
    is_counted = binding.is_updating and mean is binding.buffers.mean and isinstance(x, Tensor)
    if torch.compiler.is_exporting() and binding.is_updating:
        exported.note_export(binding)
    if torch.compiler.is_exporting() or binding.is_synced or not is_counted or x.is_meta:
        return _plain(layer, binding, x)
    layer._check_input_dim(x)  # type: ignore[no-untyped-call]
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        warnings.warn(_TRACED_IN_TRAINING, torch.jit.TracerWarning, stacklevel=1)  # type: ignore[attr-defined]
        binding.note_traced(True)
        return _on_copies(layer, x)
    y, moments, count = operators.normalize(x, (layer.weight, layer.bias, None, None), layer.eps)
    torch.ops.bnserve.track(binding.handle, moments, count)
    return y


def _plain(layer: _BatchNorm, binding: LayerBinding, x: Tensor) -> Tensor:
    if binding.is_synced:
        raise FailedPrecondition(
            "a synced layer in training cannot be traced, exported, transformed or given other "
            "buffers, as its ranks meet on the server: call eval() first, or use a copy.deepcopy"
        )
    return _BatchNorm.forward(layer, x)


def _on_copies(layer: _BatchNorm, x: Tensor) -> Tensor:
    """Train on copies of the buffers, as a trace shares the net's and runs on its sample input."""
    mean, variance = (
        b if b is None else b.clone() for b in (layer.running_mean, layer.running_var)
    )
    momentum = layer.momentum or 0.0
    return functional.batch_norm(
        x, mean, variance, layer.weight, layer.bias, True, momentum, layer.eps
    )


def _check_input(layer: _BatchNorm, binding: LayerBinding, x: Tensor, training: bool) -> None:
    layer._check_input_dim(x)  # type: ignore[no-untyped-call]
    if not x.is_floating_point():
        raise invalid("input", "a floating-point tensor", x.dtype)
    if training and x.shape[1] != binding.channels:
        raise invalid("input", f"the session's {binding.channels} channels", tuple(x.shape))
    if training and not binding.is_synced and x.numel() == binding.channels:
        raise invalid("input", "more than 1 value per channel when training", tuple(x.shape))


def _backends(
    binding: LayerBinding, x: Tensor, training: bool, has_backward: bool
) -> Iterator[Backend]:
    """Yield the back ends that may serve a call, in order of preference."""
    net, session = binding.net, binding.session
    rounds = binding.rounds if binding.is_synced else None
    if session and not net.options.local and binding.agrees_with_session(training):
        keep = training and has_backward and not net.options.read_only
        follows = not rounds or rounds.is_first_rank  # The others send no batch.
        yield Remote(session, rounds, keep, binding.note_version if follows else None)
    if session and rounds:
        yield Synced(session, rounds)
    elif kernel := kernels.kernel_for(x, training):
        binding.remember(kernel, training)
        yield kernel
