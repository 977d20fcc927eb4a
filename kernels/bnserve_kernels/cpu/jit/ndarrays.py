"""Checking and making NumPy's arrays in compiled code, through NumPy's stable C interface."""

import ctypes
import importlib
from typing import Annotated, NamedTuple

import llvmlite.binding
import numpy as np
from numba import types

from bnserve_kernels.arrays import DType, Shape
from bnserve_kernels.cpu.jit import objects
from bnserve_kernels.cpu.jit.compile import inline, native, type_of
from bnserve_kernels.cpu.jit.memory import (
    LINE,
    Pointer,
    address,
    c_function,
    pointer_at,
    pointer_to,
    reference,
    stack,
)
from bnserve_kernels.cpu.jit.objects import HEADER, OBJECT, Object
from bnserve_kernels.job import Integers

MAX_RANK = 14
_DTYPE, _RANK, _SHAPE, _STRIDES = 0, 1, 2, 2 + MAX_RANK
FORM_SIZE = _STRIDES + MAX_RANK
"""The words of a form, which describes an array but for its address."""
WRITEABLE, _ALIGNED = 0x400, 0x100
NDARRAY = objects.constant("ndarray", np.ndarray)


class _ArrayObject(NamedTuple):
    """An ndarray, from the end of the header that all objects have."""

    data: int
    rank: Annotated[int, types.int32]
    shape: Integers
    strides: Integers
    base: int
    dtype: int
    flags: Annotated[int, types.int32]


_an_array = stack(type_of(_ArrayObject), 1)


def _link(name: str, index: int) -> str:
    """Find a function as every extension module does: by its fixed place in NumPy's table."""
    table = objects.open_capsule(
        importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, None
    )
    llvmlite.binding.add_symbol(name, (ctypes.c_void_p * (index + 1)).from_address(table)[index])
    return name


_new_from_dtype = c_function(_link("PyArray_NewFromDescr", 94), OBJECT)
_set_base = c_function(_link("PyArray_SetBaseObject", 282))
_UINT8 = objects.constant("uint8", np.dtype(np.uint8))


def form_of(dtype: DType, shape: Shape, strides: Shape) -> list[int]:
    """Describe arrays of a dtype that lives for ever."""
    padding = [0] * (MAX_RANK - len(shape))
    return [id(dtype), len(shape), *shape, *padding, *strides, *padding]


@inline
def fields(array: Object) -> Pointer:
    return pointer_to(_an_array(), array + HEADER)


@inline
def data(array: Object) -> int:
    """Return the address of an array's elements, or 0 for null."""
    return int(fields(array).data) if array else 0


@inline
def dtype_code(dtype: int) -> int:
    """Read a dtype's kind, letter, byte order and number as one word. Its copies have the same."""
    return int(pointer_at(np.int64, dtype + HEADER + 8)[0])


@native
def has_form(value: Object, form: Integers, flags: int) -> bool:
    """Say whether an object is an aligned ndarray of a form, with all of `flags`."""
    if not objects.is_exactly(value, NDARRAY()):
        return False
    array, flags = fields(value), flags | _ALIGNED
    if array.rank != form[_RANK] or array.flags & flags != flags:
        return False
    for axis in range(array.rank):
        size, stride = form[_SHAPE + axis], form[_STRIDES + axis]
        if array.shape[axis] != size or (size > 1 and array.strides[axis] != stride):
            return False
    return dtype_code(array.dtype) == dtype_code(form[_DTYPE])


@inline
def _new(dtype: int, rank: int, shape: Integers, strides: Integers, start: int) -> Object:
    objects.add_reference(pointer_at(np.uint8, dtype))
    return _new_from_dtype(NDARRAY(), dtype, rank, shape, strides, start, start and WRITEABLE, 0)


@inline
def new_array(form: Integers) -> Object:
    return _new(form[_DTYPE], form[_RANK], form + _SHAPE, form + _STRIDES, 0)


@inline
def new_aligned_array(form: Integers, size: int) -> Object:
    """Make an array of `size` bytes that starts on a cache line, as a view of a larger one."""
    base = _new(address(_UINT8()), 1, reference(size + LINE), pointer_at(np.int64, 0), 0)
    if not base:
        return base
    array = _new(
        form[_DTYPE], form[_RANK], form + _SHAPE, form + _STRIDES, data(base) + LINE & -LINE
    )
    if array:
        _set_base(array, base)
    else:
        objects.drop_reference(base)
    return array
