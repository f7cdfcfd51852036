"""Runs on datasets: the command line, runs without a task, preloading, and what is refused."""

import json
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

import mbpo_tf
from helpers import assert_same_run, finish, logged_rows, run, start, tiny_config, wait_until
from mbpo_tf.buffers import split_extras
from mbpo_tf.config.algorithms import ALGORITHMS
from mbpo_tf.config.loading import config_text, idle_keys
from mbpo_tf.config.presets import PRESETS
from mbpo_tf.datasets.preparation import returns_to_go
from mbpo_tf.learner import Learner
from mbpo_tf.wiring.checks import check_algorithm
from mbpo_tf.wiring.plan import make_plan

LINE = "toy_tasks:Line-v0"


def arrays_of(path):
    with h5py.File(path) as file:
        keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
        return {key: file[key][:] for key in (*keys, "data_policy_mean", "data_policy_logvar")}


@pytest.fixture
def plain_data(line_data):
    """Without any log-probabilities."""
    np.savez("plain.npz", **{key: x for key, x in arrays_of(line_data).items() if "policy" not in key})
    return "plain.npz"


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_of_every_algorithm_is_valid_and_feeds_back(preset):
    for algo in ALGORITHMS:
        config = mbpo_tf.load_config(env="Walker2d-v4", algo=algo, preset=preset)
        check_algorithm(config)
        assert bool(config.offline_updates) != bool(config.steps)
        Path("config.yaml").write_text(config_text(config))
        assert mbpo_tf.load_config("config.yaml") == config


def test_keys_that_an_algorithm_does_not_read_are_named_and_kept():
    config = mbpo_tf.load_config(None, ["cql.weight=3", "agent.alpha=2", "bcq.max_perturbation=1"], algo="bcq")
    assert idle_keys(config) == ["agent.alpha", "cql.weight"]
    assert "cql:" in config_text(config)
    assert "bear:" not in config_text(config)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"--env {LINE} --algo cql", "Add --dataset"),
        (f"--env {LINE} --algo sac offline_updates=10", "Add --dataset"),
        (f"--env {LINE} --algo cql --dataset missing.h5", "missing.h5"),
        (f"--env {LINE} --algo bear-is --dataset plain.npz", "log-probabilities"),
        ("--env Hopper-v4 --algo bc --dataset plain.npz", "Hopper-v4 has 11"),
        ("--algo cql --dataset plain.npz --steps 10", "No task was given for the real steps"),
        ("--algo cql --dataset plain.npz offline_updates=0", "nothing to do"),
        ("--algo cql --dataset plain.npz rollout.real_ratio=0.5", "--algo mopo or combo"),
        ("--algo combo --dataset plain.npz rollout.real_ratio=0", "fixed share of real transitions"),
        ("--algo mopo --dataset plain.npz rollout.real_ratio=auto", "Give a number"),
        ("--algo cql --dataset plain.npz cql.penalty_states=model", "needs model transitions"),
        ("--algo cql --dataset plain.npz agent.actor_delay=2", "at every update"),
        ("--algo cql --dataset plain.npz cql.data_by_return=true", "must be above 0"),
        ("--algo cql --dataset plain.npz cql.rule=learned cql.learned_step=per_row", "q_target"),
        ("--algo bear --dataset plain.npz bear.actor_q=3", "'min', 'max' or 'mean'"),
        ("--algo bc --dataset plain.npz dataset.action_low=-1", "Give both"),
        ("--algo bc --dataset plain.npz dataset.action_low=3 dataset.action_high=-1", "Swap them"),
        ("--algo bc --dataset plain.npz dataset.action_low=0,0 dataset.action_high=1", "has 1 actions"),
        (f"--env {LINE} --algo bc --dataset plain.npz dataset.action_low=0 dataset.action_high=1", "its own action"),
        (f"--env {LINE} --algo sac agent.importance_exponent=1", "agent.priority=true"),
        (f"--env {LINE} --algo sac optimizer.schedule=cosine", "optimizer.decay_updates"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_folder(mbpo, plain_data, line, words):
    status, _, stderr = mbpo(f"train --preset debug --out run {line}")
    assert status == 2
    assert words in stderr
    assert not Path("run").exists()


def test_without_a_task_it_logs_held_out_metrics_and_needs_the_file_only_once(mbpo, plain_data):
    command = "train --algo bc --preset debug --threads 1 --dataset plain.npz --out run"
    status, stdout, stderr = mbpo(f"{command} dataset.action_low=-1 dataset.action_high=3")
    assert (status, stderr) == (0, "")
    assert "960 transitions (40 more held out)" in stdout
    assert "update 200/200  held-out action mse" in stdout

    Path(plain_data).unlink()
    assert "already at update 200" in mbpo("train --resume run offline_updates=150")[2]
    assert "No task was given" in mbpo("train --resume run --steps 10")[2]
    assert mbpo("train --resume run offline_updates=6e2")[0] == 0
    first, *_, last = logged_rows("run")
    assert last["holdout/action_mse"] < first["holdout/action_mse"]
    assert (last["offline_updates"], last["critic_updates"], last["actor_updates"]) == (600, 0, 600)
    assert last["eval/return_mean"] is None
    assert "600/600" in mbpo("status run")[1]
    assert "--env" in mbpo("eval run")[2]
    assert json.loads(mbpo(f"eval run --env {LINE} --json")[1])["return_mean"] > -3
    assert "Give the dataset that it trains on" in mbpo("dataset-info run")[2]


def test_held_out_episodes_are_not_trained_on_and_bounds_come_from_the_data(plain_data, caplog):
    plan = make_plan(tiny_config(None, {"dataset.holdout_ratio": 0.2}, algo="bcq", dataset=plain_data))
    data, actions = plan.data, np.load(plain_data)["actions"]
    assert "the data's extremes" in caplog.text
    assert (plan.spaces.action_low, plan.spaces.action_high) == (actions.min(), actions.max())
    assert (len(data.rows), len(data.holdout)) == (800, 200)
    assert plan.layout.split(data.holdout).timeout.reshape(-1, 20)[:, -1].all()
    assert not {row.tobytes() for row in data.rows} & {row.tobytes() for row in data.holdout}


def test_an_unfinished_episode_spoils_neither_the_mean_return_nor_the_holdout(line_data, caplog):
    np.savez("cut.npz", **{key: x[:202] for key, x in arrays_of(line_data).items()})
    data = make_plan(
        tiny_config(None, ["dataset.action_low=0", "dataset.action_high=2"], algo="bc", dataset="cut.npz")
    ).data
    assert data.mean_return == pytest.approx(mbpo_tf.load_dataset(line_data).episode_returns[:10].mean())
    assert len(data.holdout) == 10
    assert "actions lie outside the bounds" in caplog.text


def test_a_model_fitted_without_a_task_keeps_the_given_bounds(mbpo, plain_data):
    bounds = "dataset.action_low=-3 dataset.action_high=3"
    assert mbpo(f"fit-model {plain_data} --out m.npz {bounds} model.max_steps=1 model.hidden_dim=4")[0] == 0
    settings = f"{bounds} env.termination=never offline_updates=1 --load-model m.npz --freeze-model"
    assert mbpo(f"train --algo mopo --preset debug --threads 1 --dataset {plain_data} --out run {settings}")[0] == 0
    assert "names no registered task" in mbpo("eval-model run")[2]


def test_each_row_of_a_batch_carries_its_own_facts_and_masks(line_data):
    logged = mbpo_tf.load_dataset(line_data)
    np.savez("gaussians.npz", **arrays_of(line_data))
    settings = {"bear.bootstrap": True, "agent.num_critics": 3}
    for source, shift in ((line_data, 0), ("gaussians.npz", np.log(2))):  # the task's actions span 4, not 2
        learner = Learner.from_plan(make_plan(tiny_config(LINE, settings, algo="bear-is", dataset=source)))
        batches, numbers = learner.updates.mix.sample(np.random.default_rng(0), (200,), 1)
        extras = split_extras(learner.replay_buffer.layout, batches)
        np.testing.assert_array_equal(batches[..., 0], logged.observations[numbers, 0])
        np.testing.assert_allclose(extras.log_prob, logged.action_log_probs[numbers] + shift, atol=0.02)
        masks = np.zeros((1000, 3))
        masks[numbers] = extras.masks
        np.testing.assert_array_equal(masks[numbers], extras.masks)
        np.testing.assert_allclose(masks.mean(axis=0), 0.8, atol=0.04)


def test_returns_to_go_stop_at_an_episodes_end(line_data):
    assert returns_to_go(np.array([1, 2, 4, 8, 16]), np.array([0, 0, 1, 0, 0]), 0.5).tolist() == [3, 4, 4, 16, 16]
    data = make_plan(tiny_config(LINE, ["cql.rule=learned", "agent.discount=1"], algo="cql", dataset=line_data)).data
    expected = mbpo_tf.load_dataset(line_data).episode_returns
    np.testing.assert_allclose(data.discounted_returns(per_row=False), expected, rtol=1e-5)


def test_an_online_algorithm_starts_from_the_datasets_rows(line_data):
    settings = {"warmup_steps": 0, "real_pool_size": 30, "agent.critic_utd": 0.5, "agent.priority": True}
    settings |= {"explore.candidates": 3, "agent.importance_exponent": 0.4}
    whole = mbpo_tf.train(tiny_config(LINE, settings, algo="sac", dataset=line_data, steps=100))
    assert (whole.metrics[-1]["pool/real_rows"], whole.metrics[-1]["critic_updates"]) == (1030, 50)
    assert len(mbpo_tf.load_dataset(whole)) == 100  # its own rows alone
    cut = mbpo_tf.train(tiny_config(LINE, settings, algo="sac", dataset=line_data, steps=25))
    assert_same_run(whole, mbpo_tf.resume(cut, steps=100))
    with pytest.raises(mbpo_tf.InputError, match="past them"):
        mbpo_tf.resume(cut, offline_updates=10)


def test_the_online_mode_needs_no_dataset_and_has_no_penalty():
    settings = {"cql.online": True, "agent.update_every": 7, "agent.critic_utd": 2}
    last = mbpo_tf.train(tiny_config(LINE, settings, algo="adaptive-cql", steps=300)).metrics[-1]
    assert last["critic_updates"] == 196
    assert last["agent/critic_loss"] == pytest.approx(2 * last["agent/td_error"], rel=1e-4)


def test_the_model_is_fitted_once_and_never_on_made_up_next_observations(hopper_run):
    logged = mbpo_tf.load_dataset(hopper_run)
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    np.savez("no_next.npz", **{key: getattr(logged, key) for key in keys})
    learner = Learner.from_plan(
        make_plan(tiny_config("Hopper-v4", algo="mopo", dataset="no_next.npz", load_model=hopper_run))
    )
    usable = learner.replay_buffer.layout.split(learner.replay_buffer.take(learner.replay_buffer.complete_positions()))
    assert (
        logged.terminals.sum() == len(learner.replay_buffer) - len(usable.obs) > 3
    )  # enough to fail the audit if they counted
    assert not usable.terminal.any()
    last = learner.learn()
    assert (learner.model.newest.model.fits, learner.model.state()["refits"]) == (1, 5)
    assert last["model/penalty"] > 0


@pytest.mark.slow
def test_a_killed_run_of_a_sweep_resumes_exactly(line_data):
    shutil.copy(line_data, "line.h5")
    settings = ("--algo", "bc", "--preset", "debug", "--threads", 1, "--dataset", "line.h5", "offline_updates=8000")
    settings += ("epoch_length=500",)
    whole = mbpo_tf.train(tiny_config(None, settings[-2:], algo="bc", dataset="line.h5"))
    process = start("mbpo-train", *settings, "--out", "study/cut")
    wait_until(Path("study/cut/checkpoint/state.npz").exists, process)
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    result = run("mbpo", "sweep", *settings, "--out", "study")
    assert result.returncode == 0, result.stderr
    assert "Resuming at update" in Path("study/cut/train.log").read_text()
    assert_same_run(whole, "study/cut")
