"""The one place that imports Numba's CUDA target."""

from numba import config, cuda

SIMULATED = bool(config.ENABLE_CUDASIM)

if not SIMULATED:
    from numba.cuda import cgutils, types
    from numba.cuda.extending import intrinsic
    from numba.cuda.typing.typeof import typeof

__all__ = ["SIMULATED", "cgutils", "cuda", "intrinsic", "typeof", "types"]
