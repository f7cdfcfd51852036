"""The suite that every algorithm must pass, compiled by XLA."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import mbpo_tf
from helpers import ROOT, assert_same_run, documented_metrics, tiny_config, with_xla
from mbpo_tf.agents.agent import Agent
from mbpo_tf.config.algorithms import ALGORITHMS
from mbpo_tf.nn.backend import tf
from mbpo_tf.policies.scoring import score_policy
from mbpo_tf.wiring import building

LINE = "toy_tasks:Line-v0"
SETTINGS = {
    "env.termination": "never",
    "agent.actor_lr": 3e-3,
    "agent.critic_lr": 3e-3,
    "agent.alpha": 0.1,
    "agent.discount": 0.9,
    "agent.tau": 0.02,
    "model.lr": 5e-3,
    "eval.episodes": 5,
    "log.q_bias_every": 5,
}
ONLINE = {"steps": 700, "agent.critic_utd": 4}
# Then fine-tuned, in rounds as long as an offline block, so that one compilation serves both.
OFFLINE = {"offline_updates": 650, "steps": 60, "agent.update_every": 20}
OFFLINE |= {"optimizer.decay_updates": 5000, "vae.lr": 3e-3, "model.max_steps": 500}
# Only its length and its checkpoints are set.
AS_IT_SHIPS, COPIED_AT = {"steps": 1400, "epoch_length": 130}, 1260
CASES = [*ALGORITHMS, "default"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, line_data):
    """An algorithm's finished run and its compiled agent, made once."""

    @cache
    def run_of(algo):
        is_offline, agents = algo in ALGORITHMS and ALGORITHMS[algo].needs_data, []
        own, out = OFFLINE | {"dataset": line_data} if is_offline else ONLINE, tmp_path_factory.mktemp(algo) / "run"
        if algo == "default":
            config = mbpo_tf.load_config(None, AS_IT_SHIPS, env=LINE, threads=1, out=out)
        else:
            config = tiny_config(LINE, SETTINGS | own, algo=algo, out=out)

        def keep_a_copy(metrics):
            if metrics["env_steps"] == COPIED_AT:
                shutil.copytree(out, out.with_name("copy"))

        with pytest.MonkeyPatch.context() as patch, with_xla():
            patch.setattr(building, "Agent", lambda *parts: agents.append(Agent(*parts)) or agents[-1])
            return mbpo_tf.train(config, [keep_a_copy]), agents[0]

    return run_of


@pytest.fixture(params=CASES)
def trained(request, runs):
    return runs(request.param)[0]


def test_it_learns_a_small_task(trained):
    # The last two rows end the offline updates and the fine-tuning.
    last_rows = trained.metrics[-2:] if "offline_updates" in trained.metrics[-1] else trained.metrics[-1:]
    assert min(row["eval/return_mean"] for row in last_rows) > -3


@pytest.mark.slow
def test_the_default_resumes_exactly(runs, xla):
    """Its update holds its own run's model, so each run compiles it. test_any_model.py resumes a smaller one."""
    trained = runs("default")[0]
    assert_same_run(trained, mbpo_tf.resume(trained.path.with_name("copy")))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_it_repeats_under_its_seed_and_resumes_exactly(runs, algo, monkeypatch, xla):
    trained, compiled = runs(algo)

    def reused(*parts):
        # Compiling takes longer than the run. Whatever `state` left out would keep its trained value here, and show.
        compiled.restore(Agent(*parts).state())
        return compiled

    monkeypatch.setattr(building, "Agent", reused)
    # From the saved config; cut in the middle of an episode or a block, an epoch and a refit period; then extended.
    config = mbpo_tf.load_config(trained.path / "config.yaml")
    cut = {"offline_updates": 333, "steps": 0} if config.offline_updates else {"steps": 333}
    shorter = mbpo_tf.train(mbpo_tf.load_config(trained.path / "config.yaml", cut, out="again"))
    assert [row["env_steps"] + row.get("offline_updates", 0) for row in shorter.metrics[-2:]] == [300, 333]
    assert_same_run(trained, mbpo_tf.resume("again", steps=config.steps, offline_updates=config.offline_updates))


def test_the_reloaded_policy_acts_as_in_training(trained):
    score = score_policy(trained, None, episodes=5, seed=0, max_steps=None)
    assert score["return_mean"] == trained.metrics[-1]["eval/return_mean"]

    policy, obs = mbpo_tf.load_policy(Path(trained, "policy.npz")), np.array([[-0.8], [0.8]])
    left, right = policy.act(obs)[:, 0]
    assert -1 <= right < 0 < 2 < left <= 3  # towards the origin, in the environment's units
    np.testing.assert_allclose(policy.act(obs[0]), [left], atol=1e-6)
    assert len(set(policy.act(np.zeros((5, 1)), deterministic=False)[:, 0])) > 1


@pytest.mark.parametrize("algo", ["sac", "default", "dqfd", "bc", "bear", "bcq"])  # one of each kind of actor
def test_its_exports_give_the_same_actions(runs, algo, mbpo):
    trained = runs(algo)[0]
    assert mbpo(f"export {trained.path}")[0] == 0
    obs = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    from_onnx = onnxruntime.InferenceSession("export/policy.onnx").run(None, {"obs": obs})[0]
    for actions in (from_onnx, tf.saved_model.load("export/saved_model")(obs)):
        np.testing.assert_allclose(actions, mbpo_tf.load_policy(trained).act(obs), atol=1e-5, rtol=0)


def test_its_metrics_are_documented(trained):
    documented = documented_metrics(ROOT / "docs/algorithm.md", ROOT / "docs/offline.md")
    assert {key for row in trained.metrics for key in row} - documented == set()
