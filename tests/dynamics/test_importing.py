"""Other projects' model files, written here in their layouts, against a NumPy forward pass in their own terms."""

import os
import pickle
import re
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.io import savemat

import mbpo_tf
from helpers import mlp, swish, tiny_config
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.io.forward import ACTIVATIONS
from mbpo_tf.dynamics.io.importing import check_against
from mbpo_tf.dynamics.io.sources import find_model, read_any_model
from mbpo_tf.wiring.plan import OwnParts, make_plan

E, RNG = 3, np.random.default_rng(0)


def random_model(obs_dim, act_dim):
    """Four hidden layers make 14 arrays, which sort differently as text and as numbers."""
    sizes, targets = (obs_dim + act_dim, 6, 6, 6, 6, 2 * obs_dim + 2), obs_dim + 1
    network = {}
    for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
        network[f"kernel_{index}"] = RNG.normal(0, 0.5, (E, fan_in, fan_out)).astype("f")
        network[f"bias_{index}"] = RNG.normal(0, 0.5, (E, 1, fan_out)).astype("f")
    mean, std = RNG.normal(size=(1, sizes[0])).astype("f"), RNG.uniform(0.01, 2, (1, sizes[0])).astype("f")
    return (
        mean,
        std,
        network,
        RNG.uniform(0, 1, (1, targets)).astype("f"),
        RNG.uniform(-3, -1, (1, targets)).astype("f"),
    )


def forward(model, obs, act, activation=swish):
    mean, std, network, high, low = model
    means, raw = np.split(mlp(network, (np.hstack([obs, act]) - mean) / std, activation), 2, axis=-1)
    return means, np.exp((low + np.logaddexp(0, high - np.logaddexp(0, high - raw) - low)) / 2)


def write_mat(path, model, extra=()):
    mean, std, network, high, low = model
    savemat(path, {str(index): array for index, array in enumerate([mean, std, *network.values(), *extra, high, low])})


def nns(activation):
    return "".join(
        f"FC(output_dim=6, input_dim=6, activation={name}, weight_decay=1e-05)\r\n"
        for name in [activation] * 4 + [None]
    )


@pytest.mark.parametrize(("listing", "activation"), [(None, swish), (nns("'swish'"), swish), (nns("'tanh'"), np.tanh)])
def test_the_originals_predictions(listing, activation):
    model, obs, act = random_model(4, 1), RNG.normal(0, 3, (9, 4)), RNG.uniform(-3, 3, (9, 1))
    write_mat("BNN_250.mat", model)
    if listing:
        Path("BNN_250.nns").write_text(listing)
    means, stds = forward(model, obs, act / 3, activation)  # its actions are in [-1, 1]
    dynamics = mbpo_tf.load_dynamics("BNN_250.mat", env="InvertedPendulum-v4")
    next_obs, reward = dynamics.predict(obs, act)
    np.testing.assert_allclose(next_obs, obs + means.mean(0)[:, 1:], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(reward, means.mean(0)[:, 0], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(dynamics.predict_members(obs, act).next_obs_std, stds[..., 1:], rtol=1e-3)


def test_a_folder_gives_its_highest_number_and_training_ranks_the_members():
    for name in ("BNN_0.mat", "BNN_900.mat", "BNN_1000.mat"):
        write_mat(name, random_model(4, 1))
    Path("BNN_notes.txt").touch()
    assert (find_model(".").name, find_model(".:0").name) == ("BNN_1000.mat", "BNN_0.mat")
    config = tiny_config("InvertedPendulum-v4", {"log.q_bias_every": None}, load_model=".", steps=201, utd=0.1)
    assert len(read_any_model(mbpo_tf.train(config)).weights["elites"]) == 2


def mopo_file():
    model = random_model(4, 1)
    network = model[2]
    head = [network["kernel_4"][..., 5:], network["bias_4"][..., 5:]]
    network["kernel_4"], network["bias_4"] = network["kernel_4"][..., :5], network["bias_4"][..., :5]
    write_mat("BNN.mat", model, extra=head)


def with_listing(text):
    write_mat("BNN.mat", random_model(4, 1))
    Path("BNN.nns").write_text(text)


@pytest.mark.parametrize(
    "write",
    [
        mopo_file,
        lambda: savemat("BNN.mat", {"x": np.ones(3)}),
        lambda: Path("BNN.mat").write_text("not a matrix"),
        lambda: with_listing(nns("open('evaluated', 'w')")),
    ],
)
def test_a_file_that_does_not_fit_the_layout_is_refused(write):
    write()
    with pytest.raises(mbpo_tf.InputError, match="not a model of the original MBPO"):
        read_any_model("BNN.mat")
    assert not Path("evaluated").exists()


def state_dict(model):
    torch = pytest.importorskip("torch")
    _, _, network, high, low = model
    arrays = {"max_logvar": high, "min_logvar": low}
    for index, name in enumerate([*(f"hidden_layers.{index}.0" for index in range(4)), "mean_and_logvar"]):
        arrays |= {f"{name}.weight": network[f"kernel_{index}"], f"{name}.bias": network[f"bias_{index}"]}
    return {name: torch.tensor(array) for name, array in arrays.items()}


def write_mbrl_lib(model, elites=None, saved=None):
    mean, std = model[:2]
    pytest.importorskip("torch").save(saved or {"state_dict": state_dict(model), "elite_models": elites}, "model.pth")
    Path("env_stats.pickle").write_bytes(pickle.dumps({"mean": mean.astype("d"), "std": std.astype("d")}))


@pytest.mark.parametrize(("env", "elites"), [("toy_tasks:Line-v0", [2, 0]), (None, None)])
def test_mbrl_libs_predictions(env, elites):
    model, obs, act = random_model(1, 1), RNG.normal(size=(9, 1)), RNG.uniform(-1, 3, (9, 1))
    write_mbrl_lib(model, elites)
    means, stds = forward(model, obs, act)  # the environment's units, and the reward last
    dynamics = mbpo_tf.load_dynamics(".", env)
    next_obs, reward = dynamics.predict(obs, act)
    expected = means[elites or slice(None)].mean(0)
    np.testing.assert_allclose(next_obs, obs + expected[:, :-1], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(reward, expected[:, -1], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(dynamics.predict_members(obs, act).reward_std, stds[..., -1], rtol=1e-3)


def test_mbrl_libs_actions_are_rescaled_where_only_some_observations_are_kept():
    model, obs, act = random_model(45, 17), RNG.normal(size=(2, 376)), RNG.uniform(-0.4, 0.4, (2, 17))
    write_mbrl_lib(model, None)
    expected = forward(model, obs[:, :45], act)[0].mean(0)[:, -1]
    np.testing.assert_allclose(mbpo_tf.load_dynamics(".", "Humanoid-v4").predict(obs, act)[1], expected, rtol=1e-3)


@pytest.mark.parametrize("first", ["toy_tasks:Line-v0", None])
def test_an_import_keeps_its_action_units_when_it_is_saved_or_trained_from(first):
    model, obs, act = random_model(1, 1), RNG.normal(size=(9, 1)), RNG.uniform(-1, 3, (9, 1))
    write_mbrl_lib(model)
    imported, line = mbpo_tf.load_dynamics(".", first), "toy_tasks:Line-v0"
    imported.save("again.npz")
    for overrides, own in (({"model.load": "again.npz"}, OwnParts()), ({}, OwnParts(dynamics=imported))):
        inputs = make_plan(tiny_config(line, overrides), own=own).pretrained.weights["inputs"]
        np.testing.assert_allclose(
            [inputs["mean"][1], inputs["std"][1]], [(model[0][0, 1] - 1) / 2, model[1][0, 1] / 2]
        )
    for second in (line, None):
        reward = mbpo_tf.load_dynamics("again.npz", second).predict(obs, act)[1]
        np.testing.assert_allclose(reward, forward(model, obs, act)[0].mean(0)[:, -1], rtol=1e-3, atol=1e-3)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["env_stats.pickle", "model.pth", "elite_models.pkl"])
def test_no_pickle_can_run_code(name):
    model = random_model(1, 1)
    if name == "model.pth":
        write_mbrl_lib(model, elites=MakesAFolder())
    else:
        write_mbrl_lib(model, saved=state_dict(model))
        Path(name).write_bytes(pickle.dumps({"mean": MakesAFolder()}))
    with pytest.raises(mbpo_tf.InputError, match=name):
        read_any_model("model.pth")
    assert not Path("unpickled").exists()


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture
def warnings(caplog):
    """What was logged since the last call."""

    def since():
        text = caplog.text
        caplog.clear()
        return text

    return since


def relu(x):
    return np.maximum(x, 0)


def choices(**options):
    shape = read_any_model(".", **options).shape
    return shape.activation, shape.predict_delta


def write_config(network=None, overrides=None, **algorithm):
    """As Hydra saves it, with its references unresolved."""
    config = {
        "algorithm": {"normalize": True, "target_is_delta": True, "learned_rewards": "${overrides.learned_rewards}"}
        | algorithm,
        "dynamics_model": network or mlp_config(),
        "overrides": {"learned_rewards": True, "activation": "torch.nn.Tanh"} | (overrides or {}),
    }
    Path(".hydra").mkdir(exist_ok=True)
    Path(".hydra/config.yaml").write_text(yaml.safe_dump(config))


def mlp_config(activation=None, **arguments):
    section = {"activation_fn_cfg": {"_target_": activation, **arguments}} if activation else {}
    return {"_target_": "mbrl.models.GaussianMLP", "in_size": "???", **section}


def transitions(model, activation, predict_delta):
    """What the model itself predicts, with a little noise, in mbrl-lib's terms."""
    obs, action = RNG.normal(size=(200, 3)), RNG.uniform(-2, 2, (200, 1))
    targets = forward(model, obs, action, activation)[0].mean(0)
    targets += 0.01 * targets.std(0) * RNG.normal(size=targets.shape)
    return {"obs": obs, "action": action, "reward": targets[:, -1], "next_obs": targets[:, :-1] + predict_delta * obs}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_pytorchs_in_predictions_and_in_the_check(activation, warnings):
    torch, model = pytest.importorskip("torch"), random_model(3, 1)
    function = getattr(torch.nn.functional, activation.replace("swish", "silu"))
    data = transitions(model, lambda x: function(torch.tensor(x)).numpy(), predict_delta=False)
    write_mbrl_lib(model)
    np.savez("replay_buffer.npz", **data)
    dynamics = mbpo_tf.load_dynamics(".", "Pendulum-v1", activation=activation, predict_delta=False)
    assert not warnings()
    expected = forward(model, data["obs"], data["action"], lambda x: function(torch.tensor(x)).numpy())[0].mean(0)
    np.testing.assert_allclose(
        np.column_stack(dynamics.predict(data["obs"], data["action"])), expected, rtol=1e-3, atol=1e-3
    )


def test_what_is_assumed_is_said_once(warnings):
    write_mbrl_lib(random_model(3, 1))
    mbpo_tf.load_dynamics(".", "Pendulum-v1")
    assert warnings().count("Assumed activation=swish and predict_delta=true") == 1
    assert choices(activation="ReLU") == ("relu", True)
    assert "Assumed predict_delta=true," in warnings()
    write_mat("BNN.mat", random_model(3, 1))
    read_any_model("BNN.mat")
    assert "Assumed activation=swish," in warnings()


@pytest.mark.parametrize(
    ("network", "activation"),
    [
        (mlp_config(), "relu"),
        (mlp_config("torch.nn.SiLU", inplace=True), "swish"),
        (mlp_config("${overrides.activation}"), "tanh"),
        ({"model": mlp_config() | {"use_silu": True}}, "swish"),
        ({"_target_": "mbrl.models.BasicEnsemble", "member_cfg": mlp_config("torch.nn.Sigmoid")}, "sigmoid"),
    ],
)
def test_the_saved_config_is_read_and_an_option_overrules_it(network, activation, warnings):
    write_mbrl_lib(random_model(3, 1))
    write_config(network, target_is_delta=False)
    assert choices() == (activation, False)
    assert not warnings()
    assert choices(predict_delta=True) == (activation, True)
    assert "its files imply predict_delta=false" in warnings()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"overrides": {"learned_rewards": False}}, "predicts no reward"),
        ({"overrides": {"obs_process_fn": "my.preprocess"}}, "obs_process_fn"),
        ({"overrides": {"no_delta_list": [0]}}, "no_delta_list"),
        ({"network": mlp_config("torch.nn.Mish")}, "activation mish"),
        ({"network": mlp_config("torch.nn.LeakyReLU", negative_slope=0.2)}, "negative_slope=0.2"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(config, message):
    write_mbrl_lib(random_model(3, 1))
    write_config(**config)
    with pytest.raises(mbpo_tf.InputError, match=message):
        read_any_model(".")


def test_models_without_a_reward_or_a_variance_are_named_as_such():
    model = random_model(2, 2)  # the sizes of a model of Pendulum that has no reward
    write_mbrl_lib(model)
    with pytest.raises(mbpo_tf.InputError, match="predicts no reward"):
        mbpo_tf.load_dynamics(".", "Pendulum-v1")
    write_mbrl_lib(model, saved={name: each for name, each in state_dict(model).items() if "." in name})
    with pytest.raises(mbpo_tf.InputError, match="is deterministic"):
        read_any_model(".")


def test_a_model_without_a_normaliser():
    write_mbrl_lib(random_model(3, 1))
    write_config(normalize=False)
    assert (read_any_model(".").weights["inputs"]["std"] == 1).all()
    Path(".hydra/config.yaml").write_text("cut: [")
    Path("env_stats.pickle").unlink()
    with pytest.raises(mbpo_tf.InputError, match="normalize=False"):
        read_any_model(".")
    assert (read_any_model(".", normalize=False).weights["inputs"]["mean"] == 0).all()


@pytest.mark.parametrize(("name", "activation"), [("swish", swish), ("tanh", np.tanh)])
@pytest.mark.parametrize("predict_delta", [True, False])
def test_the_replay_buffer_settles_what_is_not_known(name, activation, predict_delta, warnings):
    model = random_model(3, 1)
    write_mbrl_lib(model)
    np.savez("replay_buffer.npz", **transitions(model, activation, predict_delta))
    assert choices() == (name, predict_delta)
    assert "misread" not in warnings()
    assert choices(activation="sigmoid")[0] == "sigmoid"
    assert f"far better with activation={name}" in warnings()


def test_data_that_no_reading_fits_and_a_cut_buffer_are_reported(warnings):
    write_mbrl_lib(random_model(3, 1))
    Path("replay_buffer.npz").write_bytes(b"PK\x03\x04")
    ensemble = read_any_model(".").weights
    assert "not checked against" in warnings()
    check_against(ensemble, Batch(**transitions(random_model(3, 1), relu, True), terminal=None, timeout=None))
    assert "worse than a constant" in warnings()


def test_eval_model_checks_an_import_and_takes_the_options(mbpo, monkeypatch):
    """A model of next states, exact with ReLU, fitted by least squares to the real task."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # most of eval-model's time
    assert mbpo("collect --env toy_tasks:Line-v0 --steps 400 --out line.h5")[0] == 0
    data = mbpo_tf.load_dataset("line.h5")
    mean, std, network, high, low = random_model(1, 1)
    for name, array in network.items():
        array[:] = np.eye(6)[: array.shape[1], : array.shape[2]] if name.startswith("kernel") else 0
    network["kernel_0"][:, :, :5], network["bias_0"][..., 4] = [[1, -1, 0, 0, 0], [0, 0, 1, -1, 0]], 1
    features = relu(np.hstack([data.observations, data.actions]) @ network["kernel_0"][0] + network["bias_0"][0])
    network["kernel_4"][:] = 0
    network["kernel_4"][..., :2] = np.linalg.lstsq(features, np.column_stack([data.next_observations, data.rewards]))[0]
    write_mbrl_lib((0 * mean, std / std, network, high, low))
    command = "eval-model model.pth --env toy_tasks:Line-v0 --steps 200 --horizon 1"
    # Four leaky layers pass 1e-8 of a negative input, so no data tells the two apart.
    assert re.search("far better with activation=(leaky_)?relu and predict_delta=false", mbpo(command)[2])
    status, _, stderr = mbpo(f"{command} --activation relu --no-predict-delta")
    assert (status, stderr) == (0, "")


def test_a_file_of_ours_refuses_options_that_contradict_it():
    write_mat("BNN.mat", random_model(3, 1))
    read_any_model("BNN.mat", activation="relu").write(Path("ours.npz"))
    assert read_any_model("ours.npz", activation="relu").shape.activation == "relu"
    with pytest.raises(mbpo_tf.InputError, match="records its own activation=relu"):
        read_any_model("ours.npz", activation="silu")


@pytest.mark.parametrize("elites", [list(np.array([2, 0])), list(np.int32([2, 0])), np.array([2, 0]), (2, 0)])
@pytest.mark.parametrize("core", [b"numpy._core", b"numpy.core"])
def test_elites_as_the_trainer_sets_them_under_either_numpy(elites, core):
    write_mbrl_lib(random_model(3, 1), elites)
    with zipfile.ZipFile("model.pth") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("model.pth", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"numpy._core", core))
    assert read_any_model(".").weights["elites"].tolist() == [2, 0]


def test_the_early_layout_and_a_basic_ensemble_read_like_the_usual_one():
    model = random_model(3, 1)
    write_mbrl_lib(model, [1, 2])
    usual, arrays = read_any_model(".").weights, state_dict(model)
    members = {
        f"members.{i}.{name}": a[i : i + 1] if "." in name else a for i in range(E) for name, a in arrays.items()
    }
    write_mbrl_lib(model, saved=members)
    np.testing.assert_equal(read_any_model(".").weights, usual | {"elites": np.arange(E)})
    write_mbrl_lib(model, saved={f"model.{name}": array for name, array in arrays.items()})
    Path("elite_models.pkl").write_bytes(pickle.dumps(list(np.array([1, 2]))))
    np.testing.assert_equal(read_any_model(".").weights, usual)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_listing_saved_by_an_editor(encoding):
    write_mat("BNN.mat", random_model(4, 1))
    Path("BNN.nns").write_text(nns("'ReLU'"), encoding=encoding)
    assert read_any_model("BNN.mat").shape.activation == "relu"
