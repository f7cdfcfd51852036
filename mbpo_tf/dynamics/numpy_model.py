"""A fitted model in NumPy. On a few rows a TensorFlow call is all overhead, and each new batch size would compile."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr

from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import STANDARDISED_LIMIT
from mbpo_tf.dynamics.calibration import calibrated
from mbpo_tf.dynamics.io.files import EnsembleShape
from mbpo_tf.dynamics.model_env import ModelEnv, Sample, within_range
from mbpo_tf.dynamics.termination import TerminalModel, as_logits
from mbpo_tf.envs.history import outcome_with_past
from mbpo_tf.envs.rules import Rule, never
from mbpo_tf.policies.actors import clip, forward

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


class NumpyEnsemble:
    """The elites of an `Ensemble`'s state. It predicts as that does, and draws the same random numbers."""

    def __init__(self, state: State) -> None:
        self.shape, self.elites = EnsembleShape(**state["shape"]), state["elites"]
        self._inputs, self._targets, self._calibration = state["inputs"], state["targets"], state["calibration"]
        self._layers = [
            (state["network"][f"kernel_{index}"][self.elites], state["network"][f"bias_{index}"][self.elites])
            for index in range(self.shape.hidden_layers + 1)
        ]
        self._bounds = state["bounds"]["min_log_variance"], state["bounds"]["max_log_variance"]
        self._head = state["calibration_head"]

    def mean(self, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the elites [N, 1 + S] over [r, s′], and the std between them."""
        inputs = self._standardised(obs, action)
        means, _ = self._gaussian(inputs, self._outputs(inputs), obs)
        return outcome_with_past(means.mean(axis=0), obs, action), means.std(axis=0)

    def sample(
        self, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator, deterministic: bool, disagreement: bool
    ) -> Sample:
        """Draw one elite per state and sample its Gaussian. Only `disagreement` needs every elite on every state."""
        inputs, drawn, spread = self._standardised(obs, action), rng.integers(len(self.elites), size=len(obs)), None
        if disagreement:
            means, stds = np.broadcast_arrays(*self._gaussian(inputs, self._outputs(inputs), obs))
            mean, std, spread = means[drawn, np.arange(len(obs))], stds[drawn, np.arange(len(obs))], means.std(axis=0)
        else:
            outputs = np.empty((len(obs), self.shape.sizes[-1]), np.float32)
            for rank in range(len(self.elites)):
                rows = np.flatnonzero(drawn == rank)
                outputs[rows] = self._outputs(inputs[rows], rank)
            mean, std = self._gaussian(inputs, outputs, obs)

        mean = outcome_with_past(mean, obs, action)
        if self.shape.history > 1:
            std = np.pad(std, [(0, 0), (0, mean.shape[1] - std.shape[1])])
        noise = 0 if deterministic else std * rng.standard_normal(mean.shape, np.float32)
        outcome = within_range(mean, noise, self._calibration["low"], self._calibration["high"])
        return Sample(outcome_with_past(outcome, obs, action), self.elites[drawn], mean, std, spread)

    def _standardised(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        inputs = (np.concatenate([obs, action], axis=-1) - self._inputs["mean"]) / self._inputs["std"]
        return clip(inputs, STANDARDISED_LIMIT) if self.shape.clip_inputs else inputs

    def _outputs(self, x: np.ndarray, ranks: int | slice = slice(None)) -> np.ndarray:
        """Of every elite [E, N, outputs], or of one [N, outputs]."""
        if len(x) > ROWS_AT_ONCE:
            parts = np.array_split(x, -(-len(x) // ROWS_AT_ONCE))
            return np.concatenate([self._outputs(part, ranks) for part in parts], axis=-2)
        for index, (kernel, bias) in enumerate(self._layers):
            before, x = x, x @ kernel[ranks]
            x += bias[ranks]
            if index < self.shape.hidden_layers:
                x = ACTIVATIONS[self.shape.activation](x)
                if self.shape.residual and index:
                    x += before
        return x

    def _gaussian(self, inputs: np.ndarray, outputs: np.ndarray, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The calibrated means and stds of the members' outputs, in the environment's units."""
        frame_dim, calibration, scale = self.shape.frame_dim, self._calibration, self._targets["std"]
        head = forward(self._head, inputs, activation="swish")
        means, stds = calibrated(outputs[..., : 1 + frame_dim], head, calibration["error"], np)
        stds = stds * np.sqrt(np.maximum(calibration["inflation"], 1))
        if not self.shape.constant_noise:
            low, high = self._bounds
            # The exponential of `losses.bounded_log_variance`.
            stds = np.maximum(np.sqrt(np.exp(low) + np.exp(high) * expit(outputs[..., len(high) :] - high)), stds)
        means = self._targets["mean"] + scale * means
        if self.shape.predict_delta:
            means[..., 1:] += obs[:, :frame_dim]
        return means, scale * stds


def in_numpy(model: ModelEnv) -> ModelEnv:
    """A copy of the model as it is now."""
    rule = model.termination
    termination = _learned_termination(rule.state()) if isinstance(rule, TerminalModel) else rule
    return ModelEnv(NumpyEnsemble(model.ensemble.state()), termination, model.reward)


def _learned_termination(state: State) -> Rule:
    def ends(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        inputs = (np.hstack([obs, action, next_obs]) - state["inputs"]["mean"]) / state["inputs"]["std"]
        outputs = forward(state["network"], clip(inputs, STANDARDISED_LIMIT))[:, 0]
        return expit(as_logits(outputs, state["mean_hazard"], np) if state["leader"] else outputs)

    return ends if state["is_trained"] else never
