"""A replica of one net's sessions: the server's last state plus this process's unsent batches.

The net's threads add batches through single compiled calls. Everything else happens in plans on
the thread of the client's queue, one at a time, so nothing here takes a lock or meets Ctrl-C.
"""

import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bnserve.calls import models
from bnserve.calls.observations import Observation, observe_many
from bnserve.checkpoints import Layer
from bnserve.handles import ClientHandle
from bnserve.queue import is_fatal
from bnserve.transport.call import Plan
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking
from bnserve_kernels.cpu.tracking import AVERAGES, BATCHES, HEADER, PASS, UNSENT
from bnserve_kernels.errors import Error, NotFound
from bnserve_kernels.results import Moments
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

_logger = logging.getLogger("bnserve")

POLL_SECONDS = 1.0


class LayerReplica:
    """One layer's part of a `NetReplica`."""

    def __init__(self, record: Record, table: Array) -> None:
        self.table, self.record = table, record
        """Its rows of the kernels' table, and the session as the server last sent it."""
        self.version = record.state.version
        """The session's version, this process's own writes since `record` included."""
        self.is_unread = False
        """Whether the server has sent a state that the layer has not looked at."""
        self._ahead_until = 0.0
        table[:: len(table) // AVERAGES] = record.state.mean.size
        table[tracking.WEIGHT] = 1.0
        self.accept(record)

    def accept(self, record: Record) -> None:
        """Follow the server to `record`. Batches from another epoch are dropped."""
        state, is_new_epoch = record.state, record.epoch != self.record.epoch
        is_ahead = time.monotonic() < self._ahead_until and state.batches < self.table[BATCHES]
        if is_new_epoch or not is_ahead:
            moments = np.concatenate((state.mean, state.variance))
            tracking.rebase(self.table, moments, state.batches, is_new_epoch)
        is_new = state.version != self.record.state.version
        self.record, self.version = record, state.version
        self.is_unread |= is_new

    def mark_read(self) -> None:
        self.is_unread = False

    def stay_ahead(self, seconds: float) -> None:
        """For a while, ignore states that lack the batches which another rank has yet to send."""
        self._ahead_until = time.monotonic() + seconds

    def observation(self, unsent: Array) -> Observation:
        """Describe an UNSENT average as the one update that has the same effect."""
        count, (mean, variance) = int(unsent[tracking.COUNT]), unsent[HEADER:].reshape(2, -1)
        if self.record.settings.unbiased:
            variance = variance * ((count - 1) / count)
        is_cumulative = unsent[tracking.CUMULATIVE]
        return Observation(
            self.record,
            Moments(count, mean, variance),
            int(unsent[BATCHES]),
            "cumulative" if is_cumulative else "exponential",
            None if is_cumulative else max(1 - unsent[tracking.WEIGHT], 0.0),
            self.version,
        )

    def acknowledge(self, update: pb.Update, record: Record | None) -> None:
        """Take the answer to an observation, which has a `record` if anyone else has written."""
        if record:
            self.accept(record)
        elif update.updated:
            self.version = update.version
        else:
            raise _deleted(self.record)
        if update.skipped and update.skipped != pb.SKIP_FROZEN:
            why = values.SKIP_NAMES[update.skipped].replace("_", " ")
            _logger.warning("the session %s left out batches as %s", self.record, why)


class NetReplica:
    """The replicas of a net's layers, which the client's queue flushes in one write."""

    def __init__(
        self, client: ClientHandle, model: str, records: Sequence[Record], flush_every: float
    ) -> None:
        self.model, self.flush_every = model, flush_every
        self.refusal: Error | None = None
        self._client, self._ref = client, pb.ModelRef(model=model)
        sizes = np.array([HEADER + 2 * record.state.mean.size for record in records])
        self._bounds = np.concatenate(([0], np.cumsum(sizes)))
        self._table = np.zeros(AVERAGES * self._bounds[-1])
        starts = AVERAGES * self._bounds[:-1]
        self._counters = starts + np.outer((PASS, UNSENT), sizes) + BATCHES
        self.layers = list(map(LayerReplica, records, np.split(self._table, starts[1:])))
        self._affine: dict[str, Layer] = {}
        self._in_flight = 0
        self._passes, self._passes_at_flush = 0, -1
        self._usual_interval = flush_every
        self.is_away = False
        """Whether the server has missed a deadline, and answered no flush since."""

    @property
    def unsent(self) -> int:
        waiting = int(self._table[self._counters].sum(0).max())
        return waiting + self._in_flight + bool(self._affine)

    @property
    def is_stopped(self) -> bool:
        return self.refusal is not None

    def stop(self, error: Error) -> None:
        self.refusal = self.refusal or error

    def note_away(self) -> None:
        """Look for the server every second until it is back, however seldom the net flushes."""
        self.is_away, self.flush_every = True, min(self._usual_interval, POLL_SECONDS)
        self._client.queue.attach(self)

    def note_versions(self, versions: Mapping[str, int]) -> None:
        if versions is not self._client.written:
            for layer in self.layers:
                if (version := versions.get(layer.record.id, 0)) > layer.version:
                    self._client.written.note(layer.record.id, version)

    def end_pass(self) -> None:
        """Let the batches so far be sent. They wait for this, so that writes hold whole passes."""
        tracking.end_pass(self._table, len(self.layers))
        self._passes += 1

    def publish(self, layers: Iterable[Layer]) -> None:
        """Have the next flush send these scales and biases."""
        self._affine.update({layer.name: layer for layer in layers})

    def flushing(self, fetch: bool = False) -> Plan[None]:
        """Send what is waiting. If nothing is, or with `fetch`, read every layer's session."""
        if self.is_stopped or self._passes == self._passes_at_flush:
            self.end_pass()  # It has been under way since the last flush, and may never end.
        self._passes_at_flush = self._passes
        try:
            has_sent = yield from self._sending_batches()
            yield from self._sending_affine()
            if (fetch or not has_sent) and not self.is_stopped:
                yield from self._fetching()
        except Error as error:
            if is_fatal(error):
                self.stop(error.copy())
            raise
        finally:
            self._in_flight = 0
        self.is_away, self.flush_every = False, self._usual_interval

    def draining(self) -> Plan[None]:
        """Wait until the batches so far are stored. This process's other calls do so first."""
        if self.unsent:
            self.end_pass()
            yield from self._client.queue.run(self.model, self.flushing())

    def writing(self, layers: Sequence[Layer], request_id: str | None) -> Plan[None]:
        """Set `layers` in one transaction, after the batches so far, and read the result."""
        yield from self.flushing()
        yield from models.set_layers(self._client, self._ref, layers, False, request_id)
        yield from self.flushing(fetch=True)

    def _sending_batches(self) -> Plan[bool]:
        self._in_flight, taken = 1, np.empty(self._bounds[-1])
        tracking.take_unsent(self._table, len(self.layers), taken)
        parts = (taken[start:stop] for start, stop in itertools.pairwise(self._bounds.tolist()))
        sent = {
            layer: layer.observation(unsent)
            for layer, unsent in zip(self.layers, parts, strict=True)
            if unsent[BATCHES]
        }
        self._in_flight = max((observation.batches for observation in sent.values()), default=0)
        if sent:
            updates, records = yield from observe_many(self.model, list(sent.values()))
            for layer, update in zip(sent, updates, strict=True):
                layer.acknowledge(update, records.get(layer.record.layer))
                self._client.written.note(layer.record.id, layer.version)
        self._in_flight = 0
        return bool(sent)

    def _sending_affine(self) -> Plan[None]:
        if names := list(self._affine):
            self._in_flight = 1
            layers = [self._affine.pop(name) for name in names]
            yield from models.set_layers(self._client, self._ref, layers, False, None)
            self._in_flight = 0

    def _fetching(self) -> Plan[None]:
        found = {
            record.id: record for record in (yield from models.records(self._client, self._ref))
        }
        for layer in self.layers:
            if layer.record.id not in found:
                raise _deleted(layer.record)
            layer.accept(found[layer.record.id])


def _deleted(record: Record) -> NotFound:
    message = f"the session {record} was deleted: revert the net, or convert it again"
    return NotFound(message, "NO_SESSION")
