"""The model and the rules as an update sees them, and the calibration of the model's noise."""

import numpy as np
import pytest

import mbpo_tf
import static_fns
from helpers import assert_same_run, unit_spaces
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig, RolloutConfig
from mbpo_tf.config.schema import Config
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.calibration import LEAST_VARIANCE
from mbpo_tf.dynamics.correction import Correction
from mbpo_tf.dynamics.differentiable import DifferentiableModel
from mbpo_tf.dynamics.ensemble import Progress
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.dynamics.outcomes import LEVELS, Outcomes
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.dynamics.splits import Split
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.rules import Rules, never
from mbpo_tf.nn import losses
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.nn.small_network import linear_above_zero
from mbpo_tf.rollouts import ConfiguredRule

OBS, ACTION = np.split(np.random.default_rng(0).uniform(-1, 1, (7, 3)).astype(np.float32), [2], axis=1)


def ensemble(constant_noise=True):
    sizes = {"num_networks": 4, "num_elites": 3, "hidden_dim": 8, "hidden_layers": 1}
    model = make_model(
        unit_spaces(2, 1), ModelConfig(noise="calibrated" if constant_noise else "learned", lr=0.01, **sizes)
    )
    model.predictor.own.elites = np.array([3, 0, 2])
    model.predictor.follow_weights()
    return model


def with_error(model, error):
    """So that these are its stds."""
    unfitted = np.sqrt(linear_above_zero(np, 0) + LEAST_VARIANCE)
    model.load(None, {"noise": {"error": np.float32(error / unfitted)}})
    return model


def differentiable(model, termination=never, reward=None, **rollout):
    ruled = RuledModel(model, Rules(termination, reward), distils=True)
    return DifferentiableModel(ruled, Config(rollout=RolloutConfig(**rollout)))


def filled(rows):
    buffer = ReplayBuffer(Layout(2, 1), len(rows))
    buffer.add(rows)
    return buffer


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("constant_noise", [True, False])
def test_each_part_of_a_batch_stays_with_one_elite(depth, constant_noise):
    model = with_error(ensemble(constant_noise), [0.2, 0.9, 0.1])
    next_obs, reward, _ = differentiable(model).step(OBS, ACTION, Noise(0, tf.constant(0)), depth)
    draws = Noise(0, tf.constant(0)).normal(f"model {depth}", (7, 2)).numpy()
    draws = np.pad(draws, [(0, 0), (1, 0)])  # a reward gets none
    for index, elite in enumerate(model.elites.repeat(3)[:7]):
        (mean,), (std,) = model.gaussians([elite], OBS, ACTION)
        np.testing.assert_allclose([reward[index], *next_obs[index]], (mean + std * draws)[index], atol=1e-5)


@pytest.mark.parametrize("constant_noise", [True, False])
def test_the_rollout_keys_reach_the_update(constant_noise):
    model = with_error(ensemble(constant_noise), np.ones(3))
    _, reward, _ = differentiable(model, deterministic=True, penalty=2).step(OBS, ACTION, Noise(0, tf.constant(0)), 0)
    expected = model.gaussians([3], OBS, ACTION)[0][0, :, 0] - 2 * model.uncertainty(OBS, ACTION)
    np.testing.assert_allclose(reward[:3], expected[:3], atol=1e-5)


def test_the_noise_grows_by_a_running_mean_of_what_new_steps_show_and_never_shrinks():
    model = with_error(ensemble(), [0.1, 0.1, 0.1])
    model.predictor.own.elites = np.array([0])
    (mean,), _ = model.gaussians([0], OBS, ACTION)
    for errors, variances in [([0.2, 0.05, 3], [0.04, 0.01, 0.16]), ([0.3, 0.05, 0], [0.05, 0.01, 0.128])]:
        real = mean + errors
        model.errors(Batch(OBS, ACTION, real[:, 0], real[:, 1:], None, None), learns=True)
        np.testing.assert_allclose(model.gaussians([0], OBS, ACTION)[1][0, 0] ** 2, variances, rtol=1e-4)


def test_sampled_states_stay_within_a_quarter_of_the_range_seen():
    model = with_error(ensemble(), np.ones(3))
    model.outcomes.see_range(np.array([[0, 0, 0], [0.04, 0.04, 0.04]]), only_widen=False)
    model.load(None, model.fitted()["calibration"])
    in_rollouts = model.sample(OBS, ACTION, np.random.default_rng(0), False, False).outcome[:, 1:]
    for outcome in (in_rollouts, differentiable(model).step(OBS, ACTION, Noise(0, tf.constant(0)), 0)[0].numpy()):
        assert (outcome.min(), outcome.max()) == pytest.approx((-0.01, 0.05))


@pytest.mark.parametrize("xp", [np, keras.ops])
def test_each_of_many_held_inputs_jumps_only_to_its_own_levels(xp):
    size, rate = 50, 0.5
    values = {
        "low": np.full(1 + size, -99, "f"),
        "high": np.full(1 + size, 99, "f"),
        "jump_rate": np.full(size, rate, "f"),
    }
    values["levels"] = np.arange(size, dtype="f")[:, None].repeat(LEVELS, axis=1)
    zeros, noise = np.zeros((2, 1 + size), "f"), np.float32([[-1e-6], [3]]).repeat(1 + size, axis=1)  # a jump, and none
    drawn = Outcomes(unit_spaces(size, 1)).draw(xp, values, zeros[:, 1:], zeros, 0, noise)
    np.testing.assert_array_equal(drawn[:, 1:], [np.arange(size), np.zeros(size)])


@pytest.mark.parametrize(("bias", "expected"), [(0.5, 0.5), (50, 2)])
def test_the_correction_learns_what_the_model_misses_up_to_a_typical_reward(bias, expected):
    rng, correction = np.random.default_rng(0), Correction(Layout(2, 1))
    correction.transitions.assign(100_000)

    @tf.function(autograph=False)
    def learn(inputs, noise):
        real = Batch(inputs[:, :2], inputs[:, 2:], tf.fill((64,), -2.0), None, None, None)
        return correction.learn(real, bias * (inputs[:, 2] + noise))

    for _ in range(600):
        learn(rng.uniform(-1, 1, (64, 3)).astype("f"), rng.standard_normal(64, "f"))
    learned = correction(np.zeros((2, 2), "f"), np.float32([[-1], [1]]))
    np.testing.assert_allclose(learned, [-expected, expected], atol=0.12)


def test_the_robust_loss_of_worked_numbers():
    errors = tf.constant([[[0.0, 0.075]], [[0.24, -0.24]]])
    assert float(losses.robust_loss(errors, 0 * errors)) == pytest.approx((0.1 + 0.125) / 2 + 0.26)


@pytest.mark.parametrize(("transitions", "decay"), [(100, 0.6), (1050, 0.1)])
def test_a_step_of_the_robust_fit_shrinks_the_weights_less_as_the_data_grows(transitions, decay):
    buffer = ReplayBuffer(Layout(2, 1), transitions)
    buffer.add(np.zeros((transitions, buffer.layout.width), np.float32))  # which give the first kernel no gradient
    own = ensemble().predictor.own
    kernel = own.networks.network.kernels[0]
    before = kernel.numpy()
    own.descend(buffer, np.zeros((1, 4, 8), int), Progress(np.zeros(0), {}))
    np.testing.assert_allclose(kernel.numpy(), before * (1 - 0.01 * decay), rtol=1e-5)


def test_the_newest_steps_get_their_share_of_a_refit():
    split = Split(
        filled(np.zeros((20_000, Layout(2, 1).width))),
        2,
        ModelConfig(recent_share=0.25, max_holdout=1),
        False,
        np.random.default_rng(0),
    )
    assert np.mean(split.bootstrap >= 18_000) == pytest.approx(0.25 + 0.75 * 0.1, abs=0.01)


def test_a_rare_reward_gets_its_share_of_a_refit_and_of_the_rollouts():
    layout, obs, rng = Layout(2, 1), np.zeros((5000, 2)), np.random.default_rng(0)
    buffer = filled(layout.pack(Batch(obs, obs[:, :1], np.arange(5000) == 3000, obs, 0, 0)))
    split = Split(buffer, 4, ModelConfig(holdout_ratio=0.25), True, rng)
    shares = np.mean(split.batches(rng) == 3000, axis=(0, 2))
    np.testing.assert_allclose(shares, [0 if 3000 in held else 1 / 16 for held in split.holdouts], atol=1e-3)
    starts = ConfiguredRule(RolloutConfig(batch_size=1000), None, seeks_rare_rewards=True).starts(buffer, rng)
    assert np.mean((starts > 2980) & (starts <= 3000)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "name", ["Ant", "HalfCheetah", "Hopper", "Humanoid", "InvertedDoublePendulum", "InvertedPendulum", "Walker2d"]
)
def test_a_built_in_rule_gives_the_same_flags_on_tensors(name):
    env = make_env(f"{name}-v4", {})
    rule, start = static_fns.termination_fn(env), env.reset(seed=0)[0]
    rng = np.random.default_rng(0)
    next_obs = (start + 0.3 * rng.standard_normal((200, len(start)))).astype(np.float32)
    next_obs[:20, -1] = 200
    flags = rule(next_obs, None, next_obs)
    assert name == "HalfCheetah" or 0 < flags.sum() < 200
    traced = tf.function(differentiable(ensemble(), rule)._chance_of_ending, autograph=False)
    np.testing.assert_array_equal(traced(next_obs, None, tf.constant(next_obs)), flags)


def test_an_ending_pays_its_reward_once_and_is_forgotten_on_a_task_without_it():
    obs, action = np.split(np.random.default_rng(0).uniform(-1, 1, (400, 3)).astype(np.float32), [2], axis=1)
    crashes, ruled = obs[:, 0] > 0.8, differentiable(ensemble(), None)._model
    ruled.fit_rules(
        filled(Layout(2, 1).pack(Batch(obs, action, np.where(crashes, -100, obs[:, 1]), obs, crashes, 0))), 0
    )
    at = np.float32([[0.8, 0.5]] * 3), np.zeros((3, 1), "f"), np.float32([[0.8, 0.5]] * 3)
    np.testing.assert_allclose(ruled.ending_rewards(*at, np.float32([0, 0.5, 1])), [0.5, -49.75, -100], atol=0.1)
    assert ruled.termination(obs, action, obs)[crashes].mean() > 0.8

    ruled.fit_rules(filled(Layout(2, 1).pack(Batch(obs, action, 0, obs, 0, 0))), 1)
    assert ruled.ending_rewards is None
    assert not ruled.termination(obs, action, obs).any()


def test_a_users_rules_are_distilled():
    def reward(obs, action, next_obs):
        return 100 - 10 * np.square(next_obs[:, 0]) + action[:, 0]

    rng = np.random.default_rng(0)
    obs, action = np.split(rng.uniform(-1, 1, (500, 3)).astype(np.float32), [2], axis=1)
    model = differentiable(ensemble(), lambda obs, action, next_obs: next_obs[:, 1] > 0.5, reward)
    agreement = model._model.fit_rules(
        filled(Layout(2, 1).pack(Batch(obs, action, 0, obs + 0.1 * action, 0, 0))), refit=0
    )
    assert agreement.keys() == {"termination_agreement", "reward_agreement"}
    assert min(agreement.values()) > 0.98

    next_obs, rewards, terminals = (each.numpy() for each in model.step(OBS, ACTION, Noise(0, tf.constant(0)), 0))
    np.testing.assert_allclose(rewards, reward(OBS, ACTION, next_obs), atol=1)
    is_clear = abs(next_obs[:, 1] - 0.5) > 0.1
    np.testing.assert_allclose(terminals[is_clear], next_obs[is_clear, 1] > 0.5, atol=0.01)


def test_a_run_with_a_learned_termination_and_a_users_reward_resumes_exactly(short_fits):
    settings = {"env.reward": "toy_tasks:distance_cost", "env.termination": "learned", "rollout.real_ratio": "auto"}
    settings |= {"warmup_steps": 200, "epoch_length": 50, "eval.episodes": 1, "agent.lookahead": 1, "agent.hidden": 8}
    settings |= {"model": {"hidden_dim": 8, "hidden_layers": 1, "max_steps": 2, "train_freq": 40}}
    settings |= {"jit": False, "agent.critic_utd": 0.1}
    settings |= {"rollout.batch_size": 50, "rollout.schedule": [0, 0, 2, 2]}

    def train(out, steps):
        flags = {"env": "toy_tasks:Ledge-v0", "threads": 1, "out": out, "steps": steps}
        return mbpo_tf.train(mbpo_tf.load_config(None, settings, **flags))

    whole = train("whole", 300)
    assert {"model/reward_agreement", "model/termination_recall"} <= whole.metrics[-1].keys()
    assert_same_run(whole, mbpo_tf.resume(train("cut", 233), steps=300))
