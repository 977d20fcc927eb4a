"""An observation through each RL wrapper, beside the wrapper's original; and a cold start."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env

import bnserve
from testing.servers import ServerProcess

SPACES = [((17,), "float32"), ((376,), "float64"), ((84, 84), "uint8"), ((4, 84, 84), "uint8")]
ACTOR = """
import sys, bnserve, gymnasium
env = gymnasium.make("Pendulum-v1")
env = bnserve.gymnasium.NormalizeObservation(env, address=sys.argv[1], model="crowd")
env.reset(), env.step(env.action_space.sample())
print(flush=True)
"""


class Still(gym.Env):
    """An environment that is never stepped, and only lends its spaces."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape, dtype):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)


class Canned(vec_env.DummyVecEnv):
    """Its step takes no time, so that VecNormalize's is all that is timed."""

    def step_wait(self):
        return self.outcome


def gymnasium_step(wrappers, space, x, **place):
    if x.shape == space[0]:
        wrapper = wrappers.NormalizeObservation(Still(*space), **place)
        return wrapper, lambda: wrapper.observation(x)
    envs = gym.vector.SyncVectorEnv([lambda: Still(*space)] * len(x))
    wrapper = wrappers.vector.NormalizeObservation(envs, **place)
    return wrapper, lambda: wrapper.observations(x)


def sb3_step(module, space, x, **place):
    x = x.reshape(-1, *space[0])
    venv = Canned([lambda: Still(*space)] * len(x))
    venv.outcome = x, np.ones(len(x), np.float32), np.zeros(len(x), bool), [{}] * len(x)
    wrapper = module.VecNormalize(venv, gamma=0.5, **place)
    return wrapper, lambda: wrapper.step_wait()[0]


def medians(steps, seconds=0.6):
    """The median time of each step, taking turns in short bursts."""
    times = [[] for _ in steps]
    for _ in range(6):
        for step, found in zip(steps, times, strict=True):
            end = time.perf_counter() + seconds / 12
            while (began := time.perf_counter()) < end:
                step()
                found.append(time.perf_counter() - began)
    return list(map(statistics.median, times))


def speed(server):
    print("| Wrapper | Observations | Original | bnserve | Speed-up |\n|---|---|---|---|---|")
    kinds = {
        "Gymnasium": (gymnasium_step, gym.wrappers, bnserve.gymnasium),
        "SB3": (sb3_step, vec_env, bnserve.sb3),
    }
    for name, (make, theirs, ours) in kinds.items():
        for shape, dtype in SPACES:
            for batch in ((), (16,)):
                x = np.random.default_rng(0).uniform(0, 255, batch + shape).astype(dtype)
                place = {"address": server.address, "model": f"{name}{x.shape}"}
                _, original = make(theirs, (shape, dtype), x)
                wrapper, step = make(ours, (shape, dtype), x, **place)
                if batch:
                    np.testing.assert_allclose(step(), original(), atol=0.01)
                slow, fast = medians([original, step])
                wrapper.close()
                cells = f"{x.shape} {dtype} | {slow * 1e6:.1f} µs | {fast * 1e6:.1f} µs"
                print(f"| {name} | {cells} | {slow / fast:.1f}× |", flush=True)


def cold_start(server):
    with tempfile.TemporaryDirectory() as cache:
        began, env = time.monotonic(), os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", ACTOR, server.address]
        actors = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(16)]
        assert all(actor.stdout.readline() for actor in actors)
        print(f"16 actors on an empty compile cache all step in {time.monotonic() - began:.1f} s")
        for actor in actors:
            actor.communicate()


if __name__ == "__main__":
    parts = {"speed": speed, "cold-start": cold_start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    with tempfile.TemporaryDirectory() as folder, ServerProcess(folder) as server:
        for part in parser.parse_args().parts:
            parts[part](server)
