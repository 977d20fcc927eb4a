"""Reading a call's arrays: their addresses, and their *form*, which is all else that checks see.

Torch's tensors are read in compiled code, through DLPack's C exchange API. In Python, five of them
take longer to read than a kernel takes to launch.
"""

import struct
import sys
from collections.abc import Hashable
from typing import Annotated, Any

import numpy as np
from numba import types

from bnserve_kernels.cpu.jit.compile import entry, inline, type_of
from bnserve_kernels.cpu.jit.dlpack import DLTensor, exporter_of
from bnserve_kernels.cpu.jit.memory import c_function, call_at, pointer_to, stack
from bnserve_kernels.cpu.jit.objects import HEADER, OBJECT, Object, new_bytes, null
from bnserve_kernels.cuda.arguments import INPUTS, VECTOR_BYTES
from bnserve_kernels.cuda.array import DeviceArray
from bnserve_kernels.job import Integers

Reading = tuple[Hashable, bytes]
"""The form, and the addresses packed as `INPUTS`."""
GIVEN = struct.Struct("40xqq24x")
"""Finds the addresses of mean and variance in `INPUTS`."""
TORCH = np.zeros(3, np.int64)
"""The addresses of torch's exporter and of its two tensor types, once a call has shown one."""

_MOST_RANK = 8
_INPUTS_BYTES = INPUTS.size


_description = stack(type_of(DLTensor), 1)
_inputs = stack(types.int64, _INPUTS_BYTES // 8)
_form = stack(types.int64, 6 * (1 + 2 * _MOST_RANK))
_clear_error = c_function("PyErr_Clear")
_new_tuple = c_function("PyTuple_New", OBJECT)
_set_item = c_function("PyTuple_SetItem")


@inline
def _is_plain(torch: Integers, array: Object) -> bool:
    kind = pointer_to(np.int64, array + (HEADER - 8))[0]
    return bool(kind == torch[1] or kind == torch[2])


@entry
def read_tensors(torch: Integers, arrays: Annotated[Any, types.UniTuple(OBJECT, 6)]) -> Object:
    """Read (x, dy, scale, bias, mean, variance), or return None unless all are torch's or None."""
    description, inputs, form, used, place = _description(), _inputs(), _form(), 0, 0
    for word in range(_INPUTS_BYTES // 8):
        inputs[word] = 0
    for array in arrays:
        place += 1
        if not array:
            continue
        if not _is_plain(torch, array):
            return null()
        if call_at(torch[0], array, description):
            _clear_error()
            return null()
        found = description[0]
        if found.rank > _MOST_RANK or not found.data:
            return null()
        inputs[place] = found.data + found.offset
        dtype, device = found.code << 8 | found.bits, found.device_type << 16 | found.device_id
        form[used] = device << 32 | dtype << 16 | found.rank << 8 | place
        for axis in range(found.rank):
            form[used + 1], form[used + 2] = found.shape[axis], found.strides[axis]
            used += 2
        used += 1
    if (inputs[1] | inputs[2]) % VECTOR_BYTES:
        return null()
    reading = _new_tuple(2)
    _set_item(reading, 0, new_bytes(form, 8 * used))
    _set_item(reading, 1, new_bytes(inputs, _INPUTS_BYTES))
    return reading


def read_arrays(arrays: tuple[Any, ...]) -> Reading | None:
    """Do what `read_tensors` does, for our own arrays too, and for a torch without an exporter."""
    form: list[Any] = []
    addresses, torch = [], sys.modules.get("torch")
    try:
        for array in arrays:
            if array is None:
                form.append(None)
                addresses.append(0)
            elif isinstance(array, DeviceArray) and not array.stream:
                form += array.shape, array.strides, array.dtype, array.gpu
                addresses.append(array.address)
            elif torch and isinstance(array, torch.Tensor):
                form += array.shape, array.stride(), array.dtype, array.get_device()
                addresses.append(array.data_ptr())
                if not TORCH[0] and (exporter := exporter_of(torch.Tensor)):
                    TORCH[:] = exporter, id(torch.Tensor), id(torch.nn.Parameter)
            else:
                return None
    except RuntimeError:  # A torch tensor without strides or memory.
        return None
    if (addresses[0] | addresses[1]) % VECTOR_BYTES:
        return None
    return tuple(form), INPUTS.pack(0, *addresses, 0, 0, 0)
