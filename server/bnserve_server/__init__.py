"""The bnserve server. Run it with `bnserve serve`, or embed it with `serve`."""

from bnserve_server.embedded import serve

__all__ = ["serve"]
