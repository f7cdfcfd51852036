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

    def act(self, obs: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        x = (obs - self.inputs["mean"]) / self.inputs["std"]
        if self.input_limit is not None:
            x = x.clip(-self.input_limit, self.input_limit)
        for index in range(len(self.network) // 2):
            x = (np.maximum(x, 0) if index else x) @ self.network[f"kernel_{index}"] + self.network[f"bias_{index}"][0]
        act_dim = x.shape[-1] // 2
        mean, log_std = x[..., :act_dim], x[..., act_dim:]
        if rng is None:
            return np.tanh(mean)
        return np.tanh(mean + np.exp(log_std.clip(*LOG_STD_RANGE)) * rng.standard_normal(mean.shape, np.float32))

    def state(self) -> State:
        return {"kind": "tanh_gaussian", **vars(self)}


def actor_from_state(state: State) -> Actor:
    kinds = {"tanh_gaussian": TanhGaussianActor}
    return kinds[state["kind"]](**{key: value for key, value in state.items() if key != "kind"})
