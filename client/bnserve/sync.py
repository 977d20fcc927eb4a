"""A worker's place in a batch that several workers share."""

from dataclasses import dataclass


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
