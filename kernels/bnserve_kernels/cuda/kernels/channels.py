"""The work on one channel between the passes: from its parameters and sums to its coefficients."""

from bnserve_kernels import formulas
from bnserve_kernels.cuda.arguments import (
    F64,
    FIXED,
    I64,
    KIND_BITS,
    REDUCE,
    WRITE,
    Statistics,
    Variant,
)
from bnserve_kernels.cuda.kernels.records import Record
from bnserve_kernels.cuda.target import gpu

_moments_from_sums = gpu.formula(formulas.moments_from_sums)
_inv_std = gpu.formula(formulas.inv_std)
_inv_root = gpu.formula(formulas.inv_root)
_input_gradient = gpu.formula(formulas.input_gradient)
_statistics_gradient = gpu.formula(formulas.statistics_gradient)
_SCALE, _BIAS, _MEAN, _VARIANCE, _DSCALE, _DBIAS, _COUNTS = range(7)


@gpu.function
def _kind(given: Statistics, vector: int) -> int:
    return given.kinds >> KIND_BITS * vector & ((1 << KIND_BITS) - 1)


@gpu.function
def _fetch(given: Statistics, vector: int, address: int, channel: int) -> int:
    return gpu.load_bits(address + channel * gpu.size_of(_kind(given, vector)) if address else 0)


@gpu.function
def request(given: Statistics, channel: int) -> tuple[int, int, int, int]:
    """Start loading a channel's (scale, bias, mean, variance). Their first use waits for them."""
    return (
        _fetch(given, _SCALE, given.scale, channel),
        _fetch(given, _BIAS, given.bias, channel),
        _fetch(given, _MEAN, given.mean, channel),
        _fetch(given, _VARIANCE, given.variance, channel),
    )


@gpu.function
def parameters(given: Statistics, requested: tuple[int, int, int, int]) -> Record:
    scale, bias, mean, variance = requested
    return (
        gpu.as_float(scale, _kind(given, _SCALE)) if given.scale else 1.0,
        gpu.as_float(bias, _kind(given, _BIAS)),
        gpu.as_float(mean, _kind(given, _MEAN)),
        gpu.as_float(variance, _kind(given, _VARIANCE)),
    )


@gpu.function
def _publish(result: int, stride: int, kind: int, first: float, second: float) -> None:
    gpu.store(result, kind, first)
    gpu.store(result + stride, kind, second)


@gpu.function
def _forward(given: Statistics, known: Record, sums: Record, result: int, stride: int) -> Record:
    scale, bias, mean, variance = known
    if given.operation & REDUCE:
        mean, variance = _moments_from_sums(sums[0], sums[1], sums[2], sums[3])
        if result:
            _publish(result, stride, F64, mean, variance)
            result += 2 * stride
    if not given.operation & WRITE:
        return known
    inv_std = _inv_std(variance, given.epsilon, given.epsilon_outside != 0)
    if result:
        gpu.store(result, F64, inv_std)
    return 0.0, scale * inv_std, mean, bias


@gpu.function
def _backward(
    given: Statistics, channel: int, known: Record, sums: Record, result: int, stride: int
) -> Record:
    scale, _, mean, variance = known
    inv_std = _inv_std(variance, given.epsilon, given.epsilon_outside != 0)
    if given.operation & REDUCE:
        count, _, dbias, products = sums
        dscale = products * inv_std if count else 0.0
        if result:
            _publish(result, stride, given.result_kind & F64, dscale, dbias)
    else:
        count = gpu.as_integer(_fetch(given, _COUNTS, given.counts, channel), I64)
        dscale = gpu.as_float(_fetch(given, _DSCALE, given.dscale, channel), _kind(given, _DSCALE))
        dbias = gpu.as_float(_fetch(given, _DBIAS, given.dbias, channel), _kind(given, _DBIAS))
    gain = scale * inv_std
    inv_root = _inv_root(variance, inv_std, given.epsilon_outside != 0)
    if not given.operation & FIXED:
        b, c = _input_gradient(count, gain, inv_root, dscale, dbias)
        return gain, b, mean, c
    if result:
        dmean, dvariance = _statistics_gradient(gain, inv_root, dscale, dbias)
        _publish(result + 2 * stride, stride, given.result_kind & F64, dmean, dvariance)
    return gain, 0.0, 0.0, 0.0


@gpu.function
def finalize(
    variant: Variant,
    given: Statistics,
    channels: int,
    channel: int,
    known: Record,
    sums: Record,
    publishes: bool,
) -> Record:
    """Return a channel's (a, b, mean, c). The one block that `publishes` stores its results."""
    size = gpu.size_of(given.result_kind) if variant.backward else 8
    result = given.results + size * channel if publishes else 0
    if publishes and given.counted:
        gpu.store(given.results + given.counted + 8 * channel, I64, sums[0])
    if variant.backward:
        return _backward(given, channel, known, sums, result, size * channels)
    return _forward(given, known, sums, result, size * channels)
