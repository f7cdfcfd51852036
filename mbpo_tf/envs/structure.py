"""Observations that are not plain vectors, flattened in gymnasium's order from a description that can be saved."""

from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple

# JSON: {"parts": [[key or index, Structure], ...]}, or a leaf {"shape": [...]} that may have "sizes" and "starts".
Structure = dict[str, Any]


def describe(space: Space) -> Structure:
    if isinstance(space, Dict | Tuple):
        parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        return {"parts": [[key, describe(part)] for key, part in parts]}
    leaf: Structure = {"shape": list(space.shape or ())}
    if isinstance(space, Discrete | MultiDiscrete):
        sizes = space.n if isinstance(space, Discrete) else space.nvec
        leaf |= {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
    return leaf


def flatten(structure: Structure, obs: Any) -> np.ndarray:
    """One observation or a batch of them -> [..., size]. Discrete values become one-hot."""
    if "parts" in structure:
        return np.concatenate([flatten(part, obs[key]) for key, part in structure["parts"]], axis=-1)
    array, shape = np.asarray(obs, dtype=np.float32), tuple(structure["shape"])
    batch_axes = array.ndim - len(shape)
    if batch_axes not in (0, 1) or array.shape[batch_axes:] != shape:
        raise ValueError(f"an array of shape {array.shape} where {shape} belongs")
    flat = array.reshape(*array.shape[:batch_axes], int(np.prod(shape)))
    if "sizes" not in structure:
        return flat
    columns = zip(np.moveaxis(flat, -1, 0), structure["sizes"], structure["starts"], strict=True)
    one_hots = [column[..., None] == start + np.arange(size) for column, size, start in columns]
    return np.concatenate(one_hots, axis=-1, dtype=np.float32)
