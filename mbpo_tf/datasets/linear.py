"""Linear models of a step. They are rough, but enough to tell what fits a log's dynamics from what does not."""

from collections.abc import Callable

import numpy as np

_SAMPLE = 20_000


def can_fit(obs: np.ndarray, actions: np.ndarray, rows: np.ndarray) -> bool:
    """Whether there are enough rows, and few enough columns for it to be quick."""
    width = obs.shape[1] + actions.shape[1]
    return width <= 150 and len(rows) >= 50 + 5 * width


def fitted(inputs: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """By least squares, on a sample of the rows."""
    inputs, targets = (each[:: 1 + len(inputs) // _SAMPLE].astype(np.float64) for each in (inputs, targets))
    centre, scale, mean = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6, targets.mean(axis=0)
    weights = np.linalg.lstsq((inputs - centre) / scale, targets - mean, rcond=1e-3)[0]
    return lambda rows: mean + (rows - centre) / scale @ weights


def unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return targets - fitted(inputs, targets)(inputs)


def action_effect(obs: np.ndarray, actions: np.ndarray, other_obs: np.ndarray) -> float:
    """The largest share of a column's change that the actions explain, of what the observation leaves unexplained."""
    changes = other_obs.astype(np.float64) - obs
    errors = [abs(unexplained(inputs, changes)) for inputs in (obs, np.hstack([obs, actions]))]
    without, with_actions = (np.median(each, axis=0) + 0.01 * changes.std(axis=0) + 1e-9 for each in errors)
    return float(1 - (with_actions / without).min())


def surprise(obs: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function of rows: how far the next row is from the expected one, in the usual errors of these `steps`."""

    def transitions(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.hstack([obs[rows], actions[rows]]), obs[rows + 1].astype(np.float64) - obs[rows]

    inputs, changes = transitions(steps)
    model = fitted(inputs, changes)
    errors = changes - model(inputs)
    # A position's error goes with its velocity's in a step, and not in a reset.
    floor = 1e-3 * errors.var(axis=0) + 1e-6 * changes.var(axis=0) + 1e-12
    covariance = errors.T @ errors / len(steps) + np.diag(floor)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T

    def of_rows(rows: np.ndarray) -> np.ndarray:
        inputs, changes = transitions(rows)
        return np.linalg.norm((changes - model(inputs)) @ whitening, axis=1)

    return of_rows
