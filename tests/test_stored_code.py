"""A stored file gets no module imported and no function called, unless the user allows it."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import mbpo_tf
from helpers import WithoutUpdates, tiny_config
from mbpo_tf.core.trust import Untrusted, check_trusted
from mbpo_tf.policies.policy import POLICY_FILE

STRANGER = """
from subprocess import run
from gymnasium import Wrapper as Base
import toy_tasks

class Wrapper(Base):
    pass

def goal(obs, act, next_obs):
    return 0 * obs[:, 0] + 2
"""


@pytest.fixture(scope="module")
def their_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "stranger.py").write_text(STRANGER)
    settings = {"jit": False, "warmup_steps": 10, "model.max_steps": 1, "eval.episodes": 1, "log.q_bias_every": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        mbpo_tf.train(tiny_config("stranger:Line-v0", settings, steps=12, out=folder / "run"), WithoutUpdates())
    del sys.modules["stranger"]
    return folder


@pytest.fixture(autouse=True)
def theirs(their_run, monkeypatch):
    monkeypatch.syspath_prepend(shutil.copytree(their_run, Path.cwd(), dirs_exist_ok=True))
    yield
    sys.modules.pop("stranger", None)


def store_env(**keys):
    state = POLICY_FILE.read(Path("run/policy.npz"))
    state["task"]["env"] |= {"id": "Line-v0"} | keys
    POLICY_FILE.write(Path("run/policy.npz"), state)


@pytest.mark.parametrize(
    "command",
    [
        "eval run/model.npz --plan --episodes 1 --max-steps 1 --samples 4 --horizon 1",
        "eval run --plan --env Line-v0 --episodes 1 --max-steps 1 --samples 4 --horizon 1",
        "train --config run/config.yaml --print-config",
        "check-env --config run/config.yaml --steps 5",
        "sweep --config run/config.yaml --seed 0,1 --dry-run",
        "train --resume run",
    ],
)
def test_a_command_is_refused_with_the_command_that_allows_it(mbpo, command):
    status, _, error = mbpo(command)
    assert (status, "stranger" in sys.modules) == (2, False)
    allowed = error.strip().partition("run: mbpo ")[2]
    assert allowed == f"{command} --trust stranger"
    assert mbpo(allowed)[0] == 0


def rollout(**trust):
    return mbpo_tf.load_dynamics("run", **trust).rollout([[0.0]], [[[1.0]]])


@pytest.mark.parametrize(
    "call",
    [
        rollout,
        lambda **trust: mbpo_tf.fit_dynamics("run", overrides=["model.max_steps=1"], **trust).as_env(),
        lambda **trust: mbpo_tf.Planner(mbpo_tf.load_dynamics("run", **trust)),
        lambda **trust: mbpo_tf.Planner(mbpo_tf.load_dynamics("run", "Line-v0"), agent="run", **trust),
        lambda **trust: mbpo_tf.Learner.load("run", **trust),
        lambda **trust: mbpo_tf.load_config("run/config.yaml", **trust),
        lambda **trust: mbpo_tf.resume("run", **trust),
    ],
)
def test_a_call_is_refused_with_the_argument_that_allows_it(call):
    with pytest.raises(mbpo_tf.InputError, match=r"trust=\['stranger'\]"):
        call()
    assert "stranger" not in sys.modules
    call(trust=["stranger"])


def test_what_only_reads_a_file_needs_no_trust(mbpo):
    for command in (
        "export run --out policy.onnx",
        "fit-model run model.max_steps=1 jit=false",
        "dataset-info run",
        "status .",
        "eval run --env Line-v0 --episodes 1",
        "train --env Line-v0 --config run/config.yaml --load-model run --load-policy run --dataset run --steps 1",
    ):
        assert mbpo(command)[0] == 0, command
    mbpo_tf.load_policy("run").act([0.0])
    mbpo_tf.load_dynamics("run").predict([[0.0]], [[1.0]])
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    "keys",
    [
        {"wrappers": [{"cls": "stranger:Wrapper"}]},
        {"objective": "stranger:goal"},
        {"kwargs": {"id": ["stranger:A-v0"]}},
    ],
)
def test_a_policy_names_code_in_more_than_its_task(mbpo, keys):
    store_env(**keys)
    assert "mbpo eval run --trust stranger" in mbpo("eval run")[2]
    assert "stranger" not in sys.modules


def test_a_module_in_the_command_is_trusted_and_no_other(mbpo):
    store_env(wrappers=[{"cls": "stranger:Wrapper"}])
    assert "--env toy_tasks:Line-v0 --trust stranger" in mbpo("eval run --env toy_tasks:Line-v0")[2]
    assert mbpo("eval run --env stranger:Line-v0 --episodes 1")[0] == 0


@pytest.mark.parametrize(
    "key",
    [
        "env.termination",
        "env.reward",
        "env.objective",
        "warmup_policy",
        "agent.cls",
        "model.cls",
        "rollout.cls",
        "exploration.cls",
        "env.cost",
    ],
)
def test_every_key_of_a_run_is_checked(key):
    Path("run/config.yaml").write_text(yaml.safe_dump({"env.id": "Pendulum-v1", key: "stranger:goal"}))
    with pytest.raises(Untrusted, match="stranger"):
        mbpo_tf.resume("run")
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("os:system", "part of Python"),
        ("stranger:run", "'subprocess'"),
        ("stranger.__main__:main", "a program"),
        ("--help;ls:x", "no module"),
        ("numpy:save", r"trust=\['numpy'\]"),
        ("mbpo_tf.core.storage:write_text", r"trust=\['mbpo_tf.core.storage'\]"),
    ],
)
def test_a_library_is_not_called_though_it_is_imported(name, refusal):
    with pytest.raises(mbpo_tf.InputError, match=refusal):
        check_trusted({"callbacks": [{"cls": name}]}, "file", ["stranger"])


def test_stock_tasks_and_plain_text_need_no_trust():
    env = {"id": "gymnasium_robotics:FetchReach-v4", "wrappers": [{"cls": "ClipAction"}]}
    env["kwargs"] = {"plc": "localhost:502", "feed": "http://plant/a", "tag": "FIC101:PV"}
    check_trusted({"env": env, "device": "gpu:1", "model": {"load": "run:2"}}, "file", [])
    with pytest.raises(Untrusted, match="rendering"):
        check_trusted({"env": {"wrappers": [{"cls": "RecordVideo"}]}}, "file", [])


def test_a_stopped_run_says_how_to_trust_it(mbpo):
    status, _, error = mbpo("train --env stranger:Line-v0 --algo sac --preset debug --out mine --max-time 0.001")
    assert status == 75
    assert shlex.split(error.rpartition("Go on with: ")[2]) == ["mbpo-train", "--resume", "mine", "--trust", "stranger"]
