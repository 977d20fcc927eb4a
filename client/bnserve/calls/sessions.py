"""The calls on one session's settings and state."""

from typing import Unpack

from bnserve.calls.requests import (
    after_nets,
    mark_write,
    put_axes,
    put_sync,
    put_tensors,
    resend_if_evicted,
)
from bnserve.handles import ClientHandle, SessionHandle, text
from bnserve.results import State, Sync, Update, public_state, warn_of
from bnserve.transport.call import Call, Plan
from bnserve_kernels import checks, conventions
from bnserve_kernels.arrays import TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.conventions import Channels, Choices, Convention, Overrides, Settings
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_kernels.results import Count, Moments, Reduced, reshaped
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

MOMENTS_ALONE = "axes and mask: leave them out, as Moments are reduced already"


def open_session(
    client: ClientHandle,
    model: str,
    layer: str,
    channels: Channels | None,
    convention: Convention | None,
    overrides: Overrides,
) -> Plan[pb.Session]:
    call = Call()
    request = call.message.create_session
    request.session.model, request.session.layer = text("model", model), text("layer", layer)
    choices = conventions.chosen(channels=channels, convention=convention, **overrides)
    _check_decay(choices, conventions.CONVENTIONS[choices.get("convention", "onnx")])
    values.put_choices(request.settings, choices)
    mark_write(call, request, None)
    return (yield call).reply.create_session.session


def fetch(ref: pb.SessionRef) -> Plan[Record]:
    call = Call()
    call.message.get_session.session.CopyFrom(ref)
    answer = yield call
    return values.take_record(answer, answer.reply.get_session.session)


def record(self: SessionHandle) -> Plan[Record]:
    found = yield from fetch(self.client.written.ref(self))
    self.settings = found.settings
    return found


@after_nets
def state(self: SessionHandle) -> Plan[State]:
    """Return the running statistics, scale, bias, counts and version."""
    found = yield from record(self)
    return public_state(found.state, found.settings)


@after_nets
def set_state(
    self: SessionHandle,
    state: State | None = None,
    *,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    count: Count | None = None,
    batches: int | None = None,
    if_version: int | None = None,
    request_id: str | None = None,
) -> Plan[int]:
    """Set a whole `state`, some fields, or both, in one write. Returns the new version.

    With `if_version`, it is a Conflict if the session is at any other.
    """
    if not isinstance(state, State | None):
        raise invalid("state", "a bnserve.State", type(state).__name__)
    given = {"mean": mean, "variance": variance, "scale": scale, "bias": bias}
    given |= {"count": count, "batches": batches}
    fields = values.fields_of(state) if state else {}
    fields |= {name: value for name, value in given.items() if value is not None}
    if mean is not None or variance is not None:
        fields["primed"] = True
    if not fields:
        raise InvalidArgument("set: pass a state, or a field such as mean=")
    call = Call()
    values.put_fields(call, call.message.update_session.state, fields)
    if if_version is not None:
        call.message.update_session.if_version = int(checks.count("if_version", if_version, ()))
    return _update(self, call, request_id)


@after_nets
def configure(
    self: SessionHandle, *, request_id: str | None = None, **overrides: Unpack[Overrides]
) -> Plan[int]:
    """Change settings, for every client. Returns the new version."""
    call = Call()
    if not (choices := conventions.chosen(**overrides)):
        raise InvalidArgument("configure: pass a setting, such as epsilon=")
    _check_decay(choices, self.settings)
    values.put_choices(call.message.update_session.settings, choices)
    return _update(self, call, request_id)


@after_nets
def freeze(self: SessionHandle, *, request_id: str | None = None) -> Plan[int]:
    """Stop batches from changing the session, whoever sends them. Returns the new version."""
    call = Call()
    call.message.update_session.frozen = True
    return _update(self, call, request_id)


@after_nets
def unfreeze(self: SessionHandle, *, request_id: str | None = None) -> Plan[int]:
    """Let batches change the session again. Returns the new version."""
    call = Call()
    call.message.update_session.frozen = False
    return _update(self, call, request_id)


@after_nets
def reset(self: SessionHandle, *, request_id: str | None = None) -> Plan[int]:
    """Forget the running statistics and counts, but not scale and bias. Returns the new version."""
    call = Call()
    call.message.update_session.reset = True
    return _update(self, call, request_id)


@after_nets
def delete(self: SessionHandle, *, request_id: str | None = None) -> Plan[None]:
    """Delete the session. Its handles then get NotFound, even if the name is used again."""
    call = Call()
    request = call.message.delete_session
    self.put_ref(request.session)
    mark_write(call, request, request_id)
    yield call
    self.client.written.note(self.id, checks.MAX_COUNT)  # No replica's cached copy is that new.


@after_nets
def observe(
    self: SessionHandle,
    x: TensorLike | Moments,
    *,
    axes: Axes | None = None,
    mask: TensorLike | None = None,
    sync: Sync | None = None,
    request_id: str | None = None,
) -> Plan[Update]:
    """Update the running statistics from a batch, or from its `Moments`."""
    call = observation(self, x, sync, request_id)
    request = call.message.observe
    if isinstance(x, Moments) and (axes is not None or mask is not None):
        raise InvalidArgument(MOMENTS_ALONE)
    if axes is not None:
        put_axes(request.axes, axes)
    put_tensors(call, request, mask=mask)
    update = (yield from resend_if_evicted(call)).reply.observe.update
    self.client.written.note(self.id, update.version)
    warn_of(update, self.model, self.layer)
    return Update(update.version, update.updated)


def observation(
    session: SessionHandle, x: TensorLike | Moments, sync: Sync | None, request_id: str | None
) -> Call:
    """Build the Observe call for a batch or its moments."""
    call = Call()
    request = call.message.observe
    session.put_ref(request.session)
    mark_write(call, request, request_id)
    if isinstance(x, Moments):
        values.put_moments(call, request.moments, x)
    else:
        call.put(request.x, as_array("x", x))
    if sync is not None:
        put_sync(call, request.sync, sync, session.connection)
    return call


def _check_decay(choices: Choices, base: Settings) -> None:
    averaging = choices.get("averaging", base.averaging)
    if "decay" in choices and averaging != "exponential":
        raise invalid("decay", "averaging='exponential', which uses it", repr(averaging))


def _update(session: SessionHandle, call: Call, request_id: str | None) -> Plan[int]:
    request = call.message.update_session
    session.put_ref(request.session)
    mark_write(call, request, request_id)
    summary = (yield call).reply.update_session.session
    session.remember(summary)
    return summary.state.version


def merge(session: SessionHandle, own: Reduced, sync: Sync) -> Plan[Reduced]:
    """Add up one rank's moments or gradient sums with those of the other ranks in its round."""
    call, channels = Call(), session.settings.channels
    request = call.message.merge
    session.put_ref(request.session)
    put_sync(call, request.sync, sync, session.connection)
    if isinstance(own, Moments):
        values.put_moments(call, request.moments, reshaped(own, channels))
        answer = yield from resend_if_evicted(call)
        return values.take_moments(answer, answer.reply.merge.moments, channels)
    values.put_sums(call, request.sums, reshaped(own, channels))
    answer = yield from resend_if_evicted(call)
    return values.take_sums(answer, answer.reply.merge.sums, channels)
