"""The rules of a session's Forward, free of I/O: what normalizes, when to update, when to redo y.

`forward` is a generator that yields the work to be done, and is sent each result. The server drives
it with its executor and its store, and `local()` with plain calls and its buffer.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bnserve_kernels import running
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Moments, Normalized
from bnserve_kernels.running import State


class Mode(NamedTuple):
    """What a caller has asked of a Forward."""

    training: bool
    updates: bool
    is_synced: bool

    @classmethod
    def of(cls, training: bool, update: bool | None, is_synced: bool) -> "Mode":
        """Check a call's flags. `update` follows `training` if it is None."""
        if is_synced and not (training or update):
            raise invalid("sync", "training=True or update=True with it", "an inference")
        return cls(bool(training), bool(training if update is None else update), is_synced)

    @property
    def commits(self) -> bool:
        """Whether the batch's moments go to the session or to other ranks."""
        return self.updates or self.is_synced


class Normalize(NamedTuple):
    """Asks for y, as a `Normalized`. The call's own scale and bias come before those of `state`."""

    statistics: Moments | State | None
    """None stands for the batch's own."""
    state: State


class Measure:
    """Asks for the `Moments` of x."""


class Commit(NamedTuple):
    """Asks that `batch` be merged over the ranks and applied, as the mode says: a `Committed`."""

    batch: Moments


class Committed(NamedTuple):
    batch: Moments
    """Over every rank."""
    state: State
    """As the update left it."""
    version: int
    updated: bool


Steps: TypeAlias = Generator[Normalize | Measure | Commit, Any, tuple[Normalized, State]]


def forward(session: object, state: State, mode: Mode, is_in_place: bool) -> Steps:
    """Yield the steps of one Forward, and return its result and the state that it used.

    `session` is named in errors. `is_in_place` says that y may be written over x.
    """
    result: Normalized | None = None
    if not mode.commits:
        if not mode.training:
            running.require_primed(session, state)
        result = yield Normalize(None if mode.training else state, state)
        assert result
        result.version = state.version
        return result, state

    # y is made first, to travel during the commit, unless that would destroy the x of a retry.
    if mode.training and not mode.is_synced and not is_in_place:
        result = yield Normalize(None, state)
    batch = Moments(result.count, result.mean, result.variance) if result else (yield Measure())
    done: Committed = yield Commit(batch)

    if not mode.training and np.any(done.batch.count):
        running.require_primed(session, done.state, done.batch)
    # An early y is made again if scale or bias has changed, so that it belongs to its version.
    if result is None or not running.same_affine(state, done.state):
        result = yield Normalize(done.batch if mode.training else done.state, done.state)
    assert result
    count = done.batch.count if mode.training else 0
    result.count = count if isinstance(count, int) else count.reshape(result.mean.shape)
    result.version, result.updated = done.version, done.updated
    return result, done.state
