"""The tie between a net's layers and their sessions: what each of the user's acts may write.

The replica holds the statistics in float64, and the buffers show them in their own dtype. Any other
value in a buffer is the user's edit: the net uses it at once, nothing overwrites it, and it
replaces the session's statistics only when the net trains or is pushed.
"""

import contextlib
import hashlib
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Client
from bnserve.checkpoints import Layer
from bnserve.drivers.threads import run
from bnserve.results import UpdateWarning
from bnserve.torch import fields, internals, operators
from bnserve.torch.buffers import Buffers
from bnserve.torch.fields import AFFINE, STATISTICS
from bnserve.torch.function import Statistics
from bnserve.torch.replica import LayerReplica, NetReplica, name_of
from bnserve.torch.synced import Rounds, is_distributed, is_first_rank
from bnserve.transport.call import Plan
from bnserve_kernels import conventions, running
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking
from bnserve_kernels.errors import Error, FailedPrecondition, InvalidArgument, invalid
from bnserve_kernels.results import Moments
from bnserve_kernels.running import Fields
from bnserve_protos.wire.values import Record

_PATIENCE_SECONDS = 5.0
"""How long a call that can do without the server waits for it."""
_POLL_SECONDS = 1.0


class Options(NamedTuple):
    local: bool
    sync: bool
    read_only: bool
    flush_every: float


class LayerBinding:
    """One layer's tie to its session."""

    def __init__(
        self, net: "NetBinding", layer: _BatchNorm, replica: LayerReplica, rounds: Rounds | None
    ) -> None:
        self.net, self.layer, self.replica, self.rounds = net, layer, replica, rounds
        self.buffers, self.channels = Buffers(layer), layer.num_features
        self.handle = operators.register_tracker(self.track)
        record = replica.record
        needs_session = rounds or not net.options.local
        self.session = net.client.session(record.model, record.layer) if needs_session else None
        self.is_loaded = False
        """Whether the buffers count as edited, whatever they hold."""
        self.shown = record
        """The session as it was when the buffers last followed it."""
        self._checked_version = record.state.version
        self._trained_in: int | None = None
        """The epoch in which the layer last trained, unless it has been loaded since."""
        self._is_uncounted = False
        self._published: dict[str, Tensor] = {}
        self.note_published()

    def __deepcopy__(self, memo: object) -> Self:
        """Stay with the original layer, so that a copy which keeps its class acts as plain."""
        return self

    @property
    def is_synced(self) -> bool:
        """Whether ranks meet at this layer. As in SyncBatchNorm, that is only in training."""
        return self.rounds is not None and self.layer.training and is_distributed()

    @property
    def is_updating(self) -> bool:
        layer = self.layer
        return layer.training and layer.track_running_stats and self.buffers.mean is not None

    @property
    def is_edited(self) -> bool:
        """Whether the user has changed the buffers. Those on a device need `on_host` first."""
        addresses = self.buffers.addresses()
        return self.is_loaded or bool(
            addresses and tracking.is_edited(self.replica.table, addresses)
        )

    @property
    def is_behind(self) -> bool:
        """Whether this client has written to the session in some other way since we last heard."""
        return self.net.written.get(self.replica.record.id, 0) > self.replica.version

    @property
    def is_outdated(self) -> bool:
        """Whether the server has sent a state that the buffers have not been offered."""
        return self.replica.record.state.version != self._checked_version

    def track(self, statistics: Statistics, count: int) -> None:
        """Count a training batch, unless a checkpoint is recomputing one that has been counted."""
        if not internals.is_in_backward():
            self._is_uncounted = False
        elif not self._is_uncounted:
            return
        if count:
            self.net.track(self, statistics, count)

    def note_untracked(self) -> None:
        """Note a batch that ran with tracking off, as some checkpoints track only to recompute."""
        self._is_uncounted = True

    def note_training(self) -> None:
        self._trained_in = self.replica.record.epoch

    def note_load(self, has_statistics: bool) -> None:
        self.is_loaded, self._trained_in = self.is_loaded or has_statistics, None
        self.net.forget_pass()

    def note_published(self) -> None:
        parameters = fields.whole_parameters(self.layer).items()
        self._published = {name: parameter.detach().clone() for name, parameter in parameters}

    def update(self, moments: Array, count: int, momentum: float) -> int:
        """Average a batch into the replica and the buffers. Returns `tracking.track`'s outcome."""
        replica, options = self.replica, self.net.options
        if not (addresses := self.buffers.addresses()):
            expected = f"running statistics of {self.channels} channels, as its session has"
            raise invalid(f"the layer {replica.record.layer!r}", expected, "others")
        self.is_loaded |= options.read_only
        sends = not self.is_loaded
        if sends and replica.record.frozen and not self.is_edited:
            return tracking.TRACKED
        if self.rounds and is_distributed() and not self.rounds.is_first_rank:
            sends = False
            replica.stay_ahead(3 * self.net.replica.flush_every)
        outcome = tracking.track(
            replica.table, addresses, moments, count, momentum, not sends, sends
        )
        # DistributedDataParallel writes rank 0's buffers over the others', which is no edit.
        if outcome == tracking.EDITED and not is_first_rank():
            outcome = tracking.track(
                replica.table, addresses, moments, count, momentum, True, sends
            )
        if outcome == tracking.TRACKED and not self.is_loaded:
            self.shown, self._trained_in = replica.record, replica.record.epoch
        return outcome

    def show(self, overwrite: bool = False) -> None:
        """Write the replica's statistics to the buffers, if they are not edited or `overwrite`."""
        record, addresses = self.replica.record, self.buffers.addresses()
        self._checked_version = record.state.version
        if overwrite or not self.is_loaded:
            if not addresses or tracking.write_buffers(self.replica.table, addresses, overwrite):
                self.shown = record
            self.is_loaded = False

    def show_in_inference(self) -> None:
        """Show other clients' work, but let a net that trains validate on fixed statistics.

        Code that swaps other buffers in for validation would otherwise swap back outdated ones.
        """
        record = self.replica.record
        if self._trained_in is None or record.epoch != self.shown.epoch:
            self.show()
        self._checked_version = record.state.version

    @contextlib.contextmanager
    def converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Follow the layer to another dtype or device, which is no edit."""
        with self.net.on_host([self]):
            was_edited = self.is_edited
        yield
        self.buffers.adopt(self.layer)
        self._published = {name: convert(tensor) for name, tensor in self._published.items()}
        with self.net.on_host([self]):
            if not was_edited:
                self.show(overwrite=True)

    def trained_parameters(self) -> Layer | None:
        """Return the scale and bias that training has changed since they were last published."""
        if self._trained_in is None or (self.is_edited and is_first_rank()):
            return None
        held, before = fields.whole_parameters(self.layer), self._published
        if all(_is_same(parameter, before.get(name)) for name, parameter in held.items()):
            return None
        given = fields.read(self.layer, held)
        self.note_published()
        return Layer(self.replica.record.layer, {}, self.checked(given), if_epoch=self._trained_in)

    def statistics(self) -> Fields:
        """Return the buffers as the fields of a replacement."""
        record = self.replica.record
        given = {"batches": 0} | fields.read(self.layer, STATISTICS, record.state)
        if "mean" not in given or "variance" not in given:
            return {}
        if not np.any(given["mean"]) and np.all(given["variance"] == 1):
            given["count"] = 0
        elif record.settings.averaging == "pooled":
            given["count"] = np.maximum(record.state.count, max(given["batches"], 1))
        return given

    def checked(self, given: Fields) -> Fields:
        """Return `given`, or raise InvalidArgument if the session could not hold it."""
        record = self.replica.record
        try:
            running.assign(record.state, record.settings, given)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error}, in the layer {record.layer!r}") from None
        return given


class _Deferred(NamedTuple):
    """A batch whose moments, or whose layer's buffers, are on a device."""

    binding: LayerBinding
    moments: Tensor
    count_: int
    momentum: float
    epoch: int


class NetBinding:
    """The ties of all of a net's layers, whose batches and edits are written together."""

    def __init__(
        self,
        client: Client,
        layers: Mapping[str, _BatchNorm],
        records: Sequence[Record],
        options: Options,
    ) -> None:
        self.client, self.options, self.written = client, options, client.written
        self._waits = not options.flush_every
        interval = options.flush_every or _POLL_SECONDS
        self.replica = NetReplica(client, records[0].model, records, interval)
        self._lock, self._depth = threading.RLock(), 0
        self._waiting: set[LayerBinding] = set()
        """The training layers that the pass under way has yet to reach."""
        self._deferred: list[_Deferred] = []
        self._is_first_layer = False
        self._visited: set[LayerBinding] = set()
        """The layers that one `eval()` or `state_dict()` has reached."""
        self._away_at = -1
        """The replica's number of flushes when the server last failed to answer in time."""
        self._recorded: dict[LayerBinding, list[Moments]] | None = None
        self.bindings, group_names = list[LayerBinding](), dict[object, str]()
        for layer, replica in zip(layers.values(), self.replica.layers, strict=True):
            is_synced = options.sync or isinstance(layer, torch.nn.SyncBatchNorm)
            rounds = (
                Rounds(getattr(layer, "process_group", None), group_names) if is_synced else None
            )
            self.bindings.append(LayerBinding(self, layer, replica, rounds))
        self._show(self.bindings, overwrite=True)
        client.queue.attach(self.replica)
        reverted = FailedPrecondition("the net has been reverted", "LOCAL_CLOSED")
        self._release = weakref.finalize(self, client.queue.release, self.replica, reverted)
        self._release.atexit = False

    def track(self, binding: LayerBinding, statistics: Statistics, count: int) -> None:
        """Count one layer's batch, and end the pass if that layer is its last."""
        if self._recorded is not None:
            mean, variance = torch.as_tensor(statistics)[:2].cpu().double().numpy().copy()
            self._recorded[binding].append(Moments(count, mean, variance))
            return
        momentum = binding.layer.momentum
        if momentum is not None and not 0 <= momentum <= 1:
            raise invalid("momentum", "None, or a number from 0 to 1", momentum)
        momentum = -1.0 if momentum is None else float(momentum)
        self._is_first_layer = binding not in self._waiting
        if self._is_first_layer:
            self._begin_pass()
        self._waiting.discard(binding)
        if isinstance(statistics, Tensor) and statistics.is_cpu:
            statistics = statistics.double().numpy()
        if isinstance(statistics, Tensor) or self._deferred or not binding.buffers.addresses():
            moments, epoch = torch.as_tensor(statistics)[:2], binding.replica.record.epoch
            self._deferred.append(_Deferred(binding, moments, count, momentum, epoch))
        else:
            self._update(binding, statistics, count, momentum)
        if not self._waiting:
            self._end_pass()

    def end_pass_in_backward(self, y: Tensor) -> None:
        """Have Backward end a pass that some layer sits out, unless the queue's thread can."""
        if self._is_first_layer and self._waiting and (self._deferred or self._waits):
            y.register_hook(self._on_gradient)  # type: ignore[no-untyped-call]

    def forget_pass(self) -> None:
        """Make the next training layer begin a pass."""
        self._waiting = set()

    def catch_up(self) -> None:
        """Show what the server is known to hold. An inference calls this."""
        if not self._depth:
            if any(binding.is_behind for binding in self.bindings):
                self._refresh_if_possible()
            outdated = [binding for binding in self.bindings if binding.is_outdated]
            with self.on_host(outdated):
                for binding in outdated:
                    binding.show_in_inference()

    def exchange(self, visitor: LayerBinding) -> None:
        """Send batches and trained parameters, and show others' work, as far as the server allows.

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
        self._show(self.bindings)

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
        self._run(self.replica.flushing(fetch=True))
        for binding in bindings:
            binding.buffers.adopt(binding.layer)
            fields.write_parameters(binding.layer, binding.replica.record.state)
            binding.note_load(has_statistics=False)
            binding.note_published()
        self._show(bindings, overwrite=True)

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
        self._visited, waiting, has_edits, is_behind = set(), set(), False, False
        for binding in self.bindings:
            is_behind = is_behind or binding.is_behind
            if binding.is_updating:
                waiting.add(binding)
                has_edits = has_edits or binding.is_loaded
            else:
                has_edits = has_edits or binding.is_edited
        if is_behind:
            self._refresh_if_possible()
        if self.replica.refusal and not self.options.read_only:
            raise self.replica.refusal.copy()
        if has_edits:
            self._replace_edited()
        for binding in self.bindings:
            if binding.is_outdated and binding.buffers.addresses():
                binding.show()
        self._waiting = waiting

    def _end_pass(self) -> None:
        self._finish_updates()
        if self._waits and self.replica.unsent:
            self._run(self.replica.flushing())
            self._show([binding for binding in self.bindings if binding.is_outdated])

    def _on_gradient(self, _: Tensor) -> None:
        if self._waiting:
            self._end_pass()

    def _finish_updates(self) -> None:
        """Apply the batches that wait on a device, with one wait for all, and close the pass."""
        self._waiting = set()
        if deferred := self._deferred:
            self._deferred = []
            with self.on_host(self.bindings, [batch.moments for batch in deferred]) as copies:
                epochs = {binding: binding.replica.record.epoch for binding in self.bindings}
                self._replace_edited()
                for (binding, _, count, momentum, epoch), copy in zip(
                    deferred, copies, strict=True
                ):
                    if epoch == epochs.get(binding):
                        self._update(binding, copy.double().numpy(), count, momentum)
                for binding in self.bindings:
                    if binding.is_outdated:
                        binding.show()
        self.replica.end_pass()

    def _update(self, binding: LayerBinding, moments: Array, count: int, momentum: float) -> None:
        while (outcome := binding.update(moments, count, momentum)) != tracking.TRACKED:
            if outcome == tracking.EDITED:
                self._replace_edited()
            elif outcome == tracking.MIXED:
                self.replica.end_pass()
                self._run(self.replica.flushing())
            else:
                name = name_of(binding.replica.record)
                _warn(f"the session {name} left out a batch, as its statistics are not finite")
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
            _warn(f"the net trains without its sessions until its statistics are valid: {error}")

    def _write(self, changes: Mapping[LayerBinding, tuple[conventions.Choices, Fields]]) -> None:
        """Write settings and fields in one transaction, and then show the result."""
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
                binding.show(overwrite=binding in replaced or not binding.buffers.hold_statistics)

    def _publish(self) -> None:
        layers = list[Layer]()
        with self.on_host(self.bindings):
            for binding in self.bindings:
                try:
                    layers += filter(None, [binding.trained_parameters()])
                except InvalidArgument as error:
                    _warn(f"a scale and bias did not reach their session: {error}")
        if layers and (refusal := self.replica.refusal):
            _warn(f"the net's scale and bias did not reach its sessions: {refusal}")
        else:
            self.replica.publish(layers)

    def _refresh_if_possible(self) -> None:
        """Flush and fetch, but wait only briefly, and not at all while the server stays away."""
        if not self.replica.refusal and self._away_at != self.replica.flushes:
            try:
                self._run(self.replica.flushing(fetch=True), _PATIENCE_SECONDS)
            except Error:
                self._away_at = self.replica.flushes

    def _show(self, bindings: Sequence[LayerBinding], overwrite: bool = False) -> None:
        with self.on_host(bindings):
            for binding in bindings:
                binding.show(overwrite)

    def _run(self, plan: Plan[Any], seconds: float = math.inf) -> None:
        if refusal := self.replica.refusal:
            raise refusal.copy()
        run(self.client.connection, self.client.queue.run(self.replica.model, plan, seconds))

    def _require_writable(self) -> None:
        if self.options.read_only:
            raise FailedPrecondition("the net was converted with read_only=True", "READ_ONLY")


def _affine(binding: LayerBinding) -> Fields:
    return fields.read(binding.layer, fields.whole_parameters(binding.layer))


def _is_same(parameter: Tensor, published: Tensor | None) -> bool:
    if published is None or published.is_meta:
        return False
    return torch.equal(parameter, published.to(parameter))


def _request_id(layers: Sequence[Layer], replaced: Sequence[LayerBinding]) -> str:
    """Name a replacement by its content and by what it replaces, so that ranks make it once."""
    digest = hashlib.sha256(repr([(each.shown.id, each.shown.epoch) for each in replaced]).encode())
    for layer in layers:
        digest.update(repr((layer.name, layer.choices, list(layer.fields))).encode())
        for value in layer.fields.values():
            digest.update(np.asarray(value).tobytes())
    return f"torch-{digest.hexdigest()[:32]}"


def _warn(message: str) -> None:
    warnings.warn(message, UpdateWarning, stacklevel=2)
