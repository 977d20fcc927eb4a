"""Reading a framework's tensors in compiled code, through DLPack's C exchange API.

Checking a layer's six tensors in Python takes longer than normalizing a small batch does.
"""

import ctypes
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numba import types

from bnserve_kernels.arrays import FLOATS, Array, DType, Shape
from bnserve_kernels.cpu.jit import simd
from bnserve_kernels.cpu.jit.compile import inline, native, type_of
from bnserve_kernels.cpu.jit.memory import c_function, call_at, pointer_at, stack
from bnserve_kernels.cpu.jit.objects import Object, open_capsule
from bnserve_kernels.cpu.jit.simd import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, LANES
from bnserve_kernels.job import Doubles, Integers

Tensor: TypeAlias = Object
INT64, _OTHER = len(FLOATS), len(FLOATS) + 1
"""The dtypes that follow those of `FLOATS`."""
_CPU, _INT, _FLOAT, _BFLOAT = 1, 0, 2, 4
"""DLPack's codes for a device and for kinds of number."""


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("older_api", ctypes.c_void_p),
        ("owning_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object", ctypes.c_void_p),
    )


def exporter_of(tensor_type: Any) -> int:
    """Return the address of the C function that describes the tensors of a type.

    If the type has none that we can call, it is 0, with which only DLPack capsules can be read.
    """
    try:
        address = open_capsule(tensor_type.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    except (AttributeError, ValueError):
        return 0
    api = _ExchangeApi.from_address(address)
    return int(api.dltensor_from_py_object or 0) if api.major == 1 else 0


def pack_form(dtype: DType, shape: Shape, strides: Shape) -> Array:
    """Describe the tensors that `address_of` is to accept. Strides count elements."""
    return np.array([FLOATS.index(dtype), len(shape), *shape, *strides], np.int64)


class DLTensor(NamedTuple):
    data: int
    device_type: Annotated[int, types.int32]
    device_id: Annotated[int, types.int32]
    rank: Annotated[int, types.int32]
    code: Annotated[int, types.uint8]
    bits: Annotated[int, types.uint8]
    lanes: Annotated[int, types.uint16]
    shape: Integers
    strides: Integers
    offset: int


class Vector(NamedTuple):
    address: int
    """0 if the tensor is absent or cannot be read."""
    dtype: int


_description = stack(type_of(DLTensor), 1)
_clear_error = c_function("PyErr_Clear")
_capsule_name = c_function("PyCapsule_GetName")
_capsule_pointer = c_function("PyCapsule_GetPointer")


@inline
def _describe_capsule(capsule: Tensor, description: Any) -> bool:
    """Fill `description` from a capsule's DLManagedTensor, which starts with a DLTensor."""
    managed = _capsule_pointer(capsule, _capsule_name(capsule))
    if managed:
        description[0] = pointer_at(description, managed)[0]
    return bool(managed)


@inline
def _describe(exporter: int, tensor: Tensor, description: Any) -> bool:
    """Fill `description`, and say whether the tensor has memory of its own on the host."""
    if not tensor:
        return False
    if exporter:
        is_described = call_at(exporter, tensor, description) == 0
    else:
        is_described = _describe_capsule(tensor, description)
    if not is_described:
        _clear_error()
        return False
    return bool(description[0].data and description[0].device_type == _CPU)


@inline
def _dtype(found: DLTensor) -> int:
    if found.code == _FLOAT and found.bits >= 16:
        return FLOAT64 if found.bits == 64 else FLOAT32 if found.bits == 32 else FLOAT16
    if found.code == _BFLOAT:
        return BFLOAT16
    return INT64 if found.code == _INT and found.bits == 64 else _OTHER


@native
def address_of(exporter: int, tensor: Tensor, form: Integers) -> int:
    """Return where a host tensor's elements start, or 0 unless it has the packed `form`."""
    description = _description()
    if not _describe(exporter, tensor, description):
        return 0
    found, rank = description[0], form[1]
    if _dtype(found) != form[0] or found.rank != rank:
        return 0
    for axis in range(rank):
        size, stride = form[2 + axis], form[2 + rank + axis]
        if found.shape[axis] != size or (size > 1 and found.strides[axis] != stride):
            return 0
    return int(found.data + found.offset)


@native
def vector_of(exporter: int, tensor: Tensor, channels: int) -> Vector:
    """Find a dense host vector of `channels` floats, or with 0 channels one int64 of no shape."""
    description = _description()
    if _describe(exporter, tensor, description):
        found = description[0]
        dtype = _dtype(found)
        if not channels and dtype == INT64 and found.rank == 0:
            return Vector(found.data + found.offset, dtype)
        is_vector = channels > 0 and dtype < INT64 and found.rank == 1
        if is_vector and found.shape[0] == channels and (channels == 1 or found.strides[0] == 1):
            return Vector(found.data + found.offset, dtype)
    return Vector(0, _OTHER)


@native
def read_vector(source: Vector, channels: int, target: Doubles) -> None:
    elements = pointer_at(np.uint8, source.address)
    for at in range(0, channels, LANES):
        lanes = min(LANES, channels - at)
        simd.write(target + at, simd.load(source.dtype, elements, at, lanes), lanes)


@native
def write_vector(target: Vector, channels: int, source: Doubles) -> None:
    elements = pointer_at(np.uint8, target.address)
    for at in range(0, channels, LANES):
        lanes = min(LANES, channels - at)
        simd.store(target.dtype, elements, at, simd.read(source + at, lanes), lanes, 0)
