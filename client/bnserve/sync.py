"""A worker's place in a batch that several workers share."""

from dataclasses import dataclass

from bnserve.handles import text
from bnserve.transport.call import Call
from bnserve_kernels import checks
from bnserve_protos import v1 as pb


@dataclass(frozen=True, slots=True)
class Sync:
    """Ranks 0 to `size` − 1 that give the same `group` and `round` normalize as one batch."""

    group: str
    """Unique to one launch of the workers: a finished round's result is remembered."""
    round: int
    rank: int
    size: int
    timeout: float | None = None
    """Seconds to wait for the other ranks. The default is the client's timeout."""

    def put(self, call: Call, message: pb.Sync, default_timeout: float) -> None:
        message.group = text("sync.group", self.group)
        for name in ("round", "rank", "size"):
            setattr(message, name, checks.count(f"sync.{name}", getattr(self, name), ()))
        timeout = default_timeout if self.timeout is None else self.timeout
        # On the wire 0 means the server's default.
        call.patience = message.timeout = max(checks.number("sync.timeout", timeout), 1e-3)
        call.is_write = True
