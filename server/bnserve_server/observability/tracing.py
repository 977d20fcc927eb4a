"""OpenTelemetry spans. This module needs the `tracing` extra, and is imported only for tracing."""

import os
import threading
import time
from importlib.metadata import entry_points
from time import perf_counter

import grpc
from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from bnserve_server.observability.records import CallRecord, Headers

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_MOST_PHASE_SPANS = 64
"""A tensor that is normalized row by row passes through two phases for each chunk."""
_LAST_EXPORT_SECONDS = 2.0


class Tracer:
    """Turns the records of finished calls into spans, which a thread exports in batches."""

    def __init__(self, exporters: list[str]) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "bnserve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("bnserve")

    def export(self, record: CallRecord, headers: Headers, code: grpc.StatusCode) -> None:
        """Make the span of a call that has just ended, with a child for each of its phases."""
        now = perf_counter()
        epoch = time.time_ns() - _nanoseconds(now)
        kind, service, method = record.labels
        span = self._tracer.start_span(
            f"{service}/{method}",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            start_time=epoch + _nanoseconds(record.began),
        )
        if not span.is_recording():
            return
        system = "http" if kind == "http" else "grpc"
        span.set_attributes({"rpc.system": system, "rpc.service": service, "rpc.method": method})
        span.set_attribute("rpc.grpc.status_code", code.value[0])
        facts = record.names() | record.phase_seconds()
        span.set_attributes({f"bnserve.{key}": value for key, value in facts.items() if value})
        if code is not grpc.StatusCode.OK:
            span.set_status(trace.StatusCode.ERROR, str(record.error or code.name))
        parent = trace.set_span_in_context(span)
        for phase in record.phases[:_MOST_PHASE_SPANS]:
            began = epoch + _nanoseconds(phase.began)
            child = self._tracer.start_span(phase.name[0], parent, start_time=began)
            child.end(epoch + _nanoseconds(phase.ended))
        span.end(epoch + _nanoseconds(now))

    def trace_id(self, headers: Headers) -> str:
        """Return the id of the caller's trace, or nothing if it has none."""
        caller = trace.get_current_span(propagate.extract(headers)).get_span_context()
        return trace.format_trace_id(caller.trace_id) if caller.is_valid else ""

    def close(self) -> None:
        """Export the spans that are left. The SDK alone would give a dead collector 30 s."""
        last_export = threading.Thread(target=self._provider.shutdown, daemon=True)
        last_export.start()
        last_export.join(_LAST_EXPORT_SECONDS)


def _exporter(name: str) -> SpanExporter:
    """Make the exporter of that name. Each reads its own OTEL_ variables."""
    if name == "otlp":
        protocol = (
            os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        )
        if not (name := _OTLP.get(protocol.strip().lower(), "")):
            raise ValueError(f"the protocol must be http/protobuf or grpc, not {protocol!r}")
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ModuleNotFoundError(f"no exporter named {name!r} is installed")


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
