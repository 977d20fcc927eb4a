"""Running statistics worked out afresh from every value seen, sharing nothing with the kernels."""

import numpy as np

AVERAGINGS = ["exponential", "cumulative", "pooled"]

# name: axes of a rank-3 x, ε, whether ε is outside the root, averaging, decay, unbiased
CONVENTIONS = {
    "onnx": ((1,), 1e-5, False, "exponential", 0.9, False),
    "caffe2": ((1,), 1e-5, False, "exponential", 0.9, False),
    "torch": ((1,), 1e-5, False, "exponential", 0.9, True),
    "keras": ((2,), 1e-3, False, "exponential", 0.99, False),
    "flax": ((2,), 1e-5, False, "exponential", 0.99, False),
    "singa": ((1, 2), 1e-6, True, "exponential", 0.1, False),
    "running": ((1, 2), 1e-8, False, "pooled", 0.9, False),
}


def by_channel(x, axes, mask=None):
    """Return the values that count in each channel, in float64."""
    size = np.prod([x.shape[axis] for axis in axes], dtype=int)
    values, counted = (
        np.moveaxis(array, axes, range(len(axes))).reshape(size, -1)
        for array in (x.astype(float), np.broadcast_to(True if mask is None else mask, x.shape))
    )
    return [row[chosen] for row, chosen in zip(values, counted, strict=True)]


def statistics(batches, averaging, decay, unbiased):
    """Return one channel's (mean, variance), from its values in each batch."""

    def moments(values):
        return np.array([values.mean(), values.var(ddof=int(unbiased and len(values) > 1))])

    start, present = np.array([0.0, 1.0]), [moments(values) for values in batches if len(values)]
    if not present:
        return start
    if averaging == "pooled":
        return moments(np.concatenate(batches))
    if averaging == "exponential":
        weights = (1 - decay) * decay ** np.arange(len(present))[::-1]
        return decay ** len(present) * start + weights @ present
    # A batch that has nothing for this channel stands in with the average so far, or the first.
    terms = []
    for values in batches:
        terms.append(moments(values) if len(values) else np.mean(terms or present[:1], axis=0))
    return np.mean(terms, axis=0)


def assert_state(state, seen, *, averaging, decay, unbiased):
    """Assert that `state` follows from `seen`, which holds `by_channel` of its every batch."""
    channels = list(zip(*seen, strict=True))
    expected = np.array([statistics(batches, averaging, decay, unbiased) for batches in channels])
    np.testing.assert_allclose(state.mean.ravel(), expected[:, 0], rtol=1e-11, atol=1e-13)
    np.testing.assert_allclose(state.variance.ravel(), expected[:, 1], rtol=1e-11, atol=1e-13)
    np.testing.assert_array_equal(
        np.broadcast_to(state.count, state.mean.shape).ravel(),
        [sum(map(len, batches)) for batches in channels],
    )
    assert state.batches == len(seen)
