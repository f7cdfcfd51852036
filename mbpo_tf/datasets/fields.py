"""The fields of a log: their names, and the checks on their values. The caller adds the file's name."""

import math

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.runs.resources import available_memory, gigabytes

OPTIONAL = ("action_log_probs", "data_policy_mean", "data_policy_logvar", "q_target")
# What a step has without its next observation.
OF_A_STEP = ("observations", "actions", "rewards", "costs", *OPTIONAL)
VECTORS = ("observations", "actions", "next_observations", "data_policy_mean", "data_policy_logvar")
ENDINGS = ("terminals", "timeouts", "dones", "ends")
FLAGS = (*ENDINGS, "cuts", "firsts", "lasts")


def say_option(key: str, value: str) -> str:
    return f"say so: dataset.{key}={value} (in load_dataset, {key}=; in dataset-info, --{key})"


def listed(titles: list[str], most: int = 12) -> str:
    return ", ".join(titles[:most]) + ", ..." * (len(titles) > most)


def check_size(declared_bytes: float) -> None:
    # Twice, for next observations that have to be made and for conversions.
    if 2 * declared_bytes > (available := available_memory()):
        raise InputError(
            f"Loading it needs at least {gigabytes(2 * declared_bytes)} of memory, and {gigabytes(available)} is "
            "available. Use part of the data, or a larger machine."
        )


def check_dtype(key: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        kind = "Python objects or rows of unequal length" if dtype.hasobject else f"values of type {dtype}"
        raise InputError(f"{key} holds {kind}. Save it as one rectangular array of numbers.")


def check_length(key: str, rows: int, other_key: str, other_rows: int) -> None:
    if rows != other_rows:
        raise InputError(
            f"{key} has {rows:,} rows where {other_key} calls for {other_rows:,}, so row {min(rows, other_rows)} "
            "is incomplete. Store every key for every step."
        )


def shaped(name: str, key: str, stored: np.ndarray) -> np.ndarray:
    """A field as float32 [N, width] or [N]."""
    check_dtype(key, stored.dtype)
    shape = stored.shape
    if not shape or 0 in shape:
        raise InputError(f"{key} has shape {shape}, so it holds no rows. Store one row per step.")
    if name in VECTORS and len(shape) > 3:
        raise InputError(f"{key} has shape {shape}, like images. Store a vector per step.")
    if name not in VECTORS and math.prod(shape[1:]) != 1:
        raise InputError(f"{key} has shape {shape}. Store one value per step, as (N,) or (N, 1).")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(stored.reshape((len(stored), -1) if name in VECTORS else len(stored)), np.float32)


def faulty_rows(name: str, values: np.ndarray) -> np.ndarray:
    is_bad = (values != 0) & (values != 1) if name in FLAGS else ~np.isfinite(values)
    return np.flatnonzero(is_bad.reshape(len(values), -1).any(axis=1))


def fault_in(key: str, values: np.ndarray, place: str) -> str:
    """Words for a faulty row."""
    column = int(np.isfinite(values).argmin())
    return f"{key} is {str(values.flat[column]).replace('nan', 'NaN')} in {place}{f', column {column}' * values.ndim}"


def first_non_finite(key: str, values: np.ndarray) -> str | None:
    return next((fault_in(key, values[row], f"row {row}") for row in faulty_rows(key, values)), None)
