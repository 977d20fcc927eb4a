"""The fast path for a call that is like an earlier one.

A small tensor's kernel takes less time than checking its arguments does. But the checks look only
at shapes, strides and dtypes. So the first call of each form goes through them, and if its arrays
turn out to need no copy, later calls of that form go straight to the launch. For any other
call, the functions here return None.
"""

import functools
import operator
import sys
from collections.abc import Callable, Hashable
from math import inf
from typing import Any, NamedTuple

from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.checks import Axes
from bnserve_kernels.cuda.arguments import kinds_of
from bnserve_kernels.cuda.array import Allocator, DeviceArray, borrow, torch_streams
from bnserve_kernels.cuda.forms import GIVEN, TORCH, read_arrays, read_tensors
from bnserve_kernels.cuda.launch import Launch, launch_for, output_for
from bnserve_kernels.device import Batch, Buffer
from bnserve_kernels.job import GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.results import Gradients, Moments, Normalized

_MOST_FORMS = 4096
_NAMES = "x", "dy", "scale", "bias", "mean", "variance"
_TRAINING, _BACKWARD = MOMENTS | NORMALIZE, GRADIENT_SUMS | INPUT_GRADIENT


class _Prepared(NamedTuple):
    launch: Launch
    output: Allocator
    given: list[Any]
    """The `Form` of mean and of variance, which a Forward hands back."""
    stream: Callable[[], int]
    """Returns the stream that orders the caller's arrays now."""


_by_form: dict[Hashable, _Prepared | None] = {}


def moments(x: TensorLike, axes: Axes, mask: TensorLike) -> Moments | None:
    found = _find(MOMENTS, axes, (x, None, None, None, None, None)) if mask is None else None
    if found is None:
        return None
    (launch, _, _, _), inputs = found
    mean, variance = launch.queue(0, inputs, 0.0, False)
    return Moments(launch.count, mean, variance)


def forward(
    x: TensorLike,
    axes: Axes,
    mean: TensorLike,
    variance: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    epsilon: float,
    outside: bool,
    mask: TensorLike,
    out: TensorLike,
) -> Normalized | None:
    if mask is not None or out is not None:
        return None
    operation = _TRAINING if mean is None else NORMALIZE
    found = _find(operation, axes, (x, None, scale, bias, mean, variance))
    if found is None:
        return None
    if type(epsilon) is not float or not 0.0 <= epsilon < inf:
        epsilon = checks.number("epsilon", epsilon)
    (launch, output, given, _), inputs = found
    y: Buffer = output.take()
    if mean is None:
        mean, variance, inv_std = launch.queue(y.address, inputs, epsilon, outside)
        return Normalized(y, mean, variance, inv_std, launch.count)
    (inv_std,) = launch.queue(y.address, inputs, epsilon, outside)
    mean_address, variance_address = GIVEN.unpack(inputs)
    mean = DeviceArray(mean, mean_address, given[0])
    variance = DeviceArray(variance, variance_address, given[1])
    return Normalized(y, mean, variance, inv_std)


def backward(
    x: TensorLike,
    dy: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    axes: Axes,
    scale: TensorLike,
    epsilon: float,
    outside: bool,
    training: bool,
    mask: TensorLike,
    out: TensorLike,
) -> Gradients | None:
    if mask is not None or out is not None or not training:
        return None
    found = _find(_BACKWARD, axes, (x, dy, scale, None, mean, variance))
    if found is None:
        return None
    if type(epsilon) is not float or not 0.0 <= epsilon < inf:
        epsilon = checks.number("epsilon", epsilon)
    (launch, output, _, _), inputs = found
    dx: Buffer = output.take()
    dscale, dbias = launch.queue(dx.address, inputs, epsilon, outside)
    return Gradients(dx, dscale, dbias)


def _find(operation: int, axes: Axes, arrays: tuple[Any, ...]) -> tuple[_Prepared, bytes] | None:
    """Look up the launch for `arrays`, which follow `_NAMES`, and pack their addresses for it."""
    reading = read_tensors(TORCH, arrays) or read_arrays(arrays)
    if reading is None or type(axes) is not int:
        return None
    key = operation, axes, reading[0]
    try:
        prepared = _by_form[key]
    except KeyError:
        if len(_by_form) >= _MOST_FORMS:
            _by_form.clear()
        prepared = _by_form[key] = _prepare(operation, axes, arrays)
    return None if prepared is None or prepared[3]() else (prepared, reading[1])


def _prepare(operation: int, axes: int, arrays: tuple[Any, ...]) -> _Prepared | None:
    """Check a call, and prepare its launch if every array can be read in place on the GPU."""
    named = dict(zip(_NAMES, arrays, strict=True))
    required = ("x", "dy", "mean", "variance") if operation & GRADIENT_SUMS else ("x",)
    if any(named[name] is None for name in required):
        return None
    views = [None if array is None else borrow(name, array) for name, array in named.items()]
    if any(view is None and array is not None for view, array in zip(views, arrays, strict=True)):
        return None
    batch = Batch("cuda", views[0], axes, None, views[1])
    read = [batch.x, batch.dy, *map(batch.optional, _NAMES[2:], views[2:])]
    layout, gpu = batch.layout, batch.x.gpu
    if not all(map(operator.is_, read, views)) or layout.result_order != layout.order:
        return None
    has_torch = any(array is not None and not isinstance(array, DeviceArray) for array in arrays)
    return _Prepared(
        launch_for(gpu, layout, operation, kinds_of(view and view.dtype for view in read[2:])),
        output_for(gpu, layout),
        [view and view.form for view in read[4:]],
        functools.partial(torch_streams(sys.modules["torch"]), gpu) if has_torch else int,
    )
