"""All that differs between a GPU and Numba's simulator.

`gpu` holds the instructions that kernels use, and `Driver` the memory, streams and launches.
"""

from typing import TYPE_CHECKING

from numba import config

if TYPE_CHECKING or config.ENABLE_CUDASIM:
    import bnserve_kernels.cuda.target.simulated_instructions as gpu
else:
    import bnserve_kernels.cuda.target.instructions as gpu

if TYPE_CHECKING or not config.ENABLE_CUDASIM:
    from bnserve_kernels.cuda.target.driver import Driver
else:
    from bnserve_kernels.cuda.target.simulated_driver import Driver

__all__ = ["Driver", "gpu"]
