"""Layers and optimisers to and from named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mbpo_tf.storage import State


def arrays_of(part: Any) -> dict[str, np.ndarray]:
    """A copy of the `variables` of a layer or an optimiser."""
    return {variable.name: np.array(variable.value.numpy()) for variable in part.variables}


def assign(part: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for variable in part.variables:
        variable.assign(arrays[variable.name])


def state_of(parts: Mapping[str, Any]) -> State:
    return {name: arrays_of(part) for name, part in parts.items()}


def restore(parts: Mapping[str, Any], state: State) -> None:
    for name, part in parts.items():
        assign(part, state[name])
