"""Discrete and mixed actions, and discrete observations: stored as the space's own values, and learned one-hot."""

import csv
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

from mbpo_tf import InputError, load_config, load_dataset
from mbpo_tf.datasets.loading import optional_task
from mbpo_tf.datasets.preparation import prepare_data

DIAL = Box(0, 4, (1,), np.float32)
SPACES = {
    "Discrete": (Discrete(3, start=-1), -np.log(3)),
    "MultiDiscrete": (MultiDiscrete([2, 3], start=[1, 0]), -np.log(6)),
    "MultiBinary": (MultiBinary(2), -np.log(4)),
    "Tuple": (Tuple([Discrete(2), DIAL]), -np.log(8)),
    "Dict": (Dict([("switch", Discrete(3)), ("dial", DIAL)]), -np.log(12)),
}


class Echo(gym.Env):
    """Observes its last action's values."""

    def __init__(self, kind):
        self.action_space, self.observation_space = SPACES[kind][0], Box(-9, 9, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.full(2, 9, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        values = np.hstack(
            list(action.values()) if isinstance(action, dict) else np.ravel(action) if np.isscalar(action) else action
        )
        return np.resize(values, 2).astype(np.float32), 1.0, False, False, {}


for _kind in SPACES:
    gym.register(f"Echo{_kind}-v0", Echo, max_episode_steps=10, kwargs={"kind": _kind})


def prepared(source, env=None, *overrides):
    config = load_config(None, ["dataset.holdout_ratio=0", *overrides], algo="bc", dataset="unused")
    with optional_task(env) as task:
        data = prepare_data(config, source, task)
    return data.spaces, data.layout.split(data.rows)


def as_csv(arrays):
    with Path("log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([arrays, *zip(*(values.tolist() for values in arrays.values()), strict=True)])
    return "log.csv"


@pytest.mark.parametrize("kind", SPACES)
def test_collect_writes_the_spaces_own_values_and_the_space(kind, mbpo):
    assert mbpo(f"collect --env Echo{kind}-v0 --steps 40")[0] == 0
    with h5py.File("dataset.h5") as file:
        stored, seen = file["actions"][()], file["next_observations"][()]
        assert_allclose(file["infos/action_log_probs"], SPACES[kind][1], rtol=1e-6)
    assert stored.dtype == (np.float32 if kind in ("Tuple", "Dict") else np.int64)
    assert_array_equal(stored, seen[:, 0] if kind == "Discrete" else seen)
    assert_allclose(load_dataset("dataset.h5").actions, stored.reshape(40, -1))
    for env in (None, f"Echo{kind}-v0"):
        spaces, batch = prepared("dataset.h5", env)
        assert_allclose([Echo(kind).step(spaces.to_env_action(action))[0] for action in batch.action], seen, atol=1e-6)
        assert np.isin(batch.action[:, slice(*spaces.choices[0])], (0, 1)).all()


def log(**actions):
    return {"obs": np.arange(8.0).reshape(4, 2), **actions, "reward": np.ones(4), "terminated": np.arange(4) == 3}


SWITCH, TURNS = np.array([2, 0, 1, 2]), np.array([4, 0, 2, 3.5])
ONE_HOT = np.column_stack([np.eye(3)[SWITCH], TURNS / 2 - 1])


@pytest.mark.parametrize("container", [dict, as_csv])
@pytest.mark.parametrize(
    "actions",
    [
        {"action": np.column_stack([SWITCH, TURNS])},
        {"action_0": SWITCH, "action_1": TURNS},
        {"actions/dial": TURNS, "actions/switch": SWITCH},
        {"action": np.column_stack([np.eye(3)[SWITCH], TURNS])},
    ],
    ids=["flat", "a column each", "by key", "one-hot"],
)
def test_mixed_actions_are_read_however_they_are_stored(container, actions):
    source = container(log(**actions))
    for each in (source, load_dataset(source), load_dataset(source, "EchoDict-v0")):
        assert_array_equal(prepared(each, "EchoDict-v0")[1].action, ONE_HOT)


@pytest.mark.parametrize("container", [dict, as_csv])
def test_without_a_task_a_few_whole_numbers_are_choices(container, mbpo):
    spaces, batch = prepared(container(log(action=SWITCH + 1)))
    assert_array_equal(batch.action, np.eye(3)[SWITCH])
    assert spaces.to_env_action(batch.action[0]) == 3
    spaces, batch = prepared(container(log(action_0=SWITCH, action_1=TURNS)))
    assert_array_equal(batch.action, ONE_HOT)
    assert spaces.to_env_action(batch.action[3]) == (2, 3.5)
    assert not prepared(container(log(action=SWITCH * 50)))[0].choices
    assert not prepared(container(log(action=SWITCH)), None, "dataset.action_low=0", "dataset.action_high=2")[0].choices
    stdout = mbpo(f"dataset-info {as_csv(log(action=SWITCH))}")[1]
    assert "choices       0 to 2" in stdout
    assert "taken to be choices" in stdout


def test_a_plants_switch_may_be_written_in_words():
    source = as_csv({"Level": TURNS, "Pump": np.array(["ON", "OFF", "Bad", "ON"])})
    assert load_dataset(source, columns={"observations": "Level", "actions": "Pump"}).actions.tolist() == [[1], [0]]


@pytest.mark.parametrize("bad", [2, -2, 0.5])
def test_an_action_outside_the_space_is_refused_with_its_row(bad):
    with pytest.raises(InputError, match=f"action is {bad} in line 4, which is not among the task's choices"):
        load_dataset(as_csv(log(action=np.array([-1, 0, bad, 1]))), "EchoDiscrete-v0")


def test_a_replay_buffers_choices_are_not_scaled():
    obs = np.arange(16, dtype=np.float32).reshape(2, 4, 2).transpose(1, 0, 2)
    actions, zeros = np.array([[[0], [1]], [[1], [1]], [[0], [0]], [[1], [0]]]), np.zeros((4, 2))
    arrays = {"observations": obs, "next_observations": obs + 2, "actions": actions, "rewards": zeros + 1}
    for env in (None, "EchoDiscrete-v0"):
        data = load_dataset(arrays | {"dones": zeros, "timeouts": zeros}, env)
        assert data.actions[:, 0].tolist() == [0, 1, 0, 1, 1, 1, 0, 0]


def test_a_d3rlpy_dump_of_choices():
    with h5py.File("dump.h5", "w") as file:
        file.update(columns=["observations"], num_episodes=1, observations_0=TURNS, rewards_0=TURNS, terminated_0=True)
        file["actions_0"] = SWITCH[:, None].astype(np.int32)
    assert_array_equal(prepared("dump.h5")[1].action, np.eye(3)[SWITCH])


@pytest.fixture
def lake(mbpo):
    """Many of its real rows are zero throughout, and every first step earns nothing."""
    assert mbpo("collect --env FrozenLake-v1 --steps 3000")[0] == 0
    with h5py.File("dataset.h5") as file:
        return {key: file[key][()] for key in file if isinstance(file[key], h5py.Dataset)}


def test_numbered_states_become_one_hot_and_none_is_lost(lake):
    assert (lake["observations"].shape, lake["observations"].dtype) == ((3000,), np.int64)
    without_next = {key: values for key, values in lake.items() if key != "next_observations"}
    for source, env in [
        ("dataset.h5", None),
        *((each, "FrozenLake-v1") for each in (lake, as_csv(lake), without_next)),
    ]:
        batch = prepared(source, env)[1]
        assert len(batch.obs) >= 3000 - (source is without_next)
        assert_array_equal(batch.obs, np.eye(16)[lake["observations"][: len(batch.obs)]])
    assert_array_equal(load_dataset("dataset.h5").next_observations.argmax(axis=1), lake["next_observations"])
    lake["observations"][7] = 16
    with pytest.raises(InputError, match="observations is 16 in row 7"):
        load_dataset(lake, "FrozenLake-v1")


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_a_vector_environments_choices_and_reset_rows(name):
    env = gym.make_vec(name, 3, "sync")
    obs, rows, is_reset = env.reset(seed=0)[0], [], [np.zeros(3, bool)]
    env.action_space.seed(0)
    for _ in range(100):
        next_obs, *outcome, _ = env.step(action := env.action_space.sample())
        rows.append((obs, action, *outcome, obs := next_obs))
        is_reset.append(outcome[1] | outcome[2])
    names = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    assert_array_equal(load_dataset(arrays, name).actions[:, 0], arrays["actions"].T[~np.transpose(is_reset[:-1])])
