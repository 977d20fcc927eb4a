"""Reporting calls, on any transport: their metrics, their log lines and their spans."""

import logging
import os
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

import grpc

from bnserve_kernels.errors import Error, InvalidArgument, ResourceExhausted
from bnserve_protos.wire.errors import INPUT_GONE, code_of
from bnserve_server.config import Config
from bnserve_server.observability.logs import log
from bnserve_server.observability.metrics import CODE_LABELS, Metrics
from bnserve_server.observability.records import CallRecord
from bnserve_server.observability.series import Labels

if TYPE_CHECKING:
    from bnserve_server.observability.tracing import Tracer

_OK, _CANCELLED = grpc.StatusCode.OK, grpc.StatusCode.CANCELLED
_ROUTINE = INPUT_GONE, "SHUTTING_DOWN"
"""The reasons of failures that only ask the client to send its call again."""
_SLOW_LINES_A_SECOND = 20
"""When a server is overloaded every call is slow, and a line for each would add to the load."""


class CallReporter:
    """Counts, logs and traces calls. Only a model that `exists` gets a metric label."""

    def __init__(self, config: Config, metrics: Metrics, exists: Callable[[str], bool]) -> None:
        self.tracer = _configured_tracer()
        self.unremarkable_seconds = -1.0 if self.tracer else config.slow_call_seconds
        """For a call that succeeds within this time, `count` does all that `finish` would."""
        self._metrics, self._exists, self._slow = metrics, exists, config.slow_call_seconds
        self._second = self._slow_lines = self._omitted = 0

    def fail(self, record: CallRecord, cause: Exception) -> Error:
        """Log why a call has failed, and return the error that its caller gets."""
        error = as_error(cause)
        record.set_error(error)
        fault = error.__cause__ if type(error) is Error else None
        level = logging.DEBUG if error.reason in _ROUTINE else logging.INFO
        details = self._details(record, code_of(error))
        details |= {"reason": error.reason, "message": str(error)}
        log(logging.ERROR if fault else level, "call failed", fault, **details)
        return error.with_traceback(None)  # Its frames hold the call's tensors.

    def finish(self, record: CallRecord, is_answered: bool, count: int = 1) -> None:
        """Report a call that has ended, or `count` calls that were answered together."""
        metrics, labels, error = self._metrics, record.labels, record.error
        now = perf_counter()
        seconds = now - record.began
        code = _CANCELLED if not is_answered else code_of(error) if error else _OK
        model = self.count(labels, record.model, CODE_LABELS[code], seconds, count)
        for phase in record.phases:
            phase.end(now)
        is_stream = labels[2] == "Stream"  # It ends when its client goes, however late that is.
        has_failed = error.reason not in _ROUTINE if error else not (is_answered or is_stream)
        if has_failed and model:
            metrics.model_errors[model, CODE_LABELS[code]] += count
        if has_failed:
            (caller,) = metrics.caller_labels.use((record.client,))
            metrics.caller_errors[caller, CODE_LABELS[code]] += count
        if seconds > self._slow and not (error or is_stream):
            self._log_slow(record, code)
        if self.tracer and not is_stream:
            for headers in record.traces:
                self.tracer.export(record, headers, code)

    def count(self, labels: Labels, model: str, code: str, seconds: float, count: int) -> str:
        """Count finished calls and their time. Return their model's label, if they have one."""
        metrics = self._metrics
        metrics.handled[*labels, code] += count
        metrics.handling.observe(labels, seconds, count)
        if not self._exists(model):
            return ""
        (model,) = metrics.model_labels.use((model,))
        metrics.model_calls.observe((model, labels[2]), seconds, count)
        return model

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()

    def _log_slow(self, record: CallRecord, code: grpc.StatusCode) -> None:
        if (second := int(perf_counter())) != self._second:
            self._second, self._slow_lines = second, 0
        self._slow_lines += 1
        if self._slow_lines > _SLOW_LINES_A_SECOND:
            self._omitted += 1
            return
        details = self._details(record, code)
        if self._omitted:
            details["omitted"], self._omitted = self._omitted, 0
        log(logging.INFO, "slow call", None, **details)

    def _details(self, record: CallRecord, code: grpc.StatusCode) -> dict[str, object]:
        details: dict[str, object] = {"method": record.labels[2], **record.names()}
        if self.tracer and record.traces and (id := self.tracer.trace_id(record.traces[0])):
            details["trace_id"] = id
        seconds = round(perf_counter() - record.began, 6)
        return details | {"code": code.name, "seconds": seconds} | record.phase_seconds()


def as_error(cause: Exception) -> Error:
    """Return the error that a caller gets for `cause`. A bug's details are for the log alone."""
    if isinstance(cause, Error):
        return cause
    if isinstance(cause, MemoryError):
        return ResourceExhausted("the server is out of memory", "OUT_OF_MEMORY")
    error = Error("the server met an internal error, and has logged it")
    error.__cause__ = cause
    return error


def _configured_tracer() -> "Tracer | None":
    """Return a tracer if OpenTelemetry's variables name an exporter or an endpoint."""
    env = {name: value.strip().lower() for name, value in os.environ.items()}
    url = env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or env.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    names = (env.get("OTEL_TRACES_EXPORTER") or ("otlp" if url else "")).replace(",", " ").split()
    if names in ([], ["none"]) or env.get("OTEL_SDK_DISABLED") == "true":
        return None
    try:
        from bnserve_server.observability.tracing import Tracer

        tracer = Tracer(names)
    except ImportError as error:
        # Some clusters give these variables to every pod, so they must not stop the server.
        log(logging.WARNING, "tracing is off", cause=error, advice="install bnserve[tracing]")
        return None
    except ValueError as error:
        raise InvalidArgument(f"cannot set up tracing from the OTEL_ variables: {error}") from None
    log(logging.INFO, "tracing", exporters=",".join(names))
    return tracer
