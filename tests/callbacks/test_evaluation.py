"""Evaluation episodes and the choice of the best policy. The policies are scripted, so nothing is compiled."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from helpers import WithoutUpdates, tiny_config
from mbpo_tf.cli.progress import Display
from mbpo_tf.policies.actors import TanhGaussianActor
from mbpo_tf.policies.evaluation import Starts

USUAL = [Starts.USUAL.seed(0, episode) for episode in range(2)]


class Lottery(gym.Env):
    """One step, which pays the action. On the run's usual episodes a negative action has the luck to pay double."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    steps = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.is_usual = seed in USUAL
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Lottery.steps += 1
        reward = -2 * action[0] if self.is_usual and action[0] < 0 else action[0]
        return np.zeros(1, np.float32), float(reward), False, True, {"cost": float(action[0] > 0.8)}


gym.register("Lottery-v0", Lottery)


class Scripted(WithoutUpdates):
    """The policy of each epoch of 5 steps takes one constant action."""

    def __init__(self, actions, stop_at=None):
        self.actions, self.stop_at = actions, stop_at

    def on_start(self, learner):
        super().on_start(learner)
        learner.agent.actor = self.actor

    def actor(self):
        action = self.actions[(self.learner.env_steps - 1) // 5]
        network = {"kernel_0": np.zeros((1, 2), "f"), "bias_0": np.array([[np.arctanh(action), 0]], "f")}
        return TanhGaussianActor(network, {"mean": np.zeros(1, "f"), "std": np.ones(1, "f")}, None)

    def on_epoch_end(self, learner, metrics):
        if learner.env_steps == self.stop_at:
            learner.stop()


def train(actions, stop_at=None, env="Lottery-v0"):
    settings = {"warmup_steps": 0, "epoch_length": 5, "eval.episodes": 2, "log.q_bias_every": None}
    config = tiny_config(env, settings, algo="sac", steps=5 * len(actions), out="run")
    return mbpo_tf.train(config, [Scripted(actions, stop_at)])


def action_of(name):
    return pytest.approx(mbpo_tf.load_policy(Path("run", name)).act([0])[0], abs=1e-6)


def closing_words(run, capsys):
    display = Display()
    display._has_task, display._config = True, mbpo_tf.load_config("run/config.yaml")
    display.finished(run)
    return capsys.readouterr().out


def test_an_unchanged_policy_scores_the_same_in_every_epoch():
    rows = train([0.1] * 3, env="toy_tasks:Line-v0").metrics
    assert len(rows) == 3
    assert len({row["eval/return_mean"] for row in rows}) == 1
    assert rows[0]["eval/return_std"] > 0


def test_a_lucky_policy_is_neither_kept_as_the_best_nor_recommended_nor_flattered(capsys, mbpo):
    run = train([-0.5, 0.2])
    assert [row["eval/return_mean"] for row in run.metrics] == pytest.approx([1, 0.2])
    assert (action_of("candidate_policy.npz"), action_of("best_policy.npz")) == (-0.5, 0.2)
    assert "best_policy" not in closing_words(run, capsys)
    assert json.loads(mbpo("eval run/candidate_policy.npz --json")[1])["return_mean"] == pytest.approx(-0.5)


def test_eval_prints_a_tiny_return_with_its_digits(mbpo):
    train([1.1e-4])
    assert "return 0.00011 ± " in mbpo("eval run")[1]


@pytest.mark.parametrize(("actions", "stop_at"), [([0.7, 0.2], None), ([0.7, 0.2, 0.9], 10)])
def test_an_earlier_policy_that_wins_on_fresh_episodes_is_the_best(capsys, monkeypatch, actions, stop_at):
    monkeypatch.setattr(Lottery, "steps", 0)
    run = train(actions, stop_at)
    assert action_of("best_policy.npz") == 0.7
    assert "step 5 beat the last one on fresh episodes, 0.7 against 0.2: run/best_policy" in closing_words(run, capsys)
    assert run.metrics[-1]["all_env_steps"] == Lottery.steps == 1 + 10 + 2 * 2 + 2 * 4  # with the trial step


def test_a_last_policy_over_the_cost_limit_loses_and_its_true_return_is_given(capsys, monkeypatch):
    # As under cost_limit=0.5, which itself would need a model.
    monkeypatch.setattr("mbpo_tf.callbacks.evaluation._is_within_limit", lambda learner, cost: cost <= 0.5)
    run = train([0.2, 0.9])
    assert action_of("best_policy.npz") == 0.2
    assert "but kept to the limit on fresh episodes, 0.2 against 0.9" in closing_words(run, capsys)


def test_an_extended_run_takes_its_verdict_back_until_it_ends_again():
    train([0.7, 0.2])
    seen = []
    callbacks = [Scripted([0.7, 0.2, 0.1, 0.3]), lambda row: seen.append(action_of("best_policy.npz"))]
    mbpo_tf.resume("run", callbacks, steps=20)
    assert seen == [0.1, 0.7]
