"""The calls on whole models. Each is atomic across the layers."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from bnserve import checkpoints
from bnserve.calls.requests import after_nets, mark_write
from bnserve.checkpoints import Layer, Limits
from bnserve.handles import ClientHandle, ModelHandle, text
from bnserve.results import (
    HistoryEntry,
    LayerDiff,
    Loaded,
    ModelSummary,
    SessionSummary,
    State,
    public_state,
)
from bnserve.transport.call import Call, Plan, offload
from bnserve.transport.endpoint import File
from bnserve_kernels import checks, conventions
from bnserve_kernels.conventions import Convention, Overrides
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import NO_ATTACHMENTS
from bnserve_protos.wire.values import Record


@after_nets
def load(
    self: ModelHandle,
    path: File | Mapping[Any, Any],
    *,
    prefix: str = "",
    convention: Convention | None = None,
    request_id: str | None = None,
    **overrides: Unpack[Overrides],
) -> Plan[Loaded]:
    """Set every batch normalization layer of a checkpoint, creating those that are absent.

    `path` is a file, a shard index, or a flat or nested mapping such as a state_dict. `prefix` is
    dropped from the names, and keys without it are skipped. Settings that are neither given nor in
    the file are those of the convention that the keys point to.
    """
    choices = conventions.chosen(convention=convention, **overrides)
    limits = yield from _limits()
    found = yield from offload(lambda: checkpoints.read(path, choices, prefix, limits))
    call = yield from offload(
        lambda: _set_model(_ref(self), found.layers, False, request_id, "load")
    )
    written = _noted(self.client, (yield call).reply.set_model.sessions)
    guessed = set(found.without_epsilon)
    epsilon = next((each.settings.epsilon for each in written if each.layer in guessed), None)
    names = [layer.name for layer in found.layers]
    return Loaded(names, found.skipped, epsilon, found.missing, found.clamped)


@after_nets
def save(self: ModelHandle, path: File, *, snapshot: str | None = None) -> Plan[list[str]]:
    """Write every layer's state and settings to a safetensors file. Returns the layers' names."""
    found = yield from records(self.client, _ref(self, snapshot))
    yield from offload(lambda: checkpoints.write(path, found))
    return [record.layer for record in found]


@after_nets
def states(self: ModelHandle, *, snapshot: str | None = None) -> Plan[dict[str, State]]:
    """Every layer's state, as of one instant."""
    found = yield from records(self.client, _ref(self, snapshot))
    return {record.layer: public_state(record.state, record.settings) for record in found}


@after_nets
def snapshot(
    self: ModelHandle, name: str, *, overwrite: bool = False, request_id: str | None = None
) -> Plan[list[str]]:
    """Keep a copy of the model as it is now. Returns the layers' names."""
    return _copy(self, _ref(self), _ref(self, text("snapshot", name)), overwrite, request_id)


@after_nets
def restore(self: ModelHandle, name: str, *, request_id: str | None = None) -> Plan[list[str]]:
    """Make the model what it was at a snapshot, deleting any layer made since. Versions rise."""
    return _copy(self, _ref(self, text("snapshot", name)), _ref(self), True, request_id)


@after_nets
def copy(
    self: ModelHandle, name: str, *, overwrite: bool = False, request_id: str | None = None
) -> Plan[list[str]]:
    """Copy every layer into the model `name`. Returns the layers' names."""
    return _copy(self, _ref(self), pb.ModelRef(model=text("model", name)), overwrite, request_id)


@after_nets
def merge(
    self: ModelHandle, sources: Iterable[str], *, request_id: str | None = None
) -> Plan[list[str]]:
    """Replace the statistics by those of the named models, pooled by count.

    Existing layers keep their settings, scale and bias. Returns the layers' names.
    """
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        raise invalid("sources", "a list of models' names", repr(sources))
    call = Call()
    request = call.message.merge_models
    request.model = self.name
    request.sources.extend(pb.ModelRef(model=text("sources", name)) for name in sources)
    mark_write(call, request, request_id)
    written = (yield call).reply.merge_models.sessions
    return [session.layer for session in _noted(self.client, written)]


@after_nets
def diff(
    self: ModelHandle, other: str | None = None, *, snapshot: str | None = None
) -> Plan[dict[str, LayerDiff]]:
    """Compare the model, layer by layer, with another or with a snapshot of either."""
    if other is None and snapshot is None:
        raise invalid("diff", "another model's name or a snapshot", "neither")
    call = Call()
    theirs = self if other is None else ModelHandle(self.client, other)
    call.message.diff_models.model.CopyFrom(_ref(self))
    call.message.diff_models.other.CopyFrom(_ref(theirs, snapshot))
    return {each.layer: _layer_diff(each) for each in (yield call).reply.diff_models.layers}


@after_nets
def reset(self: ModelHandle, *, request_id: str | None = None) -> Plan[list[str]]:
    """Forget every layer's statistics and counts, but not scale and bias. Returns their names."""
    return _update(self, pb.UpdateModelRequest(reset=True), request_id)


@after_nets
def freeze(self: ModelHandle, *, request_id: str | None = None) -> Plan[list[str]]:
    """Stop batches from changing any layer, whoever sends them. Returns the layers' names."""
    return _update(self, pb.UpdateModelRequest(frozen=True), request_id)


@after_nets
def unfreeze(self: ModelHandle, *, request_id: str | None = None) -> Plan[list[str]]:
    """Let batches change every layer again. Returns the layers' names."""
    return _update(self, pb.UpdateModelRequest(frozen=False), request_id)


@after_nets
def history(self: ModelHandle) -> Plan[list[HistoryEntry]]:
    """List who replaced the model's statistics, and when, the newest first."""
    call = Call()
    call.message.get_history.model = self.name
    return [_entry(each) for each in (yield call).reply.get_history.entries]


@after_nets
def undo(
    self: ModelHandle, entry: int | None = None, *, request_id: str | None = None
) -> Plan[HistoryEntry]:
    """Take back the latest replacement, or the one whose id is `entry`, and return its entry.

    Its layers become what they were just before it. Another `undo()` goes one further back.
    """
    call = Call()
    request = call.message.undo
    request.model = self.name
    if entry is not None:
        request.entry = int(checks.count("entry", entry, ()))
    mark_write(call, request, request_id)
    response = (yield call).reply.undo
    if not response.entry.snapshot:
        _noted(self.client, response.sessions)
    return _entry(response.entry)


@after_nets
def delete(
    self: ModelHandle, *, snapshot: str | None = None, request_id: str | None = None
) -> Plan[int]:
    """Delete one snapshot, or else every layer but no snapshot. Returns how many layers went."""
    call = Call()
    request = call.message.delete_model
    request.model.CopyFrom(_ref(self, snapshot))
    mark_write(call, request, request_id)
    return (yield call).reply.delete_model.layers


@after_nets
def delete_layer(self: ModelHandle, layer: str) -> Plan[None]:
    """Delete one layer without opening its session, which may be damaged."""
    call = Call()
    request = call.message.delete_session
    request.session.model, request.session.layer = self.name, text("layer", layer)
    mark_write(call, request, None)
    yield call


@after_nets
def layers(self: ModelHandle, *, snapshot: str | None = None) -> Plan[list[SessionSummary]]:
    """The model's layers, by name."""
    return _sessions(_ref(self, snapshot))


def snapshots(self: ModelHandle) -> Plan[list[str]]:
    """The names of the model's snapshots."""
    return [found.snapshot for found in (yield from _models(self.name)) if found.snapshot]


@after_nets
def all_sessions(self: ClientHandle) -> Plan[list[SessionSummary]]:
    """Every layer of every model."""
    return _sessions(None)


def all_models(self: ClientHandle) -> Plan[list[ModelSummary]]:
    """Every model and every snapshot."""
    return _models("")


def records(client: ClientHandle, ref: pb.ModelRef) -> Plan[list[Record]]:
    call = Call()
    call.message.get_model.model.CopyFrom(ref)
    answer = yield call
    return [values.take_record(answer, session) for session in answer.reply.get_model.sessions]


def set_layers(
    client: ClientHandle,
    ref: pb.ModelRef,
    new: Iterable[Layer],
    replace: bool,
    request_id: str | None,
    action: str = "set",
) -> Plan[list[pb.Session]]:
    answer = yield _set_model(ref, new, replace, request_id, action)
    return _noted(client, answer.reply.set_model.sessions)


def _set_model(
    ref: pb.ModelRef, new: Iterable[Layer], replace: bool, request_id: str | None, action: str
) -> Call:
    call = Call()
    request = call.message.set_model
    request.model.CopyFrom(ref)
    request.replace, request.action = replace, action
    mark_write(call, request, request_id)
    for layer in new:
        message = request.layers.add(name=text("layer", layer.name), frozen=layer.frozen)
        message.epsilon_assumed, message.configure = layer.epsilon_assumed, layer.configure
        message.clear_count = layer.clear_count
        if layer.if_epoch is not None:
            message.if_epoch = layer.if_epoch
        values.put_choices(message.settings, layer.choices)
        values.put_fields(call, message.state, layer.fields)
    return call


def _limits() -> Plan[Limits]:
    """Ask for the server's limits. One that it does not state is none."""
    call = Call()
    call.message.open.SetInParent()
    terms = (yield call).reply.open
    return Limits(*(getattr(terms, name) or math.inf for name in Limits._fields))


def _update(
    model: ModelHandle, request: pb.UpdateModelRequest, request_id: str | None
) -> Plan[list[str]]:
    call = Call()
    request.model = model.name
    mark_write(call, request, request_id)
    call.message.update_model.CopyFrom(request)
    written = (yield call).reply.update_model.sessions
    return [session.layer for session in _noted(model.client, written)]


def _entry(message: pb.HistoryEntry) -> HistoryEntry:
    return HistoryEntry(
        message.id,
        message.time,
        message.caller,
        message.action,
        list(message.layers),
        message.snapshot or None,
        message.kept,
        message.undone,
        message.undoes or None,
    )


def _layer_diff(message: pb.LayerDiff) -> LayerDiff:
    worst = zip(message.worst_channels, message.worst_distances, strict=True)
    return LayerDiff(message.distance, dict(worst), list(message.differences))


def _copy(
    model: ModelHandle,
    source: pb.ModelRef,
    target: pb.ModelRef,
    overwrite: bool,
    request_id: str | None,
) -> Plan[list[str]]:
    call = Call()
    request = pb.CopyModelRequest(source=source, target=target, overwrite=bool(overwrite))
    mark_write(call, request, request_id)
    call.message.copy_model.CopyFrom(request)
    written = (yield call).reply.copy_model.sessions
    return [
        session.layer for session in (written if target.snapshot else _noted(model.client, written))
    ]


def _noted(client: ClientHandle, written: Iterable[pb.Session]) -> list[pb.Session]:
    for session in written:
        client.written.note(session.id, session.state.version, session.epoch)
    return list(written)


def _ref(model: ModelHandle, snapshot: str | None = None) -> pb.ModelRef:
    return pb.ModelRef(
        model=model.name, snapshot="" if snapshot is None else text("snapshot", snapshot)
    )


def _sessions(model: pb.ModelRef | None) -> Plan[list[SessionSummary]]:
    found: list[SessionSummary] = []
    token = ""
    while True:
        call = Call()
        call.message.list_sessions.CopyFrom(pb.ListSessionsRequest(model=model, page_token=token))
        page = (yield call).reply.list_sessions
        found += map(_summary, page.sessions)
        if not (token := page.next_page_token):
            return found


def _models(only: str) -> Plan[list[ModelSummary]]:
    found: list[ModelSummary] = []
    token = ""
    while True:
        call = Call()
        call.message.list_models.CopyFrom(pb.ListModelsRequest(model=only, page_token=token))
        page = (yield call).reply.list_models
        found += (ModelSummary(m.ref.model, m.ref.snapshot or None, m.layers) for m in page.models)
        if not (token := page.next_page_token):
            return found


def _summary(session: pb.Session) -> SessionSummary:
    settings, state = values.take_settings(session.settings), session.state
    return SessionSummary(
        session.model,
        session.layer,
        settings,
        values.take_count(NO_ATTACHMENTS, state.count, settings.channels),
        state.batches,
        state.version,
        state.primed,
        session.frozen,
        session.written_at,
    )
