"""A model's rollouts and vector environment, which run on a NumPy copy of it."""

import numpy as np
import pytest
from mbpo_tf.dynamics.numpy_model import NumpyEnsemble

import mbpo_tf
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.io.files import ACTIVATIONS, EnsembleShape, read_model
from mbpo_tf.nn.backend import compiling


@pytest.fixture(scope="module")
def line(line_model):
    return mbpo_tf.load_dynamics(line_model)


@pytest.mark.parametrize("disagreement", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"constant_noise": True, "predict_delta": False},
        {"residual": True},
        {"history": 2},
    ],
)
def test_the_numpy_copy_draws_as_the_ensemble_does(options, disagreement):
    with compiling(False):
        ensemble = Ensemble(EnsembleShape(8, 2, members=3, hidden_dim=4, hidden_layers=2, **options))
    ensemble.elites = np.array([2, 0])
    ensemble.calibration.error.assign(np.full(ensemble.target_count, 0.3))
    ensemble.calibration.inflation.assign(np.full(ensemble.target_count, 2.0))
    head = ensemble.calibration.head.network.kernels[-1]
    head.assign(np.random.default_rng(2).normal(0, 0.1, head.shape))
    obs, action = np.hsplit(np.random.default_rng(0).normal(size=(300, 10)).astype(np.float32), [8])
    ours, theirs = (
        each.sample(obs, action, np.random.default_rng(1), False, disagreement)
        for each in (NumpyEnsemble(ensemble.state()), ensemble)
    )
    for first, second in zip(ours[: 4 + disagreement], theirs, strict=False):
        np.testing.assert_allclose(first, second, atol=1e-4)


def test_a_rollout_follows_sequences_or_a_policy(line):
    sequences = np.float32([[3, 3, 3], [1, -1, 1]])[..., None]
    result = line.rollout([-0.5], sequences)
    expected = [[-0.5, -0.3, -0.1, 0.1], [-0.5, -0.5, -0.7, -0.7]]
    np.testing.assert_allclose(result.observations[..., 0], expected, atol=0.02)
    np.testing.assert_allclose(result.actions, sequences)
    np.testing.assert_allclose(result.returns, [-0.5, -1.9], atol=0.1)
    np.testing.assert_allclose(result.disagreement[:, 0], line.disagreement([[-0.5]] * 2, sequences[:, 0]), atol=1e-5)
    followed = line.rollout([-0.5], lambda obs: 3 + 0 * obs, steps=3)
    np.testing.assert_allclose(followed.observations, result.observations[0], atol=1e-6)
    assert line.rollout([20.0], sequences).disagreement.min() > 10 * result.disagreement.max()


def test_a_rollout_clips_actions_to_their_bounds(line):
    at_the_bound = line.rollout([0.4], [[3]]).observations
    np.testing.assert_array_equal(line.rollout([0.4], [[30]]).observations, at_the_bound)
    np.testing.assert_array_equal(line.rollout([0.4], lambda obs: 0 * obs + 30, 1).observations, at_the_bound)


def test_rewards_after_a_fall_do_not_count(hopper_run):
    result = mbpo_tf.load_dynamics(hopper_run).rollout(np.zeros(11), np.zeros((4, 3)))
    assert result.terminals.all()
    assert result.returns == result.rewards[0]


@pytest.mark.parametrize(
    ("obs", "actions", "message"),
    [([0], np.ones((3, 2)), "shape"), ([[0]] * 3, np.ones((2, 4, 1)), "as many of each"), ([0], abs, "steps")],
)
def test_a_rollout_refuses_what_does_not_fit(line, obs, actions, message):
    with pytest.raises(mbpo_tf.InputError, match=message):
        line.rollout(obs, actions)


def test_the_vector_form_steps_and_resets_each_copy(line):
    envs = line.as_vector_env(2, deterministic=True, max_episode_steps=2)
    envs.reset(seed=0, options={"observation": [[0.0], [0.3]]})
    first, second, third = (envs.step(np.float32([[3], [-1]])) for _ in range(3))
    np.testing.assert_allclose(second[0], [[0.4], [-0.1]], atol=0.02)
    assert [step[3].tolist() for step in (first, second, third)] == [[False] * 2, [True] * 2, [False] * 2]
    assert (abs(third[0]) >= 0.5).all()  # as the task starts
    assert not third[1].any()


def test_a_model_of_bare_arrays_starts_and_ends_its_episodes_as_they_do():
    obs, actions = np.random.default_rng(0).uniform(-1, 1, (2, 500, 1)).astype(np.float32)
    arrays = {"observations": obs, "actions": actions, "rewards": np.ones(500), "next_observations": obs + actions}
    arrays["terminals"] = (obs + actions)[:, 0] > 1
    model = mbpo_tf.fit_dynamics(arrays, overrides={"preset": "debug", "model.max_steps": 1, "threads": 1})
    starts = {model.as_env().reset(seed=seed)[0][0] for seed in range(5)}
    assert len(starts) > 1
    assert starts <= set(obs[:, 0])
    assert model.rollout([[-0.8], [1.9]], [[0]]).terminals[:, 0].tolist() == [False, True]


def test_the_file_has_its_transitions_and_its_held_out_error(line_model):
    saved = read_model(line_model)
    assert len(saved.sample) == 1000
    assert 0 < saved.ensemble["held_out"]["error"].max() < 1e-3
