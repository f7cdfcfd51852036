"""A policy as ONNX or a TensorFlow SavedModel: observations [B, S] to deterministic actions, in the task's units.

The actor's NumPy code is traced into a list of operations, which each format spells in its own way.
A policy with a history also takes `history`, which is zeros when an episode begins, and gives `next_history`.
One of discrete actions may take `action_mask`. A `Tuple` or `Dict` of actions has an output for each part.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import block_diag

from mbpo_tf.core.choices import Choices, chosen, is_choice, masked_action
from mbpo_tf.core.storage import atomic_write
from mbpo_tf.envs.history import recall, remember
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import Structure, columns_of, nested
from mbpo_tf.policies.actors import Actor, best_of

ONNX_OPSET, ONNX_IR_VERSION = 17, 8
# Each by its ONNX name.
_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul"},
    **{"maximum": "Max", "minimum": "Min", "tanh": "Tanh", "exp": "Exp", "sqrt": "Sqrt", "less": "Less"},
}
# Taken off the score of an option that the given mask forbids.
_MASKED = 1e30


class Operation(NamedTuple):
    operator: str
    inputs: list["int | np.ndarray"]
    """Constants, and the results of earlier operations by number."""
    result: np.ndarray
    """An example, for its shape and type."""


class Program(NamedTuple):
    """Its inputs and outputs are the results of operations, by name."""

    operations: list[Operation]
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(eq=False)
class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a batch of arrays. `example` is what a batch of one would be, and gives the shape."""

    example: np.ndarray
    operations: list[Operation]
    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    def record(self, operator: str, inputs: list[Any], result: np.ndarray) -> "Traced":
        self.operations.append(Operation(operator, [x.number if isinstance(x, Traced) else x for x in inputs], result))
        return Traced(result, self.operations, len(self.operations) - 1)

    def astype(self, dtype: Any) -> "Traced":
        return self if self.example.dtype == dtype else self.record("Cast", [self], self.example.astype(dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Traced":
        operands = [x if isinstance(x, Traced) else np.asarray(x, np.float32) for x in inputs]
        result = ufunc(*(x.example if isinstance(x, Traced) else x for x in operands))
        return self.record(_OPERATORS[ufunc.__name__], operands, result).astype(np.float32)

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


@chosen.register
def _chosen(scores: Traced, choices: Choices, allowed: Traced | None = None) -> Traced:
    open_scores: Any = scores if allowed is None else scores - _MASKED * (1 - allowed)
    result, columns = scores * ~is_choice(choices, scores.shape[-1]), np.eye(scores.shape[-1])
    for start, stop in choices:
        group = open_scores[..., start:stop]
        result = result + group.record("Hardmax", [group], group.example) @ columns[start:stop]
    return result


def _joined(parts: list[Traced], axis: int) -> Traced:
    return parts[0].record("Concat", parts, np.concatenate([part.example for part in parts], axis))


def history_size(spaces: Spaces) -> int:
    """The memory, and then a 1 once there is one."""
    return spaces.obs_dim - spaces.frame_dim + 1 if spaces.history > 1 else 0


def trace_policy(actor: Actor, spaces: Spaces, takes_mask: bool = False) -> Program:
    """The whole policy, by following its own code."""
    options = np.eye(spaces.act_dim)[is_choice(spaces.choices, spaces.act_dim)]
    sizes = {"obs": spaces.full_obs_dim, "history": history_size(spaces), "action_mask": takes_mask * len(options)}
    start = Traced(np.empty(0), [], 0)
    inputs = {name: start.record("Input", [], np.zeros((1, size), "f")) for name, size in sizes.items() if size}
    obs, history, mask = (cast(Any, inputs.get(name)) for name in sizes)
    obs = obs[..., : spaces.frame_dim]
    if history:
        started = history[..., -1:]
        first_memory = _joined([obs, started @ np.zeros((1, spaces.obs_dim - 2 * spaces.frame_dim))], -1)
        obs = recall(obs, history[..., :-1] + (1 - started) * first_memory, _joined)
    scaled: Any = masked_action(actor, obs, None, mask and 1 - (1 - mask) @ options)
    action = scaled * spaces.action_radius.ravel() + spaces.action_centre.ravel()
    action = np.minimum(np.maximum(action, spaces.action_low.ravel()), spaces.action_high.ravel())
    outputs = {
        f"action/{path}".rstrip("/"): _in_own_type(action[..., first:stop], leaf)
        for path, leaf, first, stop in columns_of(_action_structure(spaces))
    }
    if history:
        outputs["next_history"] = _joined([remember(obs, scaled, spaces.frame_dim, _joined), 0 * started + 1], -1)
    return Program(start.operations, *({name: x.number for name, x in each.items()} for each in (inputs, outputs)))


def _action_structure(spaces: Spaces) -> Structure:
    return spaces.action_structure or {"shape": spaces.action_low.shape}


def _in_own_type(columns: Any, leaf: Structure) -> Traced:
    if "sizes" in leaf:
        places = block_diag(*(np.arange(size)[:, None] for size in leaf["sizes"]))
        places = (columns @ places).astype(np.int64)
        columns = places.record("Add", [places, np.array(leaf["starts"], np.int64)], places.example)
    return columns.reshape(*leaf["shape"]).astype(leaf.get("dtype", np.float32))


def write_onnx(path: Path, program: Program, spaces: Spaces) -> None:
    from onnx import helper, numpy_helper

    ends = {number: name for name, number in (program.inputs | program.outputs).items()}
    values = [ends.get(number, f"value_{number}") for number in range(len(program.operations))]
    nodes: list[Any] = []
    constants: list[Any] = []
    described = []
    for value, (operator, inputs, result) in zip(values, program.operations, strict=True):
        kind = helper.np_dtype_to_tensor_dtype(result.dtype)
        described.append(helper.make_tensor_value_info(value, kind, ["batch", *result.shape[1:]]))
        names = []
        for each in inputs:
            if isinstance(each, np.ndarray):
                constants.append(numpy_helper.from_array(each, f"constant_{len(constants)}"))
            names.append(constants[-1].name if isinstance(each, np.ndarray) else values[each])
        attributes: dict[str, Any] = {"axis": -1} if operator in ("Gather", "Hardmax", "Concat") else {}
        if operator != "Input":
            nodes.append(
                helper.make_node(operator, names, [value], **({"to": kind} if operator == "Cast" else attributes))
            )
    given, returned = ([described[number] for number in each.values()] for each in (program.inputs, program.outputs))
    graph = helper.make_graph(nodes, "policy", given, returned, constants)
    opsets = [helper.make_opsetid("", ONNX_OPSET)]
    model = helper.make_model(graph, producer_name="mbpo-tf", opset_imports=opsets, ir_version=ONNX_IR_VERSION)
    helper.set_model_props(
        model, {"observation_names": json.dumps(spaces.names), "action_repeat": str(spaces.action_repeat)}
    )
    with atomic_write(path) as file:
        file.write(model.SerializeToString())


def write_saved_model(path: Path, program: Program, spaces: Spaces) -> None:
    from mbpo_tf.nn.backend import Tensor, silenced, tf

    operators = {
        "Gather": lambda x, indices: tf.gather(x, indices, axis=-1),
        "Concat": lambda *parts: tf.concat(parts, axis=-1),
        "Hardmax": lambda x: tf.one_hot(tf.argmax(x, axis=-1), x.shape[-1]),
        **{"Sub": tf.subtract, "Div": tf.divide, "Mul": tf.multiply, "Add": tf.add, "MatMul": tf.matmul},
        **{"Max": tf.maximum, "Min": tf.minimum, "Exp": tf.exp, "Sqrt": tf.sqrt, "Tanh": tf.tanh},
        **{"Less": tf.less, "Reshape": tf.reshape},
    }

    def serve(*given: Tensor) -> dict[str, Tensor]:
        values = list(given)
        for operator, inputs, result in program.operations[len(given) :]:
            operands = [x if isinstance(x, np.ndarray) else values[x] for x in inputs]
            values.append(tf.cast(*operands, result.dtype) if operator == "Cast" else operators[operator](*operands))
        return {name: values[number] for name, number in program.outputs.items()}

    def act(*given: Tensor) -> Any:
        outputs = list(serve(*given).values())
        action = nested(_action_structure(spaces), outputs)
        return (action, *outputs) if outputs else action

    # So that the inputs can be given by name.
    cast(Any, act).__signature__ = Signature(
        [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in program.inputs]
    )
    signature = [
        tf.TensorSpec((None, program.operations[number].result.shape[1]), tf.float32, name=name)
        for name, number in program.inputs.items()
    ]
    module = tf.Module()
    module.observation_names, module.action_repeat = tf.Variable(spaces.names), tf.Variable(spaces.action_repeat)
    module.__call__ = tf.function(act, input_signature=signature, autograph=False)
    serving = tf.function(serve, autograph=False).get_concrete_function(*signature)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as scratch, silenced():
        tf.saved_model.save(module, f"{scratch}/new", signatures=serving)
        if path.exists():
            shutil.move(path, f"{scratch}/old")
        Path(scratch, "new").rename(path)
