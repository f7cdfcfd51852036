"""Soft Actor-Critic (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", algorithm 1).

It has N critics, whose target is the minimum over a random M of them, as in REDQ (Chen et al. 2021).
"""

import math
from functools import reduce
from typing import Any

from mbpo_tf.agents.blocks import Critics, GaussianPolicy
from mbpo_tf.agents.interface import Bonus, Metrics, Minibatch
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import ExploreConfig
from mbpo_tf.core.errors import InputError
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise, standard_normal_log_prob, tanh_gaussian
from mbpo_tf.nn.losses import same_shape
from mbpo_tf.nn.optimizer import Multiplier, Optimizer
from mbpo_tf.policies.actors import CANDIDATES, Actor, GuidedActor, TanhGaussianActor

_PLAIN = ExploreConfig()
# Of the most that a discrete choice can have. Discrete SAC's usual 0.98 keeps a policy nearly random.
CHOICE_ENTROPY_SHARE = 0.3
BARRIER = 0.1
CLONING_RATE = 1e-3


def soft_value(target_q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """V(s′) = min over M of Q̄(s′, a′) − α log π(a′|s′): [M, B], [B] -> [B] (equation 3)."""
    lowest = tf.reduce_min(target_q, axis=0)
    same_shape(lowest, log_prob)
    return lowest - alpha * log_prob


def max_backup_value(target_q: Tensor) -> Tensor:
    """V(s′) as the lowest of each critic's best of n candidates: [M, n, B] -> [B] (Kumar et al. 2020)."""
    return tf.reduce_min(tf.reduce_max(target_q, axis=1), axis=0)


def actor_loss(log_prob: Tensor, q: Tensor, log_prior: Tensor, alpha: Tensor) -> Tensor:
    """J_π = mean(α log π − Q − log prior). All [B] (equation 7)."""
    same_shape(log_prob, q, log_prior)
    return tf.reduce_mean(alpha * log_prob - q - log_prior)


def choice_loss(log_chances: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
    """J_π of discrete choices, summed exactly over their K options. Both [B, K] (Christodoulou 2019)."""
    same_shape(log_chances, q)
    advantage = tf.stop_gradient(q - q[:, :1])  # which changes no gradient, and spares float32
    expected = tf.reduce_sum(tf.exp(log_chances) * (alpha * log_chances - advantage), axis=-1)
    # The softmax's gradient vanishes as it saturates, and a log barrier keeps it alive.
    return tf.reduce_mean(expected - BARRIER * alpha * tf.reduce_mean(log_chances, axis=-1))


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """J(α) = −log α · mean(log π + target entropy) (equation 18, with log α in place of α)."""
    return -log_alpha * tf.stop_gradient(tf.reduce_mean(log_prob) + target_entropy)


class SAC:
    compiled = takes_choices = True

    def __init__(self, setup: AgentSetup, explore: ExploreConfig) -> None:
        self.setup = setup
        self.policy = GaussianPolicy(setup)
        self.critics = Critics(setup)
        self.soft = SoftActor(setup, explore, self.policy, self.critics)
        self.bonus = self.soft.bonus()

    def update_critics(self, batch: Minibatch) -> Metrics:
        noise = self.setup.noise(self.critics.optimizer)

        # y = r + γ (1 − d) V(s′), and J_Q = ½ mean (Q(s, a) − y)² (equation 5)
        next_value, _ = self.soft.next_value(batch.next_obs, noise)
        target = self.critics.td_target(batch, next_value)
        rate = self.critics.optimizer.learning_rate
        return self.critics.regress(batch, target, noise.seed("dropout")) | {"critic_lr": rate}

    def update_actor(self, batch: Minibatch) -> Metrics:
        soft, alpha, obs = self.soft, self.soft.alpha.value, batch.obs
        noise = self.setup.noise(soft.optimizer)
        draw = soft.draw(obs, noise, "action")

        with soft.optimizer.tape() as tape:
            mean, log_std = self.policy.gaussian(obs)
            action, log_prob = tanh_gaussian(mean, log_std, draw, self.policy.choices)
            q = soft.q(obs, action, noise)
            is_normal = self.setup.config.action_prior == "normal"
            log_prior = standard_normal_log_prob(action) if is_normal else tf.zeros_like(q)
            loss = actor_loss(log_prob, q, log_prior, alpha)
            if self.policy.choices:
                each_q = tf.transpose(soft.q(obs, self.policy.options(action), noise))
                loss += choice_loss(self.policy.log_chances(obs), each_q, alpha)
        rate, gradient_norm = soft.optimizer.learning_rate, soft.optimizer.step(tape, loss)

        soft.update_alpha(log_prob)
        return {
            "actor_loss": loss,
            "alpha": alpha,
            "entropy": -tf.reduce_mean(log_prob),
            "policy_std": tf.reduce_mean(tf.exp(log_std)),
            "actor_lr": rate,
            "actor_grad_norm": gradient_norm,
        }

    def imitate(self, batch: Minibatch) -> None:
        self.soft.imitate(batch)

    def actor(self) -> TanhGaussianActor:
        return self.policy.actor()

    def explorer(self, actor: TanhGaussianActor) -> Actor:
        return self.soft.explorer(actor)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.gaussian(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return self.soft.saved() | self.critics.saved()


class SoftActor:
    """A policy with its optimiser and its temperature α, and the values that they imply. CQL has one too."""

    def __init__(
        self, setup: AgentSetup, explore: ExploreConfig, policy: GaussianPolicy, critics: Critics, centred: bool = False
    ) -> None:
        self._config = config = setup.config
        self._explore, self._is_centred = explore, centred
        self._act_dim, self._masks = setup.act_dim, setup.masks
        self._policy, self._critics = policy, critics
        self.optimizer = setup.optimizer(policy.network, "actor")
        cap = config.max_alpha or math.inf
        rate = config.alpha_lr if config.learn_alpha else None
        self.alpha = Multiplier(min(config.alpha, cap), rate, (-math.inf, math.log(cap)))
        sizes = [stop - start for start, stop in setup.choices]
        self.continuous_dim = setup.act_dim - sum(sizes)
        usual = CHOICE_ENTROPY_SHARE * sum(map(math.log, sizes)) - self.continuous_dim
        self.target_entropy = usual if config.target_entropy == "auto" else config.target_entropy
        self._cloning = Optimizer(policy.network.variables, CLONING_RATE) if setup.starts_as_copy else None
        if sizes and explore != _PLAIN:
            raise InputError("The explore keys search among continuous actions, and these are discrete. Drop them.")

    def imitate(self, batch: Minibatch) -> None:
        assert self._cloning
        with self._cloning.tape() as tape:
            loss = self._policy.cloning_loss(batch)
        self._cloning.step(tape, loss)

    def next_value(self, next_obs: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """V(s′) [B] for the critics' target, and the target critics' Q that it came from."""
        config, seed = self._config, noise.seed("target_dropout")
        subset = noise.subset("subset", config.num_critics, config.target_subset or config.num_critics)
        if config.backup == "max":
            draws = noise.normal("next_action", (CANDIDATES, next_obs.shape[0], self._act_dim))
            q = self._critics.target_q(next_obs, self._policy.sample(next_obs, draws)[0], seed, subset)
            return max_backup_value(q), q
        action, log_prob = self._policy.sample(next_obs, self.draw(next_obs, noise, "next_action"))
        q = self._critics.target_q(next_obs, action, seed, subset)
        return soft_value(q, self.charged(log_prob), self.alpha.value), q

    def charged(self, log_prob: Tensor) -> Tensor:
        """The log π that a value pays α for. Uncentred, it is a wage or a toll for staying alive (Yu et al. 2022)."""
        if self._config.backup != "soft":
            return tf.zeros_like(log_prob)
        return log_prob - tf.stop_gradient(tf.reduce_mean(log_prob)) if self._is_centred else log_prob

    def q(self, obs: Tensor, action: Tensor, noise: Noise) -> Tensor:
        """The critics' one opinion [B], which the actor follows."""
        config, each = self._config, self._critics.q(obs, action, noise.seed("actor_dropout"))
        pessimistic = config.actor_q == "min" or (config.actor_q == "auto" and config.num_critics == 2)
        # The gradient of reduce_min is 0/0 if XLA works `each` out twice, and rounds it differently.
        return reduce(tf.minimum, tf.unstack(each)) if pessimistic else tf.reduce_mean(each, axis=0)

    def update_alpha(self, log_prob: Tensor) -> Tensor:
        target = self.target_entropy - CHOICE_ENTROPY_SHARE * self._masks.lost_entropy
        return self.alpha.descend(lambda log_alpha: temperature_loss(log_alpha, log_prob, target))

    def draw(self, obs: Tensor, noise: Noise, purpose: str) -> Tensor:
        """The noise [B, A] behind the action at each state: a plain draw, or the best of several."""
        shape = (obs.shape[0], self._act_dim)
        if not self._explore.in_updates:
            return noise.normal(purpose, shape)
        draws = noise.normal(purpose, (self._explore.candidates, *shape))
        q = self._critics.first_q(obs, self._policy.sample(obs, draws)[0])
        return tf.gather(tf.transpose(draws, (1, 0, 2)), tf.argmax(q, axis=0), batch_dims=1)

    def explorer(self, actor: TanhGaussianActor) -> Actor:
        return actor if self._explore == _PLAIN else GuidedActor(actor, self._critics.first_arrays(), self._explore)

    def bonus(self) -> Bonus | None:
        if self._config.backup != "soft":
            return None
        return Bonus(lambda obs, noise: -self.alpha.value * self._policy.sample(obs, noise)[1], self._largest_bonus)

    def _largest_bonus(self) -> float:
        # Q may still remember the bonuses paid while α was at its first value.
        largest_entropy = max(self._act_dim * math.log(2), abs(self.target_entropy))
        return max(self._config.alpha, float(self.alpha.value)) * largest_entropy

    def saved(self) -> dict[str, Any]:
        return {"actor": self._policy.network, "actor_optimizer": self.optimizer, "alpha": self.alpha}
