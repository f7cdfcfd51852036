"""Dynamics models that are saved, fitted apart, loaded, judged and used as environments."""

import json
import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import mbpo_tf
from helpers import assert_same_arrays, assert_same_run, mlp, swish, tiny_config, unit_spaces
from mbpo_tf.core.storage import named_arrays
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.assessment import assess
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.io.files import MODEL_FILE, read_model
from mbpo_tf.dynamics.io.sources import find_model
from mbpo_tf.dynamics.model import Model
from mbpo_tf.envs.making import make_env

RNG = np.random.default_rng(0)
OBS, ACT = RNG.normal(0, 0.02, (5, 11)) + np.eye(11)[0] * 1.25, RNG.uniform(-1, 1, (5, 3))


@pytest.fixture(scope="module")
def dynamics(hopper_run):
    return mbpo_tf.load_dynamics(hopper_run)


def test_predictions_are_those_of_the_saved_weights(hopper_run, dynamics):
    saved = read_model(hopper_run.path / "model.npz").weights
    outputs = mlp(saved["network"], (np.hstack([OBS, ACT]) - saved["inputs"]["mean"]) / saved["inputs"]["std"], swish)
    members = dynamics.predict_members(OBS, ACT)
    np.testing.assert_allclose(members.next_obs, OBS + outputs[..., 1:12], atol=1e-4)
    assert members.next_obs_std.shape == (3, 5, 11)
    assert (members.reward_std > 0).all()
    next_obs, reward = dynamics.predict(OBS, ACT)
    np.testing.assert_allclose(next_obs, members.next_obs[saved["elites"]].mean(0), atol=1e-6)
    np.testing.assert_allclose(reward, outputs[saved["elites"], :, 0].mean(0), atol=1e-4)
    np.testing.assert_allclose(dynamics.predict(OBS[0], ACT[0])[0], next_obs[0], atol=1e-6)
    with pytest.raises(mbpo_tf.InputError, match="one action per observation"):
        dynamics.predict(OBS, ACT[:2])


def test_the_model_is_a_gymnasium_environment(dynamics):
    env = dynamics.as_env(deterministic=True, max_episode_steps=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(infinity|not having a spec)")
        check_env(env.unwrapped)
    assert env.reset(seed=0)[0][0] == pytest.approx(1.25, abs=0.01)
    env.reset(options={"observation": OBS[0]})
    next_obs, _, _, _, info = env.step(ACT[0])
    np.testing.assert_allclose(next_obs, dynamics.predict_members(OBS, ACT).next_obs[info["member"], 0], atol=1e-5)
    assert [env.step(ACT[0])[3] for _ in range(2)] == [False, True]
    env.reset(options={"observation": OBS[0] - np.eye(11)[0]})
    assert env.step(ACT[0])[2]


def test_a_run_stands_for_its_latest_model_and_a_number_for_that_one(hopper_run):
    assert find_model(hopper_run) == hopper_run.path / "model.npz"
    assert find_model(f"{hopper_run.path}:0") == hopper_run.path / "models/model_0.npz"
    assert find_model(hopper_run.path / "models") == hopper_run.path / "models/model_2.npz"


def test_refreshing_the_normaliser_moves_no_prediction(hopper_run):
    networks, inputs = mbpo_tf.load_dynamics(hopper_run).model.networks, np.hstack([OBS, ACT], dtype=np.float32)
    before, old_mean = networks.gaussian(inputs), networks.inputs.mean.numpy()
    shifted = RNG.normal(3, 10, (100, 14)).astype(np.float32) * [*[1] * 12, 0, 1e-6]
    networks.refit_inputs_in_place(shifted)
    assert abs(networks.inputs.mean.numpy() - old_mean).max() > 2
    np.testing.assert_allclose(networks.gaussian(inputs), before, atol=2e-4)


def test_training_goes_on_from_a_loaded_model_and_resumes_without_the_file(hopper_run, caplog):
    shutil.copy(hopper_run.path / "model.npz", "mine.npz")
    overrides = {"model.hidden_dim": 5, "model.max_steps": 1, "model.lr": 1e-5, "jit": False, "log.q_bias_every": None}
    settings = {"load_model": "mine.npz", "utd": 0.05, "seed": 1}
    whole = mbpo_tf.train(tiny_config("Hopper-v5", overrides, steps=300, **settings))
    assert "The model is of Hopper-v4, not Hopper-v5" in caplog.text
    assert whole.metrics[0]["model/holdout_mse"] < 2 * hopper_run.metrics[-1]["model/holdout_mse"]
    loaded, trained = (read_model(path).weights for path in (Path("mine.npz"), whole.path / "model.npz"))
    assert 0 < abs(trained["network"]["kernel_1"] - loaded["network"]["kernel_1"]).max() < 1e-3
    assert read_model(whole.path / "model.npz").env_steps == 400 + 300

    mbpo_tf.train(tiny_config("Hopper-v5", overrides, steps=100, out="cut", **settings))
    Path("mine.npz").unlink()
    assert_same_run(mbpo_tf.resume("cut", steps=300), whole)


def test_a_frozen_model_stays_as_it_is(mbpo, hopper_run):
    line = f"--env Hopper-v4 --preset debug --utd 0.05 jit=false --load-model {hopper_run.path}:0 --freeze-model"
    status, stdout, _ = mbpo(f"train {line} --threads 1 --out run --steps 300")
    assert status == 0
    assert "3 members of 4×32, frozen" in stdout
    loaded, kept = (
        read_model(path).weights for path in (hopper_run.path / "models/model_0.npz", Path("run/model.npz"))
    )
    assert_same_arrays(dict(named_arrays(loaded)), dict(named_arrays(kept)))
    assert json.loads(Path("run/metrics.jsonl").read_text())["pool/model_rows"] == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Walker2d-v4 --load-model RUN", "11 observations and 3 actions, but Walker2d-v4 has 17 and 6"),
        ("--load-model RUN:1", "no model number 1. It has 0, 2."),
        ("--load-model RUN/policy.npz", "holds a policy"),
        ("--load-model RUN/config.yaml", "not an mbpo-tf dynamics model"),
        ("--load-model cut.npz", "damaged"),
        ("--load-model bent.npz", "network/bias_1 has shape (3,)"),
        ("--load-model wider.npz", "to [2. 2. 2.], but those of Hopper-v4"),
        ("--load-model nowhere", "no run or dynamics model file"),
        ("--freeze-model", "no model to freeze"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(mbpo, hopper_run, arguments, message):
    source = hopper_run.path / "model.npz"
    Path("cut.npz").write_bytes(source.read_bytes()[:5000])
    state = MODEL_FILE.read(source)
    state["weights"]["network"]["bias_1"] = np.zeros(3)
    MODEL_FILE.write(Path("bent.npz"), state)
    state = MODEL_FILE.read(source)
    state["task"]["spaces"]["action_high"] *= 2
    MODEL_FILE.write(Path("wider.npz"), state)
    status, _, stderr = mbpo(f"train --env Hopper-v4 {arguments.replace('RUN', str(hopper_run.path))}")
    assert status == 2
    assert message in stderr
    assert not Path("runs").exists()


def test_fit_model_beats_the_runs_own_and_eval_model_shows_it(mbpo, hopper_run, monkeypatch):
    settings = "model.hidden_dim=48 model.lr=3e-3 model.normalize_targets=true"
    fit = f"fit-model {hopper_run.path} --out models/new.npz {settings}"
    assert mbpo(f"{fit} --threads 1")[0] == 0
    assert "exists already" in mbpo(fit)[2]
    assert read_model(Path("models/new.npz")).shape.hidden_dim == 48

    def one_step_error(model, out):
        status, stdout, _ = mbpo(f"eval-model {model} --policy random --steps 300 --horizon 4 --out {out}")
        assert status == 0
        assert "90% intervals hold" in stdout
        return json.loads(Path(out, "summary.json").read_text())["horizon"][0]["median"]

    new_error = one_step_error("models/new.npz", "new")
    monkeypatch.setattr("mbpo_tf.dynamics.assessment.plot_trajectories", lambda *_: None)  # most of the time
    assert new_error < one_step_error(hopper_run.path, "old") / 2
    assert {"errors.png", "trajectory_0.png"} <= {path.name for path in Path("new").iterdir()}


@pytest.mark.parametrize("sample_size", [4000, 50])
@pytest.mark.parametrize("known", [slice(300), slice(300, None), slice(None)])
def test_a_refit_holds_out_nothing_that_the_loaded_model_knows(known, sample_size, monkeypatch, caplog):
    monkeypatch.setattr("mbpo_tf.dynamics.io.files.SAMPLE_SIZE", sample_size)
    number = np.arange(600.0)[:, None]
    data = {"observations": number, "actions": np.sin(number), "next_observations": number + 1}
    data |= {"rewards": np.ones(600), "terminals": np.zeros(600)}
    settings = {"preset": "debug", "jit": False, "model.max_steps": 1}
    mbpo_tf.fit_dynamics({key: each[known] for key, each in data.items()}, overrides=settings).save("old.npz")

    held, errors = set(), Ensemble._errors

    def noted(self, buffer, split):
        held.update(buffer.take(np.concatenate(split.holdouts))[:, 0] if self.is_pretrained else ())
        return errors(self, buffer, split)

    monkeypatch.setattr(Ensemble, "_errors", noted)
    refitted = mbpo_tf.fit_dynamics(data, overrides=settings | {"model.load": "old.npz"})
    assert not held & set(number[known, 0])
    assert ("starts afresh" in caplog.text) == (not held) == (known == slice(None))
    assert refitted.saved().env_steps == pytest.approx(600, abs=0 if sample_size > 600 else 12)  # each counts once


class Drifting:
    """Predicts that x stays, with std 2, where it really moves by N(0, 1); and the constant reward exactly."""

    def fit(self, data):
        pass

    def predict(self, obs, act):
        return obs, np.ones(len(obs)), np.full((len(obs), 2), 2.0)


def test_the_assessment_of_a_model_whose_errors_are_known():
    x = np.random.default_rng(0).normal(size=(1000, 10)).cumsum(axis=1)
    obs, next_obs = x[:, :-1].reshape(-1, 1), x[:, 1:].reshape(-1, 1)
    timeout = np.tile(np.arange(9) == 8, 1000)
    scores = assess(
        Model(Drifting(), unit_spaces(1, 1)),
        Batch(obs, 0 * obs, np.ones(9000), next_obs, 0 * timeout, timeout),
        horizon=20,
    )
    reward, position = scores["targets"]
    assert (reward["rmse"], reward["relative_rmse"]) == (0, None)
    assert [position[key] for key in ("rmse", "relative_rmse", "spread")] == pytest.approx([1, 1, 2], abs=0.03)
    assert len(scores["horizon"]) == 9  # never across the end of an episode
    for row in scores["horizon"][:4]:
        assert row["median"] == pytest.approx(0.6745 * np.sqrt(row["steps"]) / next_obs.std(), rel=0.1)
    half = next(row for row in scores["calibration"] if row["expected"] == 0.5)
    assert half["observed"] == pytest.approx(0.8227, abs=0.02)  # P(|z| < 2 × 0.6745)


def test_a_model_takes_the_full_observation_and_actions_in_the_tasks_units():
    run = mbpo_tf.train(tiny_config("Humanoid-v5", {"log.q_bias_every": None}, steps=201, utd=0.1))
    env = gym.wrappers.RecordEpisodeStatistics(make_env("Humanoid-v5", {}))
    obs, saved = env.reset(seed=0)[0], read_model(run.path / "model.npz").weights
    inputs = (np.concatenate([obs[:45], np.ones(17)]) - saved["inputs"]["mean"]) / saved["inputs"]["std"]
    expected = obs[:45] + mlp(saved["network"], inputs[None], swish)[saved["elites"], 0, 1:46].mean(0)
    np.testing.assert_allclose(mbpo_tf.load_dynamics(run, env).predict(obs, np.full(17, 0.4))[0], expected, atol=1e-4)
