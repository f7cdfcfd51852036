"""What release 2 stored opens whole, predicts the same, and resumes. `make_fixtures_2.py` describes the runs."""

import gzip
import json
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import yaml

import mbpo_tf
from mbpo_tf.dynamics.io.files import read_model

FIXTURES = Path(__file__).parent / "fixtures_2"
# The real step at which each run was stopped, and its last.
RUNS = {"default": (265, 285), "own_model": (145, 165), "head_start": (45, 65)}
WITH_ENSEMBLE = ["default", "head_start"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "stored"))
    monkeypatch.syspath_prepend(Path.cwd())


def numbers_of(run):
    """What release 2 computes from the run, and the observations and actions that it was asked about."""
    with np.load(FIXTURES / "numbers.npz") as archive:
        numbers = {key.removeprefix(f"{run}/"): archive[key] for key in archive if key.startswith(f"{run}/")}
    return numbers, numbers["data/observations"][-32:], numbers["data/actions"][-32:]


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


def imagined_steps(run, deterministic):
    """Each row is a next observation, a reward and a terminal flag."""
    _, obs, act = numbers_of(run)
    env, rows = mbpo_tf.load_dynamics(run).as_env(deterministic=deterministic), []
    for seed, (start, action) in enumerate(zip(obs, act, strict=True)):
        env.reset(seed=seed, options={"observation": start})
        next_obs, reward, terminated, _, _ = env.step(action)
        rows.append([*next_obs, reward, terminated])
    return np.array(rows)


def test_a_stored_config_loads_unchanged():
    texts = json.loads(gzip.decompress(Path("configs.json.gz").read_bytes()))
    for case, text in (texts | {run: Path(run, "config.yaml").read_text() for run in RUNS}).items():
        expected = {}
        for name, value in yaml.safe_load(text).items():
            expected |= {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
        for gone in ("format_version", "episode_patience", "rollout.lookahead_noise"):  # see the changelog
            expected.pop(gone, None)
        Path("config.yaml").write_text(text)
        config = mbpo_tf.load_config("config.yaml")
        values = {key: reduce(getattr, key.split("."), config) for key in expected}
        assert json.loads(json.dumps(values, default=vars)) == expected, case


def test_a_stored_control_keeps_its_agent_and_its_schedules():
    stored = yaml.safe_load(Path("default/config.yaml").read_text())
    stored["rollout"]["real_ratio"], stored["optimizer"]["milestones"] = 1, [64_000, 128_000]
    stored["agent"] |= {"critic_utd": 8, "discount_ramp": 800}
    Path("control.yaml").write_text(yaml.safe_dump(stored))
    config = mbpo_tf.load_config("control.yaml")
    assert (config.agent.lookahead, config.agent.discount_ramp) == (0, 100)
    assert config.optimizer.milestones == (8000, 16_000)


@pytest.mark.parametrize("run", RUNS)
def test_a_policy_acts_the_same(run):
    numbers, obs, _ = numbers_of(run)
    policy = mbpo_tf.load_policy(run)
    assert_close(policy.act(obs), numbers["action"])
    assert_close(policy.act(obs, False, np.random.default_rng(0)), numbers["sampled_action"])


@pytest.mark.parametrize("run", WITH_ENSEMBLE)
def test_a_model_predicts_the_same(run):
    numbers, obs, act = numbers_of(run)
    model = mbpo_tf.load_dynamics(Path(run, "model.npz"))
    next_obs, reward = model.predict(obs, act)
    assert_close(next_obs, numbers["next_obs"])
    assert_close(reward, numbers["reward"])
    members = model.predict_members(obs, act)
    for key in ("next_obs", "reward", "next_obs_std", "reward_std", "elites"):
        assert_close(getattr(members, key), numbers[f"members/{key}"])


@pytest.mark.parametrize("run", WITH_ENSEMBLE)
@pytest.mark.parametrize("steps", ["mean_steps", "sampled_steps"])
def test_a_model_steps_and_ends_episodes_the_same(run, steps):
    ours, stored = imagined_steps(run, deterministic=steps == "mean_steps"), numbers_of(run)[0][steps]
    # That release clipped a reward's noise, which moved its mean.
    limits = read_model(Path(run, "model.npz")).calibration["outcomes"]
    ours[:, -2] = ours[:, -2].clip(limits["low"][0], limits["high"][0])
    assert_close(ours, stored)


@pytest.mark.parametrize("run", RUNS)
def test_a_learner_opens_whole(run):
    numbers, obs, act = numbers_of(run)
    learner = mbpo_tf.Learner.load(run, trust=["stored_parts"])
    assert learner.env_steps == RUNS[run][0]
    for key in ("observations", "actions", "rewards", "terminals"):
        np.testing.assert_array_equal(getattr(learner.replay_buffer.transitions(), key), numbers[f"data/{key}"])
    assert_close(learner.act(obs, deterministic=True), numbers["action"])
    assert_close(learner.q_values(obs, act), numbers["q_values"])
    if run in WITH_ENSEMBLE:
        assert_close(learner.dynamics.predict(obs, act)[0], numbers["agents_next_obs"])
    else:
        assert_close(learner.dynamics.sample(obs, act, np.random.default_rng(0))[0], numbers["next_obs"])


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_goes_on_to_its_end(run, short_fits):
    (stop, end), (numbers, obs, _) = RUNS[run], numbers_of(run)
    earlier = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    rows = mbpo_tf.resume(run, trust=["stored_parts"]).metrics
    assert rows[: len(earlier)] == earlier
    assert [row["env_steps"] for row in rows[len(earlier) :]] == [end - 5, end]
    assert rows[-1]["critic_updates"] == earlier[-1]["critic_updates"] + end - earlier[-1]["env_steps"]
    assert np.isfinite(rows[-1]["eval/return_mean"])
    assert json.loads(Path(run, "run.json").read_text())["status"] == "finished"
    np.testing.assert_array_equal(mbpo_tf.load_dataset(run).observations[stop - end - 32 : stop - end], obs)
    assert not np.allclose(mbpo_tf.load_policy(run).act(obs), numbers["action"])
