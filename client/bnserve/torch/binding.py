"""Binding one layer to its session.

The replica holds the statistics in float64, and the buffers hold them in their own dtype. Any other
value in a buffer is the user's edit: the net uses it at once, nothing overwrites it, and it
replaces the session's statistics only when the net trains or is pushed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.checkpoints import Layer
from bnserve.torch import fields, internals, operators
from bnserve.torch.buffers import Buffers
from bnserve.torch.fields import STATISTICS
from bnserve.torch.function import Backend, Statistics
from bnserve.torch.replica import LayerReplica
from bnserve.torch.synced import Rounds, is_distributed, is_first_rank
from bnserve_kernels import running
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_kernels.running import Fields

if TYPE_CHECKING:
    from bnserve.torch.net import NetBinding


class LayerBinding:
    """Keeps one layer's buffers and its session in step."""

    def __init__(
        self, net: "NetBinding", layer: _BatchNorm, replica: LayerReplica, rounds: Rounds | None
    ) -> None:
        self.net, self.layer, self.replica, self.rounds = net, layer, replica, rounds
        self.buffers, self.channels = Buffers(layer, replica.table), layer.num_features
        self.handle = operators.register_tracker(self.track)
        record = replica.record
        needs_session = rounds or not net.options.local
        self.session = net.client.session(record.model, record.layer) if needs_session else None
        self.is_loaded = False
        """Whether the buffers count as edited, whatever they hold."""
        self.is_traced = False
        """Whether `jit.trace` has seen the layer in training since its last real batch."""
        self.buffers_record = record
        """The session as it was when the buffers last followed it."""
        self.last_kernels: list[Backend | None] = [None, None]
        """Those of the last inference and of the last training batch."""
        self._id, self._written = record.id, net.client.written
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
        return self.is_loaded or bool(tracking.is_edited(*self.buffers.arguments))

    @property
    def is_behind(self) -> bool:
        """Whether the client knows of a version of the session that the replica does not."""
        return self._written.get(self._id, 0) > self.replica.version

    def is_outdated(self) -> bool:
        return self.replica.is_unread or self._written.get(self._id, 0) > self.replica.version

    def agrees_with_session(self, training: bool) -> bool:
        """Say whether the session has the layer's ε, and for inference its statistics too."""
        record = self.replica.record
        if training or record.settings.epsilon != self.layer.eps:
            return record.settings.epsilon == self.layer.eps
        if self.buffers.variance is None or not self.buffers.variance.isfinite().all():
            return False
        with self.net.on_host([self]):
            return record.state.primed and not (self.is_edited or self.net.replica.unsent)

    def remember(self, kernel: Backend, training: bool) -> None:
        """Have the next call try `kernel` first, unless the server may have to take part."""
        if not self.session:
            self.last_kernels[training] = kernel

    def track(self, statistics: Statistics, count: int) -> bool:
        """Count a training batch, unless a checkpoint is recomputing one that has been counted.

        Returns what `NetBinding.track` does.
        """
        if not internals.is_in_backward():
            self._is_uncounted = False
        elif not self._is_uncounted:
            return False
        if count == 1:
            raise invalid("input", "more than 1 value per channel over all ranks", count)
        return count > 0 and self.net.track(self, statistics, count)

    def begin_pass(self) -> bool:
        """Get ready for a training batch. Say whether `tracking.track` alone can then count it."""
        record = self.replica.record
        if self.is_loaded or self.net.options.read_only:
            return False
        self.buffers_record, self._trained_in = record, record.epoch
        return not (self.rounds or record.frozen)

    def note_version(self, version: int) -> None:
        """Catch up with the version of the session that has served a Forward."""
        self._written.note(self._id, version)
        if self.is_behind:
            self.net.catch_up()

    def note_untracked(self) -> None:
        """Note a batch that ran with tracking off, as some checkpoints track only to recompute."""
        self._is_uncounted = True

    def note_traced(self, is_traced: bool) -> None:
        self.is_traced = is_traced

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
        replica, arguments = self.replica, (*self.buffers.arguments, moments, count, momentum)
        self.is_loaded |= self.net.options.read_only
        sends = not self.is_loaded
        if sends and replica.record.frozen and not self.is_edited:
            return tracking.TRACKED
        if self.rounds and is_distributed() and not self.rounds.is_first_rank:
            sends = False
            replica.stay_ahead(3 * self.net.replica.flush_every)
        # DistributedDataParallel writes rank 0's buffers over the others', which is no edit.
        return tracking.track(*arguments, not (sends and is_first_rank()), sends)

    def write_buffers(self, overwrite: bool = False) -> None:
        """Write the replica's statistics to the buffers, if they are not edited or `overwrite`."""
        self.replica.mark_read()
        record = self.replica.record
        if overwrite or not self.is_loaded:
            if not tracking.write_buffers(*self.buffers.arguments, overwrite):
                self.buffers_record = record
            self.is_loaded = False

    def write_buffers_in_inference(self) -> None:
        """Copy in other clients' updates, unless this net trains and is validating.

        Code that swaps other buffers in for validation would otherwise swap back outdated ones.
        """
        self.replica.mark_read()
        if self._trained_in is None or self.replica.record.epoch != self.buffers_record.epoch:
            self.write_buffers()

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
                self.write_buffers(overwrite=True)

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


def _is_same(parameter: Tensor, published: Tensor | None) -> bool:
    if published is None or published.is_meta:
        return False
    return torch.equal(parameter, published.to(parameter))
