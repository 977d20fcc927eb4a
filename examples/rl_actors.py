"""PPO learners in several processes share one normalizer, through a restart of the server."""

import multiprocessing
import tempfile
from multiprocessing.synchronize import Barrier
from pathlib import Path

import bnserve
import bnserve_server

ACTORS, STEPS = 3, 512


def act(seed: int, address: str, together: Barrier) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    venv = bnserve.sb3.VecNormalize(make_vec_env("Pendulum-v1"), address=address, model="agent")
    learner = PPO("MlpPolicy", venv, n_steps=STEPS, n_epochs=2, seed=seed)
    for _ in ("before the server stops", "while it is away", "once it is back"):
        learner.learn(STEPS, reset_num_timesteps=False)
        together.wait()
        together.wait()
    # Nothing is closed: a normal exit stores what is left.


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(ACTORS + 1, timeout=120)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.sqlite")
        with bnserve_server.serve(store=store) as server:
            actors = [
                context.Process(target=act, args=(seed, server.address, together))
                for seed in range(ACTORS)
            ]
            for actor in actors:
                actor.start()
            together.wait()
        print("the server has stopped, and the actors train on")
        together.wait()
        together.wait()
        with bnserve_server.serve(store=store, listen=server.address):
            print("the server is back")
            for _ in range(3):
                together.wait()
            for actor in actors:
                actor.join()
            with bnserve.Normalizer(server.address, "agent", "obs") as normalizer:
                seen = ACTORS * (3 * STEPS + 1)  # Each actor's first reset gives one more.
                print(f"{normalizer.count} of {seen} observations counted")
                print(f"their mean is {normalizer.mean.round(2)}")
