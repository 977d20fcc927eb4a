"""The job record, which carries one call's tensors, vectors and flags to either device."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

# An operation is one of the two reductions, one of the three outputs, or one of each.
MOMENTS = 1
GRADIENT_SUMS = 2
NORMALIZE = 4
INPUT_GRADIENT = 8
FROZEN_GRADIENT = 16
"""The output is dx, where the statistics were given and so do not depend on x."""
REDUCTIONS = MOMENTS | GRADIENT_SUMS

_RESULTS = {
    MOMENTS: ("mean", "variance"),
    GRADIENT_SUMS: ("dscale", "dbias"),
    NORMALIZE: ("inv_std",),
    FROZEN_GRADIENT: ("dmean", "dvariance"),
}

# Arrays of a device, or None. The CPU's compiled code sees each as a pointer to this dtype.
Bytes: TypeAlias = Annotated[Any, np.dtype(np.uint8)]
Integers: TypeAlias = Annotated[Any, np.dtype(np.int64)]
Doubles: TypeAlias = Annotated[Any, np.dtype(np.float64)]


class Job(NamedTuple):
    """One operation and its checked arguments.

    The tensors are dense in one layout, and may be empty. `out` may be the very memory of an input.
    The caller leaves out what the operation does not read, and the device fills in the rest.
    """

    operation: int
    x: Bytes
    dy: Bytes = None
    mask: Bytes = None
    out: Bytes = None
    mean: Doubles = None
    variance: Doubles = None
    scale: Doubles = None
    """None means 1."""
    bias: Doubles = None
    """None means 0."""
    epsilon: float = 0.0
    epsilon_outside: int = False
    """Whether ε sits outside the root."""
    dscale: Doubles = None
    dbias: Doubles = None
    values: int = 0
    """The number of values in each channel, where they all have the same."""
    counts: Integers = None
    """Each channel's own count, where a mask can make them differ."""
    inv_std: Doubles = None
    dmean: Doubles = None
    dvariance: Doubles = None
    partials: Doubles = None
    """Scratch memory for the partial sums of a tensor's parts."""


def results_of(operation: int) -> list[str]:
    """Name the per-channel vectors that an operation writes, in the order that `run` gives them."""
    return [name for flag, names in _RESULTS.items() if operation & flag for name in names]
