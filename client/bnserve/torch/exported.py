"""Counting the batches of a program from `torch.export`, which trains on the net's own buffers.

Taken for an edit, they would replace the sessions, and erase other clients' batches.
"""

from typing import NamedTuple

import numpy as np
import torch

from bnserve.torch import fields, internals
from bnserve.torch.binding import LayerBinding
from bnserve.torch.synced import is_first_rank
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking

COUNT = 2
"""The values per channel that each such batch is said to have, as the buffers do not tell."""


class Batches(NamedTuple):
    """A run of equal batches."""

    number: int
    moments: Array
    """The mean and biased variance of each, for `COUNT` values."""


@internals.run_while_compiling
def note_export(binding: LayerBinding) -> None:
    binding.net.exported.add(binding)


def take_batches(binding: LayerBinding) -> Batches | None:
    """Undo a program's training of the buffers, and return batches that have the same effect.

    A change that no batches could have made is left as an edit. It runs within `on_host`.
    """
    layer = binding.layer
    if binding.is_loaded or not (binding.is_edited and is_first_rank()):
        return None
    counted, before = tracking.last_written(binding.replica.table)
    held, momentum = fields.read(layer, fields.STATISTICS), layer.momentum
    number = int(held.get("batches", 0)) - counted
    if number <= 0 or layer.running_var is None:
        return None
    share = number / (counted + number) if momentum is None else 1 - (1 - momentum) ** number
    moments = before + (np.stack((held["mean"], held["variance"])) - before) / (share or 1)
    rounding = 2 * number * torch.finfo(layer.running_var.dtype).eps * before[1] / (share or 1)
    if not (np.isfinite(moments).all() and (moments[1] >= -rounding).all()):
        return None
    is_replaced = binding.replica.record.epoch != binding.buffers_record.epoch
    binding.write_buffers(overwrite=True)
    moments[1] = moments[1].clip(0) * ((COUNT - 1) / COUNT)
    return None if is_replaced else Batches(number, moments)
