"""gRPC: unary calls and streams, thin over one table of handlers."""
