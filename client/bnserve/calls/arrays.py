"""The plans that need no session: moments, their gradient, and arrays in shared memory."""

import numpy as np
from numpy.typing import DTypeLike

from bnserve.calls.requests import put_axes, put_tensors
from bnserve.handles import ClientHandle
from bnserve.transport.call import Call, Plan
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, TensorLike, as_array, bfloat16
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Moments
from bnserve_protos.wire import tensors, values


def moments(
    self: ClientHandle, x: TensorLike, *, axes: Axes = 1, mask: TensorLike | None = None
) -> Plan[Moments]:
    """Compute the count, mean and variance of each channel."""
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
    """Compute dx = (dmean + 2·x·dmean_square) / count."""
    x, call = as_array("x", x), Call()
    request, spec = call.message.moments_backward, tensors.spec_of(x).result
    put_axes(request.axes, axes)
    put_tensors(call, request, dmean=dmean, dmean_square=dmean_square, mask=mask, x=x)
    call.expect(spec, out, x)
    answer = yield call
    return answer.output(answer.reply.moments_backward.dx, spec, out)


def empty(self: ClientHandle, shape: Axes, dtype: DTypeLike = np.float32) -> Plan[Array]:
    """Allocate an array that a server on this host reads, or writes as `out`, with no copy."""
    sizes = checks.integers("shape", shape)
    if min(sizes, default=0) < 0:
        raise invalid("shape", "sizes ≥ 0", sizes)
    try:
        sample = as_array("dtype", np.empty(0, bfloat16() if str(dtype) == "bfloat16" else dtype))
    except TypeError:
        raise invalid("dtype", "a NumPy dtype", repr(dtype)) from None
    spec = tensors.Spec(sample.dtype, sizes, tuple(range(len(sizes))))
    call = Call()
    call.message.open.SetInParent()
    yield call
    return spec.view(self.connection.allocate(spec.nbytes))
