"""The contenders of the service benchmark. Each is a client process that starts its own server."""
