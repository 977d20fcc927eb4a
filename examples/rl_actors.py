"""Actor processes normalize single observations with one exact set of statistics."""

import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

import bnserve
import bnserve_server

ACTORS, STEPS, SHAPE = 4, 2000, (16, 16)


def frames(actor: int) -> np.ndarray:
    """Stands in for an environment. Each actor's is brighter than the one before."""
    return np.random.default_rng(actor).integers(0, 64 * (actor + 1), (STEPS, *SHAPE), np.uint8)


def act(actor: int, address: str) -> None:
    with bnserve.connect(address) as client:
        bn = client.session("agent", "observations", channels=SHAPE, convention="running")
        with bn.local() as near:
            for frame in frames(actor):
                observation = near.forward(frame, update=True).y  # For the policy.
    print(f"actor {actor} ended on an observation of mean {observation.mean():+.2f}", flush=True)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        bnserve_server.serve(store=Path(folder, "store.sqlite")) as server,
        bnserve.connect(server.address) as client,
    ):
        with multiprocessing.get_context("spawn").Pool(ACTORS) as pool:
            pool.starmap(act, [(actor, server.address) for actor in range(ACTORS)])
        state = client.session("agent", "observations").state()

    everything = np.concatenate([frames(actor) for actor in range(ACTORS)])
    error = np.abs(state.variance / everything.var(0) - 1).max()
    print(f"{state.count} frames counted, and the variance is off by {error:.1e}")
