"""Discrete and mixed actions, and their masks, wherever continuous actions work."""

import runpy
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

import mbpo_tf
from choice_tasks import LEVERS, SMALL_SAC, Orchard
from helpers import ROOT, assert_same_run, tiny_config
from mbpo_tf.controller import Controller
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.outcomes import Outcomes
from mbpo_tf.envs.making import make_env
from mbpo_tf.envs.structures import to_values, unflatten
from mbpo_tf.envs.task import Task, UnnamedTask
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.policies.actors import TanhGaussianActor
from mbpo_tf.policies.policy import save_policy
from mbpo_tf.policies.scoring import score_policy

LEVER, ORCHARD = "choice_tasks:Lever-v0", "choice_tasks:Orchard-v0"
# So few updates take less time than compiling them would.
BRIEF = {"jit": False, "warmup_steps": 100, "steps": 104, "agent.critic_utd": 1, "log.q_bias_states": 20}
MODEL = {"model.max_steps": 4, "rollout.batch_size": 50, "env.termination": "never"}
OFFLINE = {"warmup_steps": 0, "steps": 0, "offline_updates": 4, "dataset.path": "made below"}
CASES = {
    "discrete": MODEL | {"agent.lookahead": 2, "rollout.real_ratio": 0},
    "multi": {"algo": "redq", "env.kwargs.sees_side": True},
    "binary": {"algo": "sac", "env.history": 2, "env.action_change_cost": 0.1},
    "tuple": OFFLINE | MODEL | {"algo": "combo", "cql.cloning_updates": 2, "optimizer.decay_updates": 9},
    "dict": MODEL,
}


def data_of(path, kind):
    """Random steps, by way of a task whose id stands for its kwargs."""
    from mbpo_tf.policies.collecting import collect_dataset

    if (name := f"Lever_{kind}-v0") not in gym.registry:
        gym.register(name, "choice_tasks:Lever", max_episode_steps=20, kwargs={"kind": kind})
    collect_dataset(None, name, 2000, 0, path)
    return str(path)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @cache
    def run_of(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "masked":
            settings = BRIEF | MODEL | {"warmup_steps": 400, "steps": 404}
            return mbpo_tf.train(tiny_config(ORCHARD, settings, out=folder / "run"))
        settings = BRIEF | CASES[kind] | {"env.kwargs.kind": kind}
        if "dataset.path" in settings:
            settings["dataset.path"] = data_of(folder / "data.h5", kind)
        return mbpo_tf.train(tiny_config(LEVER, settings, out=folder / "run"))

    return run_of


def assert_same_values(found, expected):
    tf.nest.assert_same_structure(found, expected)
    for each, wanted in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert (np.asarray(each).dtype, each.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(each, wanted, atol=1e-5)


@pytest.mark.parametrize("kind", [*CASES, "masked"])
def test_a_run_repeats_under_its_seed_and_resumes_exactly(runs, kind):
    whole = runs(kind)
    config = mbpo_tf.load_config(whole.path / "config.yaml", trust=["choice_tasks"])
    key, length = ("steps", config.steps) if config.steps else ("offline_updates", config.offline_updates)
    mbpo_tf.train(mbpo_tf.load_config(whole.path / "config.yaml", {key: length - 2}, out="cut", trust=["choice_tasks"]))
    assert_same_run(whole, mbpo_tf.resume("cut", trust=["choice_tasks"], **{key: length}))


@pytest.mark.parametrize("kind", CASES)
def test_the_policy_reloads_and_exports_to_the_same_actions(runs, kind, mbpo):
    run = runs(kind)
    score = score_policy(run, None, episodes=1, seed=0, max_steps=None, trust=["choice_tasks"])
    assert score["return_mean"] == run.metrics[-1]["eval/return_mean"]

    assert mbpo(f"export {run.path}")[0] == 0
    policy, saved = mbpo_tf.load_policy(run), tf.saved_model.load("export/saved_model")
    onnx = onnxruntime.InferenceSession("export/policy.onnx")
    memory = {each.name: np.zeros((40, each.shape[1]), "f") for each in onnx.get_inputs()[1:]}
    for obs in 30 * np.random.default_rng(0).standard_normal((3, 40, policy.spaces.full_obs_dim), "f"):
        expected, outputs = policy.act(obs), onnx.run(None, {"obs": obs, **memory})
        assert batch_space(LEVERS[kind][0], 40).contains(expected)
        assert_same_values(saved(obs=obs, **memory)[0] if memory else saved(obs), expected)
        memory = {"history": outputs.pop()} if memory else {}
        assert_same_values(outputs, tf.nest.flatten(expected))


def test_a_model_takes_and_gives_the_spaces_own_types(runs):
    model, space = mbpo_tf.load_dynamics(runs("dict"), trust=["choice_tasks"]), LEVERS["dict"][0]
    sequence = batch_space(space, 4).sample()
    one = model.rollout([0.5], sequence)
    assert_same_values(one.actions, sequence)
    assert one.observations[1] == pytest.approx(model.predict([0.5], next(iterate(batch_space(space, 4), sequence)))[0])
    followed = model.rollout([[0.5], [-0.5]], mbpo_tf.load_policy(runs("dict")), steps=3)
    np.testing.assert_allclose(model.rollout([[0.5], [-0.5]], followed.actions).rewards, followed.rewards, atol=1e-5)

    env, vector = model.as_env(), model.as_vector_env(3)
    assert env.action_space == vector.single_action_space == space
    for each in (env, vector):
        each.reset(seed=0)
        assert each.observation_space.contains(each.step(each.action_space.sample())[0])
    assert space.contains(mbpo_tf.Planner(model, horizon=2).act([0.5]))


@pytest.mark.parametrize("source", ["", "policy.npz"])
def test_a_run_starts_from_a_policy_with_its_masks(runs, source):
    settings = {"agent.load": str(runs("masked").path / source)}
    learner = mbpo_tf.Learner(tiny_config(None, settings), Orchard.observation_space, Orchard.action_space)
    trees = np.linspace(0, 1, 11)[:, None]
    assert_same_values(learner.act(trees, deterministic=True), mbpo_tf.load_policy(runs("masked")).act(trees))
    assert learner.agent.masks.arrays


@pytest.mark.parametrize("env", [LEVER, ORCHARD])
def test_a_vector_environment_gets_its_own_types_under_each_copys_mask(env):
    kwargs = {"kind": "dict"} if env == LEVER else {}
    config = tiny_config(None, BRIEF | {"warmup_steps": 400, "steps": 403, "log.q_bias_every": None}, algo="sac")
    run = mbpo_tf.train(config, env_factory=lambda: gym.make_vec(env, 3, "sync", **kwargs))
    assert run.metrics[-1]["episodes"] == 18  # the tasks refuse any other action


def test_an_algorithm_for_continuous_actions_refuses_before_it_makes_a_folder(mbpo, runs):
    status, _, error = mbpo(f"train --algo bcq --dataset {runs('tuple').path.parent / 'data.h5'}")
    assert status == 2
    assert "Use one of mbpo, sac, redq, mopo, cql, adaptive-cql, combo, bc, or" in error
    assert not Path("runs").exists()


def test_check_env_names_the_space_and_its_mask(mbpo):
    assert 'Actions       Discrete(3), under info["action_mask"]' in mbpo(f"check-env --env {ORCHARD} --steps 50")[1]


def test_no_imagined_step_takes_a_masked_action(runs):
    learner = mbpo_tf.Learner.load(runs("masked"), trust=["choice_tasks"])
    imagined = learner.model_pool.transitions()
    is_beyond = imagined.observations[:, 0] > 0.47
    assert is_beyond.any()
    assert imagined.actions[is_beyond, 2].sum() == 0 < imagined.actions[~is_beyond, 2].sum()

    trees = np.float32([[0.3], [0.4], [0.5], [0.6]])
    chances = np.exp(learner.agent.algorithm.policy.log_chances(trees))
    assert (chances[:, 2] > 0.1).tolist() == [True, True, False, False]
    assert chances.sum(axis=1) == pytest.approx(1)

    env = mbpo_tf.load_dynamics(runs("masked"), trust=["choice_tasks"]).as_env()
    assert [env.reset(options={"observation": tree})[1]["action_mask"][2] for tree in trees] == [1, 1, 0, 0]


def test_a_model_fitted_to_a_run_keeps_its_masks(runs):
    env = mbpo_tf.fit_dynamics(runs("masked").path, trust=["choice_tasks"], overrides={"model.max_steps": 2}).as_env()
    assert [env.reset(options={"observation": [tree]})[1]["action_mask"][2] for tree in (0.3, 0.6)] == [1, 0]


def test_a_repeat_ends_when_the_mask_forbids_its_action():
    class Fenced(Orchard):
        def _info(self):
            return {"action_mask": np.int8([1, self.tree < 4, 1])}

    task = Task(Fenced())
    task.spaces = replace(task.spaces, action_repeat=3)
    task.reset(seed=0)
    assert [task.step(np.float32([0, 1, 0])).obs[0] for _ in range(2)] == pytest.approx([0.3, 0.4])


def test_a_controllers_dither_is_spread_over_the_allowed_options():
    controller = Controller("choice_tasks:walker", Task(Orchard()).spaces)
    allowed, rng = np.array([False, True, True]), np.random.default_rng(0)
    taken = sum(controller.act(np.zeros(1, "f"), 0, rng, allowed) for _ in range(300))
    assert taken[0] == 0 < taken[2] < taken[1]


GRID, POINT = MultiDiscrete([[2, 3], [2, 2]], start=[[0, -1], [5, 0]]), Box(0, 1, (1,))


def test_a_mask_nests_as_gymnasiums_does():
    mask = tuple(tuple(map(np.int8, row)) for row in (([1, 0], [0, 0, 1]), ([0, 1], [0, 1])))
    spaces = Task(UnnamedTask(POINT, GRID)).spaces
    action = spaces.random_action(np.random.default_rng(0), spaces.allowed(mask))
    assert spaces.to_env_action(action).tolist() == GRID.sample(mask).tolist()
    with pytest.raises(mbpo_tf.InputError, match="no part 'gear'"):
        Task(UnnamedTask(POINT, LEVERS["dict"][0])).spaces.allowed({"gear": None})


@pytest.mark.parametrize(
    "space", [*(space for space, _ in LEVERS.values()), GRID, MultiBinary((2, 2)), Tuple([Discrete(2), Discrete(3)])]
)
@pytest.mark.parametrize("count", [1, 2, 4])
def test_actions_are_taken_as_the_task_or_a_dataset_has_them(space, count):
    spaces, rng = Task(UnnamedTask(POINT, space)).spaces, np.random.default_rng(0)
    actions = np.array([spaces.random_action(rng) for _ in range(count)])
    given = spaces.to_env_action(actions)
    assert batch_space(space, count).contains(given)
    for form in (given, to_values(spaces.to_flat_env_action(actions), spaces.action_structure)):
        np.testing.assert_allclose(spaces.from_env_action(form), actions, atol=1e-6)


def test_an_observation_that_is_not_among_its_choices_is_refused():
    with pytest.raises(mbpo_tf.InputError, match="not among the choices"):
        Task(UnnamedTask(Discrete(16), POINT)).spaces.frame(16)


@pytest.mark.parametrize("xp", [np, keras.ops])
def test_imagined_discrete_observations_are_possible_ones(xp):
    stock, rng = Box(0, 10, (1,), int), np.random.default_rng(0)
    space = Tuple([Discrete(3), stock, MultiBinary(1), Discrete(3), stock, Discrete(3), stock])
    spaces = Task(UnnamedTask(space, POINT)).spaces
    cell, other, (count, lamp, overfull) = (
        *rng.integers(3, size=(2, 500)),
        rng.integers([11, 2, 13], size=(500, 3)).T[..., None],
    )
    obs = spaces.frame((cell, count, lamp, cell, count, other, overfull))
    outcomes = Outcomes(spaces)
    outcomes.see_discrete(Batch(obs, None, None, obs, None, None))
    mean = np.where(np.append(0, spaces.is_whole), np.float32(5), np.full((500, 14), 1 / 3, "f"))
    drawn = outcomes.draw(xp, weights.arrays_of(outcomes), obs, mean, 9, rng.standard_normal(mean.shape, "f"))
    cell, count, lamp, same_cell, same_count, other, overfull = unflatten(spaces.structure, np.asarray(drawn)[:, 1:])
    assert [(each.min(), each.max()) for each in (count, lamp, overfull)] == [(0, 10), (0, 1), (0, 12)]
    np.testing.assert_array_equal([cell, count[:, 0]], [same_cell, same_count[:, 0]])
    assert np.mean(cell == other) == pytest.approx(1 / 3, abs=0.07)


def test_a_plan_obeys_the_mask_now_and_the_learned_one_later(runs, mbpo):
    model = mbpo_tf.load_dynamics(runs("masked"), trust=["choice_tasks"])
    picked = []

    def picking(obs, act, next_obs):
        picked.extend(obs[act == 2, 0])
        return 1.0 * (act == 2)

    planner = mbpo_tf.Planner(model, picking, horizon=3)
    assert planner.act([0.2]) == 2
    assert planner.act([0.2], action_mask=[1, 1, 0]) != 2
    picked.clear()
    planner.act([0.7], action_mask=[1, 1, 0])
    assert max(picked, default=0) < 0.5
    assert mbpo(f"eval {runs('masked').path} --plan --episodes 1 --samples 10 --trust choice_tasks")[0] == 0


def test_an_export_obeys_the_given_mask_or_else_the_learned_one(runs, mbpo):
    policy, rng = mbpo_tf.load_policy(runs("masked")), np.random.default_rng(0)
    policy.actor.network["bias_2"][0, 2] += 50  # so that it would always pick
    save_policy(Path("policy.npz"), policy.actor, {"spaces": policy.spaces.state()}, {})
    trees = np.linspace(0, 0.7, 8, dtype="f")[:, None].repeat(5, axis=0)
    masks = np.maximum(rng.integers(2, size=(40, 3)), np.eye(3)[rng.integers(3, size=40)]).astype("f")
    assert ((policy.act(trees) == 2) == (trees[:, 0] < 0.45)).all()
    assert ((policy.act(trees, action_mask=masks) == 2) == masks[:, 2]).all()
    for flag, given in (("", {}), ("--mask", {"action_mask": masks})):
        assert mbpo(f"export policy.npz {flag}")[0] == 0
        (from_onnx,) = onnxruntime.InferenceSession("export/policy.onnx").run(None, {"obs": trees, **given})
        for actions in (from_onnx, tf.saved_model.load("export/saved_model")(trees, **given)):
            assert_same_values(actions, policy.act(trees, **given))


def constant_policy(env, outputs, **kwargs):
    with closing(make_env(env, kwargs)) as made:
        spaces = Task(made).spaces
    network = {"kernel_0": np.zeros((1, len(outputs)), "f"), "bias_0": np.float32([outputs])}
    task = {"name": env, "env": {"id": env, "kwargs": kwargs}, "spaces": spaces.state()}
    save_policy(Path("policy.npz"), TanhGaussianActor(network, {}, None, choices=spaces.choices), task, {})


@pytest.mark.parametrize(("policy", "odds"), [("random", [1, 1, 1]), ("policy.npz", [1, 2, 3])])
def test_collect_writes_the_masks_and_the_chances_under_them(mbpo, policy, odds):
    constant_policy(ORCHARD, [*np.log(odds), 0, 0, 0])
    assert mbpo(f"collect --policy {policy} --env {ORCHARD} --steps 2000")[0] == 0
    with h5py.File("dataset.h5") as file:
        actions, masks, logs = (file[key][()] for key in ("actions", "infos/action_mask", "infos/action_log_probs"))
        assert (masks[:, 2] == (file["observations"][:, 0] < 0.45)).all()
    chances = masks * odds / (masks * odds).sum(axis=1, keepdims=True)
    assert np.exp(logs) == pytest.approx(chances[np.arange(2000), actions], rel=1e-5)
    assert np.bincount(actions) / 2000 == pytest.approx(chances.mean(axis=0), abs=0.03)


def test_collect_writes_the_density_of_a_mixed_action(mbpo):
    constant_policy(LEVER, [0, np.log(3), 0, 0, 0, -1], kind="tuple")
    assert mbpo("collect --policy policy.npz --steps 50 --trust choice_tasks")[0] == 0
    with h5py.File("dataset.h5") as file:
        (switch, dial), logs = file["actions"][()].T, file["infos/action_log_probs"][()]
    squashed, std = dial / 2 - 1, np.exp(-1)
    density = np.exp(-0.5 * (np.arctanh(squashed) / std) ** 2) / (std * np.sqrt(2 * np.pi) * (1 - squashed**2) * 2)
    assert np.exp(logs) == pytest.approx(np.where(switch, 0.75, 0.25) * density, rel=1e-3)


def test_a_policy_is_not_played_on_other_choices(mbpo):
    constant_policy(LEVER, [0] * 6)
    assert "are Discrete(3)." in mbpo(f"collect --policy policy.npz --env {ORCHARD}")[2]


def last_return(env, settings):
    config = mbpo_tf.load_config(None, {"eval.episodes": 10, "threads": 1} | settings, env=env)
    return mbpo_tf.train(config).metrics[-1]["eval/return_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"steps": 1600}) for kind in LEVERS),
        ("dict", {"preset": "fast", "steps": 1000}),
        ("multi", SMALL_SAC | {"steps": 2000}),
        ("tuple", {"algo": "cql", "preset": "fast", "offline_updates": 4000}),
        ("discrete", {"algo": "combo", "preset": "fast", "offline_updates": 3000, "model.max_steps": 500}),
    ],
)
def test_it_learns(kind, settings):
    data = {"dataset.path": data_of(Path("data.h5"), kind)} if "offline_updates" in settings else {}
    assert last_return(LEVER, settings | data | {"env.kwargs.kind": kind}) > -3


@pytest.mark.slow
def test_cloning_finds_the_commonest_choice_and_the_dial():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (4000, 1))
    switch, dial = (obs < 0) ^ (rng.random(obs.shape) < 0.3), 4 * abs(obs)
    ends = np.arange(4000) % 20 == 19
    data = {"observations": obs, "actions": np.hstack([switch, dial]), "rewards": -abs(obs[:, 0])}
    data |= {"next_observations": obs, "terminals": ends, "timeouts": 0 * ends}
    settings = {"env.kwargs.kind": "tuple", "offline_updates": 2000, "threads": 1}
    run = mbpo_tf.train(mbpo_tf.load_config(None, settings, env=LEVER, algo="bc", preset="fast"), dataset=data)
    switches, dials = mbpo_tf.load_policy(run).act([[-0.75], [-0.25], [0.25], [0.75]])
    assert switches.tolist() == [1, 1, 0, 0]
    assert dials[:, 0] == pytest.approx([3, 1, 1, 3], abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"steps": 2000}, SMALL_SAC | {"steps": 2000}])
def test_the_policy_does_not_rely_on_a_masked_action(settings):
    assert last_return(ORCHARD, settings) == pytest.approx(Orchard.BEST)


@pytest.mark.slow
def test_the_heat_pump_comes_within_5_percent_of_its_best(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["heat_pump.py", "threads=1"])
    result = runpy.run_path(str(ROOT / "examples/heat_pump.py"), run_name="__main__")
    assert 0.95 * result["best"] < result["learned"] <= result["best"]
