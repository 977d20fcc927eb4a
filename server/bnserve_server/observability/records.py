"""The record of one call: who made it, for which model, and where its time went.

The call that is being served is in a context variable, as in tracing libraries, so that any part
of the server can time a phase of it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from time import perf_counter
from urllib.parse import unquote

from bnserve_kernels.errors import Error
from bnserve_server.observability.series import Histogram, Labels

PHASES = ("receive",), ("read",), ("queue",), ("kernel",), ("commit",), ("sync",), ("send",)
RECEIVE, READ, QUEUE, KERNEL, COMMIT, SYNC, SEND = PHASES

Headers = Mapping[str, str]
"""What may carry the context of a caller's trace."""

_LONGEST_NAME = 800
_current: ContextVar["CallRecord | None"] = ContextVar("call", default=None)


class Phase:
    """One pass through a phase. A `with` block ends it, and otherwise the end of its call does."""

    __slots__ = ("_histogram", "began", "ended", "name")

    def __init__(self, histogram: Histogram | None, name: Labels, began: float) -> None:
        self._histogram, self.name, self.began, self.ended = histogram, name, began, 0.0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self, at: float = 0.0) -> None:
        """End the phase and count it, unless it has ended already."""
        if not self.ended and self._histogram is not None:
            self.ended = at or perf_counter()
            self._histogram.observe(self.name, self.ended - self.began)


class CallRecord:
    """What is known of one call.

    Timers and tasks inherit the current call, so a record must hold no tensor.
    """

    __slots__ = (
        "_histogram",
        "began",
        "caller",
        "error",
        "labels",
        "model",
        "peer",
        "phases",
        "request_id",
        "traces",
    )

    def __init__(
        self, phases: Histogram, labels: Labels, peer: str, caller: str = "", began: float = 0.0
    ) -> None:
        self._histogram = phases
        self.labels = labels
        """(type, service, method)."""
        self.peer, self.caller = peer, caller
        self.model = self.request_id = ""
        self.error: Error | None = None
        self.phases: list[Phase] = []
        self.traces: Sequence[Headers] = ()
        """With tracing on, the headers of each call that the record stands for."""
        self.began = began or perf_counter()

    def make_current(self) -> None:
        """Make this the call that the running task serves, as will the tasks that it starts."""
        _current.set(self)

    @property
    def address(self) -> str:
        """The peer's HOST:PORT, without the scheme and the escapes that gRPC gives it."""
        return unquote(self.peer).removeprefix("ipv4:").removeprefix("ipv6:")

    @property
    def client(self) -> str:
        """The caller's name, or the host of a caller who has none."""
        is_named = self.caller not in ("", "anonymous")
        return self.caller if is_named else self.address.rpartition(":")[0]

    def set_caller(self, name: str) -> None:
        self.caller = name

    def set_model(self, name: str) -> None:
        self.model = name

    def set_request(self, model: str, id: str) -> None:
        self.model, self.request_id = model[:_LONGEST_NAME], id[:_LONGEST_NAME]

    def set_traces(self, traces: Sequence[Headers]) -> None:
        self.traces = traces

    def set_error(self, error: Error) -> None:
        self.error = error.copy()

    def begin(self, name: Labels, at: float = 0.0) -> Phase:
        self.phases.append(phase := Phase(self._histogram, name, at or perf_counter()))
        return phase

    def names(self) -> dict[str, str]:
        """Return what identifies the call in a log line or a span."""
        return {
            "caller": self.caller,
            "peer": self.address,
            "model": self.model,
            "request_id": self.request_id,
        }

    def phase_seconds(self) -> dict[str, float]:
        """Return the total time in each phase that the call has been through."""
        totals, now = defaultdict[str, float](float), perf_counter()
        for phase in self.phases:
            totals[f"{phase.name[0]}_seconds"] += (phase.ended or now) - phase.began
        return {name: round(seconds, 6) for name, seconds in totals.items()}


def current() -> CallRecord:
    """Return the record of the call that this task is serving."""
    record = _current.get()
    assert record, "no call is being served"
    return record


def phase(name: Labels) -> Phase:
    """Begin a phase of the current call. Outside any call, it counts for nothing."""
    record = _current.get()
    return record.begin(name) if record else Phase(None, name, 0.0)


def add_phase(name: Labels, began: float, ended: float = 0.0) -> None:
    """Note a phase of the current call that lasted until `ended`, or until now."""
    current().begin(name, began).end(ended)
