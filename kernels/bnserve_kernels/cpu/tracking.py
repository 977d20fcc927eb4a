"""The running statistics of a framework's layers, in float64 beside the layers' own buffers.

A table holds four averages for each layer, each a header, a mean and an unbiased variance:

CURRENT   the running statistics
WRITTEN   what was last written to the buffers, so that any other value there is an edit
PASS      the batches of the forward pass under way
UNSENT    those of finished passes, which the server has yet to get

Any run of exponential or of cumulative updates equals one update of the same kind, so the last two
never grow. Each entry here holds the GIL throughout: no thread or signal sees one half done.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.jit.compile import entry, inline, native
from bnserve_kernels.cpu.jit.dlpack import Tensor, Vector, read_vector, vector_of, write_vector
from bnserve_kernels.cpu.jit.memory import address, copy_bytes, pointer_at, stack
from bnserve_kernels.cpu.jit.simd import itemsize
from bnserve_kernels.job import Doubles, Integers

CURRENT, WRITTEN, PASS, UNSENT, AVERAGES = range(5)
CHANNELS, BATCHES, COUNT, WEIGHT, CUMULATIVE, HEADER = range(6)
"""WEIGHT is the share that exponential averaging gives to all of an average's batches together."""
TRACKED, EDITED, MIXED, NOT_FINITE, UNREADABLE = range(5)
"""What `track` did. MIXED: batches of the other kind of averaging must be sent first."""

_CHUNK = 256
_chunk = stack(types.float64, _CHUNK)
_header = stack(types.float64, HEADER)


def last_written(layer: Array) -> tuple[int, Array]:
    """Return a layer's WRITTEN: the number of batches, and the mean and variance as two rows."""
    written = layer.reshape(AVERAGES, -1)[WRITTEN].copy()
    return int(written[BATCHES]), written[HEADER:].reshape(2, -1)


class Buffers(NamedTuple):
    """A layer's three buffers, found in host memory."""

    mean: Vector
    variance: Vector
    batches: Vector


@inline
def _find(
    layer: Doubles, exporter: int, mean: Tensor, variance: Tensor, batches: Tensor
) -> Buffers:
    channels = int(layer[CHANNELS])
    return Buffers(
        vector_of(exporter, mean, channels),
        vector_of(exporter, variance, channels),
        vector_of(exporter, batches, 0),
    )


@inline
def _is_found(buffers: Buffers) -> bool:
    return bool(buffers.mean.address and buffers.variance.address and buffers.batches.address)


@inline
def _tally(buffers: Buffers) -> Integers:
    return pointer_at(np.int64, buffers.batches.address)


@inline
def _average(layer: Doubles, which: int) -> Doubles:
    return layer + which * (HEADER + 2 * int(layer[CHANNELS]))


@inline
def _clear(average: Doubles) -> None:
    average[BATCHES] = average[COUNT] = average[WEIGHT] = 0.0


@native
def _update(target: Doubles, header: Doubles, moments: Doubles, correction: float) -> None:
    """Average in the batches that `header` describes, with their variance times `correction`."""
    if not header[BATCHES]:
        return
    target[BATCHES] += header[BATCHES]
    target[COUNT] += header[COUNT]
    target[WEIGHT] += header[WEIGHT] * (1.0 - target[WEIGHT])
    target[CUMULATIVE] = header[CUMULATIVE]
    if header[CUMULATIVE]:
        share = header[BATCHES] / target[BATCHES]
    else:
        share = header[WEIGHT] / target[WEIGHT] if target[WEIGHT] else 1.0
    channels, values = int(target[CHANNELS]), target + HEADER
    for at in range(channels):
        values[at] = values[at] * (1.0 - share) + moments[at] * share
    for at in range(channels, 2 * channels):
        values[at] = values[at] * (1.0 - share) + moments[at] * (share * correction)


@native
def _differs(buffer: Vector, channels: int, written: Doubles) -> int:
    """Say whether a buffer holds other values than `written` has when rounded to its dtype."""
    held, expected, dtype, differences = _chunk(), _chunk(), buffer.dtype, 0
    rounded = Vector(address(_chunk()), dtype)
    for start in range(0, channels, _CHUNK):
        size = min(_CHUNK, channels - start)
        read_vector(Vector(buffer.address + start * itemsize(dtype), dtype), size, held)
        write_vector(rounded, size, written + start)
        read_vector(rounded, size, expected)
        for at in range(size):
            both_nan = (held[at] != held[at]) & (expected[at] != expected[at])
            differences += (held[at] != expected[at]) & (not both_nan)
    return differences


@native
def _is_edited(layer: Doubles, buffers: Buffers) -> int:
    written, channels = _average(layer, WRITTEN), int(layer[CHANNELS])
    return int(
        (_tally(buffers)[0] != written[BATCHES])
        + _differs(buffers.mean, channels, written + HEADER)
        + _differs(buffers.variance, channels, written + HEADER + channels)
    )


@native
def _read_buffers(buffers: Buffers, average: Doubles) -> None:
    channels = int(average[CHANNELS])
    average[BATCHES] = _tally(buffers)[0]
    read_vector(buffers.mean, channels, average + HEADER)
    read_vector(buffers.variance, channels, average + HEADER + channels)


@native
def _write_buffers(layer: Doubles, buffers: Buffers) -> None:
    channels = int(layer[CHANNELS])
    _tally(buffers)[0] = int(layer[BATCHES])
    write_vector(buffers.mean, channels, layer + HEADER)
    write_vector(buffers.variance, channels, layer + HEADER + channels)
    _read_buffers(buffers, _average(layer, WRITTEN))


@entry
def is_readable(
    layer: Doubles, exporter: int, mean: Tensor, variance: Tensor, batches: Tensor
) -> int:
    """Say whether the buffers are dense, on the host, and of the layer's size."""
    return _is_found(_find(layer, exporter, mean, variance, batches))


@entry
def is_edited(
    layer: Doubles, exporter: int, mean: Tensor, variance: Tensor, batches: Tensor
) -> int:
    """Say whether the buffers are readable, and have changed since they were last written."""
    buffers = _find(layer, exporter, mean, variance, batches)
    return _is_edited(layer, buffers) if _is_found(buffers) else 0


@entry
def write_buffers(
    layer: Doubles, exporter: int, mean: Tensor, variance: Tensor, batches: Tensor, overwrite: int
) -> int:
    """Write the statistics to the buffers, unless those are edited. Returns whether they are."""
    buffers = _find(layer, exporter, mean, variance, batches)
    if _is_found(buffers):
        if not overwrite and _is_edited(layer, buffers):
            return 1
        _write_buffers(layer, buffers)
    return 0


@entry
def track(
    layer: Doubles,
    exporter: int,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor,
    moments: Doubles,
    count: int,
    momentum: float,
    accept_edits: int,
    send: int,
) -> int:
    """Update the statistics and buffers from a batch's mean and biased variance, or do nothing.

    A negative `momentum` means cumulative averaging. With `send` the batch also joins PASS.
    """
    buffers = _find(layer, exporter, mean, variance, batches)
    if not _is_found(buffers):
        return UNREADABLE
    header, this_pass = _header(), _average(layer, PASS)
    header[BATCHES], header[COUNT] = 1.0, count
    header[WEIGHT], header[CUMULATIVE] = max(momentum, 0.0), 1.0 if momentum < 0 else 0.0
    faults = 0
    for at in range(2 * int(layer[CHANNELS])):
        faults += not abs(moments[at]) < math.inf
    if faults:
        return NOT_FINITE
    for waiting in (this_pass, _average(layer, UNSENT)):
        if send and waiting[BATCHES] and waiting[CUMULATIVE] != header[CUMULATIVE]:
            return MIXED
    if not send or _is_edited(layer, buffers):
        if not accept_edits:
            return EDITED
        _read_buffers(buffers, layer)
    correction = count / (count - 1)
    _update(layer, header, moments, correction)
    if send:
        _update(this_pass, header, moments, correction)
    _write_buffers(layer, buffers)
    return TRACKED


@entry
def rebase(layer: Doubles, moments: Doubles, batches: int, discard: int) -> None:
    """Set the statistics to the server's, followed by the batches not yet sent unless `discard`."""
    layer[BATCHES] = batches
    copy_bytes(layer + HEADER, moments, 16 * int(layer[CHANNELS]))
    for waiting in (_average(layer, UNSENT), _average(layer, PASS)):
        if discard:
            _clear(waiting)
        _update(layer, waiting, waiting + HEADER, 1.0)


@entry
def end_pass(table: Doubles, layers: int) -> None:
    """Move every layer's PASS into its UNSENT."""
    for _ in range(layers):
        this_pass = _average(table, PASS)
        _update(_average(table, UNSENT), this_pass, this_pass + HEADER, 1.0)
        _clear(this_pass)
        table = _average(table, AVERAGES)


@entry
def take_unsent(table: Doubles, layers: int, out: Doubles) -> None:
    """Move every layer's UNSENT to `out`, one after another."""
    for _ in range(layers):
        unsent, size = _average(table, UNSENT), HEADER + 2 * int(table[CHANNELS])
        copy_bytes(out, unsent, 8 * size)
        _clear(unsent)
        table, out = _average(table, AVERAGES), out + size
