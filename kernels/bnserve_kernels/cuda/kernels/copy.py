"""A copy between any strides and dtypes, for arrays that the main kernels cannot read as they are."""

from bnserve_kernels.cuda.arguments import COPY_RANK, F64, Strided
from bnserve_kernels.cuda.target import gpu


@gpu.function
def run(threads: int, shape: tuple[int, ...], source: Strided, target: Strided) -> None:
    """One element a thread. `shape` lists the target's fastest axis first."""
    rest, read, written = gpu.block() * threads + gpu.thread(), source.address, target.address
    for axis in range(COPY_RANK):
        if shape[axis] > 1:
            rest, index = gpu.divide(rest, shape[axis])
            read += index * source.strides[axis]
            written += index * target.strides[axis]
    if rest:
        return
    if source.kind <= F64:
        gpu.store(written, target.kind, gpu.load_float(read, source.kind))
    else:
        gpu.store(written, target.kind, gpu.load_integer(read, source.kind))
