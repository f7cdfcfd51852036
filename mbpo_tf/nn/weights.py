"""Layers and optimisers to and from named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mbpo_tf.core.storage import State
from mbpo_tf.nn.backend import keras, tf


def variables_of(part: Any) -> list[Any]:
    return [part] if isinstance(part, keras.Variable | tf.Variable) else list(getattr(part, "variables", ()))


def is_storable(part: Any) -> bool:
    return hasattr(part, "restore") or (bool(variables_of(part)) and getattr(part, "built", True))


def arrays_of(part: Any) -> dict[str, np.ndarray]:
    """A copy of the variables of a layer or an optimiser."""
    if hasattr(part, "restore"):
        return part.state()
    return {name: _read(variable) for name, variable in _named(part).items()}


def _read(variable: Any) -> np.ndarray:
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    # The actor is read at every real step, and `variable.numpy()` spends most of its time on scopes and a second op.
    return np.array(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))


def _named(part: Any) -> dict[str, Any]:
    """By name, or by position in a user's Keras model or optimiser, whose names repeat or differ between processes."""
    variables = variables_of(part)
    named = {variable.name: variable for variable in variables}
    if isinstance(part, keras.Layer) and len(named) == len(variables):
        return named
    return {str(index): variable for index, variable in enumerate(variables)}


def assign(part: Any, arrays: Mapping[str, np.ndarray]) -> None:
    if hasattr(part, "restore"):
        part.restore(dict(arrays))
        return
    for name, variable in _named(part).items():
        variable.assign(arrays[name])


def copy(source: Any, into: Any) -> None:
    assign(into, arrays_of(source))


def state_of(parts: Mapping[str, Any]) -> State:
    return {name: arrays_of(part) for name, part in parts.items()}


def restore(parts: Mapping[str, Any], state: State) -> None:
    for name, part in parts.items():
        assign(part, state[name])
