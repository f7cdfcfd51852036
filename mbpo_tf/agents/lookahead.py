"""SAC with H model steps inside each update: for the critics' target, and for the actor's gradient.

It joins value expansion (Feinberg et al. 2018) and stochastic value gradients (Heess et al. 2015) on start states
from MBPO's rollouts, as in DHMBPO (Kubo, Parmas and Ishii 2025). With m the mask of those still alive,

    G(V) = r₀ + Σ_{t=1..H−1} γᵗ mₜ (rₜ − α log πₜ) + γᴴ m_H V(s_H)
"""

from dataclasses import replace
from typing import Any, NamedTuple

from mbpo_tf.agents.blocks import Critics, GaussianPolicy
from mbpo_tf.agents.interface import Due, Metrics, Minibatch
from mbpo_tf.agents.sac import SoftActor, actor_loss
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import ExploreConfig
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise, standard_normal_log_prob
from mbpo_tf.nn.layers import swish
from mbpo_tf.nn.optimizer import polyak
from mbpo_tf.policies.actors import Actor, TanhGaussianActor

# The scales of observations and values, and the averaged policy, all follow about the last 500 updates.
SLOW_RATE = 0.002
# One unit of a critic's output is this share of the return that a typical reward would earn for ever.
VALUE_UNIT = 0.25
# `agent.discount_ramp` starts from a horizon this many times shorter.
FIRST_POWER = 5.0


class Trajectory(NamedTuple):
    """H imagined steps from each of B states."""

    rewards: Tensor
    """G without its last term."""
    discount: Tensor
    """γᴴ m_H"""
    last_obs: Tensor

    def value(self, last_value: Tensor) -> Tensor:
        return self.rewards + self.discount * last_value


class Lookahead:
    """Its networks are smooth, since the gradient passes through the policy and the critics at imagined states."""

    compiled = True

    def __init__(self, setup: AgentSetup, explore: ExploreConfig) -> None:
        self.setup, self.config = setup, setup.config
        self.policy, self.average = (GaussianPolicy(setup, name, swish) for name in ("actor", "average"))
        weights.copy(self.policy.network, into=self.average.network)
        self.value_scale = tf.Variable(1.0)
        self.critics = Critics(setup, swish, self.value_scale)
        self.soft = SoftActor(setup, explore, self.policy, self.critics)
        self.bonus = self.soft.bonus()
        self._normals = tf.constant(setup.noise_table(2**20))

    def update(self, batch: Minibatch, due: Due) -> Metrics:
        """One pass through the model serves both losses. Real transitions get SAC's one-step update instead."""
        soft, critics, alpha = self.soft, self.critics, self.soft.alpha.value
        noise = Noise(self.setup.seed, soft.optimizer.steps + critics.optimizer.steps, self._normals)
        has_real = self.setup.real_per_batch != 0 or self.config.critic_rows == "real"
        is_real = batch.extras.is_real > 0 if batch.extras and has_real else None
        metrics: Metrics = {}

        # The actor's loss is α log π₀ − G(Q), differentiated through the model.
        with soft.optimizer.tape() as tape:
            action, log_prob = self._sample(batch.obs, noise, "action")
            trajectory = self.imagine(batch.raw_obs, action, noise)
            last_action, last_log_prob = self._sample(trajectory.last_obs, noise, "next_action")
            value = trajectory.value(soft.q(trajectory.last_obs, last_action, noise) + self._bonus(last_log_prob))
            if is_real is not None:
                value = tf.where(is_real, soft.q(batch.obs, action, noise), value)
            is_normal = self.config.action_prior == "normal"
            log_prior = standard_normal_log_prob(action) if is_normal else tf.zeros_like(value)
            loss = actor_loss(log_prob, value, log_prior, alpha)

        # The critics' target for Q(s₀, a₀) is G(the lowest of a random subset of the target critics).
        target, taken = trajectory.value(soft.next_value(trajectory.last_obs, noise)[0]), action
        if is_real is not None:
            next_value = self.config.discount ** (self._power() - 1) * soft.next_value(batch.next_obs, noise)[0]
            target = tf.where(is_real, critics.td_target(batch, next_value), target)
            taken = tf.where(is_real[:, None], batch.action, action)

        if due.actor:
            metrics |= {
                "actor_loss": loss,
                "alpha": alpha,
                "entropy": -tf.reduce_mean(log_prob),
                "policy_std": tf.reduce_mean(tf.exp(self.policy.gaussian(batch.obs)[1])),
                "actor_grad_norm": soft.optimizer.step(tape, loss),
            }
            soft.update_alpha(log_prob)
            polyak(self.average.network, self.policy.network, _running_rate(soft.optimizer.steps))
        if due.critics:
            metrics |= critics.regress(batch._replace(action=taken), target, noise.seed("dropout"))
            self._follow_scales(batch)
        return metrics

    def imagine(self, raw_obs: Tensor, action: Tensor, noise: Noise) -> Trajectory:
        """Take `action`, and then follow the policy inside the model."""
        config, model = self.config, self.setup.dynamics
        rewards, discount, bonus, gamma = 0.0, 1.0, 0.0, config.discount ** self._power()
        for step in range(config.lookahead):
            if step:
                action, log_prob = self._sample(self.setup.standardise(raw_obs), noise, f"action {step}")
                bonus = self._bonus(log_prob)
            raw_obs, reward, terminal = model.step(raw_obs, action, noise, step)
            rewards += discount * (config.reward_scale * reward + bonus)
            discount *= gamma * (1 if config.ignore_terminals else 1 - terminal)
        return Trajectory(rewards, discount, self.setup.standardise(raw_obs))

    def _power(self) -> Tensor:
        """Of γ. To a far-sighted beginner, standing still looks better than learning to walk."""
        if not (ramp := self.config.discount_ramp):
            return 1.0
        power = FIRST_POWER ** tf.maximum(1 - tf.cast(self.critics.optimizer.steps, tf.float32) / ramp, 0)
        return tf.where(self.setup.dynamics.is_mature, 1.0, power)

    def _sample(self, obs: Tensor, noise: Noise, purpose: str) -> tuple[Tensor, Tensor]:
        return self.policy.sample(obs, self.soft.draw(obs, noise, purpose))

    def _bonus(self, log_prob: Tensor) -> Tensor:
        return -self.soft.alpha.value * log_prob if self.config.backup == "soft" else 0.0

    def _follow_scales(self, batch: Minibatch) -> None:
        """Speeds and rewards grow manyfold as the policy improves. Following them slowly jolts no network."""
        config, rate = self.config, _running_rate(self.critics.optimizer.steps)
        if config.normalize_observations:
            self.setup.standardise.follow(batch.raw_obs, SLOW_RATE)
        typical_reward = config.reward_scale * tf.sqrt(tf.reduce_mean(tf.square(batch.reward)))
        scale = VALUE_UNIT * typical_reward / tf.maximum(1.0 - config.discount ** self._power(), 1e-3)
        self.value_scale.assign_add(tf.where(scale > 0, rate, 0.0) * (scale - self.value_scale))

    def actor(self) -> TanhGaussianActor:
        """The policy that is evaluated and saved is a running average of the weights, free of the last steps' noise."""
        return self.average.actor()

    def explorer(self, actor: TanhGaussianActor) -> Actor:
        return self.soft.explorer(replace(actor, network=weights.arrays_of(self.policy.network)))

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.gaussian(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        own = {"average_actor": self.average.network, "value_scale": self.value_scale}
        return self.soft.saved() | self.critics.saved() | own


def _running_rate(steps: Tensor) -> Tensor:
    """An average over the last tenth of the steps so far, until that is slower than `SLOW_RATE`."""
    return tf.maximum(10 / (9 + tf.cast(steps, tf.float32)), SLOW_RATE)
