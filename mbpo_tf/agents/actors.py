"""Acting in NumPy: on one row, a TensorFlow call would be all overhead, and a saved policy loads at once."""

from dataclasses import dataclass

import numpy as np

from mbpo_tf.agents.interface import Actor
from mbpo_tf.storage import State

LOG_STD_RANGE = (-20.0, 2.0)


@dataclass(frozen=True, eq=False)
class TanhGaussianActor:
    """A ReLU network from standardised observations to the mean and log-std of a Gaussian, squashed by tanh."""

    network: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    input_limit: float | None

    def gaussian(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and log-std, before squashing."""
        x = (obs - self.inputs["mean"]) / self.inputs["std"]
        if self.input_limit is not None:
            x = x.clip(-self.input_limit, self.input_limit)
        for index in range(len(self.network) // 2):
            x = (np.maximum(x, 0) if index else x) @ self.network[f"kernel_{index}"] + self.network[f"bias_{index}"][0]
        act_dim = x.shape[-1] // 2
        return x[..., :act_dim], x[..., act_dim:].clip(*LOG_STD_RANGE)

    def act(self, obs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        mean, log_std = self.gaussian(obs)
        if rng is None:
            return np.tanh(mean)
        return np.tanh(mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32))

    def state(self) -> State:
        return {"kind": "tanh_gaussian", **vars(self)}


def tanh_gaussian_log_prob(unsquashed: np.ndarray, mean: np.ndarray, log_std: np.ndarray) -> np.ndarray:
    """The log-density of the action tanh(`unsquashed`) in [-1, 1]: [..., A] -> [...]."""
    gaussian = -0.5 * ((unsquashed - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)
    # log(1 − tanh²), in a form that stays finite where tanh rounds to ±1.
    log_slope = 2 * (np.log(2) - np.logaddexp(unsquashed, -unsquashed))
    return (gaussian - log_slope).sum(axis=-1)


def actor_from_state(state: State) -> Actor:
    kinds = {"tanh_gaussian": TanhGaussianActor}
    return kinds[state["kind"]](**{key: value for key, value in state.items() if key != "kind"})
