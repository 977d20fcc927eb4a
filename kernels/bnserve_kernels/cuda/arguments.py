"""What the host tells a kernel."""

import struct
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np

from bnserve_kernels.arrays import FLOATS, INTEGERS, DType

DTYPES = FLOATS + INTEGERS
"""A dtype's *kind* is its place here."""
KINDS = {dtype: kind for kind, dtype in enumerate(DTYPES)}
F16, BF16, F32, F64 = range(len(FLOATS))
I64 = KINDS[np.dtype(np.int64)]
KIND_BITS = 4

REDUCE, WRITE, BACKWARD, MASKED, FIXED = 1, 2, 4, 8, 16
"""The flags of an operation. `FIXED` is Backward through statistics that are constants."""

HOPPER = (9, 0)
"""From this compute capability, a kernel can start while the one before it on its stream runs."""
SYMBOL = "bnserve"
"""The name of each module's one kernel."""
THREADS = 256
VECTOR_BYTES = 16
RECORD_BYTES = 32
"""Four float64: one channel's partial sums, or its coefficients."""
SLOT_BYTES = 64
"""A slot in global memory, through which one block passes a record to another."""
CHANNELS_TABLE = 0
"""Where shared memory has a record for each channel: its parameters, and later its coefficients."""

Long = Annotated[int, "64 bits"]
"""A plain int is passed in 32 bits, which halves the work of computing with it."""


class Machine(NamedTuple):
    """The facts about a GPU from which kernels and tilings are derived."""

    threads: int
    """In a block."""
    warp: int
    multiprocessors: int
    shared_bytes: int
    """Of one multiprocessor."""
    memory_bytes: int


class Grid(NamedTuple):
    blocks: int
    together: int
    """Blocks that the driver must run at the same time, or refuse: 1 or all."""
    shared_bytes: int


class Variant(NamedTuple):
    """The compile-time constants of one kernel."""

    kind: int
    itemsize: int
    backward: int
    planes: int
    """Whether a block works on one channel, rather than on a strip of neighbouring ones."""
    ragged: int
    """Whether a vector can count in part: there is a mask, or a strip's edge falls inside one."""
    lanes: int
    """Elements in a vector."""
    slots: int
    """Channels that a thread can meet: 1 in planes, and otherwise one for each lane."""
    group: int
    """Steps in one trip round a loop."""
    depth: int
    """Trips whose vectors are in flight."""
    threads: int
    warp: int
    blocks: int
    """Blocks that must fit on one multiprocessor, which caps a thread's registers."""


class Tiling(NamedTuple):
    """The tensor as rows of `fold` × channels × inner elements, cut into strips of channels."""

    size: Long
    channels: Long
    inner: Long
    pitch: Long
    """Elements from one row to the next."""
    fold: int
    """Rows of a narrow tensor are joined until they are a whole number of vectors."""
    strip: int
    """Channels in a strip."""
    across: Long
    """Vectors that cover one row of a strip."""
    active: int
    """Threads that load a vector in one step."""
    pieces: int
    """Vectors that a plane can touch."""
    items: int
    """Records that a block's threads leave for each channel."""
    subwarp_bits: int
    """log₂ of the threads that add up one channel's records."""


class Walk(NamedTuple):
    """How `parts` blocks share a strip. Part p takes steps p·`spacing` + i·`stride`."""

    parts: int
    spacing: int
    stride: int
    steps: int
    stages: int
    """Steps that the block's ring in shared memory holds."""
    ring: int
    """Its offset there."""
    whole: Long
    """Times that the strip's vectors fill `stride` steps."""
    rest: Long
    """Vectors left over."""
    jump: Long
    """Elements from one of a thread's vectors to its next."""
    slide: Long
    """The part of that which is along the row."""
    turn: Long
    """From this far along a row, the slide runs on into the next."""
    long_jump: Long
    """The jump in that case."""


class Schedule(NamedTuple):
    """The tasks of a launch, and what each waits for."""

    tasks: int
    strips: int
    reducers: int
    mergers: int
    together: int
    """Whether a strip's reducers keep their input on the chip, and go on to merge and write."""
    local: int
    """Whether the block that finishes a channel's sums is the one that needs them."""
    share: int
    """Channels that a block merges."""
    span: int
    """Threads that collect one channel's parts."""
    subwarp_bits: int
    """log₂ of those that then add them up."""
    totals: Long
    """The first slot of `Tensors.partials` that holds a whole channel's sums, and not a part's."""
    sums_table: int
    """An offset into shared memory."""
    lookahead: int
    """Before it waits, a block prefetches its part of the strip this far on; 0 for none."""


class Tensors(NamedTuple):
    """The addresses of a launch's tensors and scratch memory, or 0 for those that are absent."""

    partials: Long
    launch_id: Long
    """Tells this launch's partial sums from older contents of their memory."""
    out: Long
    mask: Long
    x: Long
    dy: Long


class Statistics(NamedTuple):
    """The addresses of per-channel inputs, or 0, and where the per-channel results go."""

    scale: Long
    bias: Long
    mean: Long
    variance: Long
    dscale: Long
    dbias: Long
    counts: Long
    epsilon: float
    results: Long
    """Vectors: those of the first pass, if there is one, then those of the second."""
    counted: Long
    """The offset from `results` at which the first pass writes int64 counts, or 0."""
    kinds: int
    """Of the inputs, `KIND_BITS` each."""
    result_kind: int
    """That of Backward's results. Forward's are float64."""
    epsilon_outside: int
    operation: int


class Axis(NamedTuple):
    """One axis of a copy, with its strides in bytes."""

    size: Long
    read: Long
    write: Long


class Copy(NamedTuple):
    source: Long
    target: Long
    source_kind: int
    target_kind: int


COPY_RANK = 5
BATCHNORM_GROUPS = Tiling, Walk, Walk, Schedule, Tensors, Statistics
COPY_GROUPS = (Copy,) + (Axis,) * COPY_RANK


class Entry(NamedTuple):
    """A kernel, ready to compile."""

    name: str
    function: Callable[..., None]
    groups: tuple[Any, ...]
    """The types of its arguments."""
    threads: int
    blocks: int


def kinds_of(dtypes: Iterable[DType | None]) -> int:
    kinds = enumerate(dtypes)
    return sum(KINDS[dtype] << KIND_BITS * place for place, dtype in kinds if dtype is not None)


def codes(group: Any) -> str:
    """Spell the type of each field of `group`, as `struct` and NumPy both write it."""
    return "".join(
        {int: "i", Long: "q", float: "d"}[kind] for kind in group.__annotations__.values()
    )


def packing(*groups: Any) -> struct.Struct:
    """Return the layout of `groups` among a kernel's arguments."""
    return struct.Struct("".join(map(codes, groups)))


INPUTS = struct.Struct("10q")
"""The addresses from `Tensors.mask` to `Statistics.counts`."""
FIXED_ARGUMENTS = struct.Struct(packing(Tiling, Walk, Walk, Schedule).format + "0q")
"""Those that a layout and an operation settle. They are padded, since 64-bit ones follow."""


def batchnorm_packing() -> struct.Struct:
    """Return the layout of `BATCHNORM_GROUPS`, with `FIXED_ARGUMENTS` and `INPUTS` as bytes."""
    call, first = packing(Tensors, Statistics).format, Tensors._fields.index("mask")
    rest = call[first + INPUTS.size // 8 :]
    return struct.Struct(f"{FIXED_ARGUMENTS.size}s{call[:first]}{INPUTS.size}s{rest}")
