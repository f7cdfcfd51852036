"""MBPO with a dynamics model in plain NumPy: ridge regression on random Fourier features.

python numpy_model.py [key=value ...]
mbpo-train --env Pendulum-v1 --preset fast model.cls=numpy_model:RandomFeatureModel model.kwargs.features=500
"""

import sys

import gymnasium as gym
import numpy as np

import mbpo_tf


class RandomFeatureModel:
    # A run passes `observation_space`, `action_space` and `seed` to a constructor that names them.
    def __init__(self, observation_space: gym.spaces.Box, action_space: gym.spaces.Box, seed: int, features: int = 300):
        rng = np.random.default_rng(seed)
        self.frequencies = rng.normal(0, 0.5, (observation_space.shape[0] + action_space.shape[0], features))
        self.phases = rng.uniform(0, 2 * np.pi, features)
        self.fitted: dict[str, np.ndarray] = {}

    def features(self, obs: np.ndarray, act: np.ndarray) -> np.ndarray:
        inputs = (np.hstack([obs, act]) - self.fitted["mean"]) / self.fitted["std"]
        return np.hstack([np.cos(inputs @ self.frequencies + self.phases), inputs, np.ones((len(obs), 1))])

    def fit(self, data: mbpo_tf.Transitions) -> dict[str, float]:
        inputs = np.hstack([data.observations, data.actions])
        self.fitted = {"mean": inputs.mean(axis=0), "std": inputs.std(axis=0) + 1e-6}
        x = self.features(data.observations, data.actions)
        y = np.column_stack([data.next_observations - data.observations, data.rewards])
        held = np.arange(len(data)) % 5 == 0
        self.holdouts = [np.flatnonzero(held)]  # the run calibrates the noise on these
        weights = np.linalg.solve(x[~held].T @ x[~held] + 1e-3 * np.eye(x.shape[1]), x[~held].T @ y[~held])
        self.fitted["weights"] = weights
        return {"holdout_mse": np.mean((y - x @ weights)[held] ** 2)}  # logged as model/holdout_mse

    def predict(self, obs: np.ndarray, act: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = self.features(obs, act) @ self.fitted["weights"]
        return obs + y[:, :-1], y[:, -1]

    # These two are optional. Without them, a resumed run or a loaded model is fitted again.
    def state(self) -> dict[str, np.ndarray]:
        return self.fitted

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.fitted = state


if __name__ == "__main__":
    config = mbpo_tf.load_config(env="Pendulum-v1", preset="fast", steps=2500, overrides=sys.argv[1:])
    run = mbpo_tf.train(config, dynamics=RandomFeatureModel)
    print(f"return {run.metrics[-1]['eval/return_mean']:.0f}")
