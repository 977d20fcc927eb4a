"""The same wrappers for Gymnasium's vector environments."""

from typing import Any

from gymnasium import wrappers

from bnserve.gymnasium.shared import SharedObservations, SharedRewards

__all__ = ["NormalizeObservation", "NormalizeReward"]


class NormalizeObservation(SharedObservations, wrappers.vector.NormalizeObservation):
    """Normalizes observations by the session `model`/`layer`, and then clips them to ±`clip`."""

    def observations(self, observations: Any) -> Any:
        if (y := self._normalize(observations)) is None:
            return super().observations(observations).clip(-self.clip, self.clip)
        return y


class NormalizeReward(SharedRewards, wrappers.vector.NormalizeReward):
    """Scales rewards by the deviation of the discounted returns in the session `model`/`layer`."""
