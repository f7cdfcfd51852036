"""A user's dynamics model: its protocol, and the adapter that lets it stand where the ensemble does."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.schema import Config
from mbpo_tf.core import parts
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Transitions
from mbpo_tf.dynamics.model_env import Sample
from mbpo_tf.envs.history import with_past
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.metrics import Metrics, as_metrics

logger = logging.getLogger(__name__)


class DynamicsModel(Protocol):
    """The least that a dynamics model is. It works on NumPy arrays, flat and in the environment's units.

    Its constructor gets `model.kwargs`, and any of `observation_space`, `action_space`, `seed` and `config` (the
    `model` section) that it names. These methods are optional:

    | Method | Gives | Needed by |
    |---|---|---|
    | `predict(obs, act)` | the means of what `sample` draws | `rollout.deterministic`, `log.trajectory_every` |
    | `disagreement(obs, act)` | [B], or [B, D] for D quantities | `rollout.max_disagreement`, `step.disagreement` |
    | `uncertainty(obs, act)` | [B] | `rollout.penalty` |
    | `tf_sample(obs, act, noise)` | `sample` in TensorFlow, from normal noise [B, 1 + S] | `agent.lookahead` |
    | `state()`, `restore(state)` | a dict of arrays and numbers | a resume, which otherwise fits the model again |
    """

    def fit(self, data: Transitions) -> Mapping[str, float] | None:
        """Learn from all the real transitions so far. Any metrics that it returns are logged under `model/`."""

    def sample(self, obs: np.ndarray, act: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Next observations [B, S] and rewards [B]. Draw from `rng` alone, so that the run repeats under its seed."""


_REQUIRED = {"fit": ("data",), "sample": ("obs", "act", "rng")}
_OPTIONAL = dict.fromkeys(("predict", "disagreement", "uncertainty"), ("obs", "act")) | {
    "tf_sample": ("obs", "act", "noise")
}


class OwnModel:
    """Answers for a `DynamicsModel` what a run asks of the ensemble and of its trainer, with actions in [-1, 1]."""

    def __init__(self, model: Any, spaces: Spaces, replay_buffer: ReplayBuffer, seed: int) -> None:
        parts.check_protocol(model, "dynamics model", _REQUIRED, _OPTIONAL)
        self.model = model
        self.fits = 0
        self._spaces, self._replay_buffer, self._seed = spaces, replay_buffer, seed
        self._data_end = 0

    @property
    def ensemble(self) -> Self:
        return self

    @property
    def is_settled(self) -> bool:
        return self.fits > 0

    def check_abilities(self, config: Config) -> None:
        name = parts.name_of(self.model)
        if config.looks_ahead and not parts.has_method(self.model, "tf_sample"):
            raise InputError(
                f"The dynamics model {name} has no method tf_sample, which agent.lookahead={config.agent.lookahead} "
                "needs. Use --preset fast, which has agent.lookahead=0, or add tf_sample(self, obs, act, noise)."
            )
        if config.rollout.penalty == "auto":
            raise InputError(f"rollout.penalty=auto needs the built-in ensemble, not {name}. Give a number.")
        if config.looks_ahead and config.rollout.penalty:
            raise InputError(
                f"rollout.penalty cannot reach {name} inside an update. Drop it, or set agent.lookahead=0."
            )
        for method, key, value in (
            ("predict", "rollout.deterministic", config.rollout.deterministic),
            ("predict", "log.trajectory_every", config.log.trajectory_every),
            ("uncertainty", "rollout.penalty", config.rollout.penalty),
        ):
            if value:
                self.require(method, key)

    def require(self, method: str, needed_by: str) -> None:
        if not parts.has_method(self.model, method):
            raise InputError(
                f"The dynamics model {parts.name_of(self.model)} has no method {method}, which {needed_by} needs. "
                f"Add {method}(self, obs, act), or change {needed_by}."
            )

    def advance(self, replay_buffer: ReplayBuffer) -> Metrics:
        """A whole fit in one slice."""
        self.fits, self._data_end = self.fits + 1, replay_buffer.end
        metrics = as_metrics(self.model.fit(replay_buffer.transitions()), f"{parts.name_of(self.model)}.fit(data)")
        if self.fits == 1:
            self.state()  # so that one that cannot be saved is refused now
        return metrics

    def sample(
        self, obs: np.ndarray, action: np.ndarray, rng: np.random.Generator, deterministic: bool, disagreement: bool
    ) -> Sample:
        outcome = self._outcome("predict", obs, action) if deterministic else self._outcome("sample", obs, action, rng)
        return Sample(outcome, None, None, None, self.spread(obs, action) if disagreement else None)

    def tf_sample(self, obs: Any, action: Any, noise: Any) -> tuple[Any, Any]:
        centre, radius = (
            x.ravel().astype(np.float32) for x in (self._spaces.action_centre, self._spaces.action_radius)
        )
        next_obs, reward = self.model.tf_sample(obs, centre + radius * action, noise)
        self._check("tf_sample", (tuple(next_obs.shape), tuple(reward.shape)), (tuple(obs.shape), (obs.shape[0],)))
        from mbpo_tf.nn.backend import tf

        return self._shifted(obs, action, next_obs, tf.concat), reward

    def _shifted(self, obs: Any, action: Any, next_obs: Any, concat: Any = np.concatenate) -> Any:
        """With a history, only the newest observation of a prediction counts."""
        return with_past(next_obs[:, : self._spaces.frame_dim], obs, action, concat)

    def errors(self, batch: Batch) -> np.ndarray:
        """Those of its samples if it has no means, so that its noise counts against it."""
        rng, has_means = generator(self._seed, Stream.MODEL_SCORE, self.fits), parts.has_method(self.model, "predict")
        outcome = self.sample(batch.obs, batch.action, rng, has_means, False).outcome
        return np.square(outcome - np.column_stack([batch.reward, batch.next_obs]), dtype=np.float64).mean(axis=0)

    def spread(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        self.require("disagreement", "the rollout rule")
        values = np.asarray(self._call("disagreement", obs, action))
        self._check("disagreement", values.shape[:1], (len(obs),))
        return values.reshape(len(obs), -1)

    def uncertainty(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        values = np.asarray(self._call("uncertainty", obs, action))
        self._check("uncertainty", values.shape, (len(obs),))
        return values

    def _call(self, method: str, obs: np.ndarray, action: np.ndarray, *rest: Any) -> Any:
        return getattr(self.model, method)(obs.copy(), self._spaces.to_flat_env_action(action), *rest)

    def _outcome(self, method: str, obs: np.ndarray, action: np.ndarray, *rest: Any) -> np.ndarray:
        """[r, s′] as [B, 1 + S]."""
        result = self._call(method, obs, action, *rest)
        shapes = tuple(map(np.shape, result)) if isinstance(result, tuple | list) else np.shape(result)
        self._check(method, shapes, (obs.shape, (len(obs),)))
        next_obs, reward = result
        return np.column_stack([reward, self._shifted(obs, action, np.asarray(next_obs))]).astype(np.float32)

    def _check(self, method: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise InputError(f"{parts.name_of(self.model)}.{method} gave the shape {found}. Make it {wanted}.")

    def state(self) -> State:
        """A model need have no state before its first fit."""
        own = parts.state_of(self.model) if self.fits else None
        return {"fits": self.fits, "data_end": self._data_end, "model": own}

    def restore(self, state: State) -> None:
        self.fits, self._data_end = state["fits"], state["data_end"]
        if state["model"] is not None:
            parts.restore(self.model, state["model"])
        elif self.fits:
            logger.warning(
                f"{parts.name_of(self.model)} has no state() and restore(state), so it is fitted again on the data of "
                "its last fit. If a fit builds on earlier ones, the run will differ from an unbroken one."
            )
            self.model.fit(self._replay_buffer.transitions(stop=self._data_end))
