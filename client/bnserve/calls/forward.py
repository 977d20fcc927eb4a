"""Forward, with a session or without."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypedDict, Unpack

from bnserve.calls.requests import insisting, put_axes, put_sync, put_tensors
from bnserve.handles import ClientHandle, SessionHandle, text
from bnserve.results import Result, Saved, Statistics, warn_of
from bnserve.sync import Sync
from bnserve.transport.call import Answer, Call, Plan
from bnserve.transport.connection import Connection
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.conventions import flag
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import tensors, values
from bnserve_protos.wire.tensors import INLINE_BYTES

Keep = bool | Literal["server"]
"""Whether to hold x for Backward. With "server" the client holds no copy, and needs `x=` then."""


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
    self.refer(request.session)
    updates = training if update is None else update
    known = None
    if updates or training:
        request.training, request.update = bool(training), bool(updates)
        if updates:
            request.request_id = self.client.identify(call, request_id)
    elif axes is None and (known := self.known) and known[0] == (*x.shape[1:], x.ndim):
        request.known_version = known[1]
    if sync is not None:
        put_sync(call, request.sync, sync, self.connection)
    keep = bool(training) if keep is None else keep
    answer, saved = yield from _forward(
        self.connection, call, x, scale, bias, axes, mask, keep, out
    )

    response = answer.reply.forward
    outcome = response.update
    if known and not response.HasField("statistics"):
        statistics = known[2]
    else:
        statistics = _statistics(answer, response.statistics)
        if not (updates or training) and axes is None and scale is None:
            self.known = (*x.shape[1:], x.ndim), outcome.version, statistics
    result = saved(statistics, bool(training), sync)
    result.version, result.updated = outcome.version, outcome.updated
    if updates:
        self.client.wrote(self.id, outcome.version)
        warn_of(outcome, self.model, self.layer)
    return result


def batch_options(index: int, options: StreamOptions) -> StreamOptions:
    """The keywords of a stream as they apply to batch `index`."""
    options = options.copy()
    if (request_id := options.get("request_id")) is not None:
        options["request_id"] = f"{text('request_id', request_id)}/{index}"
    if sync := options.get("sync"):
        options["sync"] = dataclasses.replace(sync, round=sync.round + index)
    if "out" in options:
        raise invalid("out", "none, as a stream has several batches under way", "one")
    return options


def streamed_forward(
    self: SessionHandle, index: int, x: TensorLike, **options: Unpack[StreamOptions]
) -> Plan[Result]:
    """Batch `index` of a stream, whose source may reuse its buffer as soon as this is under way."""
    options = batch_options(index, options)
    x, keep = as_array("x", x), options.get("keep")
    is_kept = keep != "server" and (options.get("training") if keep is None else keep)
    if x.nbytes > INLINE_BYTES and not is_kept:
        x = self.connection.snapshot(x)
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
    request.epsilon, request.epsilon_outside = (
        checks.number("epsilon", epsilon),
        bool(epsilon_outside),
    )
    put_tensors(call, request, mean=mean, variance=variance)
    training = mean is None
    keep = training if keep is None else keep
    answer, saved = yield from _forward(
        self.connection, call, x, scale, bias, axes, mask, keep, out
    )
    return saved(_statistics(answer, answer.reply.forward.statistics), training, None)


def _forward(
    connection: Connection,
    call: Call,
    x: Array,
    scale: TensorLike | None,
    bias: TensorLike | None,
    axes: Axes | None,
    mask: TensorLike | None,
    keep: Keep,
    out: Array | None,
) -> Plan[tuple[Answer, Callable[[Statistics, bool, Sync | None], Result]]]:
    request, spec = call.message.forward, tensors.spec_of(x)
    if axes is not None:
        put_axes(request.axes, axes)
    own_scale = None if scale is None else as_array("scale", scale).copy()
    own_mask = None if mask is None else as_array("mask", mask).copy("K")
    sent = connection.snapshot(x) if keep != "server" and flag("keep", keep) else x
    put_tensors(call, request, scale=own_scale, bias=bias, mask=own_mask)
    call.put(request.x, sent)  # Last, so that the server can start on it as it arrives.
    request.keep = bool(keep)
    call.expect(spec.result, out, x, spare=not keep)
    answer = yield from insisting(call)
    response = answer.reply.forward
    y = answer.output(response.y, spec.result, out)

    def result(used: Statistics, training: bool, sync: Sync | None) -> Result:
        saved = Saved(
            used,
            spec,
            training,
            used.scale if own_scale is None else own_scale,
            own_mask,
            sync,
            None if sent is x else sent,
            response.kept,
            connection.released,
        )
        return Result(
            y, used.mean.copy(), used.variance.copy(), used.inv_std.copy(), used.count, saved=saved
        )

    return answer, result


def _statistics(answer: Answer, message: pb.Statistics) -> Statistics:
    mean = answer.take("mean", message.mean)
    return Statistics(
        mean,
        answer.take("variance", message.variance),
        answer.take("inv_std", message.inv_std),
        answer.take("scale", message.scale) if message.HasField("scale") else None,
        values.take_count(answer, message.count, mean.shape),
        tuple(message.axes.kept),
        message.epsilon,
        message.epsilon_outside,
    )
