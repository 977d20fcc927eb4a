"""Running statistics: a layer's state, and every way in which it may change."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import Shape, Vector
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import FailedPrecondition, invalid
from bnserve_kernels.results import Count, Moments, simplest

Skip: TypeAlias = Literal["empty", "not_finite", "overflow", "frozen", "one_value", "stale"]
"""Why a batch changed nothing."""
Fields: TypeAlias = dict[str, Any]
"""Some of the fields of `State`, not yet checked."""

VECTORS = ("mean", "variance", "scale", "bias")


@dataclass(slots=True, eq=False)
class State:
    """What a layer has learnt or been given. The functions here never change one in place."""

    mean: Vector
    variance: Vector
    scale: Vector
    bias: Vector
    count: Count = 0
    """Samples seen in each channel."""
    batches: int = 0
    version: int = 0
    primed: bool = False
    """Whether the mean and variance were ever set or updated."""


def initial(channels: Shape) -> State:
    return State(np.zeros(channels), np.ones(channels), np.ones(channels), np.zeros(channels))


def reset(state: State) -> State:
    start = initial(state.mean.shape)
    return dataclasses.replace(start, scale=state.scale, bias=state.bias, version=state.version)


def reconfigured(state: State, old: Settings, new: Settings) -> State:
    """Return `state` under new settings. A pooled variance gains or loses its n / (n − 1)."""
    if old.averaging != "pooled" or old.unbiased == new.unbiased:
        return state
    factor = _bessel(state.count)
    with np.errstate(over="ignore"):
        variance = state.variance * factor if new.unbiased else state.variance / factor
    return assign(
        state,
        new,
        {
            "variance": variance,
            "count": state.count,
            "batches": state.batches,
            "primed": state.primed,
        },
    )


def require_primed(session: object, state: State, batch: Moments | None = None) -> None:
    """Raise unless `state` has running statistics. `batch` is one that was to give it some."""
    if state.primed:
        return
    advice = "train it, load it, or set its mean and variance"
    if batch and (unfit := np.flatnonzero(~np.isfinite(batch.mean + batch.variance))).size:
        advice = f"this batch was left out, as channel {unfit[0]} has an inf or a NaN"
    message = f"the session {session} has no running statistics yet: {advice}"
    raise FailedPrecondition(message, "NOT_PRIMED")


def no_count(what: str) -> FailedPrecondition:
    """Return the error for statistics that cannot be pooled, as nothing says what they weigh."""
    return FailedPrecondition(
        f"{what} has no sample count to weigh its statistics by: measure them again with "
        "bnserve.torch.recalibrate, gather them in a session with averaging='pooled', or give the "
        "count with set(count=...)",
        "NO_COUNT",
    )


def moments_of(state: State, unbiased: bool) -> Moments:
    """Return the count, mean and biased variance behind a state. `unbiased` is its setting."""
    variance = state.variance / _bessel(state.count) if unbiased else state.variance
    return Moments(state.count, state.mean, variance)


def same_affine(one: State, other: State) -> bool:
    """Say whether two states have the same scale and bias."""
    pairs = (one.scale, other.scale), (one.bias, other.bias)
    return all(a is b or np.array_equal(a, b) for a, b in pairs)


def assign(state: State, settings: Settings, fields: Fields) -> State:
    """`state` with `fields` in place, once they are known to leave it sound."""
    changes = dict(fields)
    for name in VECTORS:
        if name in fields:
            changes[name] = vector = checks.vector(name, fields[name], settings.channels).copy()
            if not np.isfinite(vector).all():
                raise invalid(name, "finite values", vector[~np.isfinite(vector)][0])
    if "variance" in fields:
        checks.not_negative("variance", changes["variance"])
    if "count" in fields:
        changes["count"] = checks.count("count", fields["count"], settings.channels)
    if "batches" in fields:
        changes["batches"] = checks.count("batches", fields["batches"], ())
    has_statistics = "mean" in fields or "variance" in fields
    if has_statistics:
        changes.setdefault("primed", True)
    new = dataclasses.replace(state, **changes)
    if weight := {"pooled": "count", "cumulative": "batches"}.get(settings.averaging):
        why = f"as {settings.averaging} averaging weighs them by it"
        if has_statistics and weight not in fields:
            raise invalid(weight, f"a value with mean or variance, {why}", None)
        if not new.primed and weight in fields and np.any(changes[weight]):
            raise invalid(weight, f"a mean and variance with it, {why}", "neither")
    return new


def update(state: State, settings: Settings, batch: Moments, batches: int = 1) -> State | Skip:
    """The state after `batch`, or why it must stay as it is. The store raises the version."""
    if _largest(batch.count) == 0:
        return "empty"
    count, tally = state.count + batch.count, state.batches + batches
    if max(_largest(count), tally) > checks.MAX_COUNT:
        return "overflow"
    if settings.unbiased and is_degenerate(settings, batch):
        return "one_value"
    with np.errstate(all="ignore"):
        mean, variance = (
            _pool(state, settings, batch)
            if settings.averaging == "pooled"
            else _blend(state, settings, batch, batches)
        )
        if not isinstance(batch.count, int):
            mean = np.where(batch.count > 0, mean, state.mean)
            variance = np.where(batch.count > 0, variance, state.variance)
        # A finite product vouches for every factor, at a fifth of the cost of asking each.
        if not (math.isfinite(np.vdot(mean, variance)) or np.isfinite((mean, variance)).all()):
            return "not_finite"
    mean, variance = np.asarray(mean), np.asarray(variance)
    return State(
        mean, variance, state.scale, state.bias, simplest(count), tally, state.version, True
    )


def is_degenerate(settings: Settings, batch: Moments) -> bool:
    """Whether `batch` would average in the variance of a single value, which is always 0."""
    ones = batch.count == 1
    return settings.averaging != "pooled" and (ones if isinstance(ones, bool) else bool(ones.any()))


def _blend(state: State, settings: Settings, batch: Moments, batches: int) -> tuple[Vector, Vector]:
    cumulative = settings.averaging == "cumulative"
    share: float | Vector = (
        batches / (state.batches + batches) if cumulative else 1 - settings.decay
    )
    if cumulative and not isinstance(state.count, int):
        # A channel that masks have kept empty still holds its start values, which are no data.
        unseen = (state.count == 0) & (state.mean == 0) & (state.variance == 1)
        share = np.where(unseen, 1.0, share)
    correction = _bessel(batch.count) if settings.unbiased else 1.0
    return (
        state.mean * (1 - share) + batch.mean * share,
        state.variance * (1 - share) + batch.variance * (share * correction),
    )


def _pool(state: State, settings: Settings, batch: Moments) -> tuple[Vector, Vector]:
    total = moments_of(state, settings.unbiased) + batch
    return total.mean, total.variance * _bessel(
        total.count
    ) if settings.unbiased else total.variance


def _bessel(count: Count) -> float | Vector:
    """n / (n − 1), and 1 where there are too few values for it."""
    if isinstance(count, int):
        return count / (count - 1) if count > 1 else 1.0
    return np.where(count > 1, count / (count - 1.0), 1.0)


def _largest(count: Count) -> int:
    return count if isinstance(count, int) else int(count.max())
