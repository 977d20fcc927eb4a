"""The quick way through a call that is like an earlier one.

A small tensor's kernel takes less time than checking its arguments does. But the checks look only
at shapes, strides and dtypes. So the first call of each form goes through them, and if its arrays
turn out to need no copy, later calls of that form go straight to the launch.
"""

import operator
import sys
from typing import Any, NamedTuple

from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.batch import Batch
from bnserve_kernels.checks import Axes
from bnserve_kernels.cuda.arguments import BACKWARD, REDUCE, VECTOR_BYTES, WRITE, kinds_of
from bnserve_kernels.cuda.array import DeviceArray
from bnserve_kernels.cuda.borrow import borrow, torch_stream
from bnserve_kernels.cuda.launch import Launch, Output, launch_for, output_for
from bnserve_kernels.results import Gradients, Moments, Normalized

_MOST_FORMS = 4096
_NAMES = "x", "dy", "scale", "bias", "mean", "variance"
_OUT, _X, _DY, _MEAN, _VARIANCE = 0, 2, 3, 6, 7
"""Places among the addresses of `Launch.queue`."""


class _Route(NamedTuple):
    launch: Launch
    output: Output
    kinds: int
    given: list[Any]
    """(shape, strides, dtype) of mean and variance, which a Forward hands back."""
    torch: bool
    """Whether some array is ordered by torch's current stream."""


_routes: dict[tuple[Any, ...], _Route | None] = {}


def moments(x: TensorLike, axes: Axes) -> Moments | None:
    """Each function here returns None for a call that must go the long way."""
    route, addresses = _find(REDUCE, axes, (x, None, None, None, None, None))
    if route is None:
        return None
    launch = route.launch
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
    operation = REDUCE | WRITE if mean is None else WRITE
    route, addresses = _find(operation, axes, (x, None, scale, bias, mean, variance))
    if route is None:
        return None
    launch, output, kinds, given, _ = route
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
    """In training."""
    operation = BACKWARD | REDUCE | WRITE
    route, addresses = _find(operation, axes, (x, dy, scale, None, mean, variance))
    if route is None:
        return None
    launch, output, kinds, _, _ = route
    dx = output.take()
    addresses[_OUT] = dx.address
    results = launch.queue(addresses, kinds, (checks.number("epsilon", epsilon), outside))
    return Gradients(dx, *launch.vectors(results))


def _find(operation: int, axes: Axes, arrays: tuple[Any, ...]) -> tuple[_Route | None, list[int]]:
    """The route for `arrays`, which follow `_NAMES`, and their addresses for `Launch.queue`."""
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
        route = _routes[key]
    except KeyError:
        if len(_routes) >= _MOST_FORMS:
            _routes.clear()
        route = _routes[key] = _survey(operation, axes, arrays)
    return None if route and route.torch and torch_stream(torch) else route, addresses


def _survey(operation: int, axes: int, arrays: tuple[Any, ...]) -> _Route | None:
    """Check a call, and return its route if every array is on the GPU and can be read in place."""
    named = dict(zip(_NAMES, arrays, strict=True))
    required = ("x", "dy", "mean", "variance") if operation & BACKWARD else ("x",)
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
    return _Route(
        launch_for(layout, operation),
        output_for(layout),
        kinds_of(view and view.dtype for view in read[2:]),
        [view and (view.shape, view.strides, view.dtype) for view in read[4:]],
        any(array is not None and type(array) is not DeviceArray for array in arrays),
    )
