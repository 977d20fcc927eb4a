"""Arrays that need no copy to reach a server on this host."""

import numpy as np
from numpy.typing import DTypeLike

from bnserve.handles import ClientHandle
from bnserve.transport.call import Call, Plan
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import invalid
from bnserve_protos.wire.tensors import Spec


def empty(self: ClientHandle, shape: Axes, dtype: DTypeLike = np.float32) -> Plan[Array]:
    """An array that a server on this host reads, or writes as `out`, with no copy at all."""
    sizes = checks.integers("shape", shape)
    if min(sizes, default=0) < 0:
        raise invalid("shape", "sizes ≥ 0", sizes)
    try:
        sample = as_array("dtype", np.empty(0, dtype))
    except TypeError:
        raise invalid("dtype", "a NumPy dtype", repr(dtype)) from None
    spec = Spec(sample.dtype, sizes, tuple(range(len(sizes))))
    call = Call()
    call.message.open.SetInParent()
    yield call
    return spec.view(self.connection.allocate(spec.nbytes))
