"""Moments and their gradient."""

from bnserve.calls.requests import put_axes, put_tensors
from bnserve.handles import ClientHandle
from bnserve.transport.call import Call, Plan
from bnserve_kernels.arrays import Array, TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.results import Moments
from bnserve_protos.wire import tensors, values


def moments(
    self: ClientHandle, x: TensorLike, *, axes: Axes = 1, mask: TensorLike | None = None
) -> Plan[Moments]:
    """The count, mean and variance of each channel."""
    call = Call()
    request = call.message.moments
    put_axes(request.axes, axes)
    put_tensors(call, request, mask=mask, x=as_array("x", x))
    answer = yield call
    message = answer.reply.moments.moments
    return values.take_moments(answer, message, tuple(message.mean.shape))


def moments_backward(
    self: ClientHandle,
    x: TensorLike,
    dmean: TensorLike,
    dmean_square: TensorLike,
    *,
    axes: Axes = 1,
    mask: TensorLike | None = None,
    out: Array | None = None,
) -> Plan[Array]:
    """dx = (dmean + 2·x·dmean_square) / count."""
    x, call = as_array("x", x), Call()
    request, spec = call.message.moments_backward, tensors.spec_of(x).result
    put_axes(request.axes, axes)
    put_tensors(call, request, dmean=dmean, dmean_square=dmean_square, mask=mask, x=x)
    call.expect(spec, out, x)
    answer = yield call
    return answer.output(answer.reply.moments_backward.dx, spec, out)
