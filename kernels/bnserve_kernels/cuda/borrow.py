"""Views of callers' arrays that are on the GPU."""

import functools
import sys
from typing import Any

import numpy as np

from bnserve_kernels import layout
from bnserve_kernels.arrays import ACCEPTED_DTYPES, BFLOAT16, DType, Shape, TensorLike
from bnserve_kernels.cuda.arguments import DTYPES, KINDS
from bnserve_kernels.cuda.array import LEGACY_STREAM, DeviceArray
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.errors import invalid

_TORCH_DTYPES = {f"torch.{dtype}": dtype for dtype in DTYPES}


def borrow(name: str, value: TensorLike) -> DeviceArray | None:
    """A view of `value` if it is on the GPU."""
    if type(value) is DeviceArray:
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(name, value)
    return _from_interface(name, value)


def torch_stream(torch: Any) -> int:
    """`torch.cuda.current_stream` would take longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(0)  # type: ignore[no-any-return]


def _from_torch(name: str, tensor: Any) -> DeviceArray | None:
    """Torch's own interface is slow, names no stream, and refuses tensors that need a gradient."""
    if not tensor.is_cuda:
        return None
    if tensor.get_device():
        raise invalid(name, "a tensor on the first visible GPU", tensor.device)
    try:
        shape, strides, dtype = _torch_form(tensor.shape, tensor.stride(), tensor.dtype)
        array = DeviceArray(tensor, tensor.data_ptr(), shape, strides, dtype)
    except (RuntimeError, KeyError):
        got = f"{tensor.layout}, {tensor.dtype}"
        raise invalid(name, f"a strided tensor of {ACCEPTED_DTYPES}", got) from None
    array.stream = torch_stream(sys.modules["torch"])
    return array


@functools.lru_cache(maxsize=4096)
def _torch_form(shape: Shape, steps: Shape, torch_dtype: object) -> tuple[Shape, Shape, DType]:
    dtype = _TORCH_DTYPES[str(torch_dtype)]
    return tuple(shape), tuple(step * dtype.itemsize for step in steps), dtype


def _from_interface(name: str, value: object) -> DeviceArray | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    dtype = BFLOAT16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    if dtype not in KINDS:
        raise invalid(name, ACCEPTED_DTYPES, dtype)
    if interface.get("mask") is not None:
        raise invalid(name, "a plain array, with mask= for what counts", "a masked array")
    shape, address = tuple(map(int, interface["shape"])), int(interface["data"][0] or 0)
    packed = layout.dense_strides(shape, tuple(range(len(shape))), dtype.itemsize)
    strides = tuple(map(int, interface.get("strides") or packed))
    if any(offset % dtype.itemsize for offset in (address, *strides)):
        got = f"address {address:#x} and strides {strides}"
        raise invalid(name, f"elements aligned to {dtype.itemsize} bytes", got)
    if 0 not in shape and not runtime().driver.owns(address):
        raise invalid(name, "an array on the first visible GPU", f"address {address:#x}")
    array = DeviceArray(value, address, shape, strides, dtype)
    array.writable = not interface["data"][1]
    if interface.get("stream") not in (None, LEGACY_STREAM):
        array.stream = interface["stream"]
    return array
