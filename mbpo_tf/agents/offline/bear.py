"""BEAR (Kumar et al. 2019): the actor maximises Q within the support of the data's actions."""

import math
from typing import Any

from mbpo_tf.agents.blocks import Critics, GaussianPolicy, squared_distance, stats
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.bcq import mixed_value
from mbpo_tf.agents.offline.vae import VAE
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import BearConfig, VaeConfig
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import action_log_prob
from mbpo_tf.nn.losses import same_shape
from mbpo_tf.nn.optimizer import Multiplier, polyak
from mbpo_tf.policies.actors import CANDIDATES, BestGaussianActor

_NARROW = 0.5
_MULTIPLIER_RATE, _LEAST_LOG_MULTIPLIER = 1e-3, -5.0
_COMBINE = {"min": tf.reduce_min, "max": tf.reduce_max, "mean": tf.reduce_mean}


def inverse_density_weights(log_prob: Tensor) -> Tensor:
    """Weights ∝ 1/β(a|s), capped at 10 times their mean and then scaled to mean 1: [B] -> [B]."""
    capped = tf.minimum(log_prob.shape[0] * tf.nn.softmax(-log_prob), 10)
    return capped / tf.reduce_mean(capped)


def mmd(x: Tensor, y: Tensor, kernel: str, sigma: float) -> Tensor:
    """The maximum mean discrepancy between two sets of samples [n, B, A] -> [B]."""
    same_shape(x, y)

    def mean_kernel(first: Tensor, second: Tensor) -> Tensor:
        gaps = first[:, None] - second[None]
        distances = tf.reduce_sum(tf.abs(gaps) if kernel == "laplacian" else tf.square(gaps), axis=-1)
        return tf.reduce_mean(tf.exp(-distances / (2 * sigma)), axis=(0, 1))

    # Rounding can take the sum a little below 0.
    return tf.sqrt(tf.maximum(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y), 0) + 1e-6)


class BEAR:
    compiled = True

    def __init__(self, setup: AgentSetup, bear: BearConfig, vae: VaeConfig) -> None:
        self.setup = setup
        self.config = config = bear
        self.vae = VAE(setup, vae)
        self.critics = Critics(setup)
        self.policy, self.target_policy = GaussianPolicy(setup, "actor"), GaussianPolicy(setup, "target_actor")
        weights.copy(self.policy.network, into=self.target_policy.network)
        self.optimizer = setup.optimizer(self.policy.network, "actor")
        if config.multiplier == "auto":
            self.multiplier = Multiplier(1, _MULTIPLIER_RATE, (_LEAST_LOG_MULTIPLIER, config.max_log_multiplier))
        else:
            self.multiplier = Multiplier(config.multiplier, rate=None)
        usual_threshold = -2 if config.constraint == "kl" else 0.05
        self.threshold = usual_threshold if config.threshold == "auto" else config.threshold

    def update_critics(self, batch: Minibatch) -> Metrics:
        critics, noise = self.critics, self.setup.noise(self.critics.optimizer)
        vae_metrics = self.vae.update(batch)

        draws = noise.normal("next_action", (CANDIDATES, *batch.action.shape))
        candidates, _ = self.target_policy.sample(batch.next_obs, draws)
        next_value = mixed_value(critics.target_q(batch.next_obs, candidates, noise.seed("target_dropout")))
        target = critics.td_target(batch, next_value)
        q, metrics = critics.fit(batch, target, noise.seed("dropout"), self._td_weights(batch))
        critics.update_targets()
        return vae_metrics | metrics | stats(target=target, q=q)

    def _td_weights(self, batch: Minibatch) -> Tensor:
        extras: Any = batch.extras
        td_weights = 1.0
        if self.config.bootstrap:
            td_weights *= tf.transpose(extras.masks)
        if self.config.importance_weights:
            td_weights *= inverse_density_weights(extras.log_prob)
        return td_weights

    def update_actor(self, batch: Minibatch) -> Metrics:
        """Maximise Q subject to MMD ≤ ε, by a step of the actor and one of the Lagrange multiplier."""
        config, multiplier = self.config, self.multiplier.value
        obs, noise = batch.obs, self.setup.noise(self.optimizer)
        theirs = self.vae.unsquashed(obs, noise, "vae_action", config.samples)
        draws = tf.clip_by_value(noise.normal("action", theirs.shape), -_NARROW, _NARROW)

        with self.optimizer.tape() as tape:
            mean, log_std = self.policy.gaussian(obs)
            ours = mean + tf.exp(log_std) * draws
            if config.constraint == "kl":
                constraint = -tf.reduce_mean(action_log_prob(tf.tanh(theirs), mean, log_std), axis=0)
            else:
                constraint = mmd(theirs, ours, config.constraint, config.sigma)
            each_q = tf.reduce_mean(self.critics.q(obs, tf.tanh(ours), noise.seed("actor_dropout")), axis=1)
            spread = tf.sqrt(tf.math.reduce_variance(each_q, axis=0) + 1e-8)
            spread_term = config.spread_weight * math.sqrt((1 - config.spread_delta) / config.spread_delta) * spread
            gain = _COMBINE[config.actor_q](each_q, axis=0) - spread_term
            is_warm = self.optimizer.steps >= config.warmup_updates
            loss = tf.reduce_mean(multiplier * constraint - tf.where(is_warm, gain, 0.0))
        gradient_norm = self.optimizer.step(tape, loss)

        self.multiplier.enforce(tf.reduce_mean(constraint) - self.threshold)
        polyak(self.target_policy.network, self.policy.network, self.setup.config.tau)
        return {
            "actor_loss": loss,
            "spread_term": tf.reduce_mean(spread_term),
            "multiplier": multiplier,
            "actor_grad_norm": gradient_norm,
            **stats(
                constraint=constraint,
                vae_action=tf.tanh(theirs),
                action=tf.tanh(ours),
                distance=squared_distance(tf.tanh(theirs), tf.tanh(ours)),
                unsquashed_distance=squared_distance(theirs, ours),
            ),
        }

    def actor(self) -> BestGaussianActor:
        table = self.setup.noise_table(CANDIDATES, self.setup.act_dim)
        return BestGaussianActor(weights.arrays_of(self.policy.network), {}, None, self.critics.first_arrays(), table)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        own = {
            "actor": self.policy.network,
            "target_actor": self.target_policy.network,
            "actor_optimizer": self.optimizer,
            "multiplier": self.multiplier,
        }
        return own | self.vae.saved() | self.critics.saved()
