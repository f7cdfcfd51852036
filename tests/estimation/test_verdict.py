"""The end of an offline run. Its policies are scripted, and its updates skipped."""

import json
import shutil
import signal

import numpy as np
import pytest

import mbpo_tf
from helpers import tiny_config
from mbpo_tf.agents.loading import read_agent
from mbpo_tf.cli.progress import Display
from mbpo_tf.estimation import judge
from mbpo_tf.policies.actors import TanhGaussianActor
from mbpo_tf.runs.folder import RunFolder

# Of each epoch's pull towards the origin. The log's is 3, with much noise.
GAINS = [0.5, 1, -1, 2, 1, 5, 1, 0.5, 2, 0.3]


class Scripted:
    def on_start(self, learner):
        learner.updates.offline = lambda *_: {}
        learner.agent.actor = lambda: self.actor(GAINS[(learner.offline_updates - 1) // 10 % len(GAINS)])

    def actor(self, gain):
        network = {"kernel_0": np.float32([[-gain, 0]]), "bias_0": np.zeros((1, 2), "f")}
        return TanhGaussianActor(network, {"mean": np.zeros(1, "f"), "std": np.ones(1, "f")}, None)


def config_for(data, out, **keys):
    model = {"max_steps": 400, "lr": 0.01, "hidden_layers": 1, "normalize_targets": True, "patience": 50}
    keys = {"offline_updates": 100, "epoch_length": 10, "eval.episodes": 0, "log.q_bias_every": None} | keys
    return tiny_config(
        "toy_tasks:Line-v0", keys | {"model": model, "rollout.real_ratio": 1}, steps=0, dataset=data, out=out
    )


def gain_of(source):
    return -mbpo_tf.load_policy(source).actor.network["kernel_0"][0, 0]


@pytest.fixture(scope="module")
def run(line_data, tmp_path_factory):
    return mbpo_tf.train(config_for(line_data, tmp_path_factory.mktemp("offline")), [Scripted()])


def test_the_best_candidate_is_handed_over_and_judged_on_other_stretches(run):
    assert gain_of(run) == gain_of(run.path / "policy.npz") == 5
    assert json.loads((run.path / "estimate.json").read_text())["update"] == 60
    assert (run.estimate.verdict, run.estimate.stretches) == ("better", 33)
    assert len(list((run.path / "candidates").iterdir())) == 8
    earlier = read_agent(str(run.path), mbpo_tf.load_policy(run).spaces)
    assert earlier.parts["actor"]["kernel_0"][0, 0] == -5


def test_the_closing_words_name_the_file_and_the_verdict(run, capsys):
    display = Display()
    display._config, display._has_task = RunFolder(run).read_config(), False
    display.finished(run)
    said = capsys.readouterr().out
    assert "better: it earns more than the log" in said
    assert f"hands over the policy of update 60: {run.path / 'policy.npz'}" in said


def test_the_command_estimates_a_run_and_a_controller(run, line_data, mbpo):
    line = f"estimate {run.path} {__name__}:stand_still --dataset {line_data} preset=debug model.max_steps=1 --json"
    status, said, _ = mbpo(line)
    assert status == 0
    assert [each["name"] for each in json.loads(said)] == [str(run.path), f"{__name__}:stand_still"]
    assert all(each["verdict"] == "unknown" and "straight line" in each["reason"] for each in json.loads(said))


def stand_still(obs):
    return 1


def test_a_stop_during_the_estimate_and_a_failure_of_it_lose_nothing(run, monkeypatch, caplog):
    shutil.copytree(run.path, "run")

    def stopped(evidence, config, members, check):
        signal.raise_signal(signal.SIGTERM)
        check()

    monkeypatch.setattr(judge, "Judge", stopped)
    with pytest.raises(mbpo_tf.Interrupted, match="at update 110"):
        mbpo_tf.resume("run", [Scripted()], offline_updates=110)
    assert not RunFolder("run").estimate.exists()  # it was of the shorter run

    monkeypatch.setattr(judge, "Judge", lambda *_: 1 / 0)
    assert mbpo_tf.resume("run", [Scripted()]).estimate is None
    assert "could not be estimated" in caplog.text
    assert (RunFolder("run").read_record()["status"], gain_of("run")) == ("finished", 0.5)
