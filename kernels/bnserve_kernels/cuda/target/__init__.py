"""All that differs between a GPU and Numba's simulator.

`gpu` holds the instructions that kernels use, and `Driver` the memory, streams and launches.
"""

from typing import TYPE_CHECKING

from bnserve_kernels.cuda.target.toolchain import SIMULATED

if TYPE_CHECKING or SIMULATED:
    import bnserve_kernels.cuda.target.simulated_instructions as gpu
else:
    import bnserve_kernels.cuda.target.instructions as gpu

if TYPE_CHECKING or not SIMULATED:
    from bnserve_kernels.cuda.target.driver import Driver
else:
    from bnserve_kernels.cuda.target.simulated_driver import Driver

__all__ = ["Driver", "gpu"]
