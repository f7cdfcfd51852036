"""A policy as ONNX or a TensorFlow SavedModel: observations [B, S] to deterministic actions, in the task's units."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mbpo_tf.agents.actors import TanhGaussianActor
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.storage import atomic_write

ONNX_OPSET, ONNX_IR_VERSION = 17, 8

# An operator by its ONNX name, with the constants that follow the running value as its inputs.
Operation = tuple[str, list[np.ndarray]]


def policy_operations(actor: TanhGaussianActor, spaces: Spaces) -> list[Operation]:
    """The whole policy as a chain, which each format then spells in its own way."""
    limit, layers = np.float32(actor.input_limit or np.inf), len(actor.network) // 2
    chain: list[tuple[str, list[Any]]] = [("Sub", [actor.inputs["mean"]]), ("Div", [actor.inputs["std"]])]
    chain += [("Max", [-limit]), ("Min", [limit])] if actor.input_limit else []
    for index in range(layers):
        kept = slice(spaces.act_dim if index == layers - 1 else None)  # the means, without the log-stds
        chain += [("MatMul", [actor.network[f"kernel_{index}"][:, kept]])]
        chain += [("Add", [actor.network[f"bias_{index}"][0, kept]]), ("Tanh" if index == layers - 1 else "Relu", [])]
    chain += [("Mul", [spaces.action_radius.ravel()]), ("Add", [spaces.action_centre.ravel()])]
    chain += [("Max", [spaces.action_low.ravel()]), ("Min", [spaces.action_high.ravel()])]
    return [
        ("Gather", [np.arange(spaces.obs_dim)]),
        *((name, [np.asarray(constant, np.float32) for constant in constants]) for name, constants in chain),
        ("Reshape", [np.array([-1, *spaces.action_low.shape])]),
    ]


def write_onnx(path: Path, operations: list[Operation], spaces: Spaces) -> None:
    from onnx import TensorProto, helper, numpy_helper

    values = ["obs", *(f"value_{index}" for index in range(1, len(operations))), "action"]
    nodes, constants = [], []
    for index, (name, arrays) in enumerate(operations):
        own = [numpy_helper.from_array(array, f"constant_{index}") for array in arrays]
        attributes: dict[str, Any] = {"axis": 1} if name == "Gather" else {}
        nodes.append(helper.make_node(name, [values[index], *(c.name for c in own)], [values[index + 1]], **attributes))
        constants += own
    obs = helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", spaces.full_obs_dim])
    action = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", *spaces.action_low.shape])
    graph = helper.make_graph(nodes, "policy", [obs], [action], constants)
    opsets = [helper.make_opsetid("", ONNX_OPSET)]
    model = helper.make_model(graph, producer_name="mbpo-tf", opset_imports=opsets, ir_version=ONNX_IR_VERSION)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def write_saved_model(path: Path, operations: list[Operation], spaces: Spaces) -> None:
    from mbpo_tf.networks.backend import Tensor, silenced, tf

    operators = {
        "Gather": lambda x, indices: tf.gather(x, indices, axis=1),
        **{"Sub": tf.subtract, "Div": tf.divide, "Mul": tf.multiply, "Add": tf.add, "MatMul": tf.matmul},
        **{"Max": tf.maximum, "Min": tf.minimum, "Relu": tf.nn.relu, "Tanh": tf.tanh, "Reshape": tf.reshape},
    }

    def act(obs: Tensor) -> Tensor:
        for name, constants in operations:
            obs = operators[name](obs, *constants)
        return obs

    signature = [tf.TensorSpec((None, spaces.full_obs_dim), tf.float32, name="obs")]
    module = tf.Module()
    module.__call__ = tf.function(act, input_signature=signature, autograph=False)
    serving = tf.function(lambda obs: {"action": act(obs)}, input_signature=signature, autograph=False)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as scratch, silenced():
        tf.saved_model.save(module, f"{scratch}/new", signatures=serving)
        if path.exists():
            shutil.move(path, f"{scratch}/old")
        Path(scratch, "new").rename(path)
