"""The client's value types: `Sync`, and the results that the kernels do not define."""

import inspect
import itertools
import traceback
import warnings
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bnserve_kernels import running
from bnserve_kernels.arrays import Array, Shape, Vector
from bnserve_kernels.conventions import Settings
from bnserve_kernels.results import Count, Moments, Normalized
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import Spec


@dataclass(frozen=True, slots=True)
class Sync:
    """A rank's place in a shared batch. The ranks of one `group` and `round` normalize as one."""

    group: str
    """Unique to one launch of the workers: a finished round's result is remembered."""
    round: int
    rank: int
    size: int
    timeout: float | None = None
    """Seconds to wait for the other ranks. The default is the client's timeout."""


class UpdateWarning(UserWarning):
    """A batch was left out of the running statistics, or is unlikely to do them good."""


@dataclass(slots=True, eq=False)
class Statistics:
    """The statistics and settings that normalized a batch."""

    mean: Vector
    variance: Vector
    inv_std: Vector
    scale: Vector | None
    count: Count
    axes: tuple[int, ...]
    epsilon: float
    epsilon_outside: bool


class Inference(NamedTuple):
    """A session's last inference, whose statistics the server need not send again."""

    sample: tuple[int, Shape]
    """The rank of x, and its shape after the first axis."""
    version: int
    statistics: Statistics


@dataclass(slots=True, eq=False)
class Kept:
    """The server's copy of an input, which is released once this is dropped."""

    handle: bytes
    released: deque[bytes]

    def __del__(self) -> None:
        self.released.append(self.handle)


@dataclass(slots=True, eq=False)
class Saved:
    """A private copy of all that Backward needs from its Forward."""

    statistics: Statistics
    spec: Spec
    training: bool
    scale: Array | None
    mask: Array | None
    sync: Sync | None
    x: Array | None
    kept: Kept | None = None


@dataclass(slots=True, eq=False)
class Result(Normalized):
    """A Forward's output. Dropping it lets go of the kept input, here and on the server."""

    saved: Saved | None = field(default=None, repr=False)


@dataclass(slots=True, eq=False)
class State(running.State):
    """A session's running statistics, scale, bias, counts and version."""

    unbiased: bool = False
    """Whether `variance` has the factor n / (n − 1)."""

    @property
    def moments(self) -> Moments:
        """The count, mean and biased variance, which add up with those of any other session."""
        if self.primed and not np.any(self.count):
            raise running.no_count("this state")
        return running.moments_of(self, self.unbiased)


def public_state(state: running.State, settings: Settings) -> State:
    """Return a session's state as callers get it, knowing what kind of variance it has."""
    return State(**values.fields_of(state), unbiased=settings.unbiased)


@dataclass(frozen=True, slots=True)
class Update:
    """What an observed batch did to its session."""

    version: int
    updated: bool


@dataclass(frozen=True, slots=True, eq=False)
class SessionSummary:
    """A session's settings and counts, without its vectors."""

    model: str
    layer: str
    settings: Settings
    count: Count
    batches: int
    version: int
    primed: bool
    frozen: bool
    written_at: float
    """Seconds since the Unix epoch."""


@dataclass(frozen=True, slots=True)
class ModelSummary:
    """A model or a snapshot, and its number of layers."""

    model: str
    snapshot: str | None
    """None for the model as it is now."""
    layers: int


@dataclass(frozen=True, slots=True)
class Loaded:
    """The layers that `Model.load` found in a checkpoint."""

    layers: list[str]
    skipped: list[str]
    """The keys that belong to no batch normalization layer."""
    epsilon: float | None
    """The ε assumed, or None if the file recorded its own."""
    missing: dict[str, list[str]] = field(default_factory=dict)
    """By layer, which of "scale" and "bias" the checkpoint lacks. Those are set to 1 and 0."""
    clamped: list[str] = field(default_factory=list)
    """The layers in which a variance between −ε and 0 was taken as 0."""


@dataclass(frozen=True, slots=True)
class LayerDiff:
    """How one layer of another model differs from this model's."""

    distance: float
    """The root mean square of the channels' distances, in this model's running deviations."""
    worst_channels: dict[int, float]
    """The distances of up to five channels that differ, by flat index, the farthest first."""
    differences: list[str]
    """What else differs, such as "scale", "count" or "epsilon", or "added" or "removed"."""


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """One replacement, freeze or unfreeze of a model's layers."""

    id: int
    time: float
    """Seconds since the Unix epoch."""
    caller: str
    action: str
    layers: list[str]
    snapshot: str | None
    """The snapshot that it changed, or None for the model itself."""
    kept: bool
    """Whether the server has kept what it discarded, so that it can be undone."""
    undone: bool
    undoes: int | None
    """For an undo, the id of the entry that it took back."""


def warn_of(update: pb.Update, model: str, layer: str) -> None:
    if update.skipped == pb.SKIP_NOT_FINITE:
        problem = "left out a batch, as its statistics would not have been finite"
    elif update.skipped == pb.SKIP_OVERFLOW:
        problem = "left out a batch, as its count would have overflowed"
    elif update.degenerate:
        problem = "averaged in the variance of one value, which is 0: use averaging='pooled'"
    else:
        return
    warn(f"the session {model!r}/{layer!r} {problem}")


def warn(message: str) -> None:
    """Issue an UpdateWarning from the first line outside this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    depth = len(list(itertools.takewhile(lambda name: name.startswith("bnserve."), callers)))
    warnings.warn(message, UpdateWarning, stacklevel=depth + 1)
