"""The user's code that the run `own_model` names, written as release 2's docs ask."""

import numpy as np
import tensorflow as tf


class LinearModel:
    def __init__(self, observation_space, action_space, ridge=1e-3):
        self.ridge = ridge
        obs_dim, act_dim = observation_space.shape[0], action_space.shape[0]
        self.weights = tf.Variable(tf.zeros((obs_dim + act_dim + 1, 1 + obs_dim)))
        self.std = tf.Variable(tf.ones(1 + obs_dim))

    def fit(self, data):
        x = np.column_stack([data.observations, data.actions, np.ones(len(data))])
        y = np.column_stack([data.rewards, data.next_observations])
        weights = np.linalg.solve(x.T @ x + self.ridge * np.eye(x.shape[1]), x.T @ y)
        self.restore({"weights": weights, "std": (y - x @ weights).std(axis=0)})
        return {"seen": len(data)}

    def sample(self, obs, act, rng):
        y = rng.normal(np.column_stack([obs, act, np.ones(len(obs))]) @ self.weights.numpy(), self.std.numpy())
        return y[:, 1:], y[:, 0]

    def tf_sample(self, obs, act, noise):
        y = tf.concat([obs, act, tf.ones_like(obs[:, :1])], axis=1) @ self.weights + self.std * noise
        return y[:, 1:], y[:, 0]

    def state(self):
        return {"weights": self.weights.numpy(), "std": self.std.numpy()}

    def restore(self, state):
        self.weights.assign(state["weights"].astype(np.float32))
        self.std.assign(state["std"].astype(np.float32))


def upright(obs, act, next_obs):
    return next_obs[:, 0]
