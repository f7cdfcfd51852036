"""The parts that the algorithms share: the optimiser, first weights, α's cap, targets, priorities and saved state."""

import numpy as np
import pytest

from mbpo_tf.agents.interface import TD_ERRORS
from mbpo_tf.agents.offline.bcq import mixed_value
from mbpo_tf.agents.sac import max_backup_value
from mbpo_tf.config.algorithm_sections import OptimizerConfig
from mbpo_tf.config.algorithms import is_read
from mbpo_tf.core.storage import named_arrays
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.distributions import action_log_prob
from mbpo_tf.nn.layers import new_weight
from mbpo_tf.nn.optimizer import Optimizer
from numpy_rl import (
    LAYOUT,
    LONG_STEPS,
    B,
    Rig,
    assert_logged,
    assert_sgd_step,
    backup,
    gaussian,
    log_density,
    normal,
    q_values,
    random_rows,
    squashed,
    td_losses,
    with_extras,
)


def descent(steps, **settings):
    """The moves [steps, 2] of two variables that start at 1 and 2, with gradients 3 and −4, at a rate of 0.1."""
    layer = keras.Layer()
    x, y = new_weight(layer, "x", np.array(1.0)), new_weight(layer, "y", np.array(2.0))
    optimizer, path = Optimizer([x, y], 0.1, OptimizerConfig(**{"kind": "sgd", **settings})), [(1, 2)]
    for _ in range(steps):
        with optimizer.tape() as tape:
            loss = 3 * x.value - 4 * y.value
        assert float(optimizer.step(tape, loss)) == 5
        path.append((float(x.value), float(y.value)))
    return np.diff(path, axis=0)


@pytest.mark.parametrize(
    ("settings", "moves"),
    [
        ({"momentum": 0.5}, [(-0.3, 0.4), (-0.45, 0.6), (-0.525, 0.7)]),
        ({"clip": "norm"}, [(-0.06, 0.08)]),
        ({"clip": "norm", "clip_at": 6}, [(-0.3, 0.4)]),
        ({"clip": "value", "clip_at": 3.5}, [(-0.3, 0.35)]),
        ({"weight_decay": 0.5}, [(-0.35, 0.3)]),
        ({"weight_decay": 1, "clip": "value"}, [(-0.2, -0.1)]),
        ({"kind": "adam", "weight_decay": 3}, [(-0.1, -0.1)]),
    ],
    ids=str,
)
def test_optimiser_steps(settings, moves):
    np.testing.assert_allclose(descent(len(moves), **settings), moves, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "cosine", "decay_updates": 3}, [1, 0.7525, 0.2575, 0.01, 0.01, 0.01]),
        ({"schedule": "steps", "milestones": [4, 1], "decay": 0.5, "decay_updates": 2}, [1, 0.5, 0.5, 0.5, 0.25, 0.25]),
    ],
)
def test_learning_rate_schedules(settings, factors):
    np.testing.assert_allclose(descent(6, **settings)[:, 0] / -0.3, factors, rtol=1e-3)


@pytest.mark.parametrize(("settings", "critic_lr"), [({}, 3e-4), ({"optimizer.scheduled": "both"}, 3e-4 * 0.505)])
def test_combo_decays_only_its_actors_rate_over_the_run(settings, critic_lr):
    agent = Rig("combo", settings)
    for part in ("actor_optimizer", "critic_optimizer"):
        agent.assign(part, iteration=500_000)
    metrics = agent.stepped("update", random_rows(1))[1]
    assert [float(metrics["actor_lr"]), float(metrics["critic_lr"])] == pytest.approx([1e-4 * 0.505, critic_lr], 1e-4)
    agent.assign("actor_optimizer", iteration=1_000_000)
    assert float(agent.stepped("update", random_rows(1))[1]["actor_lr"]) == pytest.approx(1e-4)  # for fine-tuning


def test_only_the_heads_start_small():
    state = Rig("adaptive-cql", {"agent.hidden": [64, 64], "agent.critic_head_scale": 0.02}, shaken=()).state()
    for part, scale in (("actor", 3e-3), ("critics", 0.02), ("targets", 0.02)):
        assert 0.9 * scale < abs(state[part]["kernel_2"]).max() <= scale
        assert 0 < abs(state[part]["bias_2"]).max() <= scale
        assert abs(state[part]["kernel_1"]).max() > 0.2


@pytest.mark.parametrize(("target_entropy", "alpha"), [(5, 1), (-9, np.exp(-0.1))])
def test_mopos_alpha_falls_but_never_passes_one(target_entropy, alpha):
    agent = Rig("mopo", {"agent.alpha": 3, "agent.alpha_lr": 0.1, "agent.target_entropy": target_entropy})
    assert_logged(agent.stepped("update_actor", random_rows())[1], alpha=1)
    assert float(agent.algorithm.soft.alpha.value) == pytest.approx(alpha, rel=1e-4)


def test_the_policys_log_std_is_clipped():
    agent = Rig("sac", {})
    agent.assign("actor", bias_2=np.array([[0, 0, -50.0, 50.0]]))
    obs = LAYOUT.split(random_rows()).obs
    for log_std in (agent.algorithm.policy.gaussian(obs)[1], agent.actor().gaussian(obs)[1]):
        np.testing.assert_array_equal(log_std, [[-20, 2]] * B)


def test_targets_from_two_critics_that_prefer_different_candidates():
    q = tf.constant([[[8.0], [1.0]], [[0.0], [3.0]]])
    assert float(max_backup_value(q)[0]) == 3
    assert float(mixed_value(q)[0]) == 2


def test_an_action_on_a_bound_has_a_finite_density():
    action, mean, log_std = np.float32([[[1, -1], [0.3, 1]], [[0.5, 0], [1, 2]], [[1, 2], [-1, 1]]])
    np.testing.assert_allclose(action_log_prob(action, mean, log_std), log_density(action, mean, log_std), rtol=3e-3)


@pytest.mark.parametrize("groups", [1, 2])
def test_priorities_are_unweighted_errors_and_importance_weights_the_loss(groups):
    options = {"priority": True, "importance_exponent": 1, "num_critics": 4, "target_subset": 4, "backup": "plain"}
    agent = Rig("sac", LONG_STEPS | {"agent": options | {"critic_groups": groups, "ignore_terminals": True}})
    rows, importance = random_rows(groups), np.random.default_rng(0).random((groups, B))
    before, metrics, after = agent.stepped("update_critics", with_extras(rows, importance=importance))

    batch = LAYOUT.split(rows.reshape(groups * B, -1))._replace(terminal=0)
    action = squashed(*gaussian(before["actor"], batch.next_obs), normal("next_action", (groups * B, 2)))[0]
    target = backup(batch, q_values(before["targets"], batch.next_obs, action).min(0))
    sees = np.kron(np.eye(groups), np.ones((4 // groups, B)))
    errors = (q_values(before["critics"], batch.obs, batch.action) - target) ** 2
    np.testing.assert_allclose(metrics[TD_ERRORS], np.average(errors, 0, sees), rtol=1e-3, atol=1e-6)
    weights = groups * sees * importance.ravel()
    assert_sgd_step(before, after, "critics", lambda s: td_losses(s["critics"], batch, target, weights).sum() / 2)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("cql", {"cql.lagrange_threshold": 1, "cql.rule": "mean_scale"}),
        ("adaptive-cql", {"cql.rule": "learned", "optimizer.kind": "sgd", "optimizer.momentum": 0.9}),
        ("bear", {"vae.hidden": [8]}),
        ("kl-control", {}),
        ("ql-cvae", {"vae.hidden": [8]}),
    ],
)
def test_the_saved_state_is_all_that_an_update_depends_on(algo, settings):
    agent, rows = Rig(algo, settings), with_extras(random_rows(1))
    start = agent.state()

    def two_updates():
        for _ in range(2):
            for update in ["update"] if "cql" in algo else ["update_critics", "update_actor"]:
                agent.step(update, rows)
        return dict(named_arrays(agent.state()))

    first = two_updates()
    agent.restore(start)
    np.testing.assert_equal(two_updates(), first)


@pytest.mark.parametrize(("algo", "is_guided"), [("sac", True), ("cql", True), ("kl-control", False)])
def test_the_explore_keys_act_only_on_the_algorithms_that_read_them(algo, is_guided):
    agent, obs = Rig(algo, {"explore.candidates": 5, "explore.std_scale": 3}), LAYOUT.split(random_rows()).obs
    plain, explored = (actor.act(obs, np.random.default_rng(0)) for actor in (agent.actor(), agent.explorer()))
    assert (plain != explored).any() == is_guided == is_read("explore.candidates", algo)
