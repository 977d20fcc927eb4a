"""Keeping a layer's buffers, parameters and settings in step with its session, both ways."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Local, Session
from bnserve.local.parcel import Parcel
from bnserve.results import Result, UpdateWarning
from bnserve.sync import Sync
from bnserve.torch import fields
from bnserve.torch.fields import AFFINE, FIELDS, STATISTICS
from bnserve.torch.outbox import Outbox
from bnserve.torch.rounds import Rounds, is_distributed, is_first_rank
from bnserve.torch.team import on_torchs_threads
from bnserve_kernels import running
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import FailedPrecondition
from bnserve_kernels.results import Moments
from bnserve_kernels.running import State
from bnserve_protos.wire.values import Record

_FRESH_SECONDS = 1.0
"""How long a local layer evaluates with its copy before it asks for other clients' updates."""


class Mirror:
    """The session holds float64 and is the truth. The buffers show it, rounded to their dtype.

    An edit is whatever differs from the last values shown, so rounding is never sent back.
    """

    def __init__(
        self,
        layer: _BatchNorm,
        session: Session,
        outbox: Outbox,
        rounds: Rounds | None,
        local: bool,
    ) -> None:
        self.layer, self.outbox, self._rounds = layer, outbox, rounds
        self._copy = session.local(flush_every=math.inf).__enter__()
        self.runner: Session | Local = self._copy if local else session
        self._forward, self.backward = self.runner.forward, self.runner.backward
        if local:
            self._forward = on_torchs_threads(self._forward)
            self.backward = on_torchs_threads(self.backward)
        self._refreshed_at = time.monotonic()
        self._shown: dict[str, Tensor] = {}
        self._record: Record | None = None
        """What the buffers show. None if they need writing again."""
        self._settings: tuple[float, float | None] = layer.eps, layer.momentum
        self._note(AFFINE)
        self._show()

    @property
    def is_updating(self) -> bool:
        layer = self.layer
        return layer.training and layer.track_running_stats and layer.running_mean is not None

    def rounds_now(self) -> Rounds | None:
        """As in SyncBatchNorm, ranks meet only in training, and one process needs no meeting."""
        return self._rounds if self._rounds and self.layer.training and is_distributed() else None

    def forward(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        y: Array,
        *,
        training: bool,
        update: bool,
        has_backward: bool,
        sync: Sync | None,
    ) -> Result:
        is_local = self.runner is self._copy
        with self.outbox.lock:
            self._send(())
            if not training:
                self.outbox.flush()
                if is_local and self._is_stale():
                    self._refresh()
        is_posted = update and is_local and sync is None
        result = self._forward(
            x,
            training=training,
            update=update and not is_posted,
            scale=scale,
            bias=bias,
            axes=1,
            keep="server" if training and has_backward else False,
            sync=sync,
            out=y,
        )
        batch = Moments(result.count, result.mean, result.variance)
        if is_posted:
            self.outbox.post(self, Parcel(self._copy.session, batch), may_wait=has_backward)
        else:
            self.follow(batch, result.version, result.updated)
        return result

    def follow(self, batch: Moments, version: int, updated: bool) -> None:
        """Reach `version`. If `batch` is all that happened, that needs no call to the server."""
        with self.outbox.lock:
            known = self._copy.record
            if updated and version == known.state.version + 1:
                state = running.update(known.state, known.settings, batch)
                if isinstance(state, State):
                    state.version = version
                    self._copy.accept(dataclasses.replace(known, state=state))
            if self._copy.record.state.version < version:
                self._refresh()
            if self._copy.record is not self._record and not self._is_edited():
                self._show()

    def assert_values(self, names: Collection[str], *, is_reset: bool = False) -> None:
        """Make the session take the named tensors, whether or not they look changed."""
        with self.outbox.lock:
            self._send(names, is_reset)

    def push(self, *, always: bool) -> None:
        """Catch up both ways. Scale and bias go if they have changed here, or else if `always`."""
        with self.outbox.lock:
            self._send(())
            self.outbox.flush()
            self._refresh()
            due = list(AFFINE) if always else self._changed(AFFINE)
            self._send(fields.differing(self.layer, due, self._copy.record.state))
            self._note(due)
            self._show()

    def push_if_connected(self) -> None:
        """A net can still be saved once its client has closed."""
        try:
            self.push(always=False)
        except FailedPrecondition as error:
            if error.reason != "CLIENT_CLOSED":
                raise
            if self._changed(FIELDS):
                message = "the client is closed, so a layer's changes did not reach its session"
                warnings.warn(message, UpdateWarning, stacklevel=4)

    def convert(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Follow the layer to another dtype or device, which is no edit."""
        with self.outbox.lock:
            self._shown = {name: fn(tensor) for name, tensor in self._shown.items()}
            self._record = None

    def _send(self, asserted: Collection[str], is_reset: bool = False) -> None:
        """Write the layer's edits and the `asserted` tensors, after the batches before them."""
        layer, copy = self.layer, self._copy
        changed = self._changed(STATISTICS)
        names = {*asserted, *changed} if is_first_rank() else set(asserted)
        settings = layer.eps, layer.momentum
        if not names and settings == self._settings:
            if changed or self._record is None:
                self._show()
            return
        given, overrides = fields.read(layer, names), fields.overrides_of(layer)
        self.outbox.flush()
        if settings != self._settings:
            if layer.momentum == self._settings[1]:
                overrides = {"epsilon": layer.eps}
            copy.configure(**overrides)
            self._settings = settings
        if "mean" in given or "variance" in given:
            # Cumulative and pooled averaging weigh new statistics by these.
            given.setdefault("batches", copy.record.state.batches)
            given["count"] = 0 if is_reset else copy.record.state.count
        if given:
            copy.set(**given)
        self._note(names & AFFINE.keys())
        self._show()

    def _show(self) -> None:
        self._record = record = self._copy.record
        self._shown |= fields.write(self.layer, STATISTICS, record.state)
        fields.write_settings(self.layer, record.settings)
        self._settings = self.layer.eps, self.layer.momentum

    def _refresh(self) -> None:
        self._copy.flush()
        self._refreshed_at = time.monotonic()

    def _is_stale(self) -> bool:
        session, age = self._copy.session, time.monotonic() - self._refreshed_at
        is_behind = session.client.written[session.id] > self._copy.record.state.version
        return is_behind or age > _FRESH_SECONDS

    def _is_edited(self) -> bool:
        """DistributedDataParallel writes rank 0's buffers over the others', which is no edit."""
        layer = self.layer
        is_set = (layer.eps, layer.momentum) != self._settings
        return is_set or (is_first_rank() and bool(self._changed(STATISTICS)))

    def _changed(self, names: Collection[str]) -> list[str]:
        """By value: writing through `.data` leaves no other trace."""
        shown = self._shown
        return [
            name
            for name, tensor in self._held(names).items()
            if name not in shown or not torch.equal(tensor, shown[name].to(tensor))
        ]

    def _note(self, names: Collection[str]) -> None:
        self._shown |= {name: p.detach().clone() for name, p in self._held(names).items()}

    def _held(self, names: Collection[str]) -> dict[str, Tensor]:
        return fields.tensors_of(self.layer, names)
