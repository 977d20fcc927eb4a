"""Stable-Baselines3's VecNormalize, with statistics that every process shares."""

from typing import Any, Unpack

from stable_baselines3.common import running_mean_std, vec_env

from bnserve.handles import ConnectOptions
from bnserve.local.mean_std import SharedMeanStd, SharingWrapper
from bnserve.local.shared_moments import SharedMoments
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import invalid

__all__ = ["VecNormalize"]


class RunningMeanStd(SharedMeanStd, running_mean_std.RunningMeanStd):
    plain = running_mean_std.RunningMeanStd


class VecNormalize(SharingWrapper, vec_env.VecNormalize):
    """Keeps `obs_rms` in the session `model`/"obs", or "obs.KEY", and `ret_rms` in "return".

    It takes the original's arguments, and then `address`, `model`, `flush_every` and the keywords
    of `connect`.
    """

    obs_rms: Any
    ret_rms: Any

    def __init__(
        self,
        venv: vec_env.VecEnv,
        *args: Any,
        address: str = "localhost:50051",
        model: str,
        flush_every: float = 1.0,
        **kwargs: Any,
    ) -> None:
        ours = kwargs.keys() & ConnectOptions.__optional_keys__
        options: Any = {name: kwargs.pop(name) for name in ours}
        super().__init__(venv, *args, **kwargs)
        self._share(address, model, flush_every, options)

    @staticmethod
    def load(
        load_path: str,
        venv: vec_env.VecEnv,
        *,
        address: str | None = None,
        model: str | None = None,
        **options: Unpack[ConnectOptions],
    ) -> "VecNormalize":
        """Load a file of this class's, or with `model`, import one of the original's.

        The saved statistics are used until the first update. Then this class's file rejoins its
        sessions, which it fills only if they are empty, and the original's replaces them.
        """
        loaded = vec_env.VecNormalize.load(load_path, venv)
        if isinstance(loaded, VecNormalize):
            for shared in loaded._sessions():
                shared.address, shared.model = address or shared.address, model or shared.model
                shared.options = shared.options | options
            return loaded
        if model is None:
            raise invalid("model", "a name, as the file is of Stable-Baselines3's own class", None)
        imported = VecNormalize.__new__(VecNormalize)
        vars(imported).update(vars(loaded))
        imported._share(address or "localhost:50051", model, 1.0, options)
        for name in vars(loaded).keys() & {"obs_rms", "ret_rms"}:
            setattr(imported, name, getattr(loaded, name))
        return imported

    def normalize_obs(self, obs: Any) -> Any:
        rms = self.obs_rms if self.norm_obs else None
        if isinstance(rms, SharedMeanStd):
            return rms.normalize(obs, self.epsilon, clip=self.clip_obs)
        if not (isinstance(rms, dict) and all(isinstance(r, SharedMeanStd) for r in rms.values())):
            return super().normalize_obs(obs)
        return {
            key: rms[key].normalize(x, self.epsilon, clip=self.clip_obs) if key in rms else x.copy()
            for key, x in obs.items()
        }

    def normalize_reward(self, reward: Array) -> Array:
        if self.norm_reward and isinstance(rms := self.ret_rms, SharedMeanStd):
            return rms.normalize(reward, self.epsilon, center=False, clip=self.clip_reward)
        return super().normalize_reward(reward)

    def _share(self, address: str, model: str, flush_every: float, options: ConnectOptions) -> None:
        def share(layer: str, plain: Any) -> Any:
            if isinstance(plain, dict):
                return {key: share(f"{layer}.{key}", part) for key, part in plain.items()}
            place = address, model, layer, plain.mean.shape
            return RunningMeanStd(SharedMoments(*place, self.epsilon, flush_every, options))

        if "obs_rms" in vars(self):
            self.obs_rms = share("obs", self.obs_rms)
        self.ret_rms = share("return", self.ret_rms)
