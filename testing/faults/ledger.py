"""Which samples a pooled session counted, and a check of that against what their writers knew.

A buffered sample is acknowledged with no version of its own, so it carries a tag: it is 1 in that
channel and 0 in the others. A channel's count × mean is then how often its sample counted. Times
are from `time.monotonic`, which all processes share.
"""

import math
from dataclasses import dataclass, field

import numpy as np

TAGS = 256


def tagged(tag):
    return np.eye(1, TAGS, tag)


@dataclass
class Sample:
    tag: int
    writer: str
    informed: float
    """Its writer knew of every replacement that was acknowledged before this time."""
    taken: float = math.inf
    """When the call that took it returned."""
    promised: bool = False
    """Whether its writer ended, or had an answer, with no word of a loss."""


@dataclass
class Ledger:
    samples: list[Sample] = field(default_factory=list)
    replaced: tuple[float, float] = (-math.inf, -math.inf)
    """When the last replacement was asked for, and when it was acknowledged."""
    counted: np.ndarray = field(default_factory=lambda: np.zeros(TAGS))
    """How often each tag is in the session's final state."""

    def must_count(self):
        return [s for s in self.samples if s.promised and s.informed > self.replaced[1]]

    def must_not_count(self):
        return [sample for sample in self.samples if sample.taken < self.replaced[0]]

    def violations(self):
        times = np.rint(self.counted)
        given = np.isin(np.arange(TAGS), [sample.tag for sample in self.samples])
        if not np.allclose(self.counted, times * given, 0, 1e-6):
            yield f"wrong: the mean is not that of whole samples: {self.counted}"
        for kind, what, samples in (
            ("twice", "counted twice", [s for s in self.samples if times[s.tag] > 1]),
            ("lost", "never counted", [s for s in self.must_count() if not times[s.tag]]),
            ("stale", "outlived a replacement", [s for s in self.must_not_count() if times[s.tag]]),
        ):
            for writer in sorted({sample.writer for sample in samples}):
                yield f"{kind}: samples of {writer} {what}"
