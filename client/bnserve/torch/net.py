"""A converted net as a whole: its passes, and the writes that cover all of its layers at once."""

import collections
import contextlib
import hashlib
import math
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Client
from bnserve.checkpoints import Layer
from bnserve.drivers.threads import run
from bnserve.results import warn
from bnserve.torch import exported, fields
from bnserve.torch.binding import LayerBinding
from bnserve.torch.buffers import Buffers
from bnserve.torch.fields import AFFINE
from bnserve.torch.function import Statistics
from bnserve.torch.replica import POLL_SECONDS, NetReplica
from bnserve.torch.synced import Rounds, is_first_rank
from bnserve.transport.call import Plan
from bnserve_kernels import conventions
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking
from bnserve_kernels.errors import Error, FailedPrecondition, InvalidArgument, invalid
from bnserve_kernels.results import Moments
from bnserve_kernels.running import Fields
from bnserve_protos.wire.values import Record

_REFRESH_TIMEOUT = 5.0
"""How long a call that can do without the server waits for it."""


class Options(NamedTuple):
    local: bool
    sync: bool
    read_only: bool
    flush_every: float


class _Deferred(NamedTuple):
    """A batch whose moments, or whose layer's buffers, are on a device."""

    binding: LayerBinding
    moments: Tensor
    count_: int
    momentum: float
    epoch: int


class NetBinding:
    """Binds all of a net's layers, so that their batches and edits are written together."""

    def __init__(
        self,
        client: Client,
        layers: Mapping[str, _BatchNorm],
        records: Sequence[Record],
        options: Options,
    ) -> None:
        self.client, self.options = client, options
        self._waits = not options.flush_every
        interval = options.flush_every or POLL_SECONDS
        self.replica = NetReplica(client, records[0].model, records, interval)
        self._lock, self._depth = threading.RLock(), 0
        self._waiting: dict[LayerBinding, bool] = {}
        """The training layers that the pass has yet to reach, and whether each is a usual case."""
        self._deferred = collections.deque[_Deferred]()
        self._visited: set[LayerBinding] = set()
        """The layers that one `eval()` or `state_dict()` has reached."""
        self._recorded: dict[LayerBinding, list[Moments]] | None = None
        self.exported: set[LayerBinding] = set()
        """The layers that `torch.export` has seen in training."""
        self.bindings, group_names = list[LayerBinding](), dict[object, str]()
        for layer, replica in zip(layers.values(), self.replica.layers, strict=True):
            is_synced = options.sync or isinstance(layer, torch.nn.SyncBatchNorm)
            rounds = (
                Rounds(getattr(layer, "process_group", None), group_names) if is_synced else None
            )
            self.bindings.append(LayerBinding(self, layer, replica, rounds))
        self._write_buffers(self.bindings, overwrite=True)
        client.queue.attach_net(self.replica)
        reverted = FailedPrecondition("the net has been reverted", "LOCAL_CLOSED")
        self._release = weakref.finalize(self, client.queue.release, self.replica, reverted)
        self._release.atexit = False

    def track(self, binding: LayerBinding, statistics: Statistics, count: int) -> bool:
        """Count one layer's batch, and end the pass if that layer is its last.

        Returns whether the layer's Backward should call `end_unfinished_pass`.
        """
        momentum = _momentum(binding.layer)
        if is_first := binding not in self._waiting:
            if self._recorded is not None:
                mean, variance = fields.to_host(torch.as_tensor(statistics)[:2])
                self._recorded[binding].append(Moments(count, mean, variance))
                return False
            self._begin_pass()
        is_usual = self._waiting.pop(binding, False) and not self._deferred
        if not (is_usual and type(statistics) is np.ndarray) or tracking.track(
            *binding.buffers.arguments, statistics, count, momentum, False, True
        ):
            self._update_or_defer(binding, torch.as_tensor(statistics)[:2], count, momentum)
        if not self._waiting:
            self._end_pass()
        return is_first and bool(self._waiting and (self._deferred or self._waits))

    def end_unfinished_pass(self, _: Tensor) -> None:
        """End a pass that some layer has sat out. This is a hook for a gradient."""
        if self._waiting:
            self._end_pass()

    def forget_pass(self) -> None:
        """Make the next training layer begin a pass."""
        self._waiting = {}

    def catch_up(self) -> None:
        """Update the buffers to the newest known version, for an inference or a remote call."""
        if not self._depth:
            if any(binding.is_behind for binding in self.bindings):
                self._refresh_if_possible()
            outdated = [binding for binding in self.bindings if binding.replica.is_unread]
            with self.on_host(outdated):
                for binding in outdated:
                    binding.write_buffers_in_inference()

    def synchronize(self, visitor: LayerBinding) -> None:
        """Send batches and trained parameters, and fetch others' updates, if the server is up.

        Every layer calls this in `eval()` and `state_dict()`, and the first does it for all.
        """
        is_done = bool(self._visited) and visitor not in self._visited
        self._visited = self._visited if is_done else set()
        self._visited.add(visitor)
        if is_done or self._depth:  # The second is a signal handler or another thread.
            return
        with contextlib.suppress(Error):
            self._finish_updates()
        if not self.options.read_only:
            self._publish()
        self._refresh_if_possible()
        self._write_buffers(self.bindings)

    def push(self, bindings: Sequence[LayerBinding]) -> None:
        """Write edited statistics, and any scale, bias or setting that the session lacks."""
        self._require_writable()
        self._finish_updates()
        self._run(self.replica.flushing(fetch=True))
        changes = {}
        for binding in bindings:
            binding.buffers.adopt(binding.layer)
        edited = self._edited(bindings)
        for binding in bindings:
            layer, record = binding.layer, binding.replica.record
            given = fields.read(layer, fields.differing(layer, AFFINE, record.state))
            choices = fields.settings_of(layer)
            if record.settings.averaging == "pooled":
                choices = {"epsilon": choices["epsilon"]}
            if not (conventions.differences(record.settings, choices) or record.epsilon_assumed):
                choices = {}
            changes[binding] = choices, given | (binding.statistics() if binding in edited else {})
        self._write(changes)

    def pull(self, bindings: Sequence[LayerBinding]) -> None:
        """Copy the sessions' statistics, scale and bias into the layers."""
        self._finish_updates()
        for binding in bindings:
            binding.replica.stay_ahead(0)
        run(self.client.connection, self.client.queue.flush_nets(self.replica.model))
        self._run(self.replica.flushing(fetch=True))
        for binding in bindings:
            binding.buffers.adopt(binding.layer)
            fields.write_parameters(binding.layer, binding.replica.record.state)
            binding.note_load(has_statistics=False)
            binding.note_published()
        self._write_buffers(bindings, overwrite=True)

    @contextlib.contextmanager
    def recalibrating(self) -> Iterator[None]:
        """Record the training batches within, and then replace the statistics by their moments."""
        self._require_writable()
        self._finish_updates()
        self._recorded = recorded = {binding: list[Moments]() for binding in self.bindings}
        try:
            yield
        finally:
            self._recorded = None
        changes: dict[LayerBinding, tuple[conventions.Choices, Fields]] = {}
        for binding, batches in recorded.items():
            if batches:
                total = sum(batches[1:], batches[0])
                variance = total.variance * (total.count / (total.count - 1))
                given = {"mean": total.mean, "variance": variance, "count": total.count}
                changes[binding] = {}, given | {"batches": len(batches)} | _affine(binding)
        self._write(changes)

    def remove(self, binding: LayerBinding) -> None:
        """Let go of a reverted layer, and of the replica with the last one."""
        self.bindings.remove(binding)
        self.exported.discard(binding)
        if not self.bindings:
            self._release()

    @contextlib.contextmanager
    def on_host(
        self, bindings: Sequence[LayerBinding], extra: Sequence[Tensor] = ()
    ) -> Iterator[list[Tensor]]:
        """Hold the lock, and make these layers' buffers readable wherever they are."""
        with self._lock:
            depth = self._depth
            try:
                self._depth = depth + 1
                with Buffers.on_host([binding.buffers for binding in bindings], extra) as copies:
                    yield copies
            finally:
                self._depth = depth

    def _begin_pass(self) -> None:
        self._finish_updates()
        self._visited, bindings = set(), self.bindings
        if self._waits and self.options.local and not self.options.read_only:
            # A replacement that the net has not heard of would discard this pass.
            self._refresh_if_possible()
        if any(binding.is_outdated() for binding in bindings):
            if any(binding.is_behind for binding in bindings):
                self._refresh_if_possible()
            self._write_buffers(
                [b for b in bindings if b.replica.is_unread and b.buffers.are_on_host]
            )
        if self.replica.refusal and not self.options.read_only:
            raise self.replica.refusal.copy()
        # A training layer finds an edit as it counts its batch.
        updating = [binding for binding in bindings if binding.is_updating]
        idle = set(bindings).difference(updating) if len(updating) < len(bindings) else ()
        if any(each.is_loaded for each in updating) or any(each.is_edited for each in idle):
            self._replace_edited()
        self._waiting = {binding: binding.begin_pass() for binding in updating}

    def _end_pass(self) -> None:
        self._finish_updates()
        if self._waits and self.replica.unsent:
            self._run(self.replica.flushing())
            self._write_buffers([binding for binding in self.bindings if binding.replica.is_unread])

    def _finish_updates(self) -> None:
        """Apply the batches that wait on a device, with one wait for all, and close the pass."""
        self._waiting = {}
        if self._deferred:
            with self._lock:
                self._apply_deferred(list(self._deferred))
        if self.exported and not self.options.read_only:
            self._count_exported()
        self.replica.end_pass()

    def _count_exported(self) -> None:
        with self.on_host(self.bindings):
            found = {b: batches for b in self.exported if (batches := exported.take_batches(b))}
            for binding, (number, moments) in found.items():
                binding.note_training()
                for _ in range(number):
                    self._update(binding, moments, exported.COUNT, _momentum(binding.layer))

    def _apply_deferred(self, batches: Sequence[_Deferred]) -> None:
        with self.on_host(self.bindings, [batch.moments for batch in batches]) as copies:
            is_current = [batch.epoch == batch.binding.replica.record.epoch for batch in batches]
            self._replace_edited()
            for copy, counts in zip(copies, is_current, strict=True):
                binding, _, count, momentum, _ = self._deferred.popleft()
                if counts:
                    self._update(binding, copy.double().numpy(), count, momentum)
            self._write_buffers([binding for binding in self.bindings if binding.replica.is_unread])

    def _update_or_defer(
        self, binding: LayerBinding, moments: Tensor, count: int, momentum: float
    ) -> None:
        if moments.is_cpu and binding.buffers.are_on_host and not self._deferred:
            self._update(binding, moments.double().contiguous().numpy(), count, momentum)
        else:
            epoch = binding.replica.record.epoch
            self._deferred.append(_Deferred(binding, moments, count, momentum, epoch))

    def _update(self, binding: LayerBinding, moments: Array, count: int, momentum: float) -> None:
        while (outcome := binding.update(moments, count, momentum)) != tracking.TRACKED:
            if outcome == tracking.EDITED:
                self._replace_edited()
            elif outcome == tracking.UNREADABLE:
                raise InvalidArgument(
                    f"the layer {binding.replica.record.layer!r}: its buffers no longer hold its "
                    f"session's {binding.channels} channels. Revert the net before resizing it"
                )
            elif outcome == tracking.MIXED:
                self.replica.end_pass()
                self._run(self.replica.flushing())
            else:
                name = binding.replica.record
                warn(f"the session {name} left out a batch, as its statistics are not finite")
                return

    def _edited(self, bindings: Sequence[LayerBinding]) -> list[LayerBinding]:
        """Return the layers whose buffers are to replace their sessions' statistics."""
        with self.on_host(bindings):
            is_first = is_first_rank()
            return [each for each in bindings if each.is_loaded or (is_first and each.is_edited)]

    def _replace_edited(self) -> None:
        """Replace the edited layers' sessions. Values that none can hold stay in the net alone."""
        if self.options.read_only or not (edited := self._edited(self.bindings)):
            return
        try:
            self._write({each: ({}, each.statistics() | _affine(each)) for each in edited})
        except InvalidArgument as error:
            for binding in edited:
                binding.note_load(has_statistics=True)
            warn(f"the net trains without its sessions until its statistics are valid: {error}")

    def _write(self, changes: Mapping[LayerBinding, tuple[conventions.Choices, Fields]]) -> None:
        """Write settings and fields in one transaction, and then update the buffers."""
        layers, replaced = [], [each for each, (_, given) in changes.items() if "mean" in given]
        for binding, (choices, given) in changes.items():
            if choices or given:
                name = binding.replica.record.layer
                layers.append(Layer(name, choices, binding.checked(given), configure=bool(choices)))
        with self.on_host(self.bindings):
            if layers:
                self.replica.end_pass()
                request_id = _request_id(layers, replaced) if replaced else None
                self._run(self.replica.writing(layers, request_id))
            for binding in changes:
                binding.note_published()
                binding.write_buffers(
                    overwrite=binding in replaced or not binding.buffers.hold_statistics
                )
                if binding.is_updating:
                    binding.note_training()

    def _publish(self) -> None:
        layers = list[Layer]()
        with self.on_host(self.bindings):
            for binding in self.bindings:
                try:
                    layers += filter(None, [binding.trained_parameters()])
                except InvalidArgument as error:
                    warn(f"a scale and bias did not reach their session: {error}")
        if layers and (refusal := self.replica.refusal):
            warn(f"the net's scale and bias did not reach its sessions: {refusal}")
        else:
            self.replica.publish(layers)

    def _refresh_if_possible(self) -> None:
        """Flush and fetch, but wait only briefly, and not at all while the server stays away."""
        if not (self.replica.refusal or self.replica.is_away):
            try:
                self._run(self.replica.flushing(fetch=True), _REFRESH_TIMEOUT)
            except Error:
                with contextlib.suppress(Error):  # The client has just been closed.
                    self.replica.note_away()

    def _write_buffers(self, bindings: Sequence[LayerBinding], overwrite: bool = False) -> None:
        with self.on_host(bindings):
            for binding in bindings:
                binding.write_buffers(overwrite)

    def _run(self, plan: Plan[Any], seconds: float = math.inf) -> None:
        if refusal := self.replica.refusal:
            raise refusal.copy()
        run(self.client.connection, self.client.queue.run(self.replica.model, plan, seconds))

    def _require_writable(self) -> None:
        if self.options.read_only:
            raise FailedPrecondition("the net was converted with read_only=True", "READ_ONLY")


def _momentum(layer: _BatchNorm) -> float:
    """Return a layer's momentum as the tracking code takes it, where None is negative."""
    momentum = layer.momentum
    if momentum is not None and not 0 <= momentum <= 1:
        raise invalid("momentum", "None, or a number from 0 to 1", momentum)
    return -1.0 if momentum is None else momentum


def _affine(binding: LayerBinding) -> Fields:
    return fields.read(binding.layer, fields.whole_parameters(binding.layer))


def _request_id(layers: Sequence[Layer], replaced: Sequence[LayerBinding]) -> str:
    """Name a replacement by its content and by what it replaces, so that ranks make it once."""
    digest = hashlib.sha256(
        repr([(each.buffers_record.id, each.buffers_record.epoch) for each in replaced]).encode()
    )
    for layer in layers:
        digest.update(repr((layer.name, layer.choices, list(layer.fields))).encode())
        for value in layer.fields.values():
            digest.update(np.asarray(value).tobytes())
    return f"torch-{digest.hexdigest()[:32]}"
