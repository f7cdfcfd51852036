import ast
import re
import runpy
import sys
from contextlib import nullcontext
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import nbformat
import numpy as np
import pytest
import tensorflow as tf
from nbclient import NotebookClient

import mbpo_tf
from helpers import ROOT, with_xla
from mbpo_tf.agents.blocks import Minibatch
from mbpo_tf.callbacks.protocol import check_callback
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.task import Task

EXAMPLES = ROOT / "examples"
RETURN = r"return (-\d+)\n"
ON_PENDULUM = {
    "numpy_model.py": RETURN,
    "physics_residual.py": rf"gravity 1[456]\n{RETURN}",
    "disagreement_rollouts.py": rf"rollouts last \d\.\d steps of at most 10\n{RETURN}",
    "stop_at_target.py": rf"ended at step \d{{2,4}}, with a mean height of -?0\.\d\d\n{RETURN}",
}
EXPECTED = ON_PENDULUM | {
    "td3.py": "",  # it only defines the agent, which tests/agents trains
    "train_and_act.py": r"step 300: return \d.*\nstep 400: return \d.*\nbalanced for \d+ steps\n",
    "own_environment.py": r"logged at steps \[300, 400\]\n",
}
QUICK = {"preset": "debug", "steps": 60, "warmup_steps": 50, "threads": 1, "log.q_bias_every": None, "utd": 1}
QUICK |= {"jit": "false", "model.max_steps": 8}


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(script, settings):
        monkeypatch.setattr(sys, "argv", [script, *(f"{key}={value or 'null'}" for key, value in settings.items())])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        printed = capsys.readouterr().out
        match = re.fullmatch(EXPECTED[script], printed)
        assert match, printed
        return match

    return run


@pytest.mark.parametrize("script", EXPECTED)
def test_example(run_example, script, short_fits):
    with with_xla() if script == "train_and_act.py" else nullcontext():  # it does thousands of updates
        run_example(script, QUICK)


def test_the_example_goals_score_the_cheetahs_speed():
    goals, next_obs = runpy.run_path(str(EXAMPLES / "goals.py")), np.zeros((2, 17))
    next_obs[:, 8] = 3, -3
    assert goals["trot"](None, None, next_obs) == pytest.approx([1, -1])
    assert goals["backwards"](None, np.ones((2, 6)), next_obs) == pytest.approx([-3.6, 2.4])


@pytest.mark.slow
@pytest.mark.parametrize("script", ON_PENDULUM)
def test_the_example_learns_pendulum(run_example, script):
    # A pendulum left hanging scores about −1200, and the best policy about −150.
    assert int(run_example(script, {"threads": 1, "log.q_bias_every": None})[1]) > -350


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.py") if path.stem != "goals"))
def test_examples_use_only_public_names(script):
    used = set()
    for node in ast.walk(ast.parse((EXAMPLES / script).read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "mbpo_tf":
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("mbpo_tf"):
            used |= {alias.name for alias in node.names} if node.module == "mbpo_tf" else {node.module[8:]}
    assert used
    assert used <= {*mbpo_tf.__all__, "agents.blocks"}


def test_the_notebook(monkeypatch):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    notebook.cells[1].source = notebook.cells[1].source.replace(
        "SETTINGS = {}", f"SETTINGS = {QUICK | {'jit': False, 'utd': 0.1}}"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert outputs[-1].text.startswith("60 real and 500 imagined transitions")


@pytest.mark.parametrize(("name", "env"), [("hopper", "Hopper-v4"), ("halfcheetah", "HalfCheetah-v4")])
def test_the_shipped_models_predict_their_tasks(name, env):
    real = collect(Task(make_env(env, {})), None, 500, seed=123)
    next_obs, _ = mbpo_tf.load_dynamics(ROOT / f"examples/{name}_model.npz", env).predict(real.obs, real.action)
    assert np.mean((next_obs - real.next_obs) ** 2) < 0.1 * np.mean((real.obs - real.next_obs) ** 2)


def test_the_parts_in_the_guide_to_extending_fit_their_protocols(short_fits):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    Path("my_parts.py").write_text("\n".join(block for block in blocks if "class " in block))
    parts, env = runpy.run_path("my_parts.py"), gym.make("Pendulum-v1")
    for callback in (parts["StopWhenSolved"](), runpy.run_path(str(EXAMPLES / "stop_at_target.py"))["StopAtTarget"]()):
        check_callback(callback)
        stop = Mock()
        for score in (None, -1000, 0):
            callback.on_epoch_end(Mock(stop=stop), {"eval/return_mean": score})
            assert stop.called == (score == 0)
    learner = mbpo_tf.Learner(
        mbpo_tf.load_config(env="Pendulum-v1", preset="fast"),
        env.observation_space,
        env.action_space,
        agent=parts["DDPG"],
        dynamics=parts["LinearModel"],
        rollout=parts["StayNearTheData"],
        exploration=parts["StickyActions"](chance=1),
    )

    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (32, 3)).astype(np.float32), rng.uniform(-1, 1, (32, 1)).astype(np.float32)
    reward, next_obs, flags = obs[:, 0], 0.5 * obs + action, np.zeros(32, np.float32)
    batch = Minibatch(*map(tf.constant, (obs, action, reward, next_obs, flags, obs)), None)
    agent = learner.agent.algorithm
    before = learner.act(obs, deterministic=True)
    assert agent.update_critics(batch)["critic_loss"] > 0
    assert np.isfinite(agent.update_actor(batch)["actor_loss"])
    assert not np.allclose(learner.act(obs, deterministic=True), before)

    data = {
        "observations": obs,
        "actions": action,
        "rewards": reward,
        "next_observations": next_obs,
        "terminals": flags,
    }
    for name in ("LinearModel", "BaggedModel"):
        model = mbpo_tf.fit_dynamics(data, "Pendulum-v1", model=parts[name])
        for drawn, real in zip(model.sample(obs, action, rng), (next_obs, reward), strict=True):
            np.testing.assert_allclose(drawn, real, atol=0.01)
    assert model.predict_members(obs, action).reward.shape == (5, 32)
    noisy = mbpo_tf.fit_dynamics(data | {"rewards": rng.normal(size=32)}, "Pendulum-v1", model=parts["BaggedModel"])
    assert noisy.disagreement(obs, action).min() > 1000 * model.disagreement(obs, action).max()
    assert learner.act(obs[0]) == learner.act(obs[1])


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: mbpo_tf\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(listed) == set(mbpo_tf.__all__) - {"__version__"}


def test_the_page_on_papers_names_code_that_exists():
    named = re.findall(r"`([\w/]+)\.py: ([\w.]+)`", (ROOT / "docs/papers.md").read_text())
    assert named
    for file, name in named:
        (path,) = (ROOT / "mbpo_tf").glob(f"{file}.py" if "/" in file else f"agents/**/{file}.py")
        module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert callable(attrgetter(name)(module))
