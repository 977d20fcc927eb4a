"""The Gymnasium and Stable-Baselines3 wrappers beside their originals, on real environments."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import vec_env
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv

import bnserve

NAME = "Pendulum-v1"


@pytest.fixture
def place(server, model):
    return {"address": server.address, "model": model}


def stored(client, model):
    return {layer.layer: layer.count for layer in client.model(model).layers()}


def roll(env, steps):
    """The last observation and reward of a seeded run."""
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        observation, reward, *ends, _ = env.step(env.action_space.sample())
        if np.ndim(reward) == 0 and any(ends):
            env.reset()
    return observation, reward


def roll_sb3(venv, steps):
    venv.seed(0)
    venv.action_space.seed(0)
    venv.reset()
    for _ in range(steps):
        actions = np.array([venv.action_space.sample() for _ in range(venv.num_envs)])
        observation, reward, *_ = venv.step(actions)
    return observation, reward


def assert_alike(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        if isinstance(other, dict):
            assert_alike(one.values(), [other[key] for key in one])
        else:
            assert (np.shape(one), np.result_type(one)) == (np.shape(other), np.result_type(other))
            np.testing.assert_allclose(one, other, 1e-4, 1e-4)


@pytest.mark.parametrize("name", [NAME, "CartPole-v1"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_gymnasium_wrappers_agree_with_their_originals(client, model, place, name, is_vector):
    def wrapped(wrappers, **options):
        env = gym.make_vec(name, 3, "sync") if is_vector else gym.make(name)
        wrappers = wrappers.vector if is_vector else wrappers
        observing = wrappers.NormalizeObservation(env, **options)
        return observing, wrappers.NormalizeReward(observing, 0.9, **options)

    (observing, ours), (plain, theirs) = wrapped(bnserve.gymnasium, **place), wrapped(gym.wrappers)
    assert_alike(roll(ours, 1500), roll(theirs, 1500))
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_allclose(observing.obs_rms.var, plain.obs_rms.var, 1e-3)

    for wrapper in (observing, ours, plain, theirs):
        wrapper.update_running_mean = False
    assert_alike(roll(ours, 5), roll(theirs, 5))
    ours.close()
    counts = {"obs": plain.obs_rms.count, "return": theirs.return_rms.count}
    assert stored(client, model) == {layer: round(count) for layer, count in counts.items()}


def test_a_spec_makes_the_wrapper_again_and_holds_no_token(place):
    env = bnserve.gymnasium.NormalizeObservation(gym.make(NAME), clip=0.5, token="secret", **place)
    assert "secret" not in repr(env.spec)
    assert abs(roll(gym.make(env.spec), 20)[0]).max() == 0.5


@pytest.mark.parametrize("whole", [True, False])
def test_assigned_statistics_are_used_at_once_and_stored_by_an_update(client, model, place, whole):
    plain = gym.wrappers.NormalizeObservation(gym.make(NAME))
    ours = bnserve.gymnasium.NormalizeObservation(gym.make(NAME), **place)
    roll(plain, 99), roll(ours, 9)
    if whole:
        ours.obs_rms = copy.deepcopy(plain.obs_rms)
    for name in () if whole else ("mean", "var", "count"):
        setattr(ours.obs_rms, name, getattr(plain.obs_rms, name))
    with pytest.raises(ValueError, match="read-only"):
        bnserve.gymnasium.NormalizeObservation(gym.make(NAME), **place).obs_rms.mean[:] = 0

    ours.update_running_mean = plain.update_running_mean = False
    assert_alike(roll(ours, 3), roll(plain, 3))
    ours.flush()
    assert stored(client, model) == {"obs": 10}
    ours.update_running_mean = True
    roll(ours, 1)
    ours.close()
    assert stored(client, model) == {"obs": 102}


def test_evaluating_an_empty_session_warns(place):
    env = bnserve.gymnasium.NormalizeObservation(gym.make(NAME), **place)
    env.update_running_mean = False
    with pytest.warns(bnserve.UpdateWarning, match="no statistics yet"):
        env.reset()


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        (NAME, {"clip_obs": 1.0, "clip_reward": 0.2, "gamma": 0.9}),
        (NAME, {"norm_obs": False}),
        (SimpleMultiObsEnv, {"norm_obs_keys": ["vec"], "norm_reward": False}),
    ],
)
def test_vec_normalize_agrees_with_its_original(place, environment, options):
    def run(kind, **more):
        np.random.seed(0)
        venv = kind(make_vec_env(environment, 2), **options, **more)
        observation, reward = roll_sb3(venv, 1500)
        restored = venv.unnormalize_obs(observation), venv.unnormalize_reward(reward)
        return observation, reward, *restored, venv.get_original_obs(), hasattr(venv, "obs_rms")

    assert_alike(run(bnserve.sb3.VecNormalize, **place), run(vec_env.VecNormalize))


def test_a_saved_vec_normalize_evaluates_as_saved_and_resumes_shared(client, place, tmp_path):
    venv, path = bnserve.sb3.VecNormalize(make_vec_env(NAME), **place), tmp_path / "saved.pkl"
    roll_sb3(venv, 9)
    venv.save(path)
    saved = venv.obs_rms.mean.copy()
    roll_sb3(venv, 89)
    venv.close()

    loaded = vec_env.VecNormalize.load(path, make_vec_env(NAME))
    loaded.training = False
    roll_sb3(loaded, 5)
    np.testing.assert_array_equal(loaded.obs_rms.mean, saved)
    loaded.training = True
    roll_sb3(loaded, 1)
    loaded.close()
    assert stored(client, place["model"]) == {"obs": 102, "return": 99}

    elsewhere = bnserve.sb3.VecNormalize.load(path, make_vec_env(NAME), model=place["model"] + "2")
    roll_sb3(elsewhere, 1)
    elsewhere.close()
    assert stored(client, place["model"] + "2") == {"obs": 12, "return": 10}


def test_the_originals_file_can_be_imported(client, model, place, tmp_path):
    plain = vec_env.VecNormalize(make_vec_env(NAME), clip_obs=3.0)
    roll_sb3(plain, 49)
    plain.save(path := tmp_path / "plain.pkl")
    ours = bnserve.sb3.VecNormalize.load(path, make_vec_env(NAME), **place)
    assert_alike(roll_sb3(ours, 50), roll_sb3(plain, 50))
    ours.close()
    assert (ours.clip_obs, stored(client, model)) == (3, {"obs": 101, "return": 99})


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("is_shared", [True, False])
def test_learners_train_and_their_evaluations_count_for_nothing(
    client, place, algorithm, is_shared
):
    def short():
        return make_vec_env(NAME, env_kwargs={"max_episode_steps": 10})

    venv = bnserve.sb3.VecNormalize(short(), **place)
    judged = (
        bnserve.sb3.VecNormalize(short(), **place) if is_shared else vec_env.VecNormalize(short())
    )
    judge = EvalCallback(judged, n_eval_episodes=1, eval_freq=16, verbose=0)
    sizes = {"n_steps": 32, "n_epochs": 1} if algorithm is PPO else {"learning_starts": 24}
    algorithm("MlpPolicy", venv, batch_size=16, seed=0, **sizes).learn(32, judge)
    venv.close(), judged.close()

    assert np.isfinite(judge.last_mean_reward)
    assert stored(client, place["model"]) == {"obs": 33, "return": 32}
