"""Sync groups and rounds, from torch.distributed."""

import itertools
import secrets

import torch
import torch.distributed as dist

from bnserve.sync import Sync


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


class Rounds:
    """One layer's meetings with the other ranks, which all come to them in the same order."""

    def __init__(self, group: "dist.ProcessGroup | None", names: dict[object, str]) -> None:
        """`names` is shared by the layers of a net, so that each group is named once."""
        self._group, self._names = group, names
        self._numbers = itertools.count()

    def next(self) -> Sync:
        group = self._group
        if group not in self._names:
            self._names[group] = _agree_on_name(group)
        number = next(self._numbers)
        return Sync(self._names[group], number, dist.get_rank(group), dist.get_world_size(group))


def _agree_on_name(group: "dist.ProcessGroup | None") -> str:
    """Random, so that a new launch never meets the stored rounds of an earlier one."""
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    name = torch.tensor(list(secrets.token_bytes(16)), dtype=torch.uint8, device=device)
    dist.broadcast(name, group=group, group_src=0)
    return f"torch-{bytes(name.tolist()).hex()}"
