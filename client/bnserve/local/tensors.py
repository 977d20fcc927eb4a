"""The plans of `local()` for Forward, Backward and Observe, which run the kernels here."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

import bnserve_kernels as kernels
from bnserve.calls.backward import saved_input
from bnserve.calls.forward import Keep, checked_keep
from bnserve.calls.requests import resend_if_evicted
from bnserve.calls.sessions import MOMENTS_ALONE, merge, observation
from bnserve.local.handle import LocalHandle
from bnserve.results import Result, Saved, Statistics, Sync, Update, warn_of
from bnserve.transport.call import Plan
from bnserve_kernels import checks, pooling, step
from bnserve_kernels.arrays import Array, TensorLike, as_array, result_dtype
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import InvalidArgument
from bnserve_kernels.results import Gradients, Moments, reshaped
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import spec_of

Method = TypeVar("Method", bound=Callable[..., Result])

_ONLY_UPDATE = {"update": True}


def forward(
    self: LocalHandle,
    x: TensorLike,
    *,
    training: bool = False,
    update: bool | None = None,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    axes: Axes | None = None,
    mask: TensorLike | None = None,
    keep: Keep | None = None,
    sync: Sync | None = None,
    request_id: str | None = None,
    out: Array | None = None,
) -> Plan[Result]:
    """Normalize x as the session's `forward` does, in this process and from the copy's state."""
    x = as_array("x", x)
    if update and not (training or keep):
        # Every other keyword belongs here, or the fast path would ignore it.
        options: tuple[object, ...] = scale, bias, axes, mask, sync, request_id, out
        if all(option is None for option in options) and (result := _sample(self, x)):
            return result
    mode = step.Mode.of(training, update, sync is not None)
    keep = checked_keep(keep, training)
    view, state = yield from self.current()
    if not (state.primed or mode.training or mode.commits):
        yield from self.refreshing()
        view, state = self.replica.current()
    settings = view.record.settings
    # Nothing may be refused once the batch has been counted.
    layout, spec = settings.layout_for(x, axes), spec_of(x)
    shape = layout.channel_shape
    scale = None if scale is None else checks.vector("scale", scale, shape).copy()
    bias = None if bias is None else checks.vector("bias", bias, shape)
    mask = None if mask is None else as_array("mask", mask).copy("K")
    if out is not None:
        checks.out(out, x.shape, layout.result_dtype)
    kept = None
    if keep is True:
        kept = spec.view(np.empty(spec.nbytes, np.uint8))
        np.copyto(kept, x)
        x = kept

    steps = step.forward(view.record, state, mode, is_in_place=out is not None)
    answer: object = None
    try:
        while True:
            match steps.send(answer):
                case step.Measure():
                    answer = kernels.moments(x, axes=layout.axes, mask=mask)
                case step.Commit(batch):
                    answer = yield from _commit(self, batch, sync, request_id, mode.updates)
                case step.Normalize(statistics, state):
                    answer = kernels.forward(
                        x,
                        axes=layout.axes,
                        mean=statistics and statistics.mean,
                        variance=statistics and statistics.variance,
                        scale=state.scale if scale is None else scale,
                        bias=state.bias if bias is None else bias,
                        epsilon=settings.epsilon,
                        epsilon_outside=settings.epsilon_outside,
                        mask=mask,
                        out=out,
                    )
    except StopIteration as end:
        done, state = end.value

    scale = state.scale if scale is None else scale
    formula = layout.axes, settings.epsilon, settings.epsilon_outside
    used = Statistics(done.mean, done.variance, done.inv_std, scale, done.count, *formula)
    saved = Saved(used, spec, bool(training), scale, mask, sync, kept)
    mean, variance = done.mean.copy(), done.variance.copy()
    return Result(
        done.y, mean, variance, done.inv_std, done.count, done.version, done.updated, saved
    )


def with_fast_path(method: Method) -> Method:
    """Make a blocking `forward` try `_sample` first. A plan would add a fifth to its cost."""

    @functools.wraps(method)
    def fast_path(self: LocalHandle, /, x: TensorLike, **options: Any) -> Result:
        if options == _ONLY_UPDATE and (result := _sample(self, as_array("x", x))):
            return result
        return method(self, x, **options)

    return cast(Method, fast_path)


def _sample(near: LocalHandle, x: Array) -> Result | None:
    """`forward(x, update=True)` on one observation, in microseconds. None if x needs more."""
    replica = near.replica
    view = replica.view
    settings, sample = view.record.settings, near.sample
    if not near.buffers or view.refusal or replica.is_behind(view):
        return None
    if settings.averaging != "pooled" or x.size != view.added.mean.size:
        return None
    if not x.flags.c_contiguous or result_dtype(x.dtype).itemsize < 4:
        return None
    if sample is None or sample[0] is not settings or sample[1] != x.shape:
        near.sample = sample = settings, x.shape, settings.layout_for(x, None).axes
    held = replica.add(pooling.sample_moments(x, settings.channels))
    if not held or held[1]:
        return None
    state = held[0]
    axes, dtype = sample[2], result_dtype(x.dtype)
    y, inv_std = pooling.normalize(
        pooling.as_rows(x), state, settings.epsilon, dtype, settings.epsilon_outside
    )
    mean, variance, scale = state.mean, state.variance, state.scale
    used = Statistics(
        mean, variance, inv_std, scale, 0, axes, settings.epsilon, settings.epsilon_outside
    )
    saved = Saved(used, spec_of(x), False, scale, None, None, None)
    return Result(y, mean.copy(), variance.copy(), inv_std, 0, state.version, True, saved)


def backward(
    self: LocalHandle,
    result: Result,
    dy: TensorLike,
    *,
    x: TensorLike | None = None,
    sync: Sync | None = None,
    out: Array | None = None,
) -> Plan[Gradients]:
    """Compute gradients as the session's `backward` does. Only a synced one needs the server."""
    saved, x = saved_input(result, x)
    used, sync = saved.statistics, sync or (saved.sync if saved.training else None)
    tensors = x, dy, used.mean, used.variance
    formula: dict[str, Any] = {
        "axes": used.axes,
        "epsilon": used.epsilon,
        "epsilon_outside": used.epsilon_outside,
        "mask": saved.mask,
    }
    if sync is None:
        return kernels.backward(
            *tensors, scale=saved.scale, training=saved.training, out=out, **formula
        )
    if not saved.training:
        raise InvalidArgument("sync: leave it out, as the Forward ran without training=True")
    own = kernels.gradient_sums(*tensors, **formula)
    total = yield from merge(self.session, own, sync)
    dx = kernels.backward(*tensors, scale=saved.scale, sums=total, out=out, **formula).dx
    return Gradients(dx, own.dscale, own.dbias)


def observe(
    self: LocalHandle,
    x: TensorLike | Moments,
    *,
    axes: Axes | None = None,
    mask: TensorLike | None = None,
    sync: Sync | None = None,
    request_id: str | None = None,
) -> Plan[Update]:
    """Update the statistics as the session's `observe` does. x stays in this process."""
    settings = (yield from self.current())[0].record.settings
    if not isinstance(x, Moments):
        x = as_array("x", x)
        batch = kernels.moments(x, axes=settings.layout_for(x, axes).axes, mask=mask)
    elif axes is not None or mask is not None:
        raise InvalidArgument(MOMENTS_ALONE)
    else:
        batch = Moments(
            checks.count("count", x.count, settings.channels),
            checks.vector("mean", x.mean, settings.channels),
            checks.vector("variance", x.variance, settings.channels),
        )
        checks.not_negative("variance", batch.variance)
    counted = yield from _commit(self, batch, sync, request_id)
    return Update(counted.version, counted.updated)


def _commit(
    local: LocalHandle,
    batch: Moments,
    sync: Sync | None,
    request_id: str | None,
    update: bool = True,
) -> Plan[step.Committed]:
    """Put `batch` in the buffer if it can wait there, and otherwise send it."""
    channels = local.settings.channels
    batch, update = reshaped(batch, channels), update and not local.pinned
    if not update:
        if sync is not None:
            batch = yield from merge(local.session, batch, sync)
        _, state = local.replica.current()
        return step.Committed(batch, state, state.version, False)

    if sync is None and request_id is None and local.buffers and (held := local.replica.add(batch)):
        state, skip = held
        if skip:
            warn_of(pb.Update(skipped=values.SKIP_CODES[skip]), local.model, local.layer)
        return step.Committed(batch, state, state.version, not skip)

    yield from local.delivering()
    call = observation(local.session, batch, sync, request_id)
    call.message.observe.return_session = True
    answer = yield from resend_if_evicted(call)
    response = answer.reply.observe
    record = values.take_record(answer, response.session)
    local.session.client.written.note(record.id, record.state.version)
    local.replica.accept(record)
    warn_of(response.update, local.model, local.layer)
    if sync is not None:
        batch = values.take_moments(answer, response.moments, channels)
    state = dataclasses.replace(record.state, **values.take_fields(answer, response.state))
    return step.Committed(batch, state, response.update.version, response.update.updated)
