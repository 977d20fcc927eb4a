"""An operator's inputs, checked under that operator's names for them, and its vector outputs."""

from collections.abc import Sequence

import numpy as np

from bnserve_kernels.arrays import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    Array,
    DType,
    Shape,
    TensorLike,
    Vector,
    as_array,
)
from bnserve_kernels.errors import invalid


def floats(name: str, value: TensorLike, dtypes: Sequence[DType] = FLOATS) -> Array:
    """Return `value` as an array of one of `dtypes`. A list takes the last of them."""
    array = as_array(name, value)
    if isinstance(value, list | tuple):
        return array.astype(dtypes[-1])
    if array.dtype not in dtypes:
        raise invalid(name, f"dtype {' or '.join(map(str, dtypes))}", array.dtype)
    return array


def shaped(name: str, value: TensorLike, shape: Shape, dtypes: Sequence[DType] = FLOATS) -> Array:
    array = floats(name, value, dtypes)
    if array.shape != shape:
        raise invalid(name, f"shape {shape}", f"shape {array.shape}")
    return array


def parameter_dtype(x: Array) -> DType:
    """Return the dtype of x's parameters, which is float32 for half precision."""
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def narrowed(vector: Vector | None, dtype: DType) -> Array:
    """Cast a float64 vector to an operator's dtype. What does not fit becomes infinite."""
    assert vector is not None
    with np.errstate(over="ignore"):
        return vector.astype(dtype)
