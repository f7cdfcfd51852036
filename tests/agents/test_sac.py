"""The agent's updates against the same equations in NumPy."""

import itertools

import numpy as np
import pytest

from helpers import assert_same_arrays, mlp
from mbpo_tf.agents.interface import Updates
from mbpo_tf.core.storage import named_arrays
from mbpo_tf.nn.backend import tf
from mbpo_tf.nn.distributions import Noise
from numpy_rl import LAYOUT, B, Rig, assert_descended, normal, q_values, random_rows, squashed


def make_agent(**settings):
    return Rig("sac", {"agent": {"alpha": 0.3, **settings}})


def sampled(actor, obs, purpose, step=0):
    mean, log_std = np.split(mlp(actor, obs), 2, axis=-1)
    return squashed(mean, log_std, normal(purpose, mean.shape, step))


def critic_loss(agent, state, rows, subset, step=0):
    config, batch = agent.config, LAYOUT.split(rows.reshape(-1, LAYOUT.width))
    next_action, log_prob = sampled(state["actor"], batch.next_obs, "next_action", step)
    value = q_values(state["targets"], batch.next_obs, next_action)[list(subset)].min(0) - config.alpha * log_prob
    target = config.reward_scale * batch.reward + config.discount * (1 - batch.terminal) * value
    errors = ((q_values(state["critics"], batch.obs, batch.action) - target) ** 2).reshape(-1, len(rows), B).mean(-1)
    per_group = config.num_critics // len(rows)
    return np.mean([errors[critic, critic // per_group] / 2 for critic in range(config.num_critics)])


def actor_loss(agent, state, rows, combine):
    obs = LAYOUT.split(rows).obs
    action, log_prob = sampled(state["actor"], obs, "action")
    prior = (-(action**2) / 2 - np.log(2 * np.pi) / 2).sum(-1) if agent.config.action_prior == "normal" else 0
    return np.mean(agent.config.alpha * log_prob - combine(q_values(state["critics"], obs, action), axis=0) - prior)


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ({}, 1),
        ({"reward_scale": 3, "discount": 0.5, "critic_layer_norm": True, "critic_lr": 0.01}, 1),
        ({"alpha": 0, "learn_alpha": False}, 1),
        ({"num_critics": 6, "target_subset": 6, "critic_groups": 2}, 2),
        ({"num_critics": 1, "target_subset": 1}, 1),
    ],
)
def test_critic_step(settings, groups):
    agent, rows = make_agent(**settings), random_rows(groups)
    before, everyone = agent.state(), range(agent.config.num_critics)
    metrics = agent.step("update_critics", rows)
    after = agent.state()
    assert float(metrics["critic_loss"]) == pytest.approx(critic_loss(agent, before, rows, everyone), rel=1e-4)
    assert_descended(before, after, "critics", lambda s: critic_loss(agent, s, rows, everyone), agent.config.critic_lr)
    for name, target in after["targets"].items():
        np.testing.assert_allclose(target, 0.995 * before["targets"][name] + 0.005 * after["critics"][name], atol=1e-6)
    assert_same_arrays(before["actor"], after["actor"])


def test_the_target_subset_is_drawn_anew_at_every_update():
    agent, rows, drawn = make_agent(num_critics=4, target_subset=2), random_rows(1), []
    for step in range(40):
        state = agent.state()
        loss = float(agent.step("update_critics", rows)["critic_loss"])
        gaps = {s: abs(critic_loss(agent, state, rows, s, step) - loss) for s in itertools.combinations(range(4), 2)}
        assert min(gaps.values()) < 1e-5
        drawn.append(min(gaps, key=gaps.get))
    assert len(set(drawn)) == 6


def test_targets_move_only_at_their_interval():
    agent, rows, moved = make_agent(target_update_interval=3), tf.constant(random_rows(1)), []
    for _ in range(6):
        before = agent.state()["targets"]["kernel_0"]
        agent.step("update_critics", rows)
        moved.append(bool((agent.state()["targets"]["kernel_0"] != before).any()))
    assert moved == [False, False, True] * 2


@pytest.mark.parametrize(
    ("settings", "combine"),
    [
        ({}, np.min),
        ({"num_critics": 3}, np.mean),
        ({"num_critics": 3, "actor_q": "min"}, np.min),
        ({"actor_q": "mean", "action_prior": "normal", "actor_lr": 0.01}, np.mean),
    ],
)
def test_actor_step(settings, combine):
    agent, rows = make_agent(**settings), random_rows()
    before = agent.state()
    metrics = agent.step("update_actor", rows)
    after = agent.state()
    assert float(metrics["actor_loss"]) == pytest.approx(actor_loss(agent, before, rows, combine), rel=1e-4)
    assert_descended(before, after, "actor", lambda s: actor_loss(agent, s, rows, combine), agent.config.actor_lr)
    assert_same_arrays(before["critics"], after["critics"])


@pytest.mark.parametrize(
    ("settings", "change"),
    [({"target_entropy": 5}, 3e-4), ({}, -3e-4), ({"target_entropy": 5, "learn_alpha": False}, 0)],
)
def test_alpha_rises_while_the_entropy_is_too_low(settings, change):
    agent = make_agent(**settings)
    agent.step("update_actor", random_rows())
    assert np.log(float(agent.algorithm.soft.alpha.value) / 0.3) == pytest.approx(change, abs=1e-6)
    assert agent.algorithm.soft.target_entropy == settings.get("target_entropy", -2)


def test_dropout_perturbs_the_critics_and_repeats_under_the_seed():
    rows = tf.constant(random_rows(1))
    plain, first, second = (
        float(make_agent(critic_dropout=p).step("update_critics", rows)["q_mean"]) for p in (0, 0.3, 0.3)
    )
    assert plain != first == second


def test_the_compiled_loop_does_the_due_steps_in_order(monkeypatch):
    due = np.array([[True, False], [True, True], [False, True], [False, False]])
    critic_rows, actor_rows = random_rows(4, 1), -random_rows(4)
    looped, by_hand = make_agent(), make_agent()
    # XLA draws other numbers from a seed than eager code does.
    monkeypatch.setattr(Noise, "normal", lambda self, _, shape: tf.fill(shape, 0.1 * tf.cast(self._step, tf.float32)))
    metrics = looped.update(Updates(due, critic_rows, actor_rows))
    by_hand.step("update_critics", critic_rows[0])
    by_hand.step("update_critics", critic_rows[1])
    actor_losses = [by_hand.step("update_actor", rows)["actor_loss"] for rows in actor_rows[1:3]]
    np.testing.assert_allclose(metrics["actor_loss"], actor_losses, rtol=1e-4)
    assert len(metrics["critic_loss"]) == 2
    expected = dict(named_arrays(by_hand.state()))
    for name, array in named_arrays(looped.state()):
        np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_numpy_actor_is_the_trained_one(normalize):
    agent, rows = make_agent(normalize_observations=normalize), 5 * random_rows() + 3
    agent.prepare(rows)
    obs = LAYOUT.split(rows).obs
    inputs = (obs - obs.mean(0)) / obs.std(0) if normalize else obs
    np.testing.assert_allclose(agent.actor().act(obs), np.tanh(mlp(agent.state()["actor"], inputs)[:, :2]), atol=1e-5)
    in_rollouts = agent.sample_actions(obs, np.random.default_rng(0))
    np.testing.assert_allclose(agent.actor().act(obs, np.random.default_rng(0)), in_rollouts, atol=1e-4)


def test_what_the_diagnostics_read():
    agent, batch = make_agent(), LAYOUT.split(random_rows())
    state = agent.state()
    expected_q = q_values(state["critics"], batch.obs, batch.action)
    np.testing.assert_allclose(agent.q_values(batch.obs, batch.action), expected_q, atol=1e-5)
    mean, log_std = np.split(mlp(state["actor"], batch.obs), 2, axis=-1)
    np.testing.assert_allclose(agent.action_stds(batch.obs), np.exp(log_std), rtol=1e-5)
    noise = np.random.default_rng(0).standard_normal(mean.shape, np.float32)
    bonuses = agent.entropy_bonuses(batch.obs, np.random.default_rng(0))
    np.testing.assert_allclose(bonuses, -0.3 * squashed(mean, log_std, noise)[1], atol=1e-4)


def test_critics_start_apart_with_glorot_weights_and_equal_targets():
    state = Rig("sac", {"agent.hidden": [256, 256]}, shaken=()).state()
    first, second = state["critics"]["kernel_1"]
    assert abs(first).max() == pytest.approx(np.sqrt(6 / 512), rel=1e-3)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    assert_same_arrays(state["critics"], state["targets"])
