"""The fast path for a call that is like an earlier one.

A small tensor's kernel takes less time than checking its arguments does. But the checks look only
at shapes, strides and dtypes. So the first call of each form goes through them, and if its arrays
turn out to need no copy, later calls of that form go straight to the launch. For any other
call, the functions here return None.
"""

import operator
import sys
from typing import Any, NamedTuple

from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.checks import Axes
from bnserve_kernels.cuda.arguments import VECTOR_BYTES, kinds_of
from bnserve_kernels.cuda.array import DeviceArray, borrow, torch_stream
from bnserve_kernels.cuda.launch import Launch, Output, launch_for, output_for
from bnserve_kernels.device import Batch
from bnserve_kernels.job import GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.results import Gradients, Moments, Normalized

_MOST_FORMS = 4096
_NAMES = "x", "dy", "scale", "bias", "mean", "variance"
_OUT, _X, _DY, _MEAN, _VARIANCE = 0, 2, 3, 6, 7
"""Places among the addresses of `Launch.queue`."""


class _Prepared(NamedTuple):
    launch: Launch
    output: Output
    kinds: int
    given: list[Any]
    """(shape, strides, dtype) of mean and variance, which a Forward hands back."""
    torch: bool
    """Whether some array is ordered by torch's current stream."""


_by_form: dict[tuple[Any, ...], _Prepared | None] = {}


def moments(x: TensorLike, axes: Axes) -> Moments | None:
    prepared, addresses = _find(MOMENTS, axes, (x, None, None, None, None, None))
    if prepared is None:
        return None
    launch = prepared.launch
    return Moments(launch.count, *launch.vectors(launch.queue(addresses, 0, (0.0, False))))


def forward(
    x: TensorLike,
    axes: Axes,
    mean: TensorLike,
    variance: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    epsilon: float,
    outside: bool,
) -> Normalized | None:
    operation = MOMENTS | NORMALIZE if mean is None else NORMALIZE
    prepared, addresses = _find(operation, axes, (x, None, scale, bias, mean, variance))
    if prepared is None:
        return None
    launch, output, kinds, given, _ = prepared
    y = output.take()
    addresses[_OUT] = y.address
    vectors = launch.vectors(
        launch.queue(addresses, kinds, (checks.number("epsilon", epsilon), outside))
    )
    if mean is None:
        return Normalized(y, vectors[0], vectors[1], vectors[2], launch.count)
    mean = DeviceArray(mean, addresses[_MEAN], *given[0])
    variance = DeviceArray(variance, addresses[_VARIANCE], *given[1])
    return Normalized(y, mean, variance, vectors[0])


def backward(
    x: TensorLike,
    dy: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    axes: Axes,
    scale: TensorLike,
    epsilon: float,
    outside: bool,
) -> Gradients | None:
    operation = GRADIENT_SUMS | INPUT_GRADIENT
    prepared, addresses = _find(operation, axes, (x, dy, scale, None, mean, variance))
    if prepared is None:
        return None
    launch, output, kinds, _, _ = prepared
    dx = output.take()
    addresses[_OUT] = dx.address
    results = launch.queue(addresses, kinds, (checks.number("epsilon", epsilon), outside))
    return Gradients(dx, *launch.vectors(results))


def _find(
    operation: int, axes: Axes, arrays: tuple[Any, ...]
) -> tuple[_Prepared | None, list[int]]:
    """Look up the launch for `arrays`, which follow `_NAMES`, and list their addresses for it."""
    form: list[Any] = [operation, axes]
    addresses = [0] * 11
    place, torch = _X, sys.modules.get("torch")
    try:
        for array in arrays:
            if array is None:
                form.append(None)
            elif type(array) is DeviceArray and not array.stream:
                form += array.shape, array.strides, array.dtype
                addresses[place] = array.address
            elif torch and isinstance(array, torch.Tensor):
                form += array.shape, array.stride(), array.dtype, array.get_device()
                addresses[place] = array.data_ptr()
            else:
                return None, addresses
            place += 1
    except RuntimeError:  # A torch tensor without strides or memory.
        return None, addresses
    if type(axes) is not int or (addresses[_X] | addresses[_DY]) % VECTOR_BYTES:
        return None, addresses
    key = tuple(form)
    try:
        prepared = _by_form[key]
    except KeyError:
        if len(_by_form) >= _MOST_FORMS:
            _by_form.clear()
        prepared = _by_form[key] = _prepare(operation, axes, arrays)
    return None if prepared and prepared.torch and torch_stream(torch) else prepared, addresses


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
    layout = batch.layout
    if not all(map(operator.is_, read, views)) or layout.result_order != layout.order:
        return None
    return _Prepared(
        launch_for(layout, operation),
        output_for(layout),
        kinds_of(view and view.dtype for view in read[2:]),
        [view and (view.shape, view.strides, view.dtype) for view in read[4:]],
        any(array is not None and type(array) is not DeviceArray for array in arrays),
    )
