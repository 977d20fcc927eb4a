"""The second pass: out = a·dy + b·(x − mean) + c, in float64, rounded as it is stored."""

from typing import Any

from bnserve_kernels.cuda.arguments import Statistics, Tensors, Tiling, Variant, Walk
from bnserve_kernels.cuda.kernels import channels, walk
from bnserve_kernels.cuda.kernels.channels import Record
from bnserve_kernels.cuda.kernels.walk import Cursor, Strip
from bnserve_kernels.cuda.target import gpu


@gpu.function
def coefficients(
    variant: Variant, statistics: Statistics, size: int, channel: int, publish: bool
) -> Record:
    """(a, b, mean, c) for one of `size` channels. `publish` also writes its derived vectors."""
    mean = channels.read(statistics.mean, channel, 0.0)
    variance = channels.read(statistics.variance, channel, 1.0)
    scale = channels.read(statistics.scale, channel, 1.0)
    if not variant.backward:
        bias = channels.read(statistics.bias, channel, 0.0)
        inv_std = channels.inv_std(statistics, variance)
        if publish:
            channels.write(statistics.derived, channel, inv_std)
        return 0.0, scale * inv_std, mean, bias

    dscale = channels.read(statistics.dscale, channel, 0.0)
    dbias = channels.read(statistics.dbias, channel, 0.0)
    count = channels.count(statistics, channel)
    inv_std = channels.inv_std(statistics, variance)
    gain = scale * inv_std
    inv_root = channels.inv_root(variance, inv_std, statistics.epsilon_outside != 0)
    if statistics.training:
        b, c = channels.input_gradient(count, gain, inv_root, dscale, dbias)
        return gain, b, mean, c
    if publish:
        dmean, dvariance = channels.statistics_gradient(gain, inv_root, dscale, dbias)
        channels.write(statistics.derived, channel, dmean)
        channels.write(statistics.derived, size + channel, dvariance)
    return gain, 0.0, 0.0, 0.0


@gpu.function
def _write_vector(
    variant: Variant, tensors: Tensors, slots: Any, x: Any, dy: Any, cursor: Cursor, policy: int
) -> None:
    values = gpu.registers(0.0)
    for lane in range(variant.lanes):
        a, b, mean, c = slots[lane & (variant.slots - 1)]
        values[lane] = gpu.fma(b, gpu.lane(x, variant.kind, lane) - mean, c)
        if variant.backward:
            values[lane] = gpu.fma(a, gpu.lane(dy, variant.kind, lane), values[lane])
    if variant.ragged and tensors.mask:
        lanes = walk.counted(variant, tensors, cursor)
        for lane in range(variant.lanes):
            values[lane] = values[lane] if lanes >> lane & 1 else 0.0
    address = tensors.out + cursor.element * variant.itemsize
    if not variant.ragged or cursor.live == walk.all_lanes(variant):
        gpu.store_vector(address, variant.lanes * variant.itemsize, variant.kind, values, policy)
    else:
        for lane in range(variant.lanes):
            if cursor.live >> lane & 1:
                gpu.store(address + lane * variant.itemsize, variant.kind, values[lane])


@gpu.function
def write(
    variant: Variant,
    tiling: Tiling,
    route: Walk,
    tensors: Tensors,
    strip: Strip,
    part: int,
    reads_x: bool,
    policy: int,
) -> None:
    """Write one part of a strip, whose coefficients are in the table."""
    slots = gpu.registers((0.0, 0.0, 0.0, 0.0))
    for slot in range(variant.slots):
        channel = max(walk.place(variant, tiling, strip, slot)[0], 0)
        slots[slot] = channels.load_record(gpu.shared_memory(), channel)

    cursor = walk.start(variant, tiling, strip, part * route.spacing)
    cursors, xs, dys = gpu.registers(cursor), gpu.registers(gpu.BLANK), gpu.registers(gpu.BLANK)
    for _ in range(route.trips):
        for step in range(variant.depth):
            cursors[step] = cursor
            xs[step] = walk.fetch(variant, tensors.x, cursor, policy) if reads_x else gpu.BLANK
            if variant.backward:
                dys[step] = walk.fetch(variant, tensors.dy, cursor, policy)
            cursor = walk.advance(variant, tiling, route, cursor)
        for step in range(variant.depth):
            if cursors[step].live:
                _write_vector(variant, tensors, slots, xs[step], dys[step], cursors[step], policy)
