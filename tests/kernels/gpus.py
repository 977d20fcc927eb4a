"""What the CUDA tests share."""

import copy
import os

import numpy as np
import pytest

from bnserve_kernels import cuda
from bnserve_kernels.errors import FailedPrecondition

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


@pytest.fixture(scope="module")
def opened():
    """The GPU or the simulator. Skips without either, unless the run asked for one."""
    try:
        return cuda.open_device()
    except FailedPrecondition as error:
        if SIMULATED or os.environ.get("BNSERVE_TEST_DEVICE") == "cuda":
            raise
        pytest.skip(str(error))


def on_gpu(array):
    return hasattr(array, "__cuda_array_interface__")


class Foreign:
    """Another library's array on the GPU: `view` of a copy of `host`."""

    def __init__(self, host, view=lambda whole: whole):
        self._host, self.memory = host, cuda.upload(host)
        self._describe(view(host))

    def sibling(self, view):
        """Another view of the same memory."""
        other = copy.copy(self)
        other._describe(view(self._host))
        return other

    def _describe(self, part):
        assert np.may_share_memory(part, self._host)
        address = self.memory.address + part.ctypes.data - self._host.ctypes.data
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": part.shape,
            "strides": part.strides,
            "typestr": part.dtype.str,
            "data": (address, False),
        }
