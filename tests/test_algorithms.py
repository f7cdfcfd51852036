"""The suite that every row of the algorithm table must pass."""

from pathlib import Path

import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, tiny_config
from mbpo_tf.experiment.algorithms import ALGORITHMS
from mbpo_tf.experiment.scoring import score_policy

SETTINGS = {
    "steps": 700,
    "env.termination": "never",
    "agent.critic_utd": 4,
    "agent.actor_lr": 3e-3,
    "agent.critic_lr": 3e-3,
    "agent.alpha": 0.1,
    "agent.discount": 0.9,
    "agent.tau": 0.02,
    "model.lr": 5e-3,
    "eval.episodes": 5,
}


@pytest.fixture(scope="module", params=ALGORITHMS)
def trained(request, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    return mbpo_tf.train(tiny_config("toy_tasks:Line-v0", SETTINGS, algo=request.param, out=out))


def test_it_learns_a_small_task(trained):
    assert trained.metrics[-1]["eval/return_mean"] > -3


def test_it_repeats_under_its_seed_and_resumes_exactly(trained):
    # From the saved config; cut in the middle of an episode, an epoch and a refit period; then extended.
    shorter = mbpo_tf.train(mbpo_tf.load_config(trained.path / "config.yaml", steps=333, out="again"))
    assert [row["env_steps"] for row in shorter.metrics] == [300, 333]
    assert_same_run(trained, mbpo_tf.resume("again", steps=700))


def test_the_reloaded_policy_acts_as_in_training(trained):
    score = score_policy(trained, None, episodes=5, seed=0, max_steps=None)
    assert score["return_mean"] == trained.metrics[-1]["eval/return_mean"]

    policy, obs = mbpo_tf.load_policy(Path(trained, "policy.npz")), np.array([[-0.8], [0.8]])
    left, right = policy.act(obs)[:, 0]
    assert -1 <= right < 0 < 2 < left <= 3  # towards the origin, in the environment's units
    np.testing.assert_allclose(policy.act(obs[0]), [left], atol=1e-6)
