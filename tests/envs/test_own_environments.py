"""Tasks that the library has never heard of."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import mbpo_tf
from helpers import WithoutUpdates, tiny_config
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.termination import TerminalModel
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.rules import FlagCounts
from mbpo_tf.envs.structures import describe, flatten
from mbpo_tf.envs.task import Task
from mbpo_tf.runs.metrics import read_metrics

NESTED = Dict(b=Tuple([Discrete(3, start=-1), Box(0, 1, (2, 3))]), a=MultiDiscrete([2, 4]), c=MultiBinary(2))


@pytest.mark.parametrize("space", [NESTED, Discrete(4), Box(0, 1, ()), Box(0, 1, (1, 5))])
def test_observations_flatten_as_gymnasium_does(space):
    batches = gym.vector.utils.batch_space(space, 4)
    batches.seed(0)
    batch, structure = batches.sample(), json.loads(json.dumps(describe(space)))
    rows = list(gym.vector.utils.iterate(batches, batch))
    expected = [gym.spaces.flatten(space, row) for row in rows]
    np.testing.assert_allclose([flatten(structure, row) for row in rows], expected)
    np.testing.assert_allclose(flatten(structure, batch), expected)


def test_a_task_with_dict_observations_a_known_reward_and_no_known_termination():
    overrides = {"env.kwargs.edge": 1.2, "env.reward": "toy_tasks:distance_cost", "model.lr": 5e-3}
    overrides["warmup_steps"] = 1000  # the scores are of unseen steps, so both edges must have been met before
    run = mbpo_tf.train(tiny_config("toy_tasks:Ledge-v0", overrides, utd=0.1, steps=1300))
    assert run.metrics[-1]["model/termination_precision"] > 0.6
    assert run.metrics[-1]["model/termination_recall"] > 0.6

    newest = max((run.path / "checkpoint").glob("model-*"))
    imagined = Layout(3, 1).split(np.load(newest))
    np.testing.assert_array_equal(imagined.reward, -abs(imagined.next_obs[:, -1]))
    assert imagined.terminal.any()
    assert (imagined.terminal == (abs(imagined.next_obs[:, -1]) > 1.2)).mean() > 0.97

    obs = {"side": 1, "x": np.array([0.7])}
    policy = mbpo_tf.load_policy(run)
    np.testing.assert_array_equal(policy.act(obs), policy.act([0, 1, 0.7]))
    env = mbpo_tf.load_dynamics(run).as_env(deterministic=True)
    for x, ends in [(0.7, False), (1.15, True)]:  # by the stored rule
        env.reset(seed=0, options={"observation": {"side": 1, "x": [x]}})
        assert env.step(np.array([2.5]))[2] == ends


def test_hoppers_rule_can_be_learned_from_its_flags():
    task, pool = Task(make_env("Hopper-v4", {})), ReplayBuffer(Layout(11, 3), 8000)
    pool.add(pool.layout.pack(collect(task, None, 5000, seed=0)))
    learned, new = TerminalModel(pool.layout), collect(task, None, 3000, seed=1)
    assert not learned(new.obs, new.action, new.next_obs).any()
    learned.fit(pool)
    counts = FlagCounts.of(learned(new.obs, new.action, new.next_obs) > 0.5, new.terminal)
    pool.add(pool.layout.pack(new))
    assert min(counts.precision, counts.recall, *learned.fit(pool, fresh=3000).values()) > 0.85


def test_flag_counts():
    counts = FlagCounts.of(np.array([1, 1, 1, 1, 0, 0], bool), np.array([1, 0, 0, 0, 1, 0]))
    assert (counts.precision, counts.recall) == (0.25, 0.5)
    assert str(counts) == "misses 1 of the 2 real terminations in 6 steps, and invents 3"


def test_the_real_steps_overrule_a_wrong_built_in_rule(caplog):
    def ends_early():
        env = make_env("Hopper-v4", {})
        step = env.unwrapped.step

        def wrapped(action):
            obs, reward, fell, *_ = step(action)
            return obs, reward, fell or obs[1] < -0.03, False, {}

        env.unwrapped.step = wrapped
        return env

    config = tiny_config(None, {"eval.episodes": 0, "log.q_bias_every": None}, steps=700)
    run = mbpo_tf.train(config, WithoutUpdates(), env_factory=ends_early)
    assert caplog.text.count("The termination rule disagrees with the real steps") == 1
    real, model = mbpo_tf.load_dataset(run), mbpo_tf.load_dynamics(run, "Hopper-v4")
    chances = model.with_rules().termination(real.observations, real.actions, real.next_observations)
    assert chances[real.terminals].mean() > 0.8 > 0.05 > chances[~real.terminals].mean()


class Fenced(gym.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, abs(obs[2]) > 3, truncated, info


def test_a_loaded_model_keeps_endings_that_the_built_in_rule_lacks():
    settings = {"env.wrappers": [f"{__name__}:Fenced"], "env.termination": "learned", "log.q_bias_every": None}
    settings |= {"warmup_steps": 400, "eval.episodes": 0}
    run = mbpo_tf.train(tiny_config("Pendulum-v1", settings, steps=401), WithoutUpdates())
    real, model = mbpo_tf.load_dataset(run), mbpo_tf.load_dynamics(run, trust=[__name__])
    chances = model.with_rules().termination(real.observations, real.actions / 2, real.next_observations)
    assert chances[real.terminals].mean() > 0.8 > 0.05 > chances[~real.terminals].mean()


def test_a_rule_is_checked_further_back_if_episodes_are_long(caplog, short_fits, monkeypatch):
    monkeypatch.setattr("mbpo_tf.dynamics.refits.AUDITED_STEPS", 50)
    env = make_env("toy_tasks:Line-v0", {})
    config = tiny_config(None, {"env.termination": "never", "warmup_steps": 50})
    learner = mbpo_tf.Learner(config, env.observation_space, env.action_space)
    WithoutUpdates().on_start(learner)
    for step in range(260):
        learner.observe([step % 60 / 60], [1.0], 0.0, [(step % 60 + 1) / 60], step % 60 == 59, False)
        learner.learn()
    assert "misses 3 of the 3 real terminations" in caplog.text


def test_episodes_that_are_cut_for_want_of_a_time_limit_are_shown(mbpo):
    settings = "--steps 40 warmup_steps=20 epoch_length=10 learning=between_episodes eval.episodes=0"
    status, out, _ = mbpo(f"train --env toy_tasks:EndlessLine-v0 --algo sac --preset debug --out run {settings}")
    assert (status, "some are cut short" in out) == (0, True)
    assert read_metrics(Path("run/metrics.jsonl"))[0]["train/cut_share"] == 1


def test_a_rule_is_checked_for_the_whole_run(caplog, short_fits):
    env = make_env("toy_tasks:Line-v0", {})
    config = tiny_config(None, {"env.termination": "never", "warmup_steps": 50})
    learner = mbpo_tf.Learner(config, env.observation_space, env.action_space)
    WithoutUpdates().on_start(learner)
    for step, x in enumerate(np.random.default_rng(0).uniform(0, 1, 300)):
        x += step >= 200  # it takes skill to get this far
        learner.observe([x], [1], 0, [x], x > 1.5, False)
        learner.learn()
        assert learner.model.env.learns_termination == (step >= 249)
    assert caplog.text.count("The termination rule disagrees") == 1


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("Hopper-v4", 0, ["11 from a Box", "3, from -1 to 1", "Repeats       yes", "built-in rule misses 0 of the"]),
        ("--env Ant-v5", 0, ["105 from a Box, of which the first 27 are kept"]),
        (
            "toy_tasks:Unrepeatable-v0",
            0,
            ["Repeats       NO", "1, from -1 to 3", "will be learned from the real flags"],
        ),
        ("toy_tasks:EndlessLine-v0", 0, ["Time limit    none"]),
        ("toy_tasks:AwkwardReach-v0 --preset paper", 0, ["constant", "set agent.normalize_observations=true"]),
        ("toy_tasks:Ledge-v0 env.reward=toy_tasks:distance_cost", 0, ["3 from a Dict", "distance_cost is off by 0"]),
        ("Hopper-v4 env.termination=never", 2, ["The termination rule disagrees", "and invents 0"]),
        ("Hopper-v4 env.reward=toy_tasks:distance_cost", 2, ["The reward rule disagrees"]),
    ],
)
def test_check_env(mbpo, arguments, status, expected):
    result = mbpo(f"check-env {arguments} --steps 300")
    assert result[0] == status
    assert [text for text in expected if text not in result[1] + result[2]] == []
