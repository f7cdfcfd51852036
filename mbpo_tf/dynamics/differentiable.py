"""The model and the task's rules as TensorFlow code, for an agent that steps the model inside its update."""

from collections.abc import Callable

from mbpo_tf.config.schema import Config
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.correction import Correction
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.envs.history import action_change, with_past
from mbpo_tf.nn.backend import Tensor, keras, tf
from mbpo_tf.nn.distributions import Noise

# The curiosity bonus for each e-fold of the elites' disagreement, in typical rewards.
CURIOSITY_GAIN = 5.0
# Near a controller, going this share of the observations' range beyond it loses a typical reward.
CAUTIOUS_STEP = 0.05
# From a copy, the penalty on unfamiliar states fades so many times sooner. It would hold the policy off its setpoints.
COPY_FADING = 4.0
# Imagined steps may cost this share of the limit. The rest is for the model's errors.
BUDGET_SHARE = 0.5
# Of the largest cost. A learned chance is never quite 0, so even a limit of 0 allows this.
NEGLIGIBLE = 1e-4


class DifferentiableModel:
    def __init__(self, model: RuledModel, config: Config) -> None:
        self._model, self._config = model, config.rollout
        spaces = model.model.spaces
        self.correction = Correction(spaces.layout, has_goals=bool(spaces.goal))
        self._change_cost, self.has_limit = config.env.action_change_cost, config.cost_limit is not None
        # A cost that has never been seen cannot be learned, so staying near the controller's data is the protection.
        self.is_fenced = self.has_limit and config.starts_as_copy and not config.env.cost
        self.caution = tf.Variable(1.0)
        """Scales all that holds the agent near its first data. It fades, since that would also stop it exploring."""
        self._fading = COPY_FADING if config.starts_as_copy else 1.0
        self.is_mature = tf.Variable(False)
        """Whether it is a loaded one that already knows the goal's behaviour. The agent then needs no discount ramp."""
        self.curiosity = tf.Variable(0.0)
        """In the reward's units. Below 0 it is wariness."""
        self._is_curious = self.is_wary = False
        self.step_limit = tf.Variable(0.0)
        """The share of `cost_limit` that falls to one step."""

    def set_curiosity(self, bonus: float) -> None:
        self.curiosity.assign(bonus)
        self._is_curious, self.is_wary = bonus > 0, bonus < 0

    @property
    def structure(self) -> tuple[object, ...]:
        """A trace of `step` holds only while this stays the same."""
        return (
            self._model.model.predictor.retraces,
            len(self._model.overruled),
            self._model.ending_rewards,
            self._is_curious,
            self.is_wary,
        )

    def step(self, obs: Tensor, action: Tensor, noise: Noise, depth: int) -> tuple[Tensor, Tensor, Tensor]:
        """Next observations [B, S], rewards [B] and the chances of an ending [B], from raw observations.

        Steps of one update need different depths.
        """
        config, model = self._config, self._model.model
        next_obs, reward, ends = self._predict(obs, action, noise, f"model {depth}")
        typical_reward = tf.stop_gradient(tf.sqrt(tf.reduce_mean(tf.square(reward))))
        if config.penalty == "auto":
            share = tf.nn.relu(1 - self._fading * (1 - self.caution))
            reward -= share * typical_reward * tf.nn.relu(model.tf_novelty(obs, action) - 1)
        elif config.penalty:
            reward -= config.penalty * model.uncertainty(obs, action)
        if self.is_fenced:
            reward -= self.caution * typical_reward * model.beyond_range(next_obs) / CAUTIOUS_STEP**2
        if self._is_curious or self.is_wary:
            surprise = tf.math.log1p(model.tf_novelty(obs, action))
            # Centred, or an ending would cost the agent a stream of bonuses, and it would keep away from the goal.
            reward += CURIOSITY_GAIN * self.curiosity * (surprise - tf.stop_gradient(tf.reduce_mean(surprise)))
        if self._change_cost:
            reward -= self._change_cost * action_change(obs, action, model.spaces.frame_dim, keras.ops)
        return next_obs, reward + self.correction(obs, action), ends

    def cost_shares(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """With a `cost_limit`: each step's expected cost [B], and one to descend on, as shares of the largest cost."""
        assert self._model.costs
        return self._model.costs.shares(obs, action, next_obs)

    def over_budget(self, mean_share: Tensor) -> Tensor:
        """By what share of the budget, so at least −1. It is 0 while no step with a cost is known."""
        assert self._model.costs
        excess = (
            tf.stop_gradient(mean_share) / (BUDGET_SHARE * self.step_limit / self._model.costs.largest + NEGLIGIBLE) - 1
        )
        return tf.where(self._model.costs.largest > 0, excess, 0.0)

    def correct(self, real: Batch, worth: Callable[[Tensor, Tensor, Tensor], Tensor], noise: Noise) -> Tensor:
        """Teach the correction with these real transitions. Returns its mean for them.

        `worth(next_obs, reward, ends)` is r + γ (1 − d) V(s′) in the reward's units, with the same noise at each call.
        """
        model, size = self._model.model, self._model.model.spaces.frame_dim
        next_obs, *outcome = self._predict(real.obs, real.action, noise, "correction", real.terminal)
        # Both steps get the real setpoints. The luck of a jump is no bias, and would drown out any that there is.
        frame = tf.where(model.outcomes.jump_rate.value < 0, next_obs[:, :size], real.next_obs[:, :size])
        imagined = with_past(frame, real.obs, real.action, tf.concat)
        delta = worth(real.next_obs, real.reward, real.terminal) - worth(imagined, *outcome)
        return self.correction.learn(real, delta)

    def _predict(
        self, obs: Tensor, action: Tensor, noise: Noise, purpose: str, ends: Tensor = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        model, scale = self._model, 0.0 if self._config.deterministic else 1.0
        # Only the mean of a reward matters to its sum.
        draw = tf.pad(scale * noise.normal(purpose, obs.shape), [[0, 0], [1, 0]])
        next_obs, reward = model.model.tf_sample(obs, action, draw)
        ends = self._chance_of_ending(obs, action, next_obs) if ends is None else ends
        if model.ending_rewards:  # even a rule's copy could pay for a goal that the ending does not see
            reward = model.ending_rewards(obs, action, next_obs, ends)
        elif model.reward:
            reward = model.distilled["reward"](obs, action, next_obs)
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
            "curiosity": float(self.curiosity),
            "step_limit": float(self.step_limit),
            "correction": self.correction.state(),
        }

    def restore(self, state: State) -> None:
        self.caution.assign(state["caution"])
        self.is_mature.assign(state["is_mature"])
        self.set_curiosity(state["curiosity"])
        self.step_limit.assign(state["step_limit"])
        if state["correction"]:
            self.correction.restore(state["correction"])
