"""Every metric that the server exports. The names are public."""

from collections.abc import Iterator

import grpc
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from bnserve_protos.wire.values import SKIP_CODES, Record
from bnserve_server.config import Config
from bnserve_server.observability.labels import LabelSet
from bnserve_server.observability.records import PHASES
from bnserve_server.observability.series import Counter, Gauge, Histogram, Labels, ReadGauge

_MOST_CALLER_LABELS = 100
_CALL = ("grpc_type", "grpc_service", "grpc_method")
# As Go spells them, which is what dashboards for grpc_server_* expect.
CODE_LABELS = {code: code.name.title().replace("_", "") for code in grpc.StatusCode} | {
    grpc.StatusCode.OK: "OK",
    grpc.StatusCode.CANCELLED: "Canceled",
}


class Metrics(Collector):
    """The server's series. `memory`, `drift` and `worst_layers` are called at each scrape."""

    def __init__(
        self,
        config: Config,
        memory: ReadGauge = dict,
        drift: ReadGauge = dict,
        worst_layers: ReadGauge = dict,
    ) -> None:
        self._config = config
        session = ("model", "layer") if config.layer_labels else ("model",)

        self.started = Counter("grpc_server_started", "Calls started.", *_CALL)
        self.handled = Counter("grpc_server_handled", "Calls finished.", *_CALL, "grpc_code")
        self.handling = Histogram("grpc_server_handling_seconds", "Time to finish a call.", *_CALL)
        self.received = Counter("grpc_server_msg_received", "Messages received.", *_CALL)
        self.sent = Counter("grpc_server_msg_sent", "Messages sent.", *_CALL)

        self.model_calls = Histogram(
            "bnserve_model_call_seconds",
            "Time to finish a call on a model.",
            "model",
            "grpc_method",
        )
        self.model_errors = Counter(
            "bnserve_model_errors", "Failed calls on a model.", "model", "grpc_code"
        )
        self.caller_errors = Counter(
            "bnserve_caller_errors", "Failed calls of a caller.", "caller", "grpc_code"
        )
        self.phases = Histogram(
            "bnserve_phase_seconds", "Time that a call spends in a phase.", "phase"
        )
        self.bytes = Counter("bnserve_transferred_bytes", "Bytes moved.", "transport", "direction")
        self.streams = Gauge("bnserve_open_streams", "Open streams and unary calls.")
        self.memory = Gauge(
            "bnserve_memory_used_bytes", "Memory inside the budget.", "use", read=memory
        )
        self.budget = Gauge("bnserve_memory_budget_bytes", "The memory budget.")
        self.kept = Gauge("bnserve_kept_inputs", "Inputs held for Backward.")
        self.evictions = Counter("bnserve_evictions", "Memory given up to make room.", "kind")
        self.resends = Counter("bnserve_resends", "Calls told to send their input again.")

        self.sessions = Gauge("bnserve_sessions", "Sessions in the store.")
        self.snapshots = Gauge("bnserve_snapshots", "Snapshots in the store.")
        self.stored = Gauge("bnserve_stored_bytes", "Size of the sessions and snapshots.")
        self.store_errors = Counter("bnserve_store_errors", "Transactions that the store failed.")
        self.store_up = Gauge("bnserve_store_up", "1 while the database answers, and else 0.")
        self.lost_commits = Counter(
            "bnserve_store_lost_commits", "Acknowledged commits that the database has lost."
        )
        self.updates = Counter("bnserve_updates", "Batches that changed a session.", *session)
        self.skipped = Counter(
            "bnserve_skipped_updates", "Batches that changed nothing.", *session, "reason"
        )
        self.replays = Counter("bnserve_replays", "Updates that came again and changed nothing.")
        self.last_update = Gauge(
            "bnserve_last_update_timestamp_seconds",
            "When a batch last changed a session.",
            *session,
        )
        self.sync_wait = Histogram(
            "bnserve_sync_wait_seconds", "Time that a rank waits for its round."
        )
        self.sync_timeouts = Counter("bnserve_sync_timeouts", "Ranks that gave up waiting.")
        self.drift = Gauge(
            "bnserve_drift_score",
            "Distance of inference batches from the statistics.",
            *session,
            read=drift,
        )
        self.worst_layers = Gauge(
            "bnserve_worst_layer_drift_score",
            "The drift score of the layer that has drifted most in its model.",
            "model",
            "layer",
            read=worst_layers,
        )
        self.drift_cost = Counter("bnserve_drift_seconds", "Time spent measuring drift.")
        self.build = Gauge("bnserve_build_info", "Always 1.", "version", "device", "store")

        most = config.max_model_labels
        by_model = self.model_calls, self.model_errors
        by_session = self.updates, self.skipped, self.last_update
        if config.layer_labels:
            self.model_labels = LabelSet(most, *by_model)
            self._session_labels = LabelSet(most, *by_session)
        else:
            self.model_labels = self._session_labels = LabelSet(most, *by_model, *by_session)
        self.caller_labels = LabelSet(_MOST_CALLER_LABELS, self.caller_errors)

        # A series that appears only with its first event hides that event from rate().
        for series in vars(self).values():
            if type(series) is Counter and not series.labels:
                series[()] = 0
        self.streams[()] = self.kept[()] = 0
        for kind in ("kept_input", "session", "shared_memory", "waiting_rank"):
            self.evictions[kind,] = 0
        for transport in ("unary", "stream", "direct", "shared_memory", "http"):
            self.bytes[transport, "received"] = self.bytes[transport, "sent"] = 0
        for histogram, labels in ((self.sync_wait, ()), *((self.phases, p) for p in PHASES)):
            histogram[labels]

    def labels_of(self, session: Record) -> Labels:
        """Return a session's labels. Those beyond `max_model_labels` share one."""
        names = (session.model, session.layer) if self._config.layer_labels else (session.model,)
        labels = self._session_labels.use(names)
        if labels not in self.updates:
            self.updates[labels] = 0
            self.skipped.update({(*labels, reason): 0 for reason in SKIP_CODES})
        return labels

    def forget(self, model: str, layer: str, is_last: bool) -> None:
        """Free the labels of a deleted layer, and with the last one those of its model."""
        self._session_labels.free((model, layer))
        if is_last:
            self.model_labels.free((model,))

    def collect(self) -> Iterator[Metric]:
        for series in vars(self).values():
            if isinstance(series, Counter | Histogram):
                yield series.collect()
