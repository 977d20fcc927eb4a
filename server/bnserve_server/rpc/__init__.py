"""The transports: unary calls and streams, on gRPC or a direct socket, over one method table."""
