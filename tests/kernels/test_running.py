"""Running statistics against a model that keeps every batch and works from the definitions."""

import dataclasses

import numpy as np
import pytest

from bnserve_kernels import InvalidArgument, Moments, conventions, running
from bnserve_kernels.checks import MAX_COUNT
from testing import running_reference


def layer(channels=3, **choices):
    settings = conventions.create(conventions.chosen(channels=channels, **choices))
    return settings, running.initial(settings.channels)


def moments(channels):
    """Of a list that holds each channel's values."""
    count = np.array([len(values) for values in channels])
    mean, variance = ([f(v) if len(v) else 0.0 for v in channels] for f in (np.mean, np.var))
    return Moments(count if np.ptp(count) else int(count[0]), np.array(mean), np.array(variance))


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("averaging", running_reference.AVERAGINGS)
@pytest.mark.parametrize(
    "counts",
    [
        [(4, 4, 4), (9, 9, 9), (2, 2, 2), (30, 30, 30)],
        [(2, 5, 9), (7, 2, 3), (3, 5, 0), (4, 4, 4)],
        [(3, 0, 0), (4, 6, 0), (5, 2, 0)],
    ],
    ids=["equal", "unequal", "unseen"],
)
def test_every_averaging_follows_its_definition(counts, averaging, unbiased):
    settings, state = layer(averaging=averaging, unbiased=unbiased, decay=0.75)
    rng, seen = np.random.default_rng(0), []
    for sizes in counts:
        seen.append([rng.normal(rng.uniform(5, 9), 3, size) for size in sizes])

        state = running.update(state, settings, moments(seen[-1]))

        running_reference.assert_state(
            state, seen, averaging=averaging, unbiased=unbiased, decay=0.75
        )


@pytest.mark.parametrize("unbiased", [False, True])
def test_pooling_single_samples_far_from_zero_keeps_the_variance(unbiased):
    settings, state = layer(1, convention="running", unbiased=unbiased)
    values = 1e8 + np.random.default_rng(0).normal(size=500)
    for value in values:
        state = running.update(state, settings, moments([[value]]))
    assert state.variance.item() == pytest.approx(values.var(ddof=int(unbiased)), rel=1e-7)


@pytest.mark.parametrize("averaging", running_reference.AVERAGINGS)
@pytest.mark.parametrize(
    ("count", "mean", "variance", "skip"),
    [
        (0, 0.0, 0.0, "empty"),
        (4, np.nan, 1.0, "not_finite"),
        (4, 1.0, np.inf, "not_finite"),
        (MAX_COUNT, 1.0, 1.0, "overflow"),
    ],
)
def test_an_unsound_batch_is_skipped_with_its_reason(averaging, count, mean, variance, skip):
    settings, state = layer(2, averaging=averaging)
    state = running.update(state, settings, moments([[1, 3], [2, 6]]))
    before = dataclasses.asdict(state)

    batch = Moments(count, np.array([0.0, mean]), np.array([0.0, variance]))

    assert running.update(state, settings, batch) == skip
    np.testing.assert_equal(dataclasses.asdict(state), before)


@pytest.mark.parametrize("averaging", ["exponential", "cumulative"])
def test_one_value_in_any_channel_has_no_unbiased_variance(averaging):
    settings, state = layer(2, convention="torch", averaging=averaging)
    assert running.update(state, settings, moments([[1, 2], [3]])) == "one_value"


def test_reset_forgets_the_statistics_and_keeps_scale_and_bias():
    settings, state = layer(1)
    state = running.assign(state, settings, {"scale": [2], "bias": [3]})
    state = running.reset(running.update(state, settings, moments([[9, 11]])))

    vectors = {"mean": [0], "variance": [1], "scale": [2], "bias": [3]}
    tallies = {"count": 0, "batches": 0, "version": 0, "primed": False}
    np.testing.assert_equal(dataclasses.asdict(state), vectors | tallies)


def test_an_assigned_vector_is_a_copy():
    (settings, state), mean = layer(1), np.array([4.0])
    state = running.assign(state, settings, {"mean": mean})
    mean[:] = 0
    assert state.mean.item() == 4


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"convention": "mxnet"}, "convention: expected one of onnx, .*, got 'mxnet'"),
        ({"averaging": "median"}, "averaging: expected one of exponential, .*, got 'median'"),
        ({"decay": 1.5}, "decay: expected a number from 0 to 1, got 1.5"),
        ({"epsilon": np.inf}, "epsilon: expected a finite number ≥ 0, got inf"),
        ({"channels": 0}, r"channels: expected .*sizes ≥ 1, got \(0,\)"),
        ({"channels": (2, 3)}, r"axes: expected one axis for each size .*, got \(1,\)"),
        ({"axes": (1, 1)}, r"axes: expected distinct axes.*, got \(1, 1\)"),
    ],
)
def test_a_bad_setting_is_named(choices, message):
    with pytest.raises(InvalidArgument, match=f"^{message}"):
        layer(**choices)


def test_an_empty_group_counts_for_nothing_whatever_its_mean():
    empty = Moments(0, np.full(1, np.nan), np.full(1, np.nan))
    one, three = (Moments(1, np.full(1, value), np.zeros(1)) for value in (1.0, 3.0))
    for total in (sum([empty, one, three]), one + empty + three):
        assert (total.count, total.mean, total.variance) == (2, [2], [1])
