"""Whether a log shows anything like a step. No model is asked, since its members can agree on what none has seen."""

import numpy as np

from mbpo_tf.core.transitions import Batch, mean_and_std
from mbpo_tf.dynamics.counterfactual import evenly

ROWS, PROBES = 20_000, 300
NEIGHBOURS, NEIGHBOURS_PER_INPUT = 100, 4
# Steps this close in the log are no evidence for each other.
SAME_MOMENT = 50
# In standard deviations: how finely observations and actions are told apart.
STATE_GRAIN, ACTION_GRAIN = 0.1, 0.002
# Of the distance within which 95% of the log's own states have a neighbour.
FARTHEST = 2
# In standard deviations of the neighbours' actions about a plane through them.
ODDEST = 5


class Coverage:
    def __init__(self, real: Batch, frame_dim: int) -> None:
        rows = evenly(np.arange(len(real.obs)), ROWS)
        self._scales = [mean_and_std(each[rows]) for each in (real.obs, real.action)]
        self._obs, self._action = self._standardised(real.obs[rows], real.action[rows])
        frames = self._obs[:, :frame_dim]
        covariance = frames.T @ frames / len(rows) + STATE_GRAIN**2 * np.eye(frame_dim)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
        self._states = frames @ self._whitening
        own = evenly(np.arange(len(rows)), PROBES)
        is_apart = abs(rows[own, None] - rows) > min(SAME_MOMENT, len(rows) // 10)
        nearest = np.where(is_apart, self._distances(self._obs[own]), np.inf).min(axis=1)
        self._usual_distance = max(np.quantile(nearest, 0.95), STATE_GRAIN)

    def gaps(self, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """bool [B]: whether each state is far from the log's, and each action from what the log did in such states."""
        obs, action = self._standardised(obs, action)
        distances = self._distances(obs)
        count = min(NEIGHBOURS + NEIGHBOURS_PER_INPUT * obs.shape[1], len(self._obs))
        neighbours = np.argpartition(distances, count - 1)[:, :count]
        oddness = [self._oddness(*each) for each in zip(obs, action, neighbours, strict=True)]
        return distances.min(axis=1) > FARTHEST * self._usual_distance, np.array(oddness) > ODDEST

    def _oddness(self, obs: np.ndarray, action: np.ndarray, neighbours: np.ndarray) -> float:
        inputs, actions = np.c_[np.ones(len(neighbours)), self._obs[neighbours] - obs], self._action[neighbours]
        weights = np.linalg.lstsq(inputs, actions, rcond=1e-4)[0]
        scatter = actions - inputs @ weights
        covariance = scatter.T @ scatter / len(scatter) + ACTION_GRAIN**2 * np.eye(len(action))
        miss = action - weights[0].clip(self._action.min(axis=0), self._action.max(axis=0))
        return float(np.sqrt(miss @ np.linalg.solve(covariance, miss) / len(action)))

    def _standardised(self, *values: np.ndarray) -> list[np.ndarray]:
        return [(each - mean) / std for each, (mean, std) in zip(values, self._scales, strict=True)]

    def _distances(self, obs: np.ndarray) -> np.ndarray:
        states = obs[:, : len(self._whitening)] @ self._whitening
        squares = np.square(states).sum(axis=1)[:, None] + np.square(self._states).sum(axis=1)
        return np.sqrt(np.maximum(squares - 2 * states @ self._states.T, 0))
