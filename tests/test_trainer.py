"""What a run does and leaves behind, through the Python interface."""

import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import mbpo_tf
import toy_tasks
from helpers import (
    ROOT,
    WithoutUpdates,
    assert_same_arrays,
    assert_same_run,
    logged_rows,
    saved_arrays,
    tensorboard_scalars,
    tiny_config,
    without,
)
from mbpo_tf.dynamics.io.files import MODEL_FILE
from mbpo_tf.wiring.saving import check_finite

LINE = "toy_tasks:Line-v0"


def test_the_run_folder(hopper_run):
    folder = hopper_run.path
    record = json.loads((folder / "run.json").read_text())
    assert (record["status"], record["format_version"], record["env_steps"]) == ("finished", 1, 400)
    assert record["versions"]["gymnasium"] == gym.__version__
    assert record["hardware"]["cores"] >= 1
    assert logged_rows(folder) == hopper_run.metrics
    returns = [(row["env_steps"], pytest.approx(row["eval/return_mean"])) for row in hopper_run.metrics]
    assert tensorboard_scalars(folder, "eval/return_mean") == returns

    assert sorted(path.name for path in (folder / "models").iterdir()) == ["model_0.npz", "model_2.npz"]
    assert MODEL_FILE.read(folder / "models/model_2.npz")["env_steps"] == 300
    assert len(MODEL_FILE.read(folder / "model.npz")["weights"]["elites"]) == 2
    assert sorted(path.name for path in (folder / "trajectories").iterdir()) == ["step_400.npz", "step_400.png"]
    assert np.load(folder / "exploration/step_400.npz")["q_std"].shape == (400,)
    with np.load(folder / "trajectories/step_400.npz") as arrays:
        real, imagined = arrays["real_observations"], arrays["imagined_observations"]
    assert (real[0] == imagined[0]).all()
    assert (real[1] != imagined[1]).all()


def test_the_metrics(hopper_run):
    first, second = hopper_run.metrics
    counters = ("epoch", "env_steps", "critic_updates", "actor_updates", "model/rollout_length", "pool/real_rows")
    assert [first[key] for key in counters] == [0, 300, 200, 200, 1, 300]
    assert [second[key] for key in counters] == [1, 400, 400, 400, 2, 400]
    assert (first["pool/model_rows"], second["pool/model_rows"]) == (1000, 2000)
    assert 1 < second["model/mean_rollout_length"] < 2  # some rollouts fall over
    assert saved_arrays(hopper_run)["agent/critic_optimizer/iteration"] == 400
    assert all(np.isfinite(value) for value in second.values())
    assert all(second[f"times/{phase}"] > 0 for phase in ("collect", "model_fit", "rollouts", "updates", "evaluation"))
    assert second["times/total"] == pytest.approx(first["times/epoch"] + second["times/epoch"])


def test_every_metric_is_documented(hopper_run):
    page = (ROOT / "docs/algorithm.md").read_text()
    assert [key for key in hopper_run.metrics[-1] if f"`{key}`" not in page] == []


def test_evaluation_and_diagnostics_do_not_change_the_run(hopper_run):
    plain = mbpo_tf.train(tiny_config("Hopper-v4", {"eval.episodes": 0, "log.q_bias_every": None}, utd=2))
    assert plain.path.as_posix() == "runs/Hopper-v4_mbpo_seed0"
    assert plain.metrics[-1]["eval/return_mean"] is None
    assert_same_arrays(saved_arrays(plain), saved_arrays(hopper_run))
    extras = ("times/", "all_env_steps", "eval/", "q_bias/", "agent/critic_grad", "agent/actor_grad", "model/grad")
    assert without(plain.metrics, *extras) == without(hopper_run.metrics, *extras)


def test_seeds_give_different_runs_in_folders_of_their_own():
    results = [mbpo_tf.train(tiny_config(LINE, algo="sac", steps=30, seed=seed)) for seed in (0, 1, 0)]
    assert [result.path.name for result in results] == ["Line-v0_sac_seed0", "Line-v0_sac_seed1", "Line-v0_sac_seed0_2"]
    first, other, again = (result.metrics[0]["train/return_mean"] for result in results)
    assert first == again != other


def line_config(overrides):
    return tiny_config(LINE, {"env.termination": "never", "eval.episodes": 0, "log.q_bias_every": None, **overrides})


def line_learner(overrides):
    env = toy_tasks.Line()
    return mbpo_tf.Learner(line_config(overrides), env.observation_space, env.action_space)


def test_refit_points_follow_t_and_not_the_epochs():
    def on_progress(learner, phase):
        rollouts.extend([(learner.env_steps, learner.model.newest.model.fits)] * (phase == "rollouts"))

    settings = {"warmup_steps": 30, "epoch_length": 7, "steps": 60, "model.train_freq": 5, "model.fit_every": 2}
    rollouts = []
    mbpo_tf.train(line_config(settings), [WithoutUpdates(), SimpleNamespace(on_progress=on_progress)])
    assert list(dict.fromkeys(rollouts)) == [(30, 1), (35, 1), (40, 2), (45, 2), (50, 3), (55, 3)]


@pytest.mark.parametrize(("cut", "ends"), [(None, [20, 40, 60]), (8, [8, 16, 24, 44]), (25, [20, 40, 60])])
def test_only_the_episodes_of_the_warm_up_are_cut_and_as_time_limits(cut, ends):
    settings = {"warmup_steps": 30, "warmup_episode_steps": cut, "steps": 60, "rollout.real_ratio": 1}
    mbpo_tf.train(line_config(settings), [idle := WithoutUpdates()])
    rows = idle.learner.replay_buffer.layout.split(idle.learner.replay_buffer.rows())
    resets = (rows.obs[1:] != rows.next_obs[:-1]).any(axis=1)
    assert (np.flatnonzero(rows.timeout) + 1).tolist() == ends
    assert (np.flatnonzero(resets) + 1).tolist() == [end for end in ends if end < 60]
    assert not rows.terminal.any()


def test_a_real_ratio_of_one_builds_no_model():
    assert line_learner({"rollout.real_ratio": 1}).dynamics is None


@pytest.mark.parametrize(
    ("overrides", "groups", "critics_real", "actors_real"),
    [
        ({}, 1, 3, None),
        ({"agent.critic_rows": "real"}, 1, 64, 3),
        ({"agent.num_critics": 6, "agent.critic_groups": 3}, 3, 3, None),
        ({"agent.num_critics": 6, "agent.critic_groups": 3, "agent.group_batches": "shared"}, 1, 3, None),
    ],
)
def test_who_trains_on_which_rows(overrides, groups, critics_real, actors_real):
    learner = line_learner({"agent.critic_utd": 2, **overrides})
    marked = np.arange(1, 101, dtype=np.float32)[:, None].repeat(learner.replay_buffer.layout.width, axis=1)
    learner.replay_buffer.add(marked)
    learner.model_pool.add(-marked)
    (_, critic_rows, actor_rows, _), _ = learner.updates.draw(
        learner.updates.schedule.due(0), np.random.default_rng(0), 0.05
    )
    assert (critic_rows[..., 0] > 0).sum(-1).tolist() == [[critics_real] * groups] * 2
    assert len({batch.tobytes() for slot in critic_rows for batch in slot}) == 2 * groups
    assert actor_rows is None if actors_real is None else (actor_rows[..., 0] > 0).sum(-1).tolist() == [actors_real] * 2


def test_nothing_is_traced_after_the_first_epoch(monkeypatch):
    from mbpo_tf.nn.backend import tf

    functions, real_function = [], tf.function
    monkeypatch.setattr(tf, "function", lambda *a, **k: functions.append(real_function(*a, **k)) or functions[-1])
    config = line_config(
        {
            "log.q_bias_every": 1,
            "agent.critic_utd": 1.5,
            "agent.actor_utd": 0.4,
            "steps": 600,
            "rollout.schedule": [0, 3, 1, 9],
        }
    )
    rows = []
    run = mbpo_tf.train(config, [lambda row: rows.append((row, len(functions)))])
    assert [(row["model/rollout_length"], count) for row, count in rows] == [(1, 6), (3, 6), (6, 6), (9, 6)]
    assert [function.experimental_get_tracing_count() for function in functions] == [1] * 6
    assert [saved_arrays(run)[f"agent/{name}_optimizer/iteration"] for name in ("critic", "actor")] == [600, 160]


def faulty_line(at, fault):
    """A factory whose first environment, the training one, misbehaves."""
    made = []

    def make():
        made.append(gym.make("Line-v0"))
        # One step goes to finding the time limit under this wrapper.
        return toy_tasks.Misbehaves(made[-1], at + 1, fault) if len(made) == 1 else made[-1]

    return make


@pytest.mark.parametrize(
    ("algo", "quantity"), [("sac", "agent/critic_loss"), ("mbpo", "model/(loss|holdout_mse|fresh_mse)")]
)
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(algo, quantity):
    # The model meets the huge reward first only if the agent takes no real rows.
    overrides = {"rollout.real_ratio": 0, "agent.critic_utd": 1} if algo == "mbpo" else {}
    factory = faulty_line(320, lambda obs, reward, *rest: (obs, 1e30, *rest))
    with pytest.raises(
        mbpo_tf.TrainingError, match=rf"{quantity} became non-finite at step 3[2-5]\d.*step 300 is kept"
    ):
        mbpo_tf.train(tiny_config(None, overrides, algo=algo, out="run"), env_factory=factory)
    assert [row["env_steps"] for row in logged_rows("run")] == [300]
    assert all(np.isfinite(array).all() for array in saved_arrays("run").values())
    assert np.isfinite(mbpo_tf.load_policy("run").act([0.5])).all()
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"


def test_spoilt_weights_are_never_saved():
    with pytest.raises(mbpo_tf.TrainingError, match="agent/actor/bias_0"):
        check_finite({"agent": {"actor": {"kernel_0": np.ones(2), "bias_0": np.array([1, np.nan])}}})


def test_q_values_beyond_what_the_rewards_allow_give_one_warning(caplog):
    def on_epoch_end(learner, metrics):
        if learner.env_steps == 210:
            assert not caplog.records
            state = learner.agent.state()
            state["critics"]["bias_2"][:] = 1e4
            learner.agent.restore(state)

    config = line_config({"rollout.real_ratio": 1, "agent.critic_utd": 1, "epoch_length": 10, "steps": 240})
    mbpo_tf.train(config, [SimpleNamespace(on_epoch_end=on_epoch_end)])
    assert [record.message[:29] for record in caplog.records] == ["At step 220, Q values average"]


def raises(*result):
    raise RuntimeError("the arm fell off")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(raises, "RuntimeError: the arm fell off"), (lambda obs, *rest: (obs * np.nan, *rest), "non-finite observation")],
)
def test_a_fault_of_the_environment_leaves_a_resumable_run(fault, message):
    def line():
        return gym.make("Line-v0")

    with pytest.raises(mbpo_tf.TrainingError, match=f"{message} after step 44"):
        mbpo_tf.train(tiny_config(None, algo="sac", steps=90, out="run"), env_factory=faulty_line(45, fault))
    with pytest.raises(mbpo_tf.InputError, match="env_factory"):
        mbpo_tf.resume("run")
    unbroken = mbpo_tf.train(tiny_config(None, algo="sac", steps=90), env_factory=line)
    assert_same_run(mbpo_tf.resume("run", env_factory=line), unbroken)


def test_callbacks_get_each_row_once_it_is_saved_and_signals_are_handed_back():
    before, seen = signal.getsignal(signal.SIGTERM), []

    def callback(row):
        seen.append((row["env_steps"], logged_rows("run")[-1] == row, mbpo_tf.load_policy("run").act([0.0]).shape))
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(mbpo_tf.Interrupted, match="SIGTERM at step 300") as stop:
        mbpo_tf.train(tiny_config(LINE, algo="sac", out="run"), callbacks=[callback])
    assert seen == [(300, True, (1,))]
    assert stop.value.path.name == "run"
    assert signal.getsignal(signal.SIGTERM) == before


def test_resuming_a_finished_run_changes_nothing(hopper_run):
    shutil.copytree(hopper_run, "moved")
    assert mbpo_tf.resume("moved").metrics == hopper_run.metrics
    assert_same_run("moved", hopper_run)


def test_a_policy_takes_the_full_observation_where_only_some_is_kept():
    policy = mbpo_tf.load_policy(mbpo_tf.train(tiny_config("Humanoid-v5", steps=5)))
    obs = gym.make("Humanoid-v5").reset(seed=0)[0]
    action = policy.act(obs)
    assert action.shape == (17,)
    assert 0 < abs(action).max() <= 0.4
    np.testing.assert_array_equal(action, policy.act(obs[:45]))
    first, second = (policy.act(obs, deterministic=False, rng=np.random.default_rng(0)) for _ in range(2))
    assert (first == second).all()
    assert (first != action).all()
    with pytest.raises(mbpo_tf.InputError, match=r"flat as \(348,\)"):
        policy.act(obs[:50])
