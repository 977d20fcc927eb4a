"""Gymnasium's normalizing wrappers, with statistics that every process shares.

Each takes its original's arguments, and then `address`, `model`, `layer`, `flush_every` and the
keywords of `connect`.
"""

from typing import Any

from gymnasium import wrappers

from bnserve.gymnasium import vector
from bnserve.gymnasium.shared import SharedObservations, SharedRewards

__all__ = ["NormalizeObservation", "NormalizeReward", "vector"]


class NormalizeObservation(SharedObservations, wrappers.NormalizeObservation):
    """Normalizes observations by the session `model`/`layer`, and then clips them to ±`clip`."""

    def observation(self, observation: Any) -> Any:
        if (y := self._normalize(observation)) is None:
            return super().observation(observation).clip(-self.clip, self.clip)
        return y


class NormalizeReward(SharedRewards, wrappers.NormalizeReward):
    """Scales rewards by the deviation of the discounted returns in the session `model`/`layer`."""
