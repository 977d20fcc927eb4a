"""Backward, from a Forward's result or from its parts."""

from bnserve.calls.requests import put_axes, put_sync, put_tensors
from bnserve.handles import ClientHandle, SessionHandle
from bnserve.results import Result, Saved, Sync
from bnserve.transport.call import Call, Plan
from bnserve_kernels import checks, layout
from bnserve_kernels.arrays import Array, TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import FailedPrecondition, InvalidArgument, invalid
from bnserve_kernels.results import Gradients, GradientSums
from bnserve_protos import v1 as pb
from bnserve_protos.wire import tensors, values
from bnserve_protos.wire.errors import INPUT_GONE
from bnserve_protos.wire.tensors import INLINE_BYTES, Spec


def backward(
    self: ClientHandle | SessionHandle,
    result: Result,
    dy: TensorLike,
    *,
    x: TensorLike | None = None,
    sync: Sync | None = None,
    out: Array | None = None,
) -> Plan[Gradients]:
    """Compute the gradients of the Forward that gave `result`, even if the session has changed.

    `x` is needed only if that Forward did not keep it. A synced Forward has a synced Backward, in
    the same round unless `sync` says otherwise.
    """
    saved, x = saved_input(result, x)
    used, sync = saved.statistics, sync or (saved.sync if saved.training else None)
    if sync and not isinstance(self, SessionHandle):
        raise InvalidArgument("result: a synced Backward needs the session's backward()")
    dy, kept = as_array("dy", dy), saved.kept.handle if saved.kept else b""
    while True:
        call = Call()
        request = call.message.backward
        request.training = saved.training
        if sync and isinstance(self, SessionHandle):
            self.put_ref(request.session)
            put_sync(call, request.sync, sync, self.connection)
        if kept:
            request.kept = kept
        else:
            call.put(request.x, x)
        _put_formula(request, used.axes, used.epsilon, used.epsilon_outside)
        put_tensors(
            call,
            request,
            mean=used.mean,
            variance=used.variance,
            scale=saved.scale,
            mask=saved.mask,
        )
        try:
            return (yield from _backward(call, saved.spec, x, dy, out))
        except FailedPrecondition as error:
            if error.reason != INPUT_GONE:
                raise
            kept = b""


def gradients(
    self: ClientHandle,
    x: TensorLike,
    dy: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    *,
    axes: Axes = 1,
    scale: TensorLike | None = None,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
    training: bool = True,
    sums: GradientSums | None = None,
    recenter: bool = False,
    mask: TensorLike | None = None,
    out: Array | None = None,
) -> Plan[Gradients]:
    """Run `bnserve_kernels.backward` on the server, with no earlier Forward."""
    x, call = as_array("x", x), Call()
    request = call.message.backward
    request.training, request.recenter = bool(training), bool(recenter)
    _put_formula(request, axes, epsilon, epsilon_outside)
    put_tensors(call, request, x=x, mean=mean, variance=variance, scale=scale, mask=mask)
    if not isinstance(sums, GradientSums | None):
        raise invalid("sums", "a bnserve.GradientSums", type(sums).__name__)
    if sums is not None:
        values.put_sums(call, request.sums, sums)
    return _backward(call, tensors.spec_of(x), x, as_array("dy", dy), out)


def saved_input(result: Result, x: TensorLike | None) -> tuple[Saved, Array]:
    """Return what a Forward saved, and its x: the kept one, or else the caller's."""
    saved = result.saved if isinstance(result, Result) else None
    if saved is None:
        raise invalid("result", "the Result of a forward()", type(result).__name__)
    if saved.x is not None:
        return saved, saved.x
    if x is None:
        raise InvalidArgument("x: pass the input of the Forward, or run that with keep=True")
    x = as_array("x", x)
    checks.same_shape("x", x.shape, saved.spec.shape)
    if x.dtype != saved.spec.dtype:
        raise invalid("x", f"dtype {saved.spec.dtype}, as in the Forward", x.dtype)
    return saved, layout.arranged(x, x.dtype, saved.spec.order)


def _backward(call: Call, spec: Spec, x: Array, dy: Array, out: Array | None) -> Plan[Gradients]:
    call.put(call.message.backward.dy, dy)
    call.expect(spec.result, out, x, dy, reuse=dy.nbytes > INLINE_BYTES)
    answer = yield call
    response = answer.reply.backward
    names = ["dscale", "dbias"] + ([] if call.message.backward.training else ["dmean", "dvariance"])
    vector = tensors.described("dscale", response.dscale)
    vectors = (answer.take(name, getattr(response, name), vector) for name in names)
    return Gradients(answer.output(response.dx, spec.result, out), *vectors)


def _put_formula(request: pb.BackwardRequest, axes: Axes, epsilon: float, outside: bool) -> None:
    put_axes(request.axes, axes)
    request.epsilon, request.epsilon_outside = checks.number("epsilon", epsilon), bool(outside)
