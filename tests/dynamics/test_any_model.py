"""The suite that every dynamics model must pass: the built-in ensemble, a Keras model and a NumPy one."""

import json
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mbpo_tf
import toy_tasks
from helpers import ROOT, assert_same_run, tiny_config
from mbpo_tf.agents.update_loop import UpdateLoop
from mbpo_tf.dynamics.io.files import read_model
from mbpo_tf.dynamics.model import Model
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.task import Task
from mbpo_tf.nn.backend import compiled, tf

sys.path.insert(0, str(ROOT / "examples"))
from numpy_model import RandomFeatureModel
from physics_residual import PhysicsWithResidual

TASK = "Pendulum-v1"
SMALL = {"agent.hidden": [8], "agent.batch_size": 16, "agent.critic_utd": 1, "rollout.batch_size": 50, "seed": 3}
SMALL |= {"warmup_steps": 300, "epoch_length": 25, "eval.episodes": 0, "log.q_bias_every": None}
SMALL |= {"env.termination": "never", "warmup_episode_steps": 10, "model.train_freq": 20, "model.overlap": True}
KINDS = {
    "ensemble": {"model.hidden_dim": 32, "model.hidden_layers": 2, "model.max_steps": 32, "agent.lookahead": 1},
    "keras": {"model.cls": "physics_residual:PhysicsWithResidual", "model.kwargs.steps": 60, "agent.lookahead": 1},
    "numpy": {"model.cls": "numpy_model:RandomFeatureModel", "model.kwargs.features": 100, "preset": "fast"},
}
CLASSES = {"ensemble": None, "keras": PhysicsWithResidual, "numpy": RandomFeatureModel}
END = 370


def config(kind, **changes):
    return mbpo_tf.load_config(None, SMALL | KINDS[kind] | changes, env=TASK)


def random_steps(count, seed, task=TASK):
    """Of short episodes, which show the whole range of angles."""
    real = collect(Task(make_env(task, {"max_episode_steps": 10})), None, count, seed)
    low, high = (-2, 2) if task == TASK else (-1, 3)
    real = real._replace(action=low + (real.action + 1) * (high - low) / 2)
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, real, strict=False))


@pytest.fixture(scope="module")
def new():
    return SimpleNamespace(**random_steps(500, seed=9))


def assert_predicts(model, new):
    error = model.predict(new.observations, new.actions)[0] - new.next_observations
    assert np.median(abs(error)) < 0.15 * np.median(abs(new.observations - new.next_observations))


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    """A run on two threads, with its learner, the threads that fitted, and how often the update was traced."""
    seen = SimpleNamespace(kind=request.param, threads=set(), traces=[])
    watcher = SimpleNamespace(on_start=lambda learner: setattr(seen, "learner", learner))
    advance, trace = Model.advance, UpdateLoop._traced_loop
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "advance", lambda *a: seen.threads.add(threading.current_thread().name) or advance(*a))
        patch.setattr(UpdateLoop, "_traced_loop", lambda *a: seen.traces.append(1) or trace(*a))
        out = str(tmp_path_factory.mktemp(seen.kind))
        seen.run = mbpo_tf.train(config(seen.kind, steps=END, threads=2, out=out), [watcher])
    return seen


@pytest.fixture
def as_a_stranger(monkeypatch):
    """In a process that has not imported the examples."""
    for module in ("numpy_model", "physics_residual"):
        monkeypatch.delitem(sys.modules, module)


def trust(kind):
    return [KINDS[kind]["model.cls"].partition(":")[0]] if CLASSES[kind] else []


def test_it_is_fitted_beside_the_updates_which_are_traced_once(trained, new):
    assert len(trained.threads) == 2
    assert trained.learner.imagination.fits == 3
    assert len(trained.traces) == 1
    assert trained.learner.model.newest.model.predictor.retraces == (trained.kind == "ensemble")  # for its elites
    assert isinstance(trained.learner.dynamics.model, CLASSES[trained.kind] or object)
    assert_predicts(trained.learner.dynamics, new)


def test_it_repeats_on_one_thread_and_resumes_exactly(trained):
    cut = mbpo_tf.train(config(trained.kind, steps=333, threads=1))  # between a refit and its delivery
    assert_same_run(trained.run, mbpo_tf.resume(cut, steps=END))


def test_its_file_predicts_as_it_did_in_the_run(trained, new):
    loaded = mbpo_tf.load_dynamics(trained.run)
    loaded.save("again.npz")
    expected = trained.learner.dynamics.predict_members(new.observations, new.actions)
    for model in (loaded, mbpo_tf.load_dynamics("again.npz", TASK, model=CLASSES[trained.kind])):
        np.testing.assert_equal(model.predict_members(new.observations, new.actions), expected)
    assert loaded.rollout(new.observations[:2], np.zeros((3, 1))).observations.shape == (2, 4, 3)


def test_its_file_imports_its_class_only_if_that_is_trusted(trained, as_a_stranger, mbpo):
    modules, plan = trust(trained.kind), f"eval {trained.run.path}/model.npz --plan --episodes 1 --max-steps 2"
    for module in modules:
        with pytest.raises(mbpo_tf.InputError, match=f"trust=..{module}"):
            mbpo_tf.load_dynamics(trained.run)
        for command in (f"eval-model {trained.run.path}", plan):
            assert f"{command} --trust {module}" in mbpo(command)[2]
        assert f"add model.cls={module}:" in mbpo(f"train --env {TASK} --load-model {trained.run.path}")[2]
        assert module not in sys.modules
        assert list(Path().iterdir()) == []
    assert mbpo(plan + "".join(f" --trust {module}" for module in modules))[0] == 0
    mbpo_tf.load_dynamics(trained.run, trust=modules)


def test_eval_model_judges_it(trained, mbpo, monkeypatch):
    monkeypatch.setattr("mbpo_tf.dynamics.assessment.plot_trajectories", lambda *_: None)  # most of the time
    assert mbpo(f"eval-model {trained.run.path} --policy random --steps 30 --horizon 2")[0] == 0
    one_step = json.loads(Path("model-report/summary.json").read_text())["horizon"][0]
    assert one_step["median"] < 0.3 * one_step["standing_still"]


def test_xla_compiles_its_step_and_the_gradient(trained, new, xla):
    def slope(obs, action):
        with tf.GradientTape() as tape:
            tape.watch(action)
            speed = trained.learner.dynamics.calibrated.tf_sample(obs, action, tf.zeros((obs.shape[0], 4)))[0][:, 2]
        return tape.gradient(speed, action)

    if trained.kind == "numpy":
        with pytest.raises(mbpo_tf.InputError, match="no method tf_predict"):
            mbpo_tf.train(config("numpy", preset="lookahead"))
    else:  # the torque is twice the action, and each unit of it adds 3 × 0.05 to the speed
        assert np.median(compiled(slope)(new.observations, new.actions / 2)) == pytest.approx(0.3, abs=0.05)


def test_the_planner_uses_it(trained):
    planner = mbpo_tf.Planner(trained.learner.dynamics, lambda obs, act, next_obs: -abs(next_obs[:, 2]), horizon=2)
    slower, faster = planner.act([[-1, 0, 1], [-1, 0, -1]])[:, 0]  # hanging down, and to be stopped
    assert slower < -1 < 1 < faster


def test_an_agent_learns_inside_it_and_then_goes_on_with_real_steps(trained, mbpo, new, short_fits):
    settings = {key: value for key, value in (SMALL | KINDS[trained.kind]).items() if key.split(".")[0] != "model"}
    settings |= {"offline_updates": 2, "agent.update_every": 2, "warmup_steps": 20, "warmup_episode_steps": "null"}
    settings |= {"log.q_bias_every": "null", "seed": 4, "rollout.real_ratio": 0, "model.max_steps": 2}
    line = f"train --env {TASK} --threads 1 --load-model {trained.run.path} "
    line += " ".join(f"{key}={value}" for key, value in settings.items())
    assert mbpo(f"{line} --in-model --out inside jit=false")[0] == 0
    inside = json.loads(Path("inside/metrics.jsonl").read_text())
    assert (inside["env_steps"], inside["critic_updates"]) == (0, 2)
    expected = mbpo_tf.load_dynamics(trained.run).predict(new.observations, new.actions)
    np.testing.assert_allclose(
        mbpo_tf.load_dynamics("inside").predict(new.observations, new.actions)[0], expected[0], atol=1e-5
    )

    status, out, _ = mbpo(f"{line} --steps 22 --out ahead jit=false model.train_freq=2")
    assert (status, KINDS[trained.kind].get("model.cls", "4 members") in out) == (0, True)
    refitted = mbpo_tf.Learner.load("ahead").model.newest.model
    assert (refitted.is_loaded, refitted.fits) == (True, 1)
    assert mbpo_tf.load_config("ahead/config.yaml").model.cls == KINDS[trained.kind].get("model.cls")


@pytest.mark.parametrize("kind", KINDS)
def test_fit_dynamics_calibrates_its_noise(kind):
    def noisy(count, seed):
        data = random_steps(count, seed)
        data["next_observations"][:, 2] += np.random.default_rng(seed).normal(0, 0.2, count)
        return data

    sizes = KINDS["ensemble"] | {"threads": 1} if kind == "ensemble" else {"threads": 1}
    model, new = mbpo_tf.fit_dynamics(noisy(1500, 0), TASK, overrides=sizes, model=CLASSES[kind]), noisy(1000, 1)
    inputs = new["observations"], new["actions"]
    mean, drawn = model.predict(*inputs)[0], model.sample(*inputs, np.random.default_rng(0))[0]
    assert np.std((new["next_observations"] - mean)[:, 2]) == pytest.approx(0.2, rel=0.2)
    assert np.std((drawn - mean)[:, 2]) == pytest.approx(0.2, rel=0.2)
    assert np.std((drawn - mean)[:, :2]) < 0.05


class Gain:
    """Of `Line-v0`, from its latest steps. It replaces its weight, and its rewards dwarf its observations."""

    def __init__(self, drift=0.0):
        self.drift = drift

    def fit(self, data):
        push, change = data.actions[-10:] - 1, (data.next_observations - data.observations)[-10:]
        self.gain = tf.Variable((push * change).sum() / np.square(push).sum())

    def tf_predict(self, obs, act):
        return obs + self.gain * (act - 1) + self.drift, 1e6 + 0 * obs[:, 0]


class StoredGain(Gain):
    def state(self):
        return {"gain": self.gain.numpy()[None]}

    def restore(self, state):
        self.gain = tf.Variable(state["gain"][0])


class Asking:
    """An agent that only logs where the model inside its update takes the point from 0, at full speed."""

    compiled = True

    def __init__(self, setup):
        self.setup, self.noise = setup, SimpleNamespace(normal=lambda purpose, shape: tf.zeros(shape))

    def act(self, obs, rng):
        return 0 * obs

    def update(self, batch, due):
        return {"moved": self.setup.dynamics.step(tf.zeros((1, 1)), tf.ones((1, 1)), self.noise, 0)[0][0, 0]}


@pytest.mark.parametrize("own", [Gain(), StoredGain], ids=["in place", "copied"])
def test_weights_that_a_fit_replaces_reach_the_update(own, caplog, short_fits):
    settings = {"agent.lookahead": 1, "agent.critic_utd": 1, "warmup_steps": 10, "model.train_freq": 10}
    settings |= {"model.overlap": True, "env.termination": "never"}
    env, rng, moves = toy_tasks.Line(), np.random.default_rng(0), []
    learner = mbpo_tf.Learner(
        tiny_config(None, settings), env.observation_space, env.action_space, agent=Asking, dynamics=own
    )
    with pytest.raises(mbpo_tf.InputError, match="not been fitted"):
        learner.dynamics.save("early.npz")
    for gain in (0.1, -0.1, 0.3, -0.2, 0.2):
        for obs, action in zip(rng.uniform(-1, 1, (10, 1)), rng.uniform(-1, 3, (10, 1)), strict=True):
            learner.observe(obs, action, 1e6, obs + gain * (action - 1), False, False)
        learner.learn()
        moves.append(learner.updates.after_step(0, 0.05)["agent/moved"][0])
        assert moves[-1] == pytest.approx(learner.dynamics.predict([0], [3])[0][0], abs=1e-5)
        assert learner.dynamics.calibrated.predictor.predict([0], np.zeros((1, 1), "f"), np.ones((1, 1), "f"))[0][
            0, 0, 1
        ] == pytest.approx(2 * learner.dynamics.model.gain.numpy())
    assert len(set(moves)) >= 4
    assert caplog.text.count("replaces its weights") == 1


@pytest.fixture(scope="module")
def line():
    return random_steps(100, 0, "toy_tasks:Line-v0")


def test_a_model_without_state_is_fitted_once_to_all_the_data(line, caplog, mbpo, monkeypatch):
    monkeypatch.setattr("mbpo_tf.dynamics.io.files.SAMPLE_SIZE", 10)
    model = mbpo_tf.fit_dynamics(line, overrides={"model.cls": "own_parts:LineModel"})
    assert (model.model.seen, "fitted again" in caplog.text) == (100, False)
    np.savez("line.npz", **line)
    assert "fitted on 100 real steps" in mbpo("fit-model line.npz model.cls=own_parts:LineModel")[1]


def test_an_object_whose_arguments_a_file_cannot_know_must_be_given_again(line, short_fits):
    (model := mbpo_tf.fit_dynamics(line, model=StoredGain(drift=0.05))).save("model.npz")
    with pytest.raises(mbpo_tf.InputError, match=r"does not predict as it did.*model="):
        mbpo_tf.load_dynamics("model.npz")
    # It was fitted with the data's action bounds, and now takes on the task's.
    loaded = mbpo_tf.load_dynamics("model.npz", "toy_tasks:Line-v0", model=StoredGain(drift=0.05))
    np.testing.assert_allclose(loaded.predict([0.5], [2.0])[0], model.predict([0.5], [2.0])[0], atol=1e-6)

    class Local(StoredGain):
        pass

    saved = read_model(Path("model.npz"))
    saved._replace(own=saved.own | {"cls": f"{__name__}:{Local.__qualname__}"}).write(Path("local.npz"))
    with pytest.raises(mbpo_tf.InputError, match="cannot be imported"):
        mbpo_tf.load_dynamics("local.npz")


def test_a_network_of_another_size_is_refused(short_fits):
    mbpo_tf.fit_dynamics(random_steps(20, 0), model=PhysicsWithResidual(0, hidden=4, steps=1)).save("model.npz")
    with pytest.raises(mbpo_tf.InputError, match=r"saved\(\) differs from what was stored, at network"):
        mbpo_tf.load_dynamics("model.npz")


def test_a_run_from_a_fitted_model_of_ones_own_gets_it_again_to_resume(line, short_fits):
    model = mbpo_tf.fit_dynamics(line, "toy_tasks:Line-v0", model=StoredGain)
    settings = {
        "warmup_steps": 10,
        "env.termination": "never",
        "jit": False,
        "eval.episodes": 0,
        "log.q_bias_every": None,
        "utd": 0.5,
    }
    run = mbpo_tf.train(tiny_config("toy_tasks:Line-v0", settings, steps=12), dynamics=model)
    shutil.copytree(run, "twin")
    with pytest.raises(mbpo_tf.InputError, match="dynamics="):
        mbpo_tf.resume(run, steps=14)
    assert_same_run(
        mbpo_tf.resume(run, steps=14, dynamics=model), mbpo_tf.resume("twin", steps=14, dynamics=StoredGain)
    )


def test_holdouts_are_rows_of_the_data_though_it_leaves_some_transitions_out(short_fits):
    class Memorises:
        """Knows the rewards that it trained on, and says 0 to any other."""

        def fit(self, data):
            self.holdouts, self.known = [np.arange(0, len(data), 2)], data.observations[1::2, 0]

        def predict(self, obs, act):
            return obs + 1, 1.0 * np.isin(obs[:, 0], self.known)

    number = np.arange(200.0)
    data = {"observations": number[:, None], "actions": np.sin(number[:, None]), "rewards": np.ones(200)}
    model = mbpo_tf.fit_dynamics(data | {"terminals": number % 10 == 9}, model=Memorises)
    assert model.calibrated.held_out.error.numpy()[0] == 1
