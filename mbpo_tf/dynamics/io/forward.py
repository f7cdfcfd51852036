"""An ensemble's stored weights, run in NumPy. On a few rows a TensorFlow call is all overhead."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, ndtr

from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import STANDARDISED_LIMIT

# The hidden layers of so many rows stay in the processor's cache.
ROWS_AT_ONCE = 256


def _swish(x: np.ndarray) -> np.ndarray:
    """x·sigmoid(x) by way of tanh, which NumPy vectorises. It overwrites `x`."""
    x *= 0.5
    result = np.tanh(x)
    result += 1
    result *= x
    return result


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "swish": _swish,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": expit,
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "gelu": lambda x: x * ndtr(x),
}


def gaussian(state: State, inputs: np.ndarray, members: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """As `Members.gaussian`, for inputs [E, B, S + A] or [B, S + A]."""
    shape, x = state["shape"], (inputs - state["inputs"]["mean"]) / state["inputs"]["std"]
    x = x.clip(-STANDARDISED_LIMIT, STANDARDISED_LIMIT) if shape["clip_inputs"] else x
    by_member = zip(members, np.broadcast_to(x, (len(members), *x.shape[-2:])), strict=True)
    outputs = np.array([_outputs(state, member, rows) for member, rows in by_member])
    if shape["constant_noise"]:
        return outputs, None
    (mean, raw), bounds = np.split(outputs, 2, axis=-1), state["bounds"]
    low, high = bounds["min_log_variance"], bounds["max_log_variance"]
    return mean, np.log(np.exp(low) + np.exp(high) * expit(raw - high))  # as `losses.bounded_log_variance`


def _outputs(state: State, member: int, x: np.ndarray) -> np.ndarray:
    if len(x) > ROWS_AT_ONCE:
        return np.vstack([_outputs(state, member, part) for part in np.array_split(x, -(-len(x) // ROWS_AT_ONCE))])
    shape, network = state["shape"], state["network"]
    for index in range(shape["hidden_layers"] + 1):
        before, x = x, x @ network[f"kernel_{index}"][member]
        x += network[f"bias_{index}"][member]
        if index < shape["hidden_layers"]:
            x = ACTIVATIONS[shape["activation"]](x)
            if shape["residual"] and index:
                x += before
    return x
