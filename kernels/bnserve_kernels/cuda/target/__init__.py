"""What touches the GPU, and all that differs between one and Numba's simulator.

`gpu` holds the instructions that kernels use, `api` the functions of CUDA's driver, and `Cache` the
kernels' machine code. `driver` and `native` use them, and are the same for both.
"""

from typing import TYPE_CHECKING

from numba import config

if TYPE_CHECKING or config.ENABLE_CUDASIM:
    import bnserve_kernels.cuda.target.simulated_instructions as gpu
else:
    import bnserve_kernels.cuda.target.instructions as gpu

if TYPE_CHECKING or not config.ENABLE_CUDASIM:
    from cuda.bindings import driver as api

    from bnserve_kernels.cuda.target.compile import Cache
else:
    from bnserve_kernels.cuda.target.simulated_driver import Cache, api

__all__ = ["Cache", "api", "gpu"]
