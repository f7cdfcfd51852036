"""The names under which optimisers and a user's Keras objects are stored."""

import numpy as np
import pytest

from helpers import assert_same_arrays
from mbpo_tf.config.algorithm_sections import OptimizerConfig
from mbpo_tf.core.storage import ArchiveFormat
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import keras, tf
from mbpo_tf.nn.layers import MLP
from mbpo_tf.nn.optimizer import Multiplier, Optimizer

ADAM = {"first_moment": "momentum", "second_moment": "velocity"}


def two_networks(**settings):
    """Their weights have the same names and shapes."""
    networks = [MLP(name, (2, 2), np.random.default_rng(0)) for name in ("encoder", "decoder")]
    return Optimizer([x for network in networks for x in network.variables], 0.1, OptimizerConfig(**settings))


def test_adams_moments_are_stored_under_their_own_names():
    network = MLP("any", (1, 1), np.random.default_rng(0))
    optimizer = Optimizer(network.variables, 0.1)
    with optimizer.tape() as tape:
        loss = tf.reduce_sum(network(tf.constant([[3.0]])))
    optimizer.step(tape, loss)
    moments = {"first_moment.kernel_0": 0.3, "first_moment.bias_0": 0.1}
    moments |= {"second_moment.kernel_0": 0.009, "second_moment.bias_0": 0.001}
    stored = {name: array.item() for name, array in weights.arrays_of(optimizer).items()}
    assert stored == pytest.approx({"iteration": 1, **moments}, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "slots"),
    [({}, ADAM), ({"kind": "sgd", "momentum": 0.9}, {"momentum": "momentum"}), ({"kind": "sgd"}, {})],
)
def test_the_names_of_format_version_1_are_migrated(settings, slots, tmp_path):
    rng, old, expected = np.random.default_rng(0), {"iteration": np.array(7)}, {"iteration": np.array(7)}
    for network, ending in (("encoder", ""), ("decoder", ".1")):
        for weight, shape in (("kernel_0", (2, 2)), ("bias_0", (1, 2))):
            for ours, theirs in slots.items():
                old[f"{network}_{weight}_{theirs}"] = expected[f"{ours}.{weight}{ending}"] = rng.random(shape, "f")
    archive = ArchiveFormat("checkpoint", version=1)
    archive.write(tmp_path / "old.npz", {"optimizer": old})
    migrated, again = two_networks(**settings), two_networks(**settings)
    weights.restore({"optimizer": migrated}, archive.read(tmp_path / "old.npz"))
    assert_same_arrays(weights.arrays_of(migrated), expected)
    weights.copy(migrated, into=again)
    assert_same_arrays(weights.arrays_of(again), expected)


def test_a_multiplier_of_format_version_1_is_migrated():
    alpha = Multiplier(1, 0.1)
    old = {"log_value": -2, "iteration": 5, "multiplier_log_value_momentum": 3, "multiplier_log_value_velocity": 4}
    weights.assign(alpha, old)
    assert alpha.state() == {"log_value": -2, "iteration": 5, "first_moment.log_value": 3, "second_moment.log_value": 4}


def test_a_users_keras_model_and_optimiser_are_restored_though_keras_renames_them():
    def make():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)])
        optimizer = keras.optimizers.Adam()
        optimizer.build(model.variables)
        return {"model": model, "optimizer": optimizer, "count": tf.Variable(0)}

    first, second = make(), make()
    first["optimizer"].apply([tf.ones(x.shape) for x in first["model"].variables])
    first["count"].assign(3)
    weights.restore(second, weights.state_of(first))
    for name in first:
        np.testing.assert_equal(*([x.numpy() for x in weights.variables_of(each[name])] for each in (first, second)))
