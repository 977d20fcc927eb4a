"""Loads and stores that make the four dtypes look alike: widen on load, narrow on store.

Everything passes through float64, and LLVM cancels a widening that a narrowing follows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from bnserve_kernels.cpu.compile import (
    CPU_FEATURES,
    TRIPLE,
    Emitter,
    Type,
    inline,
    llvm_type,
    primitive,
)
from bnserve_kernels.cpu.memory import Bytes, pointer_to
from bnserve_kernels.cpu.plan import BFLOAT16, DTYPE, FLOAT16, FLOAT32, FLOAT64
from bnserve_kernels.cpu.simd import (
    LANES,
    Lanes,
    LanesType,
    astype,
    high_halves,
    read,
    view,
    where,
    write,
)

_HALF_INSTRUCTIONS = "+f16c" in CPU_FEATURES or TRIPLE.startswith(("aarch64", "arm64"))
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_REBIAS = (127 - 15) << 23
"""The gap between the exponent fields of float32 and float16."""


@inline
def itemsize(variant: int) -> int:
    return 8 if variant & DTYPE == FLOAT64 else 4 if variant & DTYPE == FLOAT32 else 2


@inline
def load(variant: int, tensor: Bytes, at: int, count: int) -> Lanes:
    """`count` elements from index `at`, as float64."""
    if variant & DTYPE == FLOAT64:
        return read(pointer_to(np.float64, tensor) + at, count)
    if variant & DTYPE == FLOAT32:
        return astype(np.float64, read(pointer_to(np.float32, tensor) + at, count))
    bits = read(pointer_to(np.uint16, tensor) + at, count)
    if variant & DTYPE == BFLOAT16:
        return astype(np.float64, view(np.float32, astype(np.uint32, bits) << 16))
    return astype(np.float64, _from_float16(bits))


@inline
def store(variant: int, tensor: Bytes, at: int, values: Lanes, count: int) -> None:
    if variant & DTYPE == FLOAT64:
        write(pointer_to(np.float64, tensor) + at, astype(np.float64, values), count)
    elif variant & DTYPE == FLOAT32:
        write(pointer_to(np.float32, tensor) + at, astype(np.float32, values), count)
    else:
        singles = astype(np.float32, values)
        bits = _to_float16(singles) if variant & DTYPE == FLOAT16 else _to_bfloat16(singles)
        write(pointer_to(np.uint16, tensor) + at, bits, count)


@inline
def _rounded(bits: Lanes, dropped: int) -> Lanes:
    """`bits` without the lowest `dropped`, to nearest and ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


@inline
def _to_bfloat16(values: Lanes) -> Lanes:
    """A NaN must have no payload in its low half, or rounding could carry it away."""
    bits = view(np.uint32, values)
    return high_halves(where(bits & 0x10000 == 0, bits + 0x7FFF, bits + 0x8000))


if _HALF_INSTRUCTIONS:

    @primitive
    def _from_float16(bits: Type) -> Emitter:
        result = LanesType(types.float32)
        return result, lambda b, value: b.fpext(b.bitcast(value, _HALVES), llvm_type(result))

    @primitive
    def _to_float16(values: Type) -> Emitter:
        result = LanesType(types.uint16)
        return result, lambda b, value: b.bitcast(b.fptrunc(value, _HALVES), llvm_type(result))

else:

    @inline
    def _from_float16(halves: Lanes) -> Any:
        bits = astype(np.uint32, halves)
        magnitude = (bits & 0x7FFF) << 13
        finite = view(np.uint32, view(np.float32, magnitude) * 2.0**112)
        widened = where(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000)
        return view(np.float32, widened | (bits & 0x8000) << 16)

    @inline
    def _to_float16(values: Lanes) -> Any:
        bits = view(np.uint32, values)
        magnitude = view(np.float32, bits & 0x7FFFFFFF)
        # The last place of 0.5 is the smallest float16, so adding it rounds a denormal.
        denormal = view(np.uint32, magnitude + 0.5) - 0x3F000000
        normal = _rounded(view(np.uint32, magnitude) - _REBIAS, 13)
        half = where(magnitude < 65536.0, where(magnitude < 2.0**-14, denormal, normal), 0x7C00)
        return astype(np.uint16, where(values == values, half, 0x7E00) | bits >> 16 & 0x8000)
