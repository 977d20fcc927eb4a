"""An OpenTelemetry collector on loopback, which keeps the spans that it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


class Collector(ThreadingTCPServer):
    """Takes OTLP over HTTP at `http_url`, and over gRPC at `grpc_url`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans, self.services = [], set()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self.server_address[1]}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self.shutdown()
        self.server_close()

    def Export(self, request, context=None):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def children(self, span_id):
        """Return the spans whose parent has that id, as bytes or as a number."""
        parent = span_id if isinstance(span_id, bytes) else span_id.to_bytes(8)
        return [span for span in self.spans if span.parent_span_id == parent]


def attributes(owner):
    """Return the attributes of a span or a resource as a dict."""
    return {item.key: item.value.ListFields()[0][1] for item in owner.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.Export(otlp.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
