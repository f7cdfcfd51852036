"""The two ways in which a run limits its use of the model."""

import numpy as np
import pytest

import mbpo_tf
from helpers import WithoutUpdates, tiny_config
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics import refits
from mbpo_tf.dynamics.model import Sample
from mbpo_tf.dynamics.ruled_model import ModelStep
from mbpo_tf.rollouts import Rollouts


@pytest.mark.parametrize(("error", "ratio"), [(None, 0.5), (1e-4, 0.1), (0.01, 0.1), (0.1, 0.5), (1, 0.9), (5, 0.9)])
def test_the_auto_ratio(error, ratio):
    config = RolloutConfig(real_ratio="auto", auto_errors=(0.01, 1), auto_ratios=(0.1, 0.9))
    assert refits.real_ratio(config, error) == pytest.approx(ratio)
    assert refits.real_ratio(RolloutConfig(real_ratio=0.3), error) == 0.3


@pytest.mark.parametrize(("latest", "smoothed"), [(0.32, 0.02), (1e9, 0.01**0.8), (np.nan, 0.01**0.8)])
def test_one_surprise_moves_the_estimate_only_so_far(latest, smoothed):
    assert refits.smoothed_error(0.01, latest) == pytest.approx(smoothed)


def test_the_relative_error_leaves_constant_targets_out():
    expected = {"fresh_mse": 13 / 3, "fresh_relative_error": (2 / 4 + 2 / 20) / 2}
    assert refits.fresh_errors(np.array([2, 2, 9]), np.array([4, 20, 0])) == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_rounding_is_not_variance_but_a_small_real_change_is(scale):
    clock = scale * np.arange(1001) / 1000
    states = np.column_stack([clock, scale * (1 + 1e-5 * (np.arange(1001) % 2))]).astype(np.float32)
    real = Batch(states[:-1], None, np.full(1000, 0.1, np.float32), states[1:], None, None)
    assert real.target_variances() == pytest.approx([0, 0, (1e-5 * scale) ** 2], rel=0.02, abs=0)


def fit_only(task, **model):
    """The logged rows of a run whose agent does not learn, and the real ratio of each update."""
    settings = {"rollout.real_ratio": "auto", "env.termination": "never", "log.q_bias_every": None}
    model |= {"lr": 5e-3, "max_steps": 300, "patience": 100, "normalize_targets": True}
    idle = WithoutUpdates()
    return mbpo_tf.train(tiny_config(f"toy_tasks:{task}-v0", {**settings, "model": model}), [idle]).metrics, idle.ratios


@pytest.mark.parametrize(("task", "ratio"), [("Line", 0.05), ("Noisy", 0.95)])
def test_batches_follow_the_models_quality(task, ratio):
    rows, used = fit_only(task)
    assert (used[0], used[-1], rows[-1]["model/real_ratio"]) == (0.5, ratio, ratio)


def test_a_clock_does_not_count_against_the_model():
    rows, _ = fit_only("Clocked", hidden_dim=64)
    assert rows[-1]["model/fresh_relative_error"] < 0.2  # its rounding, as one target in three, would add 1/3


class Outward:
    """Both model and agent: x grows by one a step, and the members disagree by x."""

    def sample_actions(self, obs, rng):
        return np.zeros((len(obs), 1))

    def step(self, obs, action, rng, deterministic, disagreement):
        spread = np.hstack([1000 * obs, obs]) if disagreement else None
        return ModelStep(obs + 1, obs[:, 0], np.zeros(len(obs), bool), Sample(None, disagreement=spread))


@pytest.mark.parametrize(("factor", "farthest", "disputed"), [(None, 109, 0), (1, 95, 14), (1.1, 104, 5)])
def test_each_rollout_stops_where_the_members_disagree(factor, farthest, disputed):
    pool, starts = ReplayBuffer(Layout(1, 1), 2000), np.arange(101.0)[:, None]
    config = RolloutConfig(max_disagreement=factor and factor + 1e-6)
    counts = Rollouts(Outward(), pool, config).roll_out(Outward().sample_actions, starts, 10, None)
    assert (pool.rows()[:, 0].max(), counts["disputed"]) == (farthest, disputed)
    assert counts["stored"] == sum(min(10, max(farthest + 1 - start, 0)) for start in range(101))
