"""The model and the task's rules as TensorFlow code, for an agent that steps the model inside its update."""

from collections.abc import Callable

from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.correction import Correction
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise


class DifferentiableModel:
    def __init__(self, model: RuledModel, layout: Layout, config: RolloutConfig) -> None:
        self._model, self._config = model, config
        self.correction = Correction(layout)
        self.caution = tf.Variable(1.0)
        """Scales the `auto` penalty. A head start lowers it, since the penalty would also keep a run from exploring."""
        self.is_mature = tf.Variable(False)
        """Whether it is a loaded one that already knows the goal's behaviour. The agent then needs no discount ramp."""

    @property
    def structure(self) -> tuple[object, ...]:
        """A trace of `step` holds only while this stays the same."""
        return (
            len(getattr(self._model.ensemble, "elites", ())),
            len(self._model.overruled),
            self._model.ending_rewards,
        )

    def step(self, obs: Tensor, action: Tensor, noise: Noise, depth: int) -> tuple[Tensor, Tensor, Tensor]:
        """Next observations [B, S], rewards [B] and the chances of an ending [B], from raw observations.

        Steps of one update need different depths.
        """
        config, ensemble = self._config, self._model.ensemble
        next_obs, reward, ends = self._predict(obs, action, noise, f"model {depth}")
        if config.penalty == "auto":
            typical_reward = tf.stop_gradient(tf.sqrt(tf.reduce_mean(tf.square(reward))))
            reward -= self.caution * typical_reward * tf.nn.relu(ensemble.tf_novelty(obs, action) - 1)
        elif config.penalty:
            reward -= config.penalty * ensemble.tf_uncertainty(obs, action)
        return next_obs, reward + self.correction(obs, action), ends

    def correct(self, real: Batch, worth: Callable[[Tensor, Tensor, Tensor], Tensor], noise: Noise) -> Tensor:
        """Teach the correction with these real transitions. Returns its mean for them.

        `worth(next_obs, reward, ends)` is r + γ (1 − d) V(s′) in the reward's units, with the same noise at each call.
        """
        imagined = self._predict(real.obs, real.action, noise, "correction", real.terminal)
        delta = worth(real.next_obs, real.reward, real.terminal) - worth(*imagined)
        return self.correction.learn(real, delta)

    def _predict(
        self, obs: Tensor, action: Tensor, noise: Noise, purpose: str, ends: Tensor = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        model, scale = self._model, 0 if self._config.deterministic else self._config.lookahead_noise
        # Only the mean of a reward matters to its sum.
        draw = tf.pad(scale * noise.normal(purpose, obs.shape), [[0, 0], [1, 0]])
        next_obs, reward = model.ensemble.tf_sample(obs, action, draw)
        ends = self._chance_of_ending(obs, action, next_obs) if ends is None else ends
        if model.reward:
            reward = model.distilled["reward"](obs, action, next_obs)
        elif model.ending_rewards:
            reward = model.ending_rewards(obs, action, next_obs, ends)
        return next_obs, reward, ends

    def _chance_of_ending(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        model = self._model
        if model.learns_termination:
            return model.terminal_model.chance(obs, action, next_obs)
        if "termination" in model.distilled:
            return model.distilled["termination"](obs, action, next_obs)
        healthy = getattr(model.termination, "healthy", lambda obs: True)  # in operators that tensors have too
        return 1 - tf.cast(tf.broadcast_to(healthy(next_obs), obs.shape[:1]), tf.float32)

    def state(self) -> State:
        return {
            "caution": float(self.caution),
            "is_mature": bool(self.is_mature),
            "correction": self.correction.state(),
        }

    def restore(self, state: State) -> None:
        self.caution.assign(state["caution"])
        self.is_mature.assign(state["is_mature"])
        if state["correction"]:
            self.correction.restore(state["correction"])
