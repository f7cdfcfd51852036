"""What release 1 stored opens, predicts the same, and resumes to the same end."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
from mbpo_tf.core.seeding import Stream, integer_seed
from mbpo_tf.policies.evaluation import Starts
from mbpo_tf.runs.metrics import position_of

pytestmark = pytest.mark.usefixtures("stored")


def assert_close(actual, expected, name=""):
    """Room for another CPU's rounding, but well under one step of the slowest learning rate, 3e-4."""
    assert np.shape(actual) == np.shape(expected), name
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5, err_msg=name)


def logged_rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_same_metrics(rows, expected_rows):
    """Metrics may be added, but none may go or change. Release 1 evaluated each epoch on other episodes."""
    for row, expected in zip(rows, expected_rows, strict=True):
        assert expected.keys() <= row.keys()
        untimed = {key: value for key, value in expected.items() if not key.startswith(("times/", "eval/"))}
        assert {key: row[key] for key in untimed} == pytest.approx(untimed, rel=1e-3, abs=1e-4)


def todays_name(key, names):
    """Release 1 stored Adam's `first_moment.kernel_0` under a name from Keras, such as `actor_kernel_0_momentum`."""
    folder = key.rpartition("/")[0]
    for ours, theirs in (("first_moment", "momentum"), ("second_moment", "velocity")):
        for name in names:
            if name.startswith(f"{folder}/{ours}.") and key.endswith(f"_{name.rpartition('.')[2]}_{theirs}"):
                return name
    return key


def assert_goes_on_from_the_release(run, name, unchanged_rows):
    """A refit holds out other transitions today, so from the next one on, the numbers are only alike."""
    rows, released = logged_rows(run), logged_rows(Path("finished", name))
    assert_same_metrics(rows[:unchanged_rows], released[:unchanged_rows])
    counters = ("env_steps", "critic_updates", "actor_updates", "pool/real_rows")
    for row, expected in zip(rows, released, strict=True):
        assert expected.keys() <= row.keys()
        assert [row[key] for key in counters] == [expected[key] for key in counters]
        assert row["agent/q_mean"] == pytest.approx(expected["agent/q_mean"], abs=0.05)
    assert json.loads(Path(run, "run.json").read_text())["status"] == "finished"


def assert_ends_as_released(run, name):
    finished = Path("finished", name)
    assert_same_metrics(logged_rows(run), logged_rows(finished))
    assert json.loads(Path(run, "run.json").read_text())["status"] == "finished"
    archives = list(finished.rglob("*.npz"))
    assert len(archives) >= 2
    for path in archives:
        with np.load(path) as expected, np.load(Path(run, path.relative_to(finished))) as actual:
            for key in sorted(set(expected.files) - {"header.json"}):
                assert_close(actual[todays_name(key, actual.files)], expected[key], f"{path}: {key}")


@pytest.mark.parametrize("name", ["fast", "paper", "cql"])
def test_a_policy_acts_the_same(name, numbers, mbpo, monkeypatch):
    obs = numbers[f"{name}/data/observations"][:32]
    for source in (name, Path(name, "policy.npz")):
        policy = mbpo_tf.load_policy(run_or_file=source)
        assert_close(policy.act(obs), numbers[f"{name}/action"])
        assert_close(policy.act(obs[0]), numbers[f"{name}/action"][0])
        sampled = policy.act(obs=obs, deterministic=False, rng=np.random.default_rng(0))
        assert_close(sampled, numbers[f"{name}/sampled_action"])
    # Release 1 drew the episodes from the policy's position.
    at = position_of(json.loads(Path(name, "run.json").read_text()))
    monkeypatch.setattr(Starts, "seed", lambda _, seed, episode: integer_seed(seed, Stream.EVALUATION, at, episode))
    score = json.loads(mbpo(f"eval {name} --episodes 2 --max-steps 20 --json")[1])
    assert_close(score["return_mean"], numbers[f"{name}/return"])


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_a_model_predicts_the_same(name, numbers):
    obs, act = numbers[f"{name}/data/observations"][:32], numbers[f"{name}/data/actions"][:32]
    model = mbpo_tf.load_dynamics(Path(name, "model.npz"))
    next_obs, reward = model.predict(obs=obs, act=act)
    assert_close(next_obs, numbers[f"{name}/next_obs"])
    assert_close(reward, numbers[f"{name}/reward"])
    members = model.predict_members(obs=obs, act=act)
    for key in ("next_obs", "reward", "next_obs_std", "reward_std", "elites"):
        assert_close(getattr(members, key), numbers[f"{name}/members/{key}"], key)
    assert_close(mbpo_tf.load_dynamics(f"{name}:0").predict(obs, act)[0], numbers[f"{name}/first_next_obs"])

    env = model.as_env()
    for seed, expected in enumerate(numbers[f"{name}/imagined_steps"]):
        env.reset(seed=seed, options={"observation": obs[seed]})
        next_obs, reward, terminated, _, _ = env.step(act[seed])
        assert_close([*next_obs, reward, terminated], expected)


@pytest.mark.parametrize(("name", "source"), [("fast", "fast"), ("paper", "paper"), ("cql", "hopper.h5")])
def test_a_dataset_reads_the_same(name, source, numbers):
    data = mbpo_tf.load_dataset(source)
    required = "observations actions rewards next_observations terminals timeouts next_is_real"
    optional = "action_log_probs data_policy_mean data_policy_logvar q_target"
    for key in f"{required} episode_returns episode_lengths {optional}".split():
        expected = numbers.get(f"{name}/data/{key}")
        if expected is None:
            assert getattr(data, key) is None
        else:
            assert getattr(data, key).dtype == expected.dtype, key
            np.testing.assert_allclose(getattr(data, key), expected, rtol=1e-6, err_msg=key)
    assert len(data) == len(data.rewards)


def test_fast_resumes_from_inside_an_epoch(caplog, xla):
    heard = []
    run = mbpo_tf.resume(path="fast", callbacks=[heard.append], max_time=3600)
    assert_goes_on_from_the_release(run, "fast", unchanged_rows=2)
    assert "goes on under today's algorithm" in caplog.text
    assert run.path.samefile("fast")
    assert run.metrics == logged_rows(run)
    assert [row["env_steps"] for row in heard] == [170, 175]


def test_paper_resumes_from_inside_a_refit_with_its_learned_termination(mbpo):
    assert mbpo("train --resume paper --threads 1 --max-time 1h")[0] == 0
    assert_goes_on_from_the_release("paper", "paper", unchanged_rows=1)

    # A sweep knows the finished run by its config, and leaves it alone.
    Path("study").mkdir()
    run = Path("paper").rename("study/paper")
    checkpoint = (run / "checkpoint/state.npz").read_bytes()
    sweep = f"sweep --config {run}/config.yaml --seed 2 --out study --launcher local --workers 1 --threads 1"
    assert mbpo(f"{sweep} --max-time 1m")[0] == 0
    assert [path.parent for path in Path("study").glob("*/config.yaml")] == [run]
    assert (run / "checkpoint/state.npz").read_bytes() == checkpoint


def test_cql_resumes_without_the_original_dataset(xla):
    Path("hopper.h5").unlink()
    assert_ends_as_released(mbpo_tf.resume("cql", offline_updates=30), "cql")


def test_a_stored_config_trains_a_like_run_from_the_start():
    """On an environment made in Python, which is stopped at once and then extended."""

    def hopper():
        return gym.make("Hopper-v4")

    config = mbpo_tf.load_config("fast/config.yaml", {"env.id": None}, out="again", steps=160)
    with pytest.raises(mbpo_tf.Interrupted) as stop:
        mbpo_tf.train(config=config, callbacks=[print], env_factory=hopper, max_time=1e-6)
    run = mbpo_tf.resume(stop.value.path, steps=175, env_factory=hopper)
    assert_goes_on_from_the_release(run, "fast", unchanged_rows=0)
