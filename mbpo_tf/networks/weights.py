"""Layers and optimisers to and from named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mbpo_tf.storage import State


def arrays_of(part: Any) -> dict[str, np.ndarray]:
    """A copy of the `variables` of a layer or an optimiser."""
    return {name: np.array(variable.value.numpy()) for name, variable in _named(part).items()}


def _named(part: Any) -> dict[str, Any]:
    variables = part.variables
    named = {variable.name: variable for variable in variables}
    assert len(named) == len(variables), "two variables of one name would be saved as one"
    return named


def assign(part: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for variable in part.variables:
        variable.assign(arrays[variable.name])


def copy(source: Any, into: Any) -> None:
    assign(into, arrays_of(source))


def state_of(parts: Mapping[str, Any]) -> State:
    return {name: arrays_of(part) for name, part in parts.items()}


def restore(parts: Mapping[str, Any], state: State) -> None:
    for name, part in parts.items():
        assign(part, state[name])
