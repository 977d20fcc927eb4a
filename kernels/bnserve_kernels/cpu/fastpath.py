"""The fast path for the usual call, whose arrays are dense and can be read where they lie.

Below 100 KiB, checking the arguments and allocating the results in Python takes longer than the
arithmetic, so here compiled code does both. It recognizes arguments that would pass the checks,
and returns None for any others, which then take the general path and get its conversions and its
errors.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from bnserve_kernels.arrays import FLOAT32, FLOAT64, FLOATS, Array, DType
from bnserve_kernels.checks import Axes
from bnserve_kernels.cpu.jit import memory, ndarrays, objects, simd
from bnserve_kernels.cpu.jit.compile import entry, inline, native, type_of
from bnserve_kernels.cpu.jit.memory import pointer_at, pointer_to
from bnserve_kernels.cpu.jit.ndarrays import FORM_SIZE, MAX_RANK, data, has_form, new_array
from bnserve_kernels.cpu.jit.objects import Object, Owned, invoke, new_record, null, own
from bnserve_kernels.cpu.launch import check_and_run
from bnserve_kernels.cpu.tiling import Tiling, TilingRef, tiling_of
from bnserve_kernels.cpu.workers import current_workers
from bnserve_kernels.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
    REDUCTIONS,
    Doubles,
    Integers,
    Job,
)
from bnserve_kernels.layout import dense_strides, is_dense, layout_of
from bnserve_kernels.results import Gradients, Moments, Normalized

# A plan is an int64 array: the forms of a call's arrays, and then its `Tiling`.
_OUTPUT, _MASK, _VECTOR, _SINGLES, _COUNTS, _TILING = range(0, 6 * FORM_SIZE, FORM_SIZE)
_ALIGNED_BYTES = 64 << 10
"""From here on, stores that straddle cache lines would cost more than a second allocation."""
_MOST_PLANS = 4096
_plans: dict[bytes, Array | None] = {}


class _Arguments(NamedTuple):
    x: Object
    dy: Object
    mask: Object
    out: Object
    mean: Object
    variance: Object
    scale: Object
    bias: Object


def _plan(operation: int, x: Array, axes: Axes) -> Array | None:
    """Plan an operation on tensors like x, unless the loops cannot read those."""
    is_uint8 = x.dtype == np.uint8
    if not x.size or not (is_uint8 or x.dtype in FLOATS):
        return None
    layout = layout_of(x.shape, x.strides, x.dtype, axes, None)
    shape, order, channels = layout.shape, layout.order, layout.channel_shape
    if order != layout.result_order or not is_dense(shape, x.strides, order, x.itemsize):
        return None
    words: list[int] = []
    dtype: DType
    for dtype in (FLOATS[FLOATS.index(layout.dtype)], np.dtype(np.bool_)):
        words += ndarrays.form_of(dtype, shape, dense_strides(shape, order, dtype.itemsize))
    for dtype in (FLOAT64, FLOAT32, np.dtype(np.int64)):
        strides = dense_strides(channels, tuple(range(len(channels))), dtype.itemsize)
        words += ndarrays.form_of(dtype, channels, strides)
    tiling = tiling_of(layout, operation)
    return np.array([*words, *tiling._replace(variant=tiling.variant | simd.UINT8 * is_uint8)])


def _remember_plan(key: bytes, operation: int, x: Array, axes: Axes) -> Array | None:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan = _plan(operation, x, axes)
    return plan


_PLANS = objects.constant("plans", _plans)
_REMEMBER_PLAN, _CURRENT_WORKERS, _MOMENTS, _NORMALIZED, _GRADIENTS = (
    objects.constant(function.__name__, function)
    for function in (_remember_plan, current_workers, Moments, Normalized, Gradients)
)
_MOMENTS_SLOTS, _NORMALIZED_SLOTS, _GRADIENTS_SLOTS = (
    objects.constant(f"{kind.__name__}.slots", kind.__slots__)
    for kind in (Moments, Normalized, Gradients)
)
_key = memory.stack(types.int64, 3 + 3 * MAX_RANK)
_owned = memory.stack(objects.OBJECT, 20)
_a_tiling = memory.stack(type_of(Tiling), 1)


@native
def _find_plan(owned: Owned, operation: int, x: Object, axes: Object) -> Integers:
    """Return the plan for an operation on tensors like x, or null if there is none."""
    nothing, is_tuple = pointer_at(np.int64, 0), objects.is_exactly(axes, objects.TUPLE())
    kept = objects.tuple_size(axes) if is_tuple else 1
    if not objects.is_exactly(x, ndarrays.NDARRAY()):
        return nothing
    array, words = ndarrays.fields(x), _key()
    rank = array.rank
    if rank > MAX_RANK or kept > MAX_RANK:
        return nothing
    words[0], words[1], words[2] = operation, ndarrays.dtype_code(array.dtype), rank
    for at in range(rank):
        words[3 + 2 * at], words[4 + 2 * at] = array.shape[at], array.strides[at]
    for at in range(kept):
        axis = objects.tuple_item(axes, at) if is_tuple else axes
        if not objects.is_exactly(axis, objects.INT()):
            return nothing
        words[3 + 2 * rank + at] = objects.as_int(axis, 0)
    key = own(owned, objects.new_bytes(words, 8 * (3 + 2 * rank + kept)))
    plan = objects.dict_item(_PLANS(), key) if key else null()
    if plan:
        objects.add_reference(plan)  # Another thread may clear the plans while this one runs.
    elif key:
        plan = invoke(_REMEMBER_PLAN(), (key, own(owned, objects.new_int(operation)), x, axes))
    is_planned = objects.is_exactly(own(owned, plan), ndarrays.NDARRAY())
    return pointer_at(np.int64, data(plan)) if is_planned else nothing


@inline
def _bytes(tiling: TilingRef, variant: int) -> int:
    return int(tiling.outer * tiling.channels * tiling.inner) * simd.itemsize(variant)


@inline
def _may_overwrite(tiling: TilingRef, variant: int, tensor: Object, out: Object) -> bool:
    """Say whether `out` is apart from an input or is its very memory, which is read first."""
    size, out_size = _bytes(tiling, variant), _bytes(tiling, variant & simd.DTYPE)
    gap = data(out) - data(tensor)
    return not tensor or gap >= size or -gap >= out_size or (gap == 0 and size == out_size)


@inline
def _are_usual(plan: Integers, tiling: TilingRef, given: _Arguments) -> bool:
    for vector in (given.mean, given.variance, given.scale, given.bias):
        if vector and not (
            has_form(vector, plan + _VECTOR, 0) or has_form(vector, plan + _SINGLES, 0)
        ):
            return False
    if given.dy and not has_form(given.dy, plan + _OUTPUT, 0):
        return False
    if given.mask and not has_form(given.mask, plan + _MASK, 0):
        return False
    return not given.out or (
        has_form(given.out, plan + _OUTPUT, ndarrays.WRITEABLE)
        and _may_overwrite(tiling, tiling.variant, given.x, given.out)
        and _may_overwrite(tiling, tiling.variant & simd.DTYPE, given.dy, given.out)
    )


@inline
def _doubles(vector: Object) -> Doubles:
    return pointer_at(np.float64, data(vector))


@native
def _new(owned: Owned, form: Integers, is_wanted: int) -> Object:
    return own(owned, new_array(form)) if is_wanted else null()


@inline
def _new_output(owned: Owned, plan: Integers, tiling: TilingRef) -> Object:
    size = _bytes(tiling, tiling.variant & simd.DTYPE)
    if size < _ALIGNED_BYTES:
        return _new(owned, plan + _OUTPUT, 1)
    return own(owned, ndarrays.new_aligned_array(plan + _OUTPUT, size))


@native
def _widened(owned: Owned, plan: Integers, channels: int, vector: Object) -> Object:
    """Return a caller's vector in float64, which makes a copy of one in float32."""
    if not vector or has_form(vector, plan + _VECTOR, 0):
        return vector
    copy = _new(owned, plan + _VECTOR, 1)
    singles, doubles = pointer_at(np.float32, data(vector)), _doubles(copy)
    for channel in range(channels if copy else 0):
        doubles[channel] = singles[channel]
    return copy


@inline
def _count(owned: Owned, channels: int, values: int, counts: Object) -> Object:
    """Return one int wherever the channels agree, and otherwise `counts`."""
    each = pointer_at(np.int64, data(counts))
    for channel in range(channels if counts else 0):
        if each[channel] != each[0]:
            return counts
    return own(owned, objects.new_int(each[0] if counts else values))


@inline
def _run(owned: Owned, tiling: TilingRef, job: Job) -> bool:
    """Run a job on the current workers. Return False after an error or a negative variance."""
    workers, threads = pointer_at(np.int64, 0), 1
    if tiling.shared and not objects.has_failed():
        found = own(owned, objects.call_alone(_CURRENT_WORKERS()))
        if found:
            workers = pointer_at(np.int64, data(objects.tuple_item(found, 0)))
            threads = objects.as_int(objects.tuple_item(found, 1), 0)
    if objects.has_failed():
        return False
    return not check_and_run(tiling, memory.reference(job), workers, threads)


@inline
def _compute(
    owned: Owned, operation: int, plan: Integers, epsilon: float, outside: bool, given: _Arguments
) -> Object:
    """Allocate an operation's results, run it, and return them as the object that holds them."""
    tiling, vector = pointer_to(_a_tiling(), plan + _TILING), plan + _VECTOR
    if not (0 <= epsilon < math.inf and _are_usual(plan, tiling, given)):
        return null()
    channels, sums = tiling.channels, operation & REDUCTIONS
    out = (
        _new_output(owned, plan, tiling) if operation & ~REDUCTIONS and not given.out else given.out
    )
    if operation & MOMENTS:
        mean, variance = _new(owned, vector, 1), _new(owned, vector, 1)
    else:
        mean = _widened(owned, plan, channels, given.mean)
        variance = _widened(owned, plan, channels, given.variance)
    inv_std = _new(owned, vector, operation & NORMALIZE)
    dscale = _new(owned, vector, operation & GRADIENT_SUMS)
    dbias = _new(owned, vector, operation & GRADIENT_SUMS)
    dmean = _new(owned, vector, operation & FROZEN_GRADIENT)
    dvariance = _new(owned, vector, operation & FROZEN_GRADIENT)
    counts = _new(owned, plan + _COUNTS, sums if given.mask else 0)
    values, partials = tiling.outer * tiling.inner if sums else 0, 0
    if sums and tiling.slabs > 1:
        scratch = own(
            owned, objects.new_bytes(pointer_at(np.int64, 0), 24 * tiling.slabs * channels)
        )
        partials = objects.bytes_of(scratch) if scratch else 0
    job = Job(
        operation=operation,
        x=pointer_at(np.uint8, data(given.x)),
        dy=pointer_at(np.uint8, data(given.dy)),
        mask=pointer_at(np.uint8, data(given.mask)),
        out=pointer_at(np.uint8, data(out)),
        mean=_doubles(mean),
        variance=_doubles(variance),
        scale=_doubles(_widened(owned, plan, channels, given.scale)),
        bias=_doubles(_widened(owned, plan, channels, given.bias)),
        epsilon=epsilon,
        epsilon_outside=int(outside),
        dscale=_doubles(dscale),
        dbias=_doubles(dbias),
        values=values,
        counts=pointer_at(np.int64, data(counts)),
        inv_std=_doubles(inv_std),
        dmean=_doubles(dmean),
        dvariance=_doubles(dvariance),
        partials=pointer_at(np.float64, partials),
    )
    if not _run(owned, tiling, job):
        return null()
    if operation & GRADIENT_SUMS:
        return new_record(_GRADIENTS(), _GRADIENTS_SLOTS(), (out, dscale, dbias, dmean, dvariance))
    count = _count(owned, channels, values, counts)
    if operation & NORMALIZE:
        results = out, mean, variance, inv_std, count, objects.zero(), objects.false()
        return new_record(_NORMALIZED(), _NORMALIZED_SLOTS(), results) if count else null()
    return new_record(_MOMENTS(), _MOMENTS_SLOTS(), (count, mean, variance)) if count else null()


@native
def _call(operation: int, axes: Object, epsilon: float, outside: bool, given: _Arguments) -> Object:
    owned = _owned()
    owned[0] = null()
    plan = _find_plan(owned, operation, given.x, axes)
    result = _compute(owned, operation, plan, epsilon, outside, given) if plan else null()
    objects.drop_all(owned)
    return result


@inline
def _number(value: Object) -> float:
    return (
        float(objects.as_float(value)) if objects.is_exactly(value, objects.FLOAT()) else math.nan
    )


@entry
def moments(x: Object, axes: Object, mask: Object) -> Object:
    given = _Arguments(x, null(), mask, null(), null(), null(), null(), null())
    return _call(MOMENTS, axes, 0.0, False, given)


@entry
def forward(
    x: Object,
    axes: Object,
    mean: Object,
    variance: Object,
    scale: Object,
    bias: Object,
    epsilon: Object,
    outside: bool,
    mask: Object,
    out: Object,
) -> Object:
    operation = NORMALIZE if mean and variance else MOMENTS | NORMALIZE
    given = _Arguments(x, null(), mask, out, mean, variance, scale, bias)
    return _call(operation, axes, _number(epsilon), outside, given)


@entry
def backward(
    x: Object,
    dy: Object,
    mean: Object,
    variance: Object,
    axes: Object,
    scale: Object,
    epsilon: Object,
    outside: bool,
    training: bool,
    mask: Object,
    out: Object,
) -> Object:
    if not (dy and mean and variance):
        return null()
    operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
    given = _Arguments(x, dy, mask, out, mean, variance, scale, null())
    return _call(operation, axes, _number(epsilon), outside, given)
