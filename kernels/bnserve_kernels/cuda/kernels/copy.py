"""A copy between any strides and dtypes, for arrays that the main kernels cannot read in place."""

from bnserve_kernels.cuda.arguments import F64, Axis, Copy
from bnserve_kernels.cuda.target import gpu


@gpu.function
def run(threads: int, ends: Copy, axes: tuple[Axis, ...]) -> None:
    """One element a thread. The target's fastest axis comes first."""
    rest, source, target = gpu.block() * threads + gpu.thread(), ends.source, ends.target
    for axis in axes:
        if axis.size > 1:
            rest, index = gpu.divide(rest, axis.size)
            source, target = source + index * axis.read, target + index * axis.write
    if rest:
        return
    bits, kind = gpu.load_bits(source), ends.source_kind
    value = gpu.as_float(bits, kind) if kind <= F64 else gpu.as_integer(bits, kind)
    gpu.store(target, ends.target_kind, value)
