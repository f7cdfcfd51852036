"""Long learning runs: `pytest -m slow`."""

import re
from pathlib import Path

import pytest

import mbpo_tf
from helpers import ROOT, logged_rows, run
from mbpo_tf.envs.making import make_env
from toy_tasks import AWKWARD

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_paper_recipe_balances_the_inverted_pendulum_within_6000_steps(seed):
    class Balanced(Exception):
        pass

    def stop_once_balanced(row):
        if row["eval/return_mean"] == 1000:
            raise Balanced

    config = mbpo_tf.load_config(env="InvertedPendulum-v4", preset="paper", steps=6000, seed=seed, threads=1)
    with pytest.raises(Balanced):
        mbpo_tf.train(config, callbacks=[stop_once_balanced])


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        pytest.param("Reach", {}, id="plain"),
        pytest.param("Reach", {"low": AWKWARD["low"], "high": AWKWARD["high"]}, id="lopsided actions"),
        pytest.param("Reach", {"scales": AWKWARD["scales"]}, id="scales a million apart"),
        pytest.param("Reach", {"constant": 7}, id="a constant dimension"),
        pytest.param("EndlessReach", {}, id="no time limit"),
    ],
)
def test_the_general_setting_comes_within_a_tenth_of_the_best_return_in_4000_steps(task, kwargs):
    env_id = f"toy_tasks:{task}-v0"
    config = mbpo_tf.load_config(None, {"env.kwargs": kwargs}, env=env_id, steps=4000, threads=1)
    policy, env, reached, best = mbpo_tf.load_policy(mbpo_tf.train(config)), make_env(env_id, kwargs), 0, 0
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        best += env.unwrapped.best_return(100)
        for _ in range(100):
            obs, reward, *_ = env.step(policy.act(obs))
            reached += reward
    print(f"{reached / best:.1%} of the best return")
    assert reached > 0.9 * best


def test_the_default_balances_with_a_learned_termination_and_no_other_signal():
    settings = {"env.termination": "learned", "eval.episodes": 20}
    rows = mbpo_tf.train(mbpo_tf.load_config(None, settings, env="toy_tasks:Balance-v0", steps=4000, threads=1)).metrics
    print([row["eval/return_mean"] for row in rows])
    assert rows[-1]["eval/return_mean"] == 100


def test_the_guide_to_own_environments_runs_as_written():
    guide = (ROOT / "docs/own-environments.md").read_text()
    Path("my_task.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    for command in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines():
        result = run(*command.split())
        assert result.returncode == 0, result.stderr
    print(last := logged_rows("runs/puck")[-1])
    assert last["eval/return_mean"] > 135
    assert Path("puck-policy/policy.onnx").exists()


def test_cql_learns_the_pendulum_from_the_replay_of_sac():
    settings = {"agent.hidden": [64, 64], "agent.batch_size": 128, "agent.tau": 0.02, "agent.critic_utd": 2}
    settings |= {"agent.actor_lr": 1e-3, "agent.critic_lr": 1e-3, "warmup_steps": 1000, "log.q_bias_every": None}
    replay = mbpo_tf.train(mbpo_tf.load_config(None, settings, env="Pendulum-v1", algo="sac", steps=20_000, threads=1))
    result = run("mbpo-train", "--env", "Pendulum-v1", "--algo", "cql", "--dataset", replay.path, "--threads", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert logged_rows("runs/Pendulum-v1_cql_seed0")[-1]["eval/return_mean"] > -300
