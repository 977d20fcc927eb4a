"""Passing the program's OpenTelemetry trace on to the server."""

import sys

from bnserve_protos import v1 as pb


def add_trace_context(message: pb.Call) -> None:
    """Name the current span in a call. A program that has not imported OpenTelemetry has none."""
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry import propagate, trace

        if trace.get_current_span().get_span_context().is_valid:
            propagate.inject(message.trace_context)
