"""The model and the task's rules as TensorFlow code, for an agent that steps the model inside its update."""

from collections.abc import Callable

from mbpo_tf.config.model_sections import RolloutConfig
from mbpo_tf.dynamics.learned_rules import DistilledRule, TerminalModel
from mbpo_tf.dynamics.model_env import ModelEnv
from mbpo_tf.envs.rules import Rule, never
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.runs.metrics import Metrics
from mbpo_tf.storage import State
from mbpo_tf.transitions import Batch, Layout


class DifferentiableModel:
    """A user's rules are NumPy code, which cannot be compiled. Small networks stand in for them here."""

    def __init__(self, model: ModelEnv, layout: Layout, config: RolloutConfig, seed: int) -> None:
        self._ensemble, self._config = model.ensemble, config
        self._layout, self._seed = layout, seed
        self.caution = tf.Variable(1.0)
        """Scales the `auto` penalty. A head start lowers it, since the penalty would also keep a run from exploring."""
        self.is_mature = tf.Variable(False)
        """Whether it is a loaded one that already knows the goal's behaviour. The agent then needs no discount ramp."""
        self._distilled: dict[str, DistilledRule] = {}
        self._termination = self._termination_of(model.termination)
        self._reward = self._distil("reward", model.reward) if model.reward else None

    @property
    def elite_count(self) -> int:
        """A trace of `step` holds only while this stays the same."""
        return len(getattr(self._ensemble, "elites", ()))

    def step(self, obs: Tensor, action: Tensor, noise: Noise, depth: int) -> tuple[Tensor, Tensor, Tensor]:
        """Next observations [B, S], rewards [B] and terminal flags [B], from raw observations. The flags are 0 or 1,
        and have no gradient. Steps of one update need different depths."""
        config = self._config
        scale = 0 if config.deterministic else config.lookahead_noise
        draw = scale * noise.normal(f"model {depth}", (obs.shape[0], 1 + obs.shape[1]))
        next_obs, reward = self._ensemble.tf_sample(obs, action, draw)
        if self._reward:
            reward = self._reward(obs, action, next_obs)
        if config.penalty == "auto":
            typical_reward = tf.stop_gradient(tf.sqrt(tf.reduce_mean(tf.square(reward))))
            reward -= self.caution * typical_reward * tf.nn.relu(self._ensemble.tf_novelty(obs, action) - 1)
        elif config.penalty:
            reward -= config.penalty * self._ensemble.tf_uncertainty(obs, action)
        return next_obs, reward, tf.cast(self._termination(obs, action, next_obs), tf.float32)

    def fit_rules(self, real: Batch, refit: int) -> Metrics:
        """Teach the stand-ins around these real transitions. Returns how well each agrees with its rule."""
        return {f"{name}_agreement": rule.fit(real, refit) for name, rule in self._distilled.items()}

    def _termination_of(self, rule: Rule) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        if rule is never:
            return lambda obs, action, next_obs: tf.zeros(obs.shape[:1], tf.bool)
        if isinstance(rule, TerminalModel):
            return lambda obs, action, next_obs: rule.ends(next_obs)
        if healthy := getattr(rule, "healthy", None):  # a built-in rule, in operators that tensors have too
            return lambda obs, action, next_obs: ~tf.broadcast_to(healthy(next_obs), obs.shape[:1])
        return self._distil("termination", rule)

    def _distil(self, name: str, rule: Rule) -> DistilledRule:
        self._distilled[name] = DistilledRule(rule, self._layout, self._seed, is_flag=name == "termination")
        return self._distilled[name]

    def state(self) -> State:
        trust = {"caution": float(self.caution), "is_mature": bool(self.is_mature)}
        return {name: rule.state() for name, rule in self._distilled.items()} | trust

    def restore(self, state: State) -> None:
        self.caution.assign(state["caution"])
        self.is_mature.assign(state["is_mature"])
        for name, rule in self._distilled.items():
            rule.restore(state[name])
