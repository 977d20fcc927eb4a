"""What the host tells a kernel. Every field is 8 bytes wide, so a launch packs them in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bnserve_kernels.arrays import FLOATS, INTEGERS

DTYPES = FLOATS + INTEGERS
"""A dtype's *kind* is its place here."""
KINDS = {dtype: kind for kind, dtype in enumerate(DTYPES)}
F16, BF16, F32, F64 = range(len(FLOATS))
I64 = KINDS[np.dtype(np.int64)]
KIND_BITS = 4
"""A per-channel vector is passed as `address << KIND_BITS | kind`, or as 0 if it is absent."""

THREADS = 256
VECTOR_BYTES = 16
RECORD_BYTES = 32
"""Four float64: one channel's partial sums, or its coefficients."""
COUNTER_BYTES = 32
MOST_ROUNDS = 4096
COPY_RANK = 6


class Machine(NamedTuple):
    """The facts about a GPU from which kernels and plans are derived."""

    threads: int
    """In a block."""
    warp: int
    multiprocessors: int
    cache_bytes: int
    memory_bytes: int


class Variant(NamedTuple):
    """Compile-time constants. Each variant is one kernel."""

    kind: int
    itemsize: int
    backward: int
    planes: int
    """Whether a block works on one channel, rather than on a strip of neighbouring ones."""
    ragged: int
    """Whether a vector can count in part: there is a mask, or a strip's edge falls inside one."""
    lanes: int
    """Elements in one load."""
    slots: int
    """Channels that a thread can meet: 1 in planes, and otherwise one for each lane."""
    depth: int
    """Loads from each tensor that a thread has in flight."""
    threads: int
    warp: int
    blocks: int
    """Blocks that must fit on one multiprocessor, which caps a thread's registers."""


class Tiling(NamedTuple):
    """The tensor as rows of `fold` × channels × inner elements, cut into strips of channels."""

    size: int
    channels: int
    inner: int
    fold: int
    """Rows of a narrow tensor are joined until they are a whole number of vectors."""
    strip: int
    """Channels in a strip."""
    across: int
    """Vectors that cover one row of a strip."""
    active: int
    """Threads that load a vector in one step."""
    items: int
    """Partial sums that a block's threads hold for each channel."""


class Walk(NamedTuple):
    """How `parts` blocks share a strip. Part p starts at step p·`spacing`."""

    parts: int
    spacing: int
    trips: int
    """Each is `depth` steps."""
    jump: int
    """Elements in the whole rows between a thread's steps."""
    slide: int
    """Elements along the row, besides."""


class Schedule(NamedTuple):
    """The order of blocks: round after round of reducers, then mergers, then writers."""

    strips: int
    """Strips in a round."""
    rounds: int
    reducers: int
    mergers: int
    writers: int
    merge_lag: int
    """Rounds by which the mergers trail the reducers."""
    write_lag: int
    share: int
    """Channels for each merger."""
    then_write: int
    """Whether a reducer that has a strip to itself goes on to write it."""
    reread: int
    """Whether reducers should leave what they read in the cache."""


class Tensors(NamedTuple):
    """Addresses, or 0."""

    x: int
    dy: int
    mask: int
    out: int
    partials: int
    counters: int


class Statistics(NamedTuple):
    """Per-channel inputs as tagged addresses, and outputs as plain ones."""

    mean: int
    variance: int
    scale: int
    bias: int
    dscale: int
    dbias: int
    counts: int
    count: float
    """Every channel's count, where `counts` is absent."""
    epsilon: float
    epsilon_outside: int
    training: int
    reduced: int
    """Two float64 vectors: mean and variance, or dscale and dbias."""
    counted: int
    """One int64 vector."""
    derived: int
    """inv_std, or dmean and dvariance."""


class Strided(NamedTuple):
    """One side of a copy."""

    address: int
    kind: int
    strides: tuple[int, ...]


class Entry(NamedTuple):
    """A kernel, ready to compile."""

    name: str
    function: Callable[..., None]
    example: tuple[Any, ...]
    """Arguments of the right types."""
    threads: int
    blocks: int
