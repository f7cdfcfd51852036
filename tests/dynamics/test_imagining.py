"""A model's rollouts and vector environment."""

import numpy as np
import pytest

import mbpo_tf
from helpers import unit_spaces
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.dynamics import predictor
from mbpo_tf.dynamics.io.files import EnsembleShape, read_model
from mbpo_tf.dynamics.io.forward import ACTIVATIONS
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.dynamics.members import Members
from mbpo_tf.nn.backend import keras


@pytest.fixture(scope="module")
def line(line_model):
    return mbpo_tf.load_dynamics(line_model)


@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"constant_noise": True, "predict_delta": False},
        {"residual": True},
        {"history": 2},
    ],
)
def test_numpy_and_tensorflow_predict_alike(options, monkeypatch):
    spaces = unit_spaces(3, 2).with_history(2) if "history" in options else unit_spaces(8, 2)
    model, rng = make_model(spaces, ModelConfig(hidden_dim=1)), np.random.default_rng(0)
    members, calibration = Members(EnsembleShape(8, 2, 3, 4, 2, **options)).state(), model.fitted()["calibration"]
    calibration["noise"] = {
        "error": np.full(model.target_count, 0.3, "f"),
        "inflation": np.full(model.target_count, 2, "f"),
    }
    calibration["head"]["kernel_2"] += rng.normal(0, 0.1, calibration["head"]["kernel_2"].shape)
    model.load(members | {"elites": np.array([2, 0])}, calibration)
    obs, action = np.hsplit(rng.normal(size=(300, 10)).astype(np.float32), [8])
    in_numpy = model.gaussians([2, 0], obs, action)
    tensors = [keras.ops.convert_to_tensor(each) for each in (obs, action)]
    in_updates = model._calibrated(keras.ops, *tensors, *model.predictor.tf_predict(*tensors, only_elites=True))
    np.testing.assert_allclose(in_updates, in_numpy, atol=1e-4)
    monkeypatch.setattr(predictor, "COMPILED_ROWS", 300)
    np.testing.assert_allclose(model.gaussians([2, 0], obs, action), in_numpy, atol=1e-4)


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
    assert 0 < saved.calibration["held_out"]["error"].max() < 1e-3
