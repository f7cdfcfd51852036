"""The default on tasks whose best return is known. The quick tests shrink its networks, and the slow ones do not."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from known_tasks import Governor
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.task import Task

SMALL = {"agent.hidden": [32], "agent.batch_size": 64, "agent.lookahead": 2, "rollout.batch_size": 200}
SMALL_MODEL = {"model.hidden_dim": 16, "model.hidden_layers": 2, "model.max_steps": 64}
NO_MODEL = {"rollout.real_ratio": 1}


class Case(NamedTuple):
    floor: float
    tie: float
    """Two returns this close count as equal. It is 3% of the range from a useless policy to the best."""
    steps: int = 3000


CASES = {
    "RareCost": Case(-10, 4.5),
    "ChanceEnding": Case(45, 1.2),
    "RareJump": Case(-10, 4.5),
    "Exit": Case(-13, 2.7),
    "Payday": Case(42, 1.2, steps=5000),
    "Jackpot": Case(80, 3),
    "Slider": Case(-2, 1.2),
    "TinySlider": Case(-2e-4, 1.2e-4),
    "HugeSlider": Case(-2e4, 1.2e4),
    "Delay": Case(-np.inf, 1.2),  # the floor needs a history, and has a test of its own
    "NoisySensors": Case(-10, 1.2),
    "HeavyTails": Case(-8, 1.2),
    "Clutter": Case(-4, 1.2),
    "Guess": Case(-0.05, 0.012),
    "Drift": Case(-200, 60),
}


def train(task, overrides, steps=3000, seed=0, **flags):
    env = task if task.startswith("Half") else f"known_tasks:{task}-v0"
    settings = overrides | {"eval.episodes": 0}
    return mbpo_tf.train(mbpo_tf.load_config(None, settings, env=env, steps=steps, seed=seed, threads=1, **flags))


def score(run, env, steps=30_000):
    """The last policy's mean return, over whole episodes of about so many steps in all."""
    policy, returns = mbpo_tf.load_policy(run), []
    env = gym.make(f"known_tasks:{env}-v0") if isinstance(env, str) else env
    for seed in range(steps // env.spec.max_episode_steps):
        obs, is_over = env.reset(seed=seed)[0], False
        policy.reset()
        returns.append(0.0)
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            returns[-1], is_over = returns[-1] + reward, terminated or truncated
    return np.mean(returns)


@pytest.mark.parametrize("task", ["RareCost", "ChanceEnding"])
def test_a_small_default_is_not_fooled_by_luck(task):
    assert score(train(task, SMALL | SMALL_MODEL), task) >= CASES[task].floor


def fitted(task, steps, **overrides):
    real = collect(Task(make_env(f"known_tasks:{task}-v0", {})), None, steps, seed=0)
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = dict(zip(names, real, strict=False))
    return mbpo_tf.fit_dynamics(arrays, f"known_tasks:{task}-v0", overrides={"threads": 1} | overrides)


def test_a_model_has_the_mean_of_a_rare_cost():
    model = fitted("RareCost", 40_000, **SMALL_MODEL | {"model.max_holdout": 10_000})
    rewards = model.predict(np.tile([0.5, 0], (3, 1)), [[-0.8], [0], [0.8]])[1]
    real = collect(Task(make_env("known_tasks:RareCost-v0", {})), None, 40_000, seed=0)
    means = [real.reward[abs(real.action[:, 0] - action) < 0.2].mean() for action in (-0.8, 0, 0.8)]
    np.testing.assert_allclose(rewards, means, atol=0.25)  # the medians are 0.1, 0.5 and 0.9


def test_a_model_is_unsure_only_where_the_task_is():
    model = fitted("RareJump", 40_000, **SMALL_MODEL | {"model.max_holdout": 10_000})
    members = model.predict_members(np.tile([0.5, 0], (2, 1)), [[-0.8], [0.8]])
    chances = np.array([0.01, 0.09])
    np.testing.assert_allclose(members.next_obs[..., 1].mean(axis=0), 4 * chances, atol=0.06)
    np.testing.assert_allclose(members.next_obs_std[0, :, 1], 4 * np.sqrt(chances * (1 - chances)), rtol=0.3)


def test_imagined_episodes_end_with_the_real_chance():
    envs = fitted("ChanceEnding", 10_000, **SMALL_MODEL).as_vector_env(20_000)
    envs.reset(seed=0, options={"observation": [0.5, 0]})
    ends = envs.step(np.repeat([[-0.5], [0.5]], 10_000, axis=0))[2]
    np.testing.assert_allclose(ends.reshape(2, -1).mean(axis=1), [0.025, 0.075], atol=0.015)


def test_the_defaults_fit_a_few_hundred_transitions(capsys):
    model, rng = fitted("Slider", 300), np.random.default_rng(0)
    assert "Fitting to 300 transitions" in capsys.readouterr().err
    real = model.saved().sample
    obs, actions = real[:, :2], rng.uniform(-1, 1, (300, 1))
    moved = (obs[:, 0] + actions[:, 0] / 10).clip(-1, 1)
    next_obs, rewards = model.predict(obs, actions)
    assert np.abs(next_obs[:, 0] - moved).mean() < 0.003
    assert np.abs(rewards + abs(moved - obs[:, 1])).mean() < 0.01


def test_a_reward_on_the_last_step_reaches_a_model_without_next_observations():
    clock = np.tile(np.arange(5.0), 40)
    arrays = {"observations": clock[:, None], "actions": np.random.default_rng(0).uniform(-1, 1, (200, 1))}
    model = mbpo_tf.fit_dynamics(
        arrays | {"rewards": 1.0 * (clock == 4), "terminals": clock == 4}, overrides=["threads=1"]
    )
    np.testing.assert_allclose(model.predict([[3], [4]], [[0], [0]])[1], [0, 1], atol=0.05)
    assert model.rollout([1], np.zeros((5, 1))).terminals.tolist() == [False, False, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_the_default_reaches_the_floor_and_is_no_worse_than_no_model(task):
    floor, tie, steps = CASES[task]
    ours, control = (score(train(task, overrides, steps), task) for overrides in ({}, NO_MODEL))
    print(f"{task}: {ours:.4g}, and {control:.4g} with no model")
    assert ours >= max(floor, control - tie)


@pytest.mark.slow
def test_a_history_makes_up_for_a_delay():
    print(reached := score(train("Delay", {"env.history": 3}), "Delay"))
    assert reached >= -12


@pytest.mark.parametrize(
    ("task", "history", "remedies"), [("Delay", 2, ["env.history=3."]), ("Delay", 3, []), ("Slider", 1, [])]
)
def test_a_delay_is_reported_once_with_its_remedy(task, history, remedies, caplog):
    train(task, {"env.history": history, "epoch_length": 1, "jit": False} | NO_MODEL, steps=1002)
    assert [message.split()[-1] for message in caplog.messages if "steps late" in message] == remedies


@pytest.mark.slow
def test_a_head_start_gives_up_a_goal_that_has_changed():
    fitted("Slider", 3000).save("model.npz")
    print(reached := score(train("MirroredSlider", {}, load_model="model.npz"), "MirroredSlider"))
    assert reached >= CASES["Slider"].floor


@pytest.mark.slow
def test_an_ending_that_only_a_skilled_policy_meets():
    limited, env = {"env.wrappers": ["known_tasks:Governor"]}, Governor(make_env("HalfCheetah-v4", {}))
    runs = [train("HalfCheetah-v4", limited | overrides, 5000) for overrides in ({}, NO_MODEL)]
    starts = mbpo_tf.load_dataset(runs[0]).observations[-1000:]
    imagined = mbpo_tf.load_dynamics(runs[0], trust=["known_tasks"]).rollout(starts, np.zeros((1, 6)))
    assert imagined.terminals.mean() < 0.05
    starts[:, 8] = 3.5
    imagined = mbpo_tf.load_dynamics(runs[0], trust=["known_tasks"]).rollout(starts, np.zeros((1, 6)))
    assert imagined.terminals[imagined.observations[:, 1, 8] > 2.5].mean() > 0.9
    ours, control = (score(run, env, steps=10_000) for run in runs)
    print(f"Governor: {ours:.4g}, and {control:.4g} with no model")
    assert ours >= control
