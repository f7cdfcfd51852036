"""Discrete values. A file has a column for each, and the library has it one-hot."""

import numpy as np

from mbpo_tf.envs.structures import Structure, flatten, unflatten


def as_stored(structure: Structure) -> Structure:
    """With a plain number for each choice."""
    if "parts" in structure:
        return {"parts": [[key, as_stored(part)] for key, part in structure["parts"]]}
    return {"shape": structure["shape"]}


def to_one_hot(values: np.ndarray, structure: Structure | None) -> np.ndarray:
    return flatten(structure, unflatten(as_stored(structure), values)) if structure else values


def to_values(one_hot: np.ndarray, structure: Structure | None) -> np.ndarray:
    return flatten(as_stored(structure), unflatten(structure, one_hot)) if structure else one_hot
