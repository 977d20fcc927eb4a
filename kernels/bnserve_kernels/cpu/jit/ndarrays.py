"""Checking NumPy vectors in compiled code. Python would add a quarter to a 4 KiB inference."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numpy import ndarray

from bnserve_kernels.arrays import FLOAT32, FLOAT64
from bnserve_kernels.cpu.jit.compile import entry, type_of
from bnserve_kernels.cpu.jit.memory import ObjectType, pointer_to, stack
from bnserve_kernels.job import Integers


class _ArrayObject(NamedTuple):
    """An ndarray in NumPy's stable ABI, from the last word of the header that all objects have."""

    type: int
    data: int
    rank: Annotated[int, types.int32]
    shape: Integers
    strides: Integers
    base: int
    dtype: int


_TYPE_OFFSET = object.__basicsize__ - 8
_an_array = stack(type_of(_ArrayObject), 1)
KNOWN = np.array([id(ndarray), id(FLOAT32), id(FLOAT64)])
"""The addresses that `narrowest` compares with, which cached code cannot hold."""


@entry
def narrowest(
    known: Integers, channels: int, vectors: Annotated[Any, types.UniTuple(ObjectType(), 4)]
) -> int:
    """Return the least item size if each vector is None or dense float32 or float64, or else 0."""
    least = 8
    for vector in vectors:
        if not vector:
            continue
        if pointer_to(np.int64, vector + _TYPE_OFFSET)[0] != known[0]:
            return 0
        array = pointer_to(_an_array(), vector + _TYPE_OFFSET)[0]
        size = 4 if array.dtype == known[1] else 8 if array.dtype == known[2] else 0
        if not size or array.rank != 1 or array.data % size:
            return 0
        least = min(least, size if array.shape[0] == channels and array.strides[0] == size else 0)
    return least
