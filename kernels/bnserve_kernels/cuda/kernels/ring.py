"""How vectors reach a thread: through a ring in shared memory, requested many steps ahead.

A thread takes `variant.group` steps in one trip. It has slots of its own, so the ring needs no
barrier. A part that fits in the ring is still there for the second pass.
"""

from typing import Any, NamedTuple

from bnserve_kernels.cuda.arguments import VECTOR_BYTES, Tensors, Tiling, Variant, Walk
from bnserve_kernels.cuda.kernels import walk
from bnserve_kernels.cuda.kernels.walk import Cursor, Strip
from bnserve_kernels.cuda.target import gpu


class Pass(NamedTuple):
    """What stays the same while a block takes its part of a strip through one pass."""

    variant: Variant
    tiling: Tiling
    route: Walk
    tensors: Tensors
    strip: Strip
    policy: int
    """The cache hint for its loads."""


class Feed(NamedTuple):
    ahead: Cursor
    """The next vector to request."""
    slot: int
    """Of this trip's first vector."""
    left: int
    """Steps, this trip's included."""


@gpu.function
def _first_slot(route: Walk) -> int:
    return gpu.int32(gpu.shared_memory() + route.ring + gpu.thread() * VECTOR_BYTES)


@gpu.function
def _offset(variant: Variant, step: int, tensor: int) -> int:
    return (step * (1 + variant.backward) + tensor) * variant.threads * VECTOR_BYTES


@gpu.function
def _request_trip(work: Pass, feed: Feed) -> Cursor:
    variant, tiling, route, tensors, _, policy = work
    cursor, slot, left = feed
    for step in range(variant.group):
        element = walk.element(variant, cursor)
        if step < left and (element < tiling.size or not variant.ragged):
            offset = element * variant.itemsize
            gpu.request(slot + _offset(variant, step, 0), tensors.x + offset, policy)
            if variant.backward:
                gpu.request(slot + _offset(variant, step, 1), tensors.dy + offset, policy)
        cursor = walk.advance(variant, route, cursor)
    return cursor


@gpu.function
def fill(work: Pass, cursor: Cursor, steps: int) -> Cursor:
    """Request as many of `steps` as the ring holds, and return where the rest start."""
    variant, route = work.variant, work.route
    slot, stage = _first_slot(route), gpu.int32(0)
    while stage < route.stages:
        feed = Feed(cursor, slot, gpu.int32(steps - stage))
        cursor = _request_trip(work, feed)
        gpu.commit()
        slot = gpu.int32(slot + _offset(variant, variant.group, 0))
        stage = gpu.int32(stage + variant.group)
    # `arrive` counts on a group of requests for each trip in flight.
    for trip in range(1, variant.depth):
        if route.stages <= trip * variant.group:
            gpu.commit()
    return cursor


@gpu.function
def prefetch(work: Pass, cursor: Cursor, steps: int, distance: int) -> None:
    """Start `steps` vectors, each `distance` elements past one of ours, towards the L2 cache."""
    variant, tiling, route, tensors, _, _ = work
    left = gpu.int32(steps)
    while left > 0:
        element = cursor.position + distance
        if element < tiling.size:
            gpu.prefetch(tensors.x + element * variant.itemsize)
            if variant.backward:
                gpu.prefetch(tensors.dy + element * variant.itemsize)
        cursor, left = walk.advance(variant, route, cursor), gpu.int32(left - 1)


@gpu.function
def begin(route: Walk, ahead: Cursor, steps: int) -> Feed:
    return Feed(ahead, _first_slot(route), steps)


@gpu.function
def arrive(variant: Variant, feed: Feed, xs: Any, dys: Any) -> None:
    """Wait for this trip's vectors. Those past `feed.left` mean nothing."""
    gpu.await_all_but(variant.depth - 1)
    for step in range(variant.group):
        xs[step] = gpu.load_vector(feed.slot + _offset(variant, step, 0))
        if variant.backward:
            dys[step] = gpu.load_vector(feed.slot + _offset(variant, step, 1))


@gpu.function
def advance(work: Pass, feed: Feed) -> Feed:
    """Refill this trip's slots, and move to the next."""
    variant, route = work.variant, work.route
    ahead, slot, left = feed
    if left > route.stages:
        wanted = Feed(ahead, slot, gpu.int32(left - route.stages))
        ahead = _request_trip(work, wanted)
    gpu.commit()
    slot = gpu.int32(slot + _offset(variant, variant.group, 0))
    if slot == gpu.int32(_first_slot(route) + _offset(variant, route.stages, 0)):
        slot = _first_slot(route)
    return Feed(ahead, slot, gpu.int32(left - variant.group))
