"""Checkpoints that are already in memory, such as a state_dict or Flax's variables."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bnserve.checkpoints.source import Source
from bnserve_kernels.arrays import Shape, TensorLike

_NET_KEYS = "state_dict", "model_state_dict"
"""Where Lightning and most training scripts put the net, beside the optimizer and the rest."""


class MappingSource(Source):
    """A flat or nested mapping. Nested keys are joined with dots."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        net = next((key for key in _NET_KEYS if isinstance(mapping.get(key), Mapping)), None)
        self._values = {str(key): mapping[key] for key in mapping if key != net} if net else {}
        self._values |= _leaves(mapping[net] if net else mapping, "")
        self.keys = self._values.keys()

    def shape(self, key: str) -> Shape:
        return tuple(np.shape(self._values[key]))

    def read(self, key: str) -> TensorLike:
        value = self._values[key]
        return value.cpu() if hasattr(value, "cpu") else value


def _leaves(mapping: Mapping[Any, Any], path: str) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        # Flax flattens a tree to keys that are tuples.
        name = path + (".".join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value
