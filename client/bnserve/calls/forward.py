"""The plans for Forward. `session_forward` is `Session.forward`, and `forward` the client's."""

import dataclasses
import math
from typing import Literal, TypedDict, Unpack

from bnserve.calls.requests import (
    BatchId,
    mark_write,
    put_axes,
    put_sync,
    put_tensors,
    resend_if_evicted,
)
from bnserve.handles import ClientHandle, SessionHandle, text
from bnserve.results import Inference, Kept, Result, Saved, Statistics, Sync, warn_of
from bnserve.transport.call import Answer, Call, Plan
from bnserve.transport.connection import Connection
from bnserve_kernels import checks, step
from bnserve_kernels.arrays import Array, TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import tensors, values
from bnserve_protos.wire.tensors import INLINE_BYTES

Keep = bool | Literal["server"]
"""Whether to hold x for Backward. With "server" the client holds no copy, and needs `x=` then."""

_Inputs = tuple[tensors.Spec, Array | None, Array | None, Array | None]
"""What x was like, and the client's own copies of the scale, the mask and x."""


class StreamOptions(TypedDict, total=False):
    """The keywords of `forward`. `sync.round` and `request_id` are those of the first batch."""

    training: bool
    update: bool | None
    scale: TensorLike | None
    bias: TensorLike | None
    axes: Axes | None
    mask: TensorLike | None
    keep: Keep | None
    sync: Sync | None
    request_id: str | None


def session_forward(
    self: SessionHandle,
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
    """Normalize x: in `training` with its own statistics, and otherwise with the running ones.

    `update`, which follows `training`, says whether the running statistics change. `scale`, `bias`
    and `axes` stand in for the session's. `keep`, which follows `training` too, holds x for
    `backward`.
    """
    x, call = as_array("x", x), Call()
    request = call.message.forward
    self.put_ref(request.session)
    updates = step.Mode.of(training, update, sync is not None).updates
    is_plain = not (updates or training) and axes is None
    sample, known = (x.ndim, x.shape[1:]), None
    if updates or training:
        request.training, request.update = bool(training), bool(updates)
    if updates:
        mark_write(call, request, request_id)
        call.receipt_bytes = 0 if training else 16 * math.prod(self.settings.channels)
    elif is_plain and (last := self.last_inference) and last.sample == sample:
        request.known_version, known = last.version, last.statistics
    if sync is not None:
        put_sync(call, request.sync, sync, self.connection)
    inputs = _put_inputs(
        self.connection, call, x, scale, bias, axes, mask, checked_keep(keep, training), out
    )
    answer = yield from resend_if_evicted(call)

    result = _result(self.connection, answer, inputs, out, known, bool(training), sync)
    if updates:
        self.client.written.note(self.id, result.version)
        warn_of(answer.reply.forward.update, self.model, self.layer)
    elif is_plain and scale is None and result.saved and result.saved.statistics is not known:
        self.last_inference = Inference(sample, result.version, result.saved.statistics)
    return result


def checked_keep(keep: Keep | None, training: bool) -> Keep:
    """Check the argument `keep`, which follows `training` if it is None."""
    if keep not in (None, True, False, "server"):
        raise invalid("keep", 'True, False or "server"', repr(keep))
    return keep if keep == "server" else bool(training if keep is None else keep)


def batch_options(index: int, options: StreamOptions) -> StreamOptions:
    """Return a stream's keywords as they apply to batch `index`."""
    options = options.copy()
    if (request_id := options.get("request_id")) is not None:
        options["request_id"] = BatchId(text("request_id", request_id), index)
    if sync := options.get("sync"):
        options["sync"] = dataclasses.replace(sync, round=sync.round + index)
    if "out" in options:
        raise InvalidArgument("out: leave it out, as a stream runs several batches at once")
    return options


def streamed_forward(
    self: SessionHandle, index: int, x: TensorLike, **options: Unpack[StreamOptions]
) -> Plan[Result]:
    """Start batch `index` of a stream, whose source may then reuse its buffer."""
    options = batch_options(index, options)
    x, keep = as_array("x", x), checked_keep(options.get("keep"), options.get("training", False))
    if options.get("training") or options.get("update"):
        # The server would refuse a misshapen batch too, but only once later ones were on their way.
        self.settings.layout_for(x, options.get("axes"))
    if x.nbytes > INLINE_BYTES and keep is not True:
        x = self.connection.private_copy(x)
    return session_forward(self, x, **options)


def forward(
    self: ClientHandle,
    x: TensorLike,
    *,
    axes: Axes = 1,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
    mask: TensorLike | None = None,
    keep: Keep | None = None,
    out: Array | None = None,
) -> Plan[Result]:
    """Normalize x with no session: with `mean` and `variance`, or else with its own statistics.

    `keep` holds x for `backward`, and is on when the statistics are the batch's own.
    """
    x, call = as_array("x", x), Call()
    request = call.message.forward
    request.epsilon = checks.number("epsilon", epsilon)
    request.epsilon_outside = bool(epsilon_outside)
    put_tensors(call, request, mean=mean, variance=variance)
    training = mean is None
    inputs = _put_inputs(
        self.connection, call, x, scale, bias, axes, mask, checked_keep(keep, training), out
    )
    return _result(self.connection, (yield call), inputs, out, None, training, None)


def _put_inputs(
    connection: Connection,
    call: Call,
    x: Array,
    scale: TensorLike | None,
    bias: TensorLike | None,
    axes: Axes | None,
    mask: TensorLike | None,
    keep: Keep,
    out: Array | None,
) -> _Inputs:
    request, spec = call.message.forward, tensors.spec_of(x)
    if axes is not None:
        put_axes(request.axes, axes)
    if scale is not None:
        call.put(request.scale, scale := as_array("scale", scale).copy())
    if bias is not None:
        call.put(request.bias, as_array("bias", bias))
    if mask is not None:
        call.put(request.mask, mask := as_array("mask", mask).copy("K"))
    copy = None
    if keep:
        request.keep = True
        copy = connection.private_copy(x) if keep != "server" else None
    call.put(request.x, x if copy is None else copy)  # Last: the server starts on it as it arrives.
    call.expect(spec.result, out, x, reuse=not keep)
    return spec, scale, mask, copy


def _result(
    connection: Connection,
    answer: Answer,
    inputs: _Inputs,
    out: Array | None,
    known: Statistics | None,
    training: bool,
    sync: Sync | None,
) -> Result:
    response = answer.reply.forward
    spec, scale, mask, x = inputs
    is_new = response.HasField("statistics")
    used = known if known and not is_new else _statistics(answer, response.statistics)
    scale = used.scale if scale is None else scale
    kept = Kept(handle, connection.released) if (handle := response.kept) else None
    update = response.update
    return Result(
        answer.output(response.y, spec.result, out),
        used.mean.copy(),
        used.variance.copy(),
        used.inv_std.copy(),
        used.count,
        update.version,
        update.updated,
        Saved(used, spec, training, scale, mask, sync, x, kept),
    )


def _statistics(answer: Answer, message: pb.Statistics) -> Statistics:
    spec = tensors.described("mean", message.mean)
    return Statistics(
        answer.take("mean", message.mean, spec),
        answer.take("variance", message.variance, spec),
        answer.take("inv_std", message.inv_std, spec),
        answer.take("scale", message.scale, spec) if message.HasField("scale") else None,
        values.take_count(answer, message.count, spec.shape),
        tuple(message.axes.kept),
        message.epsilon,
        message.epsilon_outside,
    )
