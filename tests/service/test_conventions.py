"""Every convention and averaging through a session, and the states that a session refuses."""

import numpy as np
import pytest

import bnserve
from testing import reference, running_reference
from testing.reference import assert_within

pytestmark = pytest.mark.quick


def batches(*sizes):
    rng = np.random.default_rng(0)
    # A small spread makes ε, and which side of the root it is on, show in y.
    return [rng.normal(rng.uniform(1, 2), 0.01, (size, 3, 4)) for size in sizes]


@pytest.mark.parametrize("override", [None, *running_reference.AVERAGINGS])
@pytest.mark.parametrize("convention", running_reference.CONVENTIONS)
def test_a_convention_trains_and_infers_by_its_definition(client, model, convention, override):
    axes, epsilon, outside, averaging, decay, unbiased = running_reference.CONVENTIONS[convention]
    formula = {"axes": axes, "epsilon": epsilon, "epsilon_outside": outside}
    rule = {"averaging": override or averaging, "decay": decay, "unbiased": unbiased}
    channels, seen = [(None, 3, 4)[axis] for axis in axes], []
    bn = client.session(model, channels=channels, convention=convention, averaging=override)

    for x in batches(5, 2, 9):
        trained, inferred, state = bn.forward(x, training=True), bn.forward(x), bn.state()

        seen.append(running_reference.by_channel(x, axes))
        running_reference.assert_state(state, seen, **rule)
        expected = reference.forward(x, **formula)
        assert_within(trained.y, expected.y, expected.tolerance)
        expected = reference.forward(x, mean=state.mean, variance=state.variance, **formula)
        assert_within(inferred.y, expected.y, expected.tolerance)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("averaging", running_reference.AVERAGINGS)
def test_masks_may_leave_channels_unequal_or_empty(any_client, model, averaging, unbiased):
    decay = 0.5 if averaging == "exponential" else None
    rule = {"averaging": averaging, "decay": decay, "unbiased": unbiased}
    bn, seen = any_client.session(model, channels=3, **rule), []
    updates = [
        lambda x, mask: bn.forward(x, training=True, mask=mask),
        lambda x, mask: bn.observe(x, mask=mask),
        lambda x, mask: bn.observe(any_client.moments(x, mask=mask)),
        lambda x, mask: bn.forward(x, update=True, mask=mask),
    ]
    rows = [(5, 2, 0), (1, 0, 0), (0, 4, 3), (2, 2, 2)]
    for update, x, counted in zip(updates, batches(5, 5, 5, 5), rows, strict=True):
        mask = (np.arange(5)[:, None] < counted)[..., None]

        assert update(np.where(mask, x, np.nan), mask).updated

        seen.append(running_reference.by_channel(x, [1], mask))
        running_reference.assert_state(bn.state(), seen, **rule)


def test_a_running_normalizer_merges_each_sample_and_then_normalizes_it(any_client, model):
    bn, (samples,) = any_client.session(model, channels=(3, 4), convention="running"), batches(6)
    for count, sample in enumerate(samples, 1):
        y = bn.forward(sample, update=True).y
        seen = samples[:count]
        np.testing.assert_allclose(y, (sample - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8))


def test_training_without_update_changes_nothing(any_client, model):
    bn = any_client.session(model, channels=1, convention="torch", epsilon=0)
    result = bn.forward([[9.0], [11.0]], training=True, update=False)
    assert (result.y.tolist(), result.updated, bn.state().version) == ([[-1], [1]], False, 0)


@pytest.mark.filterwarnings("ignore::bnserve.UpdateWarning")
@pytest.mark.parametrize(
    "prepare",
    [
        lambda bn: None,
        lambda bn: bn.set(scale=[2], bias=[1]),
        lambda bn: bn.set(bn.state()),
        lambda bn: bn.observe(np.empty((0, 1))),
        lambda bn: bn.observe([[np.nan], [1]]),
        lambda bn: (bn.observe([[1], [2]]), bn.forward([[1.0]]), bn.reset()),
    ],
    ids=["new", "scale set", "own state set", "empty batch", "NaN batch", "reset"],
)
def test_inference_without_statistics_is_refused(any_client, model, prepare):
    bn = any_client.session(model, channels=1)
    prepare(bn)
    with pytest.raises(bnserve.FailedPrecondition, match="no running statistics"):
        bn.forward([[1.0]])


@pytest.mark.parametrize(
    ("averaging", "weight", "mean"),
    [("pooled", {"count": 6}, 4), ("cumulative", {"batches": 1}, 6)],
)
def test_statistics_that_are_set_need_their_weight(any_client, model, averaging, weight, mean):
    bn, (name,) = any_client.session(model, channels=1, averaging=averaging), weight
    for field in ("mean", "variance"):
        with pytest.raises(bnserve.InvalidArgument, match=f"^{name}: expected a value"):
            bn.set(**{field: [2]})
    with pytest.raises(bnserve.InvalidArgument, match=f"^{name}: expected a mean and variance"):
        bn.set(**weight)

    bn.set(mean=[2], **weight)
    bn.observe([[9], [11]])

    assert bn.state().mean.item() == mean


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mean": [np.nan]}, "mean: expected finite values, got nan"),
        ({"variance": [-1]}, "variance: expected values ≥ 0, got -1"),
        ({"variance": [np.inf]}, "variance: expected finite values, got inf"),
        ({"scale": [-np.inf]}, "scale: expected finite values, got -inf"),
        ({"mean": [1, 2]}, r"mean: expected shape \(1,\).*, got shape \(2,\)"),
        ({"count": -1}, "count: expected whole numbers from 0 .*, got -1"),
        ({"count": 2**63}, "count: expected whole numbers from 0"),
        ({"batches": 1.5}, "batches: expected whole numbers from 0 .*, got 1.5"),
    ],
)
def test_an_unsound_state_cannot_be_set(any_client, model, fields, message):
    bn = any_client.session(model, channels=1)
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        bn.set(bias=[5], **fields)
    assert (bn.state().version, bn.state().bias.item()) == (0, 0)


def test_a_skipped_batch_raises_a_counter(server, client, model):
    def skipped():
        return server.metric("bnserve_skipped_updates_total", reason="not_finite")

    bn, before = client.session(model, channels=1), skipped()
    with pytest.warns(bnserve.UpdateWarning):
        bn.forward([[np.inf], [0]], training=True)
    assert skipped() == before + 1


def test_statistics_without_a_count_cannot_become_pooled(client, model):
    bn = client.session(model, channels=1)
    bn.set(mean=[100], variance=[1])
    with pytest.raises(bnserve.FailedPrecondition, match="count"):
        bn.configure(averaging="pooled")

    bn.set(count=2)
    bn.configure(averaging="pooled")
    bn.observe([[9], [11]])

    assert bn.state().mean.item() == 55


@pytest.mark.parametrize("settings", [{"convention": "running"}, {"averaging": "cumulative"}])
def test_a_decay_that_would_go_unused_is_refused(client, model, settings):
    with pytest.raises(bnserve.InvalidArgument, match=r"^decay: expected averaging='exponential'"):
        client.session(model, channels=1, decay=0.99, **settings)


def test_settings_that_differ_by_a_rounding_agree(client, model):
    bn = client.session(model, channels=1, epsilon=np.float32(1e-5), decay=1 - 0.9)
    assert client.session(model, epsilon=1e-5, decay=0.1).id == bn.id
    with pytest.raises(bnserve.Conflict, match="epsilon"):
        client.session(model, epsilon=1.001e-5)
