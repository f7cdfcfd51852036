"""A policy as ONNX or a TensorFlow SavedModel: observations [B, S] to deterministic actions, in the task's units.

The actor's NumPy code is traced into a list of operations, which each format spells in its own way.
A policy with a history also takes `history`, which is zeros when an episode begins, and gives `next_history`.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.core.storage import atomic_write
from mbpo_tf.envs.history import recall, remember
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor, best_of

ONNX_OPSET, ONNX_IR_VERSION = 17, 8
# Each by its ONNX name.
_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul"},
    **{"maximum": "Max", "minimum": "Min", "tanh": "Tanh", "exp": "Exp", "sqrt": "Sqrt"},
}


class Operation(NamedTuple):
    operator: str
    inputs: list["int | np.ndarray"]
    """Constants, and earlier values by number: 0 is the trace's input, and i the result of operation i − 1."""


@dataclass(eq=False)
class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a batch of arrays. `example` is what a batch of one would be, and gives the shape."""

    example: np.ndarray
    operations: list[Operation] = field(default_factory=list)
    number: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    def record(self, operator: str, inputs: list[Any], result: np.ndarray) -> "Traced":
        self.operations.append(Operation(operator, [x.number if isinstance(x, Traced) else x for x in inputs]))
        return Traced(result, self.operations, len(self.operations))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Traced":
        operands = [x if isinstance(x, Traced) else np.asarray(x, np.float32) for x in inputs]
        result = ufunc(*(x.example if isinstance(x, Traced) else x for x in operands))
        return self.record(_OPERATORS[ufunc.__name__], operands, result)

    def __getitem__(self, index: tuple[Any, ...]) -> "Traced":
        """Only `[..., start:stop]` and `[..., None, :]`."""
        result = self.example[index]
        if None in index:
            return self.reshape(*result.shape[1:])
        return self.record("Gather", [self, np.arange(self.shape[-1])[index[-1]]], result)

    def reshape(self, *row_shape: int) -> "Traced":
        return self.record("Reshape", [self, np.array([-1, *row_shape])], self.example.reshape(-1, *row_shape))


@best_of.register
def _best_of(scores: Traced, candidates: Traced) -> Traced:
    """A one-hot row times the candidates."""
    row = scores.reshape(1, scores.shape[-2])
    return (row.record("Hardmax", [row], row.example) @ candidates).reshape(candidates.shape[-1])


def _joined(parts: list[Traced], axis: int) -> Traced:
    return parts[0].record("Concat", parts, np.concatenate([part.example for part in parts], axis))


def history_size(spaces: Spaces) -> int:
    """The memory, and then a 1 once there is one."""
    return spaces.obs_dim - spaces.frame_dim + 1 if spaces.history > 1 else 0


def policy_operations(actor: Actor, spaces: Spaces) -> list[Operation]:
    """The whole policy, by following its own code. The last operation gives the action.

    With a history, the first operation stands for that input, and the last but one gives the next.
    """
    obs: Any = Traced(np.zeros((1, spaces.full_obs_dim), np.float32))
    history: Any = obs.record("History", [], np.zeros((1, history_size(spaces)), "f")) if spaces.history > 1 else None
    obs = obs[..., : spaces.frame_dim]
    if history:
        started = history[..., -1:]
        first_memory = _joined([obs, started @ np.zeros((1, spaces.obs_dim - 2 * spaces.frame_dim))], -1)
        obs = recall(obs, history[..., :-1] + (1 - started) * first_memory, _joined)
    scaled: Any = actor.act(obs)
    action = scaled * spaces.action_radius.ravel() + spaces.action_centre.ravel()
    action = np.minimum(np.maximum(action, spaces.action_low.ravel()), spaces.action_high.ravel())
    if history:
        _joined([remember(obs, scaled, spaces.frame_dim, _joined), 0 * started + 1], -1)
    return action.reshape(*spaces.action_low.shape).operations


def write_onnx(path: Path, operations: list[Operation], spaces: Spaces) -> None:
    from onnx import TensorProto, helper, numpy_helper

    values = ["obs", *(f"value_{index}" for index in range(1, len(operations))), "action"]
    if size := history_size(spaces):
        values[1], values[-2] = "history", "next_history"
    nodes: list[Any] = []
    constants: list[Any] = []
    for index, (operator, inputs) in enumerate(operations):
        if operator == "History":
            continue
        names = []
        for each in inputs:
            if isinstance(each, np.ndarray):
                constants.append(numpy_helper.from_array(each, f"constant_{len(constants)}"))
            names.append(constants[-1].name if isinstance(each, np.ndarray) else values[each])
        attributes: dict[str, Any] = {"axis": -1} if operator in ("Gather", "Hardmax", "Concat") else {}
        nodes.append(helper.make_node(operator, names, [values[index + 1]], **attributes))
    obs = helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", spaces.full_obs_dim])
    action = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", *spaces.action_low.shape])
    memory = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])
        for name in ("history", "next_history")
        if size
    ]
    graph = helper.make_graph(nodes, "policy", [obs, *memory[:1]], [action, *memory[1:]], constants)
    opsets = [helper.make_opsetid("", ONNX_OPSET)]
    model = helper.make_model(graph, producer_name="mbpo-tf", opset_imports=opsets, ir_version=ONNX_IR_VERSION)
    helper.set_model_props(
        model, {"observation_names": json.dumps(spaces.names), "action_repeat": str(spaces.action_repeat)}
    )
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def write_saved_model(path: Path, operations: list[Operation], spaces: Spaces) -> None:
    from mbpo_tf.nn.backend import Tensor, silenced, tf

    operators = {
        "Gather": lambda x, indices: tf.gather(x, indices, axis=-1),
        "Concat": lambda *parts: tf.concat(parts, axis=-1),
        "Hardmax": lambda x: tf.one_hot(tf.argmax(x, axis=-1), x.shape[-1]),
        **{"Sub": tf.subtract, "Div": tf.divide, "Mul": tf.multiply, "Add": tf.add, "MatMul": tf.matmul},
        **{
            "Max": tf.maximum,
            "Min": tf.minimum,
            "Exp": tf.exp,
            "Sqrt": tf.sqrt,
            "Tanh": tf.tanh,
            "Reshape": tf.reshape,
        },
    }

    def act(*given: Tensor) -> Any:
        values = list(given)
        for operator, inputs in operations[len(given) - 1 :]:
            values.append(operators[operator](*(x if isinstance(x, np.ndarray) else values[x] for x in inputs)))
        return (values[-1], values[-2]) if spaces.history > 1 else values[-1]

    def serve(*given: Tensor) -> dict[str, Tensor]:
        return dict(zip(("action", "next_history"), tf.nest.flatten(act(*given)), strict=False))

    sizes = {"obs": spaces.full_obs_dim, "history": history_size(spaces)}
    signature = [tf.TensorSpec((None, size), tf.float32, name=name) for name, size in sizes.items() if size]
    module = tf.Module()
    module.observation_names, module.action_repeat = tf.Variable(spaces.names), tf.Variable(spaces.action_repeat)
    by_name = (lambda obs, history: act(obs, history)) if spaces.history > 1 else (lambda obs: act(obs))
    module.__call__ = tf.function(by_name, input_signature=signature, autograph=False)
    serving = tf.function(serve, autograph=False).get_concrete_function(*signature)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as scratch, silenced():
        tf.saved_model.save(module, f"{scratch}/new", signatures=serving)
        if path.exists():
            shutil.move(path, f"{scratch}/old")
        Path(scratch, "new").rename(path)
