"""CQL, COMBO and the adaptive weights against the same equations in NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

from mbpo_tf.agents.offline.cql_weights import PenaltyWeight, Weighing
from mbpo_tf.config.algorithm_sections import CqlConfig
from mbpo_tf.nn.backend import tf
from numpy_rl import (
    LAYOUT,
    LONG_STEPS,
    RATE,
    B,
    Rig,
    assert_logged,
    assert_sgd_step,
    assert_tracked,
    gaussian,
    log_density,
    moved,
    normal,
    q_values,
    random_rows,
    squashed,
    stats,
    td_losses,
    uniform,
    with_extras,
)

ROWS = random_rows(1)
BATCH = LAYOUT.split(ROWS[0])
TO_GO, Q_TARGET, IMPORTANCE = np.random.default_rng(4).uniform([[-2], [-6], [0]], [[6], [6], [1]], (3, B))
EPISODE_RETURNS, ROW_RETURNS = np.float32([-1, 1, 2, 10]), np.float32([0, 0.5, 4])
DATA = SimpleNamespace(discounted_returns=lambda per_row: ROW_RETURNS if per_row else EPISODE_RETURNS)
ALPHA_RATE, SAMPLES = 0.3, 3

# What the presets are meant to hold. A case's settings go on top of these, and into the agent's config.
SHARED = {
    "cql.weight": 5,
    "cql.version": 3,
    "cql.temperature": 1,
    "cql.rule": "fixed",
    "cql.data_ratio": 1,
    "agent.alpha": 1,
    "agent.backup": "plain",
    "agent.target_entropy": -2,
    "agent.reward_scale": 1,
    "rollout.real_ratio": 1,
}
PRESETS = {
    "cql": SHARED | {"cql.order": "simultaneous", "cql.cloning_updates": 40_000},
    "adaptive-cql": SHARED | {"cql.order": "critics_first", "agent.alpha": 0.2},
    "combo": SHARED | {"cql.order": "actor_first", "cql.weight": 0.5, "rollout.real_ratio": 0.5},
}


def make_agent(algo, settings):
    small = {"cql.samples": SAMPLES, "agent.alpha_lr": ALPHA_RATE}
    return Rig(algo, LONG_STEPS | small | settings, DATA, shaken=("targets", "critics", "actor"))


def chosen_noise(options, actor, critics, obs, purpose):
    """One draw, or the best of several under the first critic."""
    if not options.get("explore.in_updates"):
        return normal(purpose, (B, 2))
    draws = normal(purpose, (options["explore.candidates"], B, 2))
    return draws[q_values(critics, obs, squashed(*gaussian(actor, obs), draws)[0])[0].argmax(0), np.arange(B)]


def next_value(options, state, alpha):
    """V(s′), and the targets' Q behind it."""
    policy = gaussian(state["actor"], BATCH.next_obs)
    if options["agent.backup"] == "max":
        q = q_values(state["targets"], BATCH.next_obs, squashed(*policy, normal("next_action", (10, B, 2)))[0])
        return q.max(1).min(0), q
    noise = chosen_noise(options, state["actor"], state["critics"], BATCH.next_obs, "next_action")
    action, log_prob = squashed(*policy, noise)
    q = q_values(state["targets"], BATCH.next_obs, action)
    return q.min(0) - (options["agent.backup"] == "soft") * alpha * log_prob, q


def row_weights(options, error, first_q):
    q, ratio, scale = first_q.mean(), options.get("cql.rule_ratio", 1), options["agent.reward_scale"]
    if options.get("cql.learned_step") == "per_row":
        return np.maximum(5 + first_q - Q_TARGET, 0.5)
    return {
        "fixed": options["cql.weight"],
        "identity": ratio * error,
        "sqrt": np.sqrt(error),
        "q_value": abs(q),
        "q_value_square": ratio * q**2,
        "q_value_inverse": 1,
        "mean_scale": 5,
        "percentage": 1,
        "learned": 5 + options.get("cql.learned_rate", 1e-4) * (q - scale * np.median(EPISODE_RETURNS)),
    }[options["cql.rule"]] * np.ones(B)


def data_weights(options, weights):
    kappa = options["cql.data_ratio"]
    if options.get("cql.data_by_return"):
        returns = ROW_RETURNS if options.get("cql.returns") == "rows" else EPISODE_RETURNS
        g, contrast = np.maximum(TO_GO / returns.mean(), 0), options.get("cql.return_contrast", 1)
        kappa = kappa * np.where(g > 1, g * contrast, g / contrast)
    return kappa * options.get("cql.data_weight", weights) * np.ones(B)


def critics_step(options, state, alpha):
    """The critics' loss as a function of their weights, with all else held at `state`, and what is logged."""
    value, next_q = next_value(options, state, alpha)
    goes_on = 1 if options.get("agent.ignore_terminals") else 1 - BATCH.terminal
    target = options["agent.reward_scale"] * BATCH.reward + 0.99 * goes_on * value
    importance = IMPORTANCE if options.get("agent.importance_exponent") else 1
    q = q_values(state["critics"], BATCH.obs, BATCH.action)
    error = np.mean((q - target) ** 2)
    log = {"td_error": error, **stats(target=target, next_value=value, next_q=next_q[0], q1_data=q[0])}
    if options.get("cql.online"):
        return lambda s: td_losses(s["critics"], BATCH, target, importance), log

    real = round(B * options["rollout.real_ratio"])
    first = real if options.get("cql.penalty_states") == "model" else 0
    obs, shape = BATCH.obs[first:], (SAMPLES, B - first, 2)
    current = squashed(*gaussian(state["actor"], obs), normal("current", shape))
    following = squashed(*gaussian(state["actor"], BATCH.next_obs[first:]), normal("following", shape))
    actions = np.concatenate([uniform("uniform", shape), current[0], following[0]])
    densities = np.concatenate([np.full(shape[:2], np.log(1 / 4)), current[1], following[1]])
    down, temperature = row_weights(options, error, q[0]), options["cql.temperature"]
    up = data_weights(options, down)

    def penalties(critics):
        sampled, data = q_values(critics, obs, actions), q_values(critics, BATCH.obs, BATCH.action)
        logits = sampled - densities if options["cql.version"] == 3 else np.hstack([sampled, data[:, None, first:]])
        highest = temperature * np.log(np.exp(logits / temperature).sum(1))
        return (down[first:] * highest).mean(-1) - (up * data)[:, :real].mean(-1)

    threshold, start = options.get("cql.lagrange_threshold"), penalties(state["critics"])
    multiplier = 1 if threshold is None else np.exp(state["lagrange"]["log_value"])
    excess = start - (threshold or 0)
    balance = {
        "q_value_inverse": 2.5 / abs(q[0].mean()),
        "percentage": 0.1 * np.mean((q[0] - target) ** 2) / (abs(multiplier * excess[0]) + 1e-7),
    }.get(options["cql.rule"], 1)

    log |= {"penalty_weight": down.mean(), "penalty_balance": balance}
    for k, sampled in enumerate(q_values(state["critics"], obs, actions), 1):
        names = (f"q{k}_uniform", f"q{k}_current", f"q{k}_following")
        log |= stats(**dict(zip(names, np.split(sampled, 3), strict=True)))
        log |= {f"q{k}_penalty": start[k - 1], f"q{k}_sampled_std": sampled.std(0).mean()}
    if threshold is not None:
        log |= {"lagrange": multiplier, "lagrange_loss": -multiplier * excess.mean()}

    def losses(s):
        penalty = multiplier * (penalties(s["critics"]) - (threshold or 0))
        return td_losses(s["critics"], BATCH, target, importance) + balance * penalty

    return losses, log


def assert_update(algo, settings, agent=None):
    """One whole update: every loss and its gradient, with the weights and the α that its order prescribes."""
    options, agent = PRESETS[algo] | settings, agent or make_agent(algo, settings)
    rows = with_extras(ROWS, return_to_go=TO_GO, q_target=Q_TARGET, importance=IMPORTANCE)
    before, metrics, after = agent.stepped("update", rows)
    order, learns_alpha = options["cql.order"], options.get("agent.learn_alpha", True)

    judges = (after if order == "critics_first" else before)["critics"]
    noise = chosen_noise(options, before["actor"], judges, BATCH.obs, "action")
    mean, log_std = gaussian(before["actor"], BATCH.obs)
    log_prob = squashed(mean, log_std, noise)[1]
    shortfall, old_alpha = log_prob.mean() + options["agent.target_entropy"], options["agent.alpha"]
    new_alpha = old_alpha * np.exp(learns_alpha * ALPHA_RATE * np.sign(shortfall))
    assert float(agent.algorithm.soft.alpha.value) == pytest.approx(new_alpha, rel=1e-4)
    assert_logged(metrics, alpha_loss=-np.log(old_alpha) * shortfall * learns_alpha)

    def actor_loss(state):
        policy = gaussian(state["actor"], BATCH.obs)
        action, log_prob = squashed(*policy, noise)
        is_cloning = options.get("cql.cloning_updates")
        gain = log_density(BATCH.action, *policy) if is_cloning else q_values(judges, BATCH.obs, action).min(0)
        return np.mean((new_alpha if order == "simultaneous" else old_alpha) * log_prob - gain)

    assert_logged(metrics, actor_loss=actor_loss(before), **stats(log_prob=log_prob, mu=mean, log_std=log_std))
    assert_sgd_step(before, after, "actor", actor_loss)

    seen = before | {"actor": (after if order == "actor_first" else before)["actor"]}
    losses, log = critics_step(options, seen, old_alpha if order == "critics_first" else new_alpha)
    each = {f"q{k}_loss": loss for k, loss in enumerate(losses(before), 1)}
    assert_logged(metrics, critic_loss=losses(before).sum(), **each, **log)
    assert_sgd_step(before, after, "critics", lambda state: losses(state).sum())
    assert_tracked(before, after, "targets", "critics")
    return before, metrics, after


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("cql", {}),
        ("cql", {"cql.cloning_updates": 0, "agent.backup": "soft", "cql.temperature": 2, "agent.reward_scale": 3}),
        ("cql", {"cql.version": 2, "cql.temperature": 0.5, "agent.backup": "max", "agent.learn_alpha": False}),
        ("cql", {"cql.cloning_updates": 0, "agent.num_critics": 1, "agent.ignore_terminals": True}),
        ("adaptive-cql", {"agent.backup": "soft", "agent.target_entropy": 0, "agent.num_critics": 3}),
        ("adaptive-cql", {"explore.in_updates": True, "explore.candidates": 4, "agent.backup": "soft"}),
        ("adaptive-cql", {"agent.priority": True, "agent.importance_exponent": 1}),
        ("combo", {}),
        ("combo", {"cql.penalty_states": "model", "rollout.real_ratio": 0.25, "agent.backup": "soft"}),
        ("combo", {"cql.penalty_states": "model", "cql.version": 2, "agent.target_entropy": 5}),
    ],
    ids=str,
)
def test_update(algo, settings):
    before, _, after = assert_update(algo, settings)
    assert moved(before, after) - {"alpha"} == {"actor", "critics", "targets"}


def test_online_has_the_soft_backup_and_no_penalty():
    settings = {"cql.online": True}
    assert_update("adaptive-cql", settings | {"agent.backup": "soft"}, make_agent("adaptive-cql", settings))


@pytest.mark.parametrize(("threshold", "direction"), [(0, 1), (100, -1)])
def test_the_lagrange_multiplier_grows_while_the_penalty_is_over_its_threshold(threshold, direction):
    settings = {"cql.lagrange_threshold": threshold}
    agent = make_agent("cql", settings)
    agent.assign("lagrange", log_value=-1)
    after = assert_update("cql", settings, agent)[2]
    assert after["lagrange"]["log_value"] == pytest.approx(-1 + direction * RATE, rel=1e-4)


def test_the_lagrange_multiplier_stops_at_a_million():
    agent = make_agent("cql", {"cql.lagrange_threshold": 0})
    agent.assign("lagrange", log_value=np.log(1e6) - RATE / 2)
    agent.stepped("update", ROWS)
    assert float(agent.algorithm.lagrange.value) == pytest.approx(1e6, rel=1e-5)


def test_cloning_ends_after_its_number_of_updates():
    agent = make_agent("cql", {"cql.cloning_updates": 1, "agent.alpha": 0, "agent.learn_alpha": False})
    before, cloning, after = agent.stepped("update", ROWS)
    assert_logged(cloning, actor_loss=-log_density(BATCH.action, *gaussian(before["actor"], BATCH.obs)).mean())
    action = squashed(*gaussian(after["actor"], BATCH.obs), normal("action", (B, 2), step=1))[0]
    _, following, last = agent.stepped("update", ROWS)
    assert_logged(following, actor_loss=-q_values(after["critics"], BATCH.obs, action).min(0).mean())
    for name, part in (("actor_norm", "actor"), ("critic_norm", "critics")):
        assert_logged(following, **{name: np.sqrt(sum(np.sum(last[part][f"kernel_{i}"] ** 2) for i in range(3)))})


@pytest.mark.parametrize(
    "settings",
    [
        {"cql.rule": "identity", "cql.rule_ratio": 0.5},
        {"cql.rule": "sqrt", "cql.data_ratio": 0.7},
        {"cql.rule": "q_value", "cql.data_weight": 0},
        {"cql.rule": "q_value_square", "cql.rule_ratio": 0.5, "cql.data_by_return": True, "agent.reward_scale": 2},
        {"cql.rule": "q_value_inverse", "cql.data_by_return": True, "cql.return_contrast": 2, "cql.returns": "rows"},
        {"cql.rule": "mean_scale", "cql.data_weight": 2, "cql.data_ratio": 0.7},
        {"cql.rule": "percentage"},
        {"cql.rule": "percentage", "cql.lagrange_threshold": 100},
        {"cql.rule": "learned", "cql.learned_rate": 0.1, "agent.reward_scale": 2},
        {"cql.rule": "learned", "cql.learned_step": "per_row"},
    ],
    ids=str,
)
def test_weight_rules(settings):
    agent = make_agent("adaptive-cql", settings)
    # Q is made negative, as a weight must not follow it there.
    agent.assign("critics", bias_2=np.full((2, 1, 1), -2.0))
    assert float(assert_update("adaptive-cql", settings, agent)[1]["q1_data_mean"]) < 0


def make_rule(**settings):
    """Percentile p of the returns is p²/100, and their mean is 33.5."""
    returns = np.arange(101, dtype=np.float32) ** 2 / 100
    return PenaltyWeight(CqlConfig(**{"rule": "learned", **settings}), returns)


def weighing(step=0, error=1, q=0, q_target=None):
    first_q = tf.constant(np.atleast_1d(q), tf.float32)
    return Weighing(tf.constant(step), tf.constant(float(error)), first_q, q_target and tf.constant(q_target))


def test_mean_scale_divides_by_the_median_of_the_latest_errors():
    rule, errors = make_rule(rule="mean_scale", rule_window=4, rule_scale=2), [3, 1, 8, 20, 2, 0.5, 0.25, 9, 7]
    for step, error in enumerate(errors):
        weight, metrics = rule.weight(weighing(step, error))
        median = np.median(errors[: step + 1][-4:])
        assert_logged(metrics | {"weight": weight}, weight=2 * error / median, median_td_error=median)


def test_no_rule_divides_by_zero():
    seen = weighing(error=0, q=0)
    assert float(make_rule(rule="mean_scale").weight(seen)[0]) == 0
    for name in ("q_value_inverse", "percentage"):
        assert np.isfinite(make_rule(rule=name).balance(seen, tf.constant(1.0), tf.constant(0.0)))


@pytest.mark.parametrize(
    ("settings", "qs", "weights"),
    [
        ({}, [1025, 25, -975], [5.1, 5.1, 5]),
        ({"learned_rate": 1}, [27, 0, 26], [7, 0.5, 1.5]),
        ({"learned_rate": 1, "learned_min": 0, "learned_start": 2}, [24, 0], [1, 0]),
        ({"learned_rate": 1, "learned_step": "sign"}, [99, 99, 0], [6, 7, 6]),
        ({"learned_step": "gap"}, [28, 27, 20], [3, 2, 0.5]),
        ({"learned_rate": 1, "learned_band": 0.1}, [27, 28, 23, 21], [5, 8, 8, 4]),
        ({"learned_step": "gap", "learned_band": 0.1, "level_multiple": -2}, [-62, -60, -70], [5, 7, 7]),
        ({"learned_step": "gap", "level_percentile": 10}, [3], [2]),
    ],
    ids=str,
)
def test_the_learned_weight_steers_q_to_its_level(settings, qs, weights):
    rule = make_rule(**settings)
    assert [float(rule.weight(weighing(q=[q - 1, q + 1]))[0]) for q in qs] == pytest.approx(weights, abs=1e-4)


@pytest.mark.parametrize(("band", "kept"), [(None, 3), (0.1, 5)])
def test_each_row_has_its_own_gap_even_inside_the_band(band, kept):
    rule = make_rule(learned_step="per_row", learned_band=band)
    weights, _ = rule.weight(weighing(q=[24, 25, 26], q_target=[22.0, 35.0, 24.0]))
    np.testing.assert_allclose(weights, [7, 0.5, 7])
    assert float(rule.learned.value) == kept
    with pytest.raises(ValueError, match="one shape"):
        rule.weight(weighing(q=[24, 25], q_target=[[22.0], [35.0]]))


@pytest.mark.parametrize(
    ("first", "last", "moves", "levels"),
    [
        (10, 20, "percentile", [1, 1.44, 2.25, 4, 4]),
        (90, 10, "percentile", [81, 49, 25, 1, 1]),
        (90, 10, "value", [81, 61, 41, 1, 1]),
        (20, 0, "percentile", [4, 2.25, 1, 0, 0]),
    ],
)
def test_the_level_follows_its_schedule_up_or_down(first, last, moves, levels):
    rule = make_rule(level_percentile=first, level_end_percentile=last, level_updates=100, level_moves=moves)
    logged = [rule.weight(weighing(step))[1] for step in (0, 25, 50, 100, 2_000_000)]
    assert [float(metrics["q_level"]) for metrics in logged] == pytest.approx(levels, rel=1e-5)
    assert float(logged[2]["q_level_percentile"]) == (first + last) / 2
