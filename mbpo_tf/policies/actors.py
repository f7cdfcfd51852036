"""Acting in NumPy: on one observation, a TensorFlow call would be all overhead, and a saved policy loads at once.

An export records what `act` does to its observations, so it may use only what `exporting.py` can follow.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import singledispatch
from typing import Any, ClassVar, Protocol

import numpy as np

from mbpo_tf.config.algorithm_sections import ExploreConfig
from mbpo_tf.core.choices import Choices, chosen, gumbel, is_choice
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import LAYER_NORM_EPSILON, STANDARDISED_LIMIT

LOG_STD_RANGE = (-20.0, 2.0)
# How many actions are drawn wherever an algorithm takes the best of several.
CANDIDATES = 10
# A deterministic actor explores as in TD3.
EXPLORATION_STD = 0.1
# Taken off the logit of an option that a learned mask forbids. If it forbids all, the logits still decide.
FORBIDDEN = 1000.0

Weights = dict[str, np.ndarray]


class Normals(Protocol):
    """What an actor needs of a random generator."""

    def standard_normal(self, size: tuple[int, ...], dtype: type[np.float32], /) -> np.ndarray: ...


class Actor(Protocol):
    """A policy's weights at one moment, run without TensorFlow. Actions are in [-1, 1]."""

    def act(self, obs: np.ndarray, rng: Normals | None = None) -> np.ndarray:
        """[..., S] -> [..., A]. Deterministic unless given a generator."""

    def state(self) -> State: ...


def clip(x: Any, limit: float) -> Any:
    return np.minimum(np.maximum(x, -limit), limit)


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "swish": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),  # x·sigmoid(x), in a form that cannot overflow
}


def forward(network: Weights, obs: Any, beside: Any = None, activation: str = "relu") -> Any:
    """A network on `obs`, or on `obs` and a second input, which may hold several candidates for each."""
    kernel, width = network["kernel_0"], obs.shape[-1]
    x = (obs @ kernel if beside is None else obs @ kernel[:width] + beside @ kernel[width:]) + network["bias_0"][0]
    for index in range(1, sum(name.startswith("kernel") for name in network)):
        if f"gain_{index - 1}" in network:
            x = _layer_normalised(x) * network[f"gain_{index - 1}"][0] + network[f"shift_{index - 1}"][0]
        x = ACTIVATIONS[activation](x) @ network[f"kernel_{index}"] + network[f"bias_{index}"][0]
    return x


def _layer_normalised(x: Any) -> Any:
    mean = np.full((x.shape[-1], 1), 1 / x.shape[-1], np.float32)
    centred = x - x @ mean
    return centred / np.sqrt((centred * centred) @ mean + LAYER_NORM_EPSILON)


def mask_threshold(normal: Any) -> Any:
    """The logit that an option needs to be allowed. It is then allowed with its chance, or always if over 95%."""
    return 1.7 * clip(normal, 1.7)


def obeying(masks: Weights | None, obs: Any, scores: Any, rng: Normals | None = None) -> Any:
    """Scores [..., A] under the arrays of `LearnedMasks`."""
    if not masks:
        return scores
    logits = forward(masks, clip((obs - masks["mean"]) / masks["std"], STANDARDISED_LIMIT))
    threshold = 0 if rng is None else mask_threshold(rng.standard_normal(logits.shape, np.float32))
    return scores - np.float32(FORBIDDEN) * (logits < threshold)


@singledispatch
def best_of(scores: Any, candidates: Any) -> Any:
    """[..., n, 1], [..., n, A] -> [..., A]"""
    return np.take_along_axis(candidates, scores.argmax(axis=-2, keepdims=True), axis=-2)[..., 0, :]


@dataclass(frozen=True, eq=False)
class SavedActor:
    """The weights that every kind of actor has, and their way to and from a file."""

    kind: ClassVar[str]
    network: Weights
    inputs: Weights
    input_limit: float | None
    _: KW_ONLY
    choices: Choices = ()
    """The one-hot groups among the actions."""
    masks: Weights | None = None
    """What it has learned of the task's masks, for when it is given none."""

    def choose(self, action: Any, scores: Any, obs: Any, rng: Normals | None, allowed: Any) -> Any:
        """`action`, with each group one-hot at its highest allowed score."""
        scores = obeying(self.masks, obs, scores, rng) if allowed is None else scores
        is_scored = is_choice(self.choices, action.shape[-1])
        return chosen(scores * is_scored + action * ~is_scored, self.choices, allowed)

    def standardised(self, obs: Any) -> Any:
        if not self.inputs:  # fresh from `as_actor`: the agent's own, whose observations come standardised
            return obs
        x = (obs - self.inputs["mean"]) / self.inputs["std"]
        return x if self.input_limit is None else clip(x, self.input_limit)

    def state(self) -> State:
        return {"kind": self.kind, **vars(self)}


def _gaussian(network: Weights, obs: Any, activation: str = "relu") -> tuple[Any, Any]:
    x = forward(network, obs, activation=activation)
    act_dim, (low, high) = x.shape[-1] // 2, LOG_STD_RANGE
    return x[..., :act_dim], np.minimum(np.maximum(x[..., act_dim:], low), high)


def _noise(table: np.ndarray, obs: Any, rng: Normals | None) -> np.ndarray:
    """Fresh noise for each observation, or else the stored table, which makes a sampling policy deterministic."""
    return table if rng is None else rng.standard_normal((*obs.shape[:-1], *table.shape), np.float32)


@dataclass(frozen=True, eq=False)
class TanhGaussianActor(SavedActor):
    """A Gaussian, squashed by tanh. The means of a discrete choice's options are their logits."""

    kind = "tanh_gaussian"
    activation: str = "relu"
    """Of the hidden layers. Files of format version 1 do not store it."""

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation {self.activation!r} is not one of {', '.join(ACTIVATIONS)}")

    def gaussian(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and log-std, before squashing."""
        return _gaussian(self.network, self.standardised(obs), self.activation)

    def act(self, obs: np.ndarray, rng: Normals | None = None, allowed: np.ndarray | None = None) -> np.ndarray:
        mean, log_std = self.gaussian(obs)
        noise = None if rng is None else rng.standard_normal(mean.shape, np.float32)
        action = np.tanh(mean if noise is None else mean + np.exp(log_std) * noise)
        if not self.choices:
            return action
        return self.choose(
            action, mean if noise is None else mean + gumbel(noise).astype(np.float32), obs, rng, allowed
        )


@dataclass(frozen=True, eq=False)
class TanhActor(SavedActor):
    """One action for each state."""

    kind = "tanh"

    def act(self, obs: np.ndarray, rng: Normals | None = None, allowed: np.ndarray | None = None) -> np.ndarray:
        action = np.tanh(forward(self.network, self.standardised(obs)))
        if rng is not None:
            action = clip(action + EXPLORATION_STD * rng.standard_normal(action.shape, np.float32), 1)
        return self.choose(action, action, obs, rng, allowed) if self.choices else action


@dataclass(frozen=True, eq=False)
class DecoderActor(SavedActor):
    """A VAE's decoder, on one clipped latent."""

    kind = "decoder"
    noise: np.ndarray
    noise_limit: float

    def act(self, obs: np.ndarray, rng: Normals | None = None) -> np.ndarray:
        latent = clip(_noise(self.noise, obs, rng), self.noise_limit)
        return np.tanh(forward(self.network, self.standardised(obs), latent))


@dataclass(frozen=True, eq=False)
class BestGaussianActor(SavedActor):
    """The best of several draws from a tanh-Gaussian, under a critic."""

    kind = "best_gaussian"
    critic: Weights
    noise: np.ndarray

    def act(self, obs: np.ndarray, rng: Normals | None = None) -> np.ndarray:
        x = self.standardised(obs)[..., None, :]
        mean, log_std = _gaussian(self.network, x)
        candidates = np.tanh(mean + np.exp(log_std) * _noise(self.noise, obs, rng))
        return best_of(forward(self.critic, x, candidates), candidates)


@dataclass(frozen=True, eq=False)
class BestPerturbedActor(SavedActor):
    """The best of several perturbed samples of a VAE's decoder, under a critic."""

    kind = "best_perturbed"
    perturbation: Weights
    max_perturbation: float
    critic: Weights
    noise: np.ndarray
    noise_limit: float

    def act(self, obs: np.ndarray, rng: Normals | None = None) -> np.ndarray:
        x = self.standardised(obs)[..., None, :]
        sampled = np.tanh(forward(self.network, x, clip(_noise(self.noise, obs, rng), self.noise_limit)))
        candidates = clip(sampled + self.max_perturbation * np.tanh(forward(self.perturbation, x, sampled)), 1)
        return best_of(forward(self.critic, x, candidates), candidates)


@dataclass(frozen=True, eq=False)
class GuidedActor:
    """Q-guided exploration around a tanh-Gaussian actor, which it equals when deterministic or saved."""

    actor: TanhGaussianActor
    critic: Weights
    """Its hidden layers have the actor's activation."""
    config: ExploreConfig

    def act(self, obs: np.ndarray, rng: Normals | None = None) -> np.ndarray:
        if rng is None:
            return self.actor.act(obs)
        config, x = self.config, self.actor.standardised(obs)[..., None, :]
        mean, log_std = _gaussian(self.actor.network, x, self.actor.activation)
        shape = (*obs.shape[:-1], config.candidates, mean.shape[-1])
        draws = rng.standard_normal(shape if config.kind == "sample" else mean.shape, np.float32)
        candidates = np.tanh(mean + config.std_scale * np.exp(log_std) * draws)
        if config.kind == "noise":
            candidates = clip(candidates + config.noise_std * rng.standard_normal(shape, np.float32), 1)
        return best_of(forward(self.critic, x, candidates, self.actor.activation), candidates)

    def state(self) -> State:
        return self.actor.state()


def tanh_gaussian_log_prob(unsquashed: np.ndarray, mean: np.ndarray, log_std: np.ndarray) -> np.ndarray:
    """The log-density of the action tanh(`unsquashed`) in [-1, 1]: [..., A] -> [...]."""
    gaussian = -0.5 * ((unsquashed - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)
    # log(1 − tanh²), in a form that stays finite where tanh rounds to ±1.
    log_slope = 2 * (np.log(2) - np.logaddexp(unsquashed, -unsquashed))
    return (gaussian - log_slope).sum(axis=-1)


def actor_from_state(state: State) -> Actor:
    kinds: dict[str, Any] = {each.kind: each for each in SavedActor.__subclasses__()}
    return kinds[state["kind"]](**{key: value for key, value in state.items() if key != "kind"})
