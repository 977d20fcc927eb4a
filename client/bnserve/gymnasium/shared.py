"""What the single and the vector wrappers have in common. Each class comes before its original."""

import math
from typing import Any, Unpack

from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import utils

from bnserve.handles import ConnectOptions
from bnserve.local.mean_std import SharedMeanStd, SharingWrapper
from bnserve.local.shared_moments import SharedMoments
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array


class RunningMeanStd(SharedMeanStd, utils.RunningMeanStd):
    plain = utils.RunningMeanStd


class _Shared(SharingWrapper):
    def _record(self: Any, **arguments: Any) -> None:
        """Note the arguments for `env.spec`, which is printed and saved, and so gets no token."""
        if isinstance(arguments.get("token"), str):
            del arguments["token"]
        RecordConstructorArgs.__init__(self, **arguments)


class SharedObservations(_Shared):
    obs_rms: Any
    epsilon: float
    update_running_mean: bool

    def __init__(
        self,
        env: Any,
        epsilon: float = 1e-8,
        *,
        address: str = "localhost:50051",
        model: str,
        layer: str = "obs",
        clip: float | None = None,
        flush_every: float = 1.0,
        **options: Unpack[ConnectOptions],
    ) -> None:
        place = {"address": address, "model": model, "layer": layer, "flush_every": flush_every}
        self._record(epsilon=epsilon, clip=clip, **place, **options)
        super().__init__(env, epsilon)  # type: ignore[call-arg]
        self.clip = math.inf if clip in (None, math.inf) else checks.number("clip", clip)
        shape = self.obs_rms.mean.shape
        shared = SharedMoments(address, model, layer, shape, epsilon, flush_every, options)
        self.obs_rms = RunningMeanStd(shared)

    def _normalize(self, x: Array) -> Array | None:
        """Return x normalized, or None if `obs_rms` is no longer shared."""
        if not isinstance(rms := self.obs_rms, SharedMeanStd):
            return None
        return rms.normalize(x, self.epsilon, update=self.update_running_mean, clip=self.clip)


class SharedRewards(_Shared):
    return_rms: Any

    def __init__(
        self,
        env: Any,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        *,
        address: str = "localhost:50051",
        model: str,
        layer: str = "return",
        flush_every: float = 1.0,
        **options: Unpack[ConnectOptions],
    ) -> None:
        place = {"address": address, "model": model, "layer": layer, "flush_every": flush_every}
        self._record(gamma=gamma, epsilon=epsilon, **place, **options)
        super().__init__(env, gamma, epsilon)  # type: ignore[call-arg]
        shared = SharedMoments(address, model, layer, (), epsilon, flush_every, options)
        self.return_rms = RunningMeanStd(shared)
