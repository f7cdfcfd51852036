"""Observations come out in the task's order, whichever order a file has them in."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mbpo_tf import InputError, load_config, load_dataset
from mbpo_tf.datasets.loading import optional_task
from mbpo_tf.datasets.preparation import prepare_data
from mbpo_tf.envs.task import Task, UnnamedTask


class Cart(gym.Env):
    """Its keys are not in alphabetical order. It starts at rest, somewhere between 1 and 2."""

    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    observation_space = gym.spaces.Dict(
        [("speed", gym.spaces.Box(-9, 9, (1,))), ("place", gym.spaces.Box(-9, 9, (2,)))]
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(1, 2, 2).astype(np.float32)
        return {"place": self.place, "speed": np.zeros(1, np.float32)}, {}

    def step(self, action):
        self.place = self.place + action
        return {"place": self.place, "speed": action}, 1.0, False, False, {}


def play(env, flatten=None):
    """Four episodes of 10 steps, with their observations as `flatten` gives them, or in the task's order."""
    flatten = flatten or (lambda obs: gym.spaces.flatten(env.observation_space, obs))
    env.action_space.seed(0)
    rows = []
    for seed in range(100, 104):
        obs = env.reset(seed=seed)[0]
        for step in range(10):
            next_obs, reward, *_ = env.step(action := env.action_space.sample())
            rows.append((flatten(obs), action, reward, flatten(next_obs), False, step == 9))
            obs = next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return {name: np.float32(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}


def in_order(*keys):
    return lambda obs: np.hstack([obs[key] for key in keys])


def keyed(arrays):
    names = ("observations", "next_observations")
    return {name: {"place": arrays[name][:, 1:], "speed": arrays[name][:, :1]} for name in names}


def assert_reads_as(data, right):
    assert_array_equal(data.observations, right["observations"])
    assert_array_equal(data.next_observations, right["next_observations"])


def test_observations_by_key_follow_the_tasks_order():
    right = play(Cart())
    by_key = keyed(right)
    assert_reads_as(load_dataset(right | by_key, Cart()), right)
    assert_reads_as(load_dataset(load_dataset(right | by_key), Cart()), right)
    for parts in by_key.values():
        parts["pace"] = parts.pop("speed")
    with pytest.raises(InputError, match=r"lack .*speed"):
        load_dataset(right | by_key, Cart())


def test_keys_are_followed_where_another_column_is_named():
    class AtRest(Cart):
        def reset(self, **_):
            return {"place": np.zeros(2), "speed": np.zeros(1)}, {}  # which tells no order from another

    right = play(Cart())
    by_key = keyed(right)
    assert_reads_as(load_dataset(right | by_key, AtRest(), columns={"reward": "rewards"}), right)


def test_a_learner_that_has_only_the_spaces_takes_flat_observations_as_they_are():
    right, config = play(Cart()), load_config(None, {"dataset.holdout_ratio": 0}, algo="bc", dataset="unused")
    data = prepare_data(config, right, Task(UnnamedTask(Cart.observation_space, Cart.action_space)))
    assert_array_equal(data.layout.split(data.rows).obs, right["observations"])


@pytest.mark.parametrize("rows", [slice(None), slice(4, None), slice(10)])
def test_flat_observations_whose_keys_are_in_another_order_are_put_right(rows):
    right, mixed = (
        {name: values[rows] for name, values in play(Cart(), flatten).items()}
        for flatten in (None, in_order("place", "speed"))
    )
    assert_reads_as(load_dataset(right, Cart()), right)
    assert_reads_as(load_dataset(mixed, Cart()), right)


def test_columns_that_fit_only_in_another_order_are_refused():
    with pytest.raises(InputError, match="column 1 looks like the task's 0"):
        load_dataset(play(Cart(), lambda obs: np.insert(obs["place"], 1, obs["speed"])), Cart())
    env = gym.make("MountainCarContinuous-v0")
    with pytest.raises(InputError, match="only in another order"):
        load_dataset(play(env, np.flip), env)


@pytest.mark.parametrize(("name", "pair"), [("Pendulum-v1", [0, 1]), ("HalfCheetah-v5", [2, 3]), ("Hopper-v5", [8, 9])])
def test_columns_that_are_alike_in_a_reset_are_told_apart_by_their_steps(name, pair):
    right = play(env := gym.make(name))
    assert_reads_as(load_dataset(right, env), right)
    for key in ("observations", "next_observations"):
        right[key][:, pair] = right[key][:, pair[::-1]]
    with pytest.raises(InputError, match=f"column {pair[1]} looks like the task's {pair[0]}"):
        load_dataset(right, env)


@pytest.mark.parametrize("name", ["walker-walk", "hopper-hop"])
def test_dm_controls_own_order_is_put_right(name):
    pytest.importorskip("dm_control")
    with optional_task(f"dmc/{name}") as task:
        right, native = play(task.env), play(task.env, in_order(*task.env.unwrapped.observation_spec()))
    assert (native["observations"] != right["observations"]).any()
    for arrays in right, native:
        assert_reads_as(load_dataset(arrays, f"dmc/{name}"), right)
