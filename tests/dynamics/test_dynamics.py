import numpy as np
import pytest

from helpers import assert_same_arrays, mlp, swish, unit_spaces
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig, RolloutConfig
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.io.files import EnsembleShape
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.dynamics.members import Members
from mbpo_tf.dynamics.model import Sample
from mbpo_tf.dynamics.ruled_model import ModelStep, RuledModel
from mbpo_tf.dynamics.splits import Split
from mbpo_tf.envs.rules import Rules, never
from mbpo_tf.nn.backend import tf
from mbpo_tf.rollouts import ConfiguredRule, Rollouts

LAYOUT = Layout(3, 1)
NOISE = 0.05


def linear_pool(count, seed=0):
    """x moves with the action, y moves by noise alone, and z never moves."""
    rng = np.random.default_rng(seed)
    obs, action = rng.normal(size=(count, 3)) * [1, 1, 0] + [0, 5, 0.1], rng.uniform(-1, 1, (count, 1))
    change = np.column_stack([0.5 * action, rng.normal(0, NOISE, count), np.zeros(count)])
    pool = ReplayBuffer(LAYOUT, count)
    pool.add(LAYOUT.pack(Batch(obs, action, obs[:, 0] - action[:, 0], obs + change, False, False)))
    return pool


def new_model(**settings):
    sizes = {"num_networks": 4, "num_elites": 2, "hidden_dim": 32, "hidden_layers": 2, "batch_size": 64, "lr": 3e-3}
    return make_model(unit_spaces(3, 1), ModelConfig(**sizes | settings))


def fit(model, pool):
    while not (metrics := model.advance(pool)):
        pass
    return metrics


@pytest.fixture(scope="module")
def fitted():
    fit(model := new_model(), linear_pool(2000))
    return model


def test_the_loss_is_the_papers():
    ensemble, rng = new_model(hidden_layers=4, weight_decay_scale=1000).predictor.own, np.random.default_rng(0)
    inputs, targets = rng.normal(3, 2, (4, 10, 4)).astype("f"), rng.normal(size=(4, 10, 4)).astype("f")
    ensemble.networks.inputs.fit(inputs[0])
    network = ensemble.state()["network"]
    standardised = (inputs - inputs[0].mean(0)) / inputs[0].std(0)
    mean, v = np.split(mlp(network, standardised, swish), 2, axis=-1)
    v = 0.5 - np.logaddexp(0, 0.5 - v)
    v = -10 + np.logaddexp(0, v + 10)
    decay = sum(d * (network[f"kernel_{i}"] ** 2).sum() / 2 for i, d in enumerate([2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4]))
    expected = ((mean - targets) ** 2 * np.exp(-v) + v).mean((1, 2)).sum() + 0.01 * 4 * 10.5 + 1000 * decay
    assert float(ensemble.loss(tf.constant(inputs), tf.constant(targets))) == pytest.approx(expected, rel=1e-5)


def test_first_weights_are_truncated_normals():
    kernel = Members(EnsembleShape(3, 1, 2, 100, 2)).state()["network"]["kernel_1"]
    assert abs(kernel).max() == pytest.approx(2 * 0.05, rel=0.01)
    assert kernel.std() == pytest.approx(0.88 * 0.05, rel=0.02)


@pytest.mark.parametrize(("rows", "held"), [(2, 1), (1000, 200), (30_000, 5000)])
def test_members_train_on_their_own_bootstraps_and_never_on_the_holdout(rows, held):
    rng = np.random.default_rng(0)
    split = Split(linear_pool(rows), 3, ModelConfig(), False, rng)
    batches = split.batches(rng)
    assert len(set(split.holdouts[0])) == pytest.approx(held, rel=0.01)
    held = len(split.holdouts[0])
    assert batches.shape == (-(-(rows - held) // 256), 3, 256)
    seen = [set(batches[:, member].ravel()) for member in range(3)]
    assert seen == [set(bootstrap) for bootstrap in split.bootstrap]
    assert not set(split.holdouts[0]) & set().union(*seen)
    if rows > 2:
        assert seen[0] != seen[1]
        assert len(seen[0]) / (rows - held) == pytest.approx(1 - 1 / np.e, abs=0.04)


@pytest.mark.parametrize("in_folds", [False, True])
def test_no_refit_trains_a_member_on_a_row_that_a_later_one_holds_out(in_folds):
    rng, config, trained = np.random.default_rng(0), ModelConfig(max_holdout=100), [set(), set(), set()]
    for rows in range(100, 1500, 125):
        split = Split(linear_pool(rows), 3, config, in_folds, rng)
        for member, batches in enumerate(split.batches(rng).swapaxes(0, 1)):
            trained[member] |= set(batches.ravel())
            assert len(split.holdouts[member]) > 15
            assert not trained[member] & set(split.holdouts[member])


def test_it_learns_the_mean_and_the_noise(fitted):
    batch = LAYOUT.split(linear_pool(1500, seed=1).rows())
    means, stds = fitted.gaussians(fitted.elites, batch.obs, batch.action)
    errors = np.square(means - np.column_stack([batch.reward, batch.next_obs])).mean(axis=1)
    assert (errors[:, [0, 1, 3]] < 2e-3).all()
    np.testing.assert_allclose(errors[:, 2], NOISE**2, rtol=0.25)
    assert np.median(stds[0, :, 2]) == pytest.approx(NOISE, rel=0.25)
    assert (fitted.predictor.state()["bounds"]["max_log_variance"] != 0.5).all()


def test_it_learns_standardised_whole_states():
    model, pool = new_model(normalize_targets=True, predict_delta=False, max_steps=800), linear_pool(2000)
    assert fit(model, pool)["holdout_mse"] < 0.01
    np.testing.assert_allclose(model.predictor.own.networks.targets.mean.numpy(), [0, 0, 5, 0.1], atol=0.1)


def test_early_stopping_keeps_each_members_best_and_ranks_them():
    scripted = iter(
        [[9, 9, 9, 9], [5, 8.95, 9, 9], [5, 9, 9, 1], *[[4.99, 9, 9, 2]] * 6, [5, 9, 9, 1]]  # the last after restoring
    )
    model, weights_at = new_model(), []

    def score(buffer, split):
        weights_at.append(model.predictor.state()["network"]["kernel_0"])
        return np.array(next(scripted))[:, None].repeat(4, axis=1)

    model.predictor.own._errors = score
    metrics = fit(model, linear_pool(200))
    assert (metrics["fit_epochs"], metrics["fit_steps"], metrics["holdout_mse"]) == (9, 27, 3)
    assert model.elites.tolist() == [3, 0]
    for member, best_pass in enumerate([1, 0, 0, 2]):
        np.testing.assert_array_equal(weights_at[-1][member], weights_at[best_pass][member])


def test_a_budget_ends_a_refit_and_adam_carries_over():
    model = new_model(max_steps=21)
    assert [fit(model, linear_pool(rows))["fit_steps"] for rows in (500, 9000)] == [21, 21]
    assert model.predictor.state()["training"]["optimizer"]["iteration"] == 42


@pytest.mark.parametrize(
    ("settings", "summed_shares"),
    [({"max_steps": 20}, 20), ({"max_steps": 20, "anneal_lr": True}, 10.5), ({"anneal_lr": True, "patience": 1}, None)],
)
def test_the_rate_falls_to_zero_over_each_refits_budget(settings, summed_shares):
    model, pool = new_model(**settings), linear_pool(500)
    ensemble = model.predictor.own
    bound = ensemble.networks.bounds.high
    trained = [*ensemble.networks.network.variables, *ensemble.networks.bounds.variables]
    # Under a constant gradient, each of Adam's steps is as long as its rate.
    ensemble.loss = lambda inputs, targets: sum(tf.reduce_sum(each.value) * float(each is bound) for each in trained)
    for _ in range(2):
        before = bound.numpy()
        steps = fit(model, pool)["fit_steps"]
        np.testing.assert_allclose(before - bound.numpy(), 3e-3 * (summed_shares or steps), rtol=1e-3)


def test_a_time_limit_ends_a_refit():
    assert fit(new_model(max_seconds=1e-6), linear_pool(9000))["fit_steps"] == 16


@pytest.mark.parametrize("jitter", [0, 1e-8])
def test_an_input_that_starts_to_move_stays_tame(jitter):
    ensemble, rng = Members(EnsembleShape(3, 1, 2, 8, 1)), np.random.default_rng(0)
    ensemble.inputs.fit(rng.normal(0, jitter, (100, 4)).astype("f"))
    assert abs(ensemble.inputs(tf.fill((1, 4), 500.0)).numpy()).max() <= 30


def test_a_step_samples_one_elite_per_row(fitted):
    batch = LAYOUT.split(linear_pool(3000, seed=2).rows())
    model = RuledModel(fitted, Rules(lambda obs, action, next_obs: next_obs[:, 0] > 0, None))
    step = model.step(batch.obs, batch.action, np.random.default_rng(0))
    assert set(step.sample.member) == set(fitted.elites)
    assert (step.sample.member == fitted.elites[0]).mean() == pytest.approx(0.5, abs=0.03)
    means = fitted.gaussians(np.arange(4), batch.obs, batch.action)[0]
    np.testing.assert_allclose(step.sample.mean, means[step.sample.member, np.arange(3000)], atol=1e-5)
    z = (np.column_stack([step.reward, step.next_obs]) - step.sample.mean) / step.sample.std
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[0] * 4, [1] * 4], atol=0.06)
    np.testing.assert_array_equal(step.terminal, step.next_obs[:, 0] > 0)

    exact = model.step(batch.obs, batch.action, np.random.default_rng(0), deterministic=True, disagreement=True)
    np.testing.assert_allclose(exact.next_obs, step.sample.mean[:, 1:], atol=1e-5)
    np.testing.assert_allclose(exact.sample.disagreement, means[fitted.elites].std(0), atol=1e-6)


def test_an_ensemble_is_rebuilt_from_its_state(fitted):
    obs, action = np.ones((2, 3), "f"), np.ones((2, 1), "f")
    rebuilt, state = new_model(hidden_dim=2, num_networks=3), fitted.fitted()
    rebuilt.load(state["weights"], state["calibration"])
    first, second = (
        each.sample(obs, action, np.random.default_rng(0), False, True)._asdict() for each in (fitted, rebuilt)
    )
    assert_same_arrays(first, second)


class Countdown:
    """Both model and agent: x falls by one a step and terminates at 0, and x = 7 is followed by NaN."""

    def sample_actions(self, obs, rng):
        return np.zeros((len(obs), 1))

    def step(self, obs, action, rng, **options):
        next_obs = np.where(obs == 7, np.nan, obs - 1)
        return ModelStep(next_obs, obs[:, 0], next_obs[:, 0] == 0, Sample(None))


def test_a_terminal_row_is_stored_but_not_continued_and_nan_is_dropped():
    pool, starts = ReplayBuffer(LAYOUT, 100), np.array([1, 2, 5, 8.0])[:, None].repeat(3, axis=1)
    counts = Rollouts(Countdown(), pool, RolloutConfig()).roll_out(Countdown().sample_actions, starts, 3, None)
    rows = LAYOUT.split(pool.rows())
    assert rows.obs[:, 0].tolist() == [1, 2, 5, 8, 1, 4, 3]
    assert rows.terminal.tolist() == [1, 0, 0, 0, 1, 0, 0]
    assert counts == {"stored": 7, "non_finite": 1, "disputed": 0, "penalty": 0, "penalised": 0}


def test_mopo_takes_the_largest_spread_of_any_member_off_each_reward(fitted):
    starts, rows = LAYOUT.split(linear_pool(300).rows()).obs, []
    for penalty in (0, 2):
        pool, config = ReplayBuffer(LAYOUT, 300), RolloutConfig(penalty=penalty, uniform_actions=True)
        counts = Rollouts(RuledModel(fitted, Rules(never, None)), pool, config).roll_out(
            None, starts, 1, np.random.default_rng(0)
        )
        rows.append(LAYOUT.split(pool.rows()))
    plain, penalised = rows
    assert plain.action.std() == pytest.approx(3**-0.5, abs=0.05)

    state, inputs = fitted.predictor.state(), np.hstack([starts, plain.action])
    raw = mlp(state["network"], (inputs - state["inputs"]["mean"]) / state["inputs"]["std"], swish)[..., 4:]
    low, high = state["bounds"]["min_log_variance"], state["bounds"]["max_log_variance"]
    variances = np.exp(low + np.logaddexp(0, high - np.logaddexp(0, high - raw) - low))
    expected = 2 * np.sqrt(variances.sum(axis=-1)).max(axis=0)
    np.testing.assert_allclose(plain.reward - penalised.reward, expected, atol=1e-4)
    assert counts["penalty"] == pytest.approx(expected.sum(), rel=1e-4)


def test_repeated_rollouts_share_their_start_states():
    starts = ConfiguredRule(RolloutConfig(batch_size=11, repeats=3), None).starts(
        range(10**9), np.random.default_rng(0)
    )
    assert sorted(np.unique(starts, return_counts=True)[1]) == [2, 3, 3, 3]
