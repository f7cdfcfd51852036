"""Layers and optimisers to and from named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.storage import State
from mbpo_tf.nn.backend import keras, tf


def variables_of(part: Any) -> list[Any]:
    return [part] if isinstance(part, keras.Variable | tf.Variable) else list(getattr(part, "variables", ()))


def check_saved(saved: Any, owner: str) -> Mapping[str, Any]:
    """What the `saved()` of a user's part gave. A network without its variables would silently restore nothing."""
    if not isinstance(saved, Mapping):
        raise InputError(
            f"{owner}.saved() returned a {type(saved).__name__}. Return a dict of networks and optimisers."
        )
    for key, part in saved.items():
        if not (isinstance(key, str) and key.isidentifier()) or key in ("inputs", "state"):
            raise InputError(f"{owner}.saved() cannot have the key {key!r}. Use a plain name, but not inputs or state.")
        if not (hasattr(part, "restore") or (variables_of(part) and getattr(part, "built", True))):
            raise InputError(
                f"{owner}.saved() has a {type(part).__name__} as {key}, which has no variables yet. List networks and "
                "optimisers that are already built, and give anything else through state() and restore(state)."
            )
    return saved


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
