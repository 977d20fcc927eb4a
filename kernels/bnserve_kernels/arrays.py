"""Host arrays: the dtypes that bnserve takes, and how callers' values become NumPy arrays."""

import functools
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bnserve_kernels.errors import invalid

Array: TypeAlias = NDArray[Any]
Vector: TypeAlias = NDArray[np.float64]
"""One float64 for each channel, in the shape of the kept axes."""
TensorLike: TypeAlias = Any
"""A NumPy array, nested lists, or another framework's tensor."""
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INTEGERS = tuple(np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"))
ACCEPTED_DTYPES = "dtype float16, bfloat16, float32, float64, an integer or bool"
_ACCEPTED = {FLOAT16, FLOAT32, FLOAT64, *INTEGERS}
BFLOAT16: DType
FLOATS: tuple[DType, ...]
"""These two are made when they are first imported."""


@functools.cache
def bfloat16() -> DType:
    """Return the dtype bfloat16, and teach NumPy its name. The first call is slow."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    _ACCEPTED.add(dtype)
    return dtype


def __getattr__(name: str) -> Any:
    if name not in ("BFLOAT16", "FLOATS"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return bfloat16() if name == "BFLOAT16" else (FLOAT16, bfloat16(), FLOAT32, FLOAT64)


def as_array(name: str, value: TensorLike) -> Array:
    """Convert `value` to a NumPy array of an accepted dtype, copying only where it must."""
    if type(value) is np.ndarray and value.dtype in _ACCEPTED:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise invalid(name, "a plain array, with mask= for what counts", "a masked array")
    try:
        array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(name, "an array in host memory", f"{type(value).__name__}: {error}") from None
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if native not in _ACCEPTED and native != bfloat16():
        raise invalid(name, ACCEPTED_DTYPES, "None" if value is None else array.dtype)
    return array.astype(native, copy=False)


def result_dtype(dtype: DType) -> DType:
    """Return the dtype of y and dx for an x of `dtype`."""
    return FLOAT32 if dtype.kind in "biu" else dtype


def working_dtype(*dtypes: DType) -> DType:
    """Return the narrowest float in which the kernels can read all `dtypes` without loss."""
    if dtypes[0].kind not in "biu" and len(set(dtypes)) == 1:
        return dtypes[0]
    narrow = all(dtype.itemsize <= 2 or dtype == FLOAT32 for dtype in dtypes)
    return FLOAT32 if narrow else FLOAT64


def _is_torch(value: TensorLike) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _from_torch(tensor: TensorLike) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16)).view(bfloat16())
    return np.asarray(tensor)
