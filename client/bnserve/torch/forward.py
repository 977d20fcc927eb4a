"""A converted layer's forward pass: which back end computes it, and whether its batch counts."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch import kernels, operators
from bnserve.torch.binding import LayerBinding
from bnserve.torch.function import Backend, Normalize, Statistics
from bnserve.torch.operators import Vectors
from bnserve.torch.remote import Remote
from bnserve.torch.synced import Synced
from bnserve_kernels.errors import FailedPrecondition, invalid


def eager(layer: _BatchNorm, binding: LayerBinding, x: Tensor) -> Tensor:
    """Run the layer on real tensors, in our kernels or on the server wherever they can serve."""
    layer._check_input_dim(x)  # type: ignore[no-untyped-call]
    weight, bias, mean, variance = _vectors(layer)
    buffers, net, training = binding.buffers, binding.net, layer.training or mean is None
    if mean is not buffers.mean or variance is not buffers.variance or x.is_meta:
        return _plain(layer, binding, x)
    is_synced, epsilon = binding.is_synced, layer.eps
    _check_input(x, binding.channels, training, is_synced)
    if not training and (binding.is_outdated or binding.is_behind):
        net.catch_up()
    has_backward = torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    x, vectors = kernels.dense(x), (weight, bias, *((None, None) if training else (mean, variance)))

    backend: Backend | None = None
    if not net.options.local:
        backend, outcome = _forward_remotely(binding, x, vectors, training and has_backward)
    if backend is None:
        if is_synced and binding.session and binding.rounds:
            backend = Synced(binding.session, binding.rounds)
        elif not (backend := kernels.kernel_for(x, vectors)) and not training:
            return _BatchNorm.forward(layer, x)
        normalize = backend.forward if backend else operators.normalize
        outcome = normalize(x, vectors, epsilon)
    y, statistics, count = outcome
    if backend and has_backward:
        finished = y, backend, statistics, epsilon, training, binding.note_training
        y = Normalize.apply(x, weight, bias, finished)  # type: ignore[no-untyped-call]

    if training and mean is not None:
        if not layer.track_running_stats:
            binding.note_untracked()
            return y
        if count == 1:
            raise invalid("input", "more than 1 value per channel over all ranks", tuple(x.shape))
        binding.track(statistics, count)
        if has_backward:
            net.end_pass_in_backward(y)
    return y


def traced(layer: _BatchNorm, binding: LayerBinding, x: Tensor) -> Tensor:
    """Run the layer in torch's own operators, and one of ours that counts a training batch.

    What is exported or traced for use elsewhere holds torch's operators alone.
    """
    mean = layer.running_mean
    if mean is not None and not torch.compiler.is_compiling():
        mean = torch.func.debug_unwrap(mean) if isinstance(mean, Tensor) else mean
    is_exported = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    is_counted = binding.is_updating and mean is binding.buffers.mean and isinstance(x, Tensor)
    if is_exported or binding.is_synced or not is_counted or x.is_meta:
        return _plain(layer, binding, x)
    layer._check_input_dim(x)  # type: ignore[no-untyped-call]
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


def _vectors(layer: _BatchNorm) -> Vectors:
    parameters, buffers = layer._parameters, layer._buffers
    try:  # Attributes of a module take as long to find as a small kernel takes to run.
        mean, variance = buffers["running_mean"], buffers["running_var"]
        return parameters["weight"], parameters["bias"], mean, variance
    except KeyError:  # Pruning and parametrizations compute a weight.
        return layer.weight, layer.bias, layer.running_mean, layer.running_var


def _check_input(x: Tensor, channels: int, training: bool, is_synced: bool) -> None:
    if not x.is_floating_point():
        raise invalid("input", "a floating-point tensor", x.dtype)
    if training and x.shape[1] != channels:
        raise invalid("input", f"the session's {channels} channels", tuple(x.shape))
    if training and not is_synced and x.numel() == channels:
        raise invalid("input", "more than 1 value per channel when training", tuple(x.shape))


def _forward_remotely(
    binding: LayerBinding, x: Tensor, vectors: Vectors, keep: bool
) -> tuple[Backend | None, tuple[Tensor, Statistics, int]]:
    """Run on the session, unless the layer has an ε or statistics that the session has not."""
    net, layer, training = binding.net, binding.layer, vectors[2] is None
    record, nothing = binding.replica.record, (None, (x, x, 0))
    with net.on_host([] if training else [binding]):
        has_own_statistics = not training and (binding.is_edited or not record.state.primed)
    if has_own_statistics or record.settings.epsilon != layer.eps or not binding.session:
        return nothing
    rounds = binding.rounds if binding.is_synced else None
    remote = Remote(binding.session, rounds, keep and not net.options.read_only)
    outcome = remote.forward(x, vectors, layer.eps)
    if not training:
        net.client.written.note(record.id, remote.result.version)
        if binding.is_behind:
            net.catch_up()
    return (remote, outcome) if remote.epsilon == layer.eps else nothing
