"""The second pass: out = a·dy + b·(x − mean) + c, in float64, rounded as it is stored."""

from typing import Any

from bnserve_kernels.cuda.arguments import Tensors, Variant
from bnserve_kernels.cuda.kernels import records, ring, walk
from bnserve_kernels.cuda.kernels.ring import Feed, Pass
from bnserve_kernels.cuda.kernels.walk import Cursor
from bnserve_kernels.cuda.target import gpu


@gpu.function
def _store(variant: Variant, tensors: Tensors, cursor: Cursor, live: int, values: Any) -> None:
    if variant.ragged and tensors.mask:
        counted = walk.counted(variant, tensors, cursor, live)
        for lane in range(variant.lanes):
            values[lane] = values[lane] if counted >> lane & 1 else 0.0
    address = tensors.out + walk.element(variant, cursor) * variant.itemsize
    vector = gpu.narrow(values, variant.kind)
    if live == walk.all_lanes(variant):
        gpu.store_vector(address, vector)
    else:
        for lane in range(variant.lanes):
            if live >> lane & 1:
                gpu.store_lane(address + lane * variant.itemsize, vector, variant.kind, lane)


@gpu.function
def write(work: Pass, cursor: Cursor, feed: Feed, ignores_x: bool) -> None:
    """Write one part of a strip, whose coefficients are in the channels table."""
    variant, tiling, route, tensors, strip, _ = work
    slots, values = gpu.registers(records.NOTHING), gpu.registers(0.0)
    xs, dys = gpu.registers(gpu.BLANK), gpu.registers(gpu.BLANK)
    records.spread(variant, tiling, strip, slots)
    while feed.left > 0:
        ring.arrive(variant, feed, xs, dys)
        for step in range(variant.group):
            x = gpu.BLANK if ignores_x else xs[step]
            for lane in range(variant.lanes):
                a, b, mean, c = slots[lane & (variant.slots - 1)]
                values[lane] = gpu.fma(b, gpu.lane(x, variant.kind, lane) - mean, c)
                if variant.backward:
                    values[lane] = gpu.fma(a, gpu.lane(dys[step], variant.kind, lane), values[lane])
            if step < feed.left:
                live = walk.live(variant, tiling, strip, cursor)
                _store(variant, tensors, cursor, live, values)
            cursor = walk.advance(variant, route, cursor)
        feed = ring.advance(work, feed)
