"""Conservative Q-Learning (Kumar et al. 2020): SAC's target and actor, and critics that also minimise a penalty.

With model transitions in its batches, it is COMBO (Yu et al. 2021).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.agents.blocks import Critics, GaussianPolicy, stats
from mbpo_tf.agents.interface import Due, Metrics, Minibatch
from mbpo_tf.agents.offline.cql_weights import PenaltyWeight, Weighing
from mbpo_tf.agents.sac import SoftActor, choice_loss
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import CqlConfig, ExploreConfig
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise, action_log_prob, log_chances, one_hot_at_highest, tanh_gaussian
from mbpo_tf.nn.layers import MLP
from mbpo_tf.nn.losses import same_shape
from mbpo_tf.nn.optimizer import Multiplier
from mbpo_tf.policies.actors import Actor, TanhGaussianActor

_MAX_LAGRANGE = 1e6


def soft_maximum(logits: Tensor, temperature: float) -> Tensor:
    """T·logsumexp(logits / T) over the candidates: [N, n, B] -> [N, B]."""
    return temperature * tf.reduce_logsumexp(logits / temperature, axis=1)


def weighted_means(values: Tensor, weights: Tensor) -> Tensor:
    """[N, B], [B] -> [N]"""
    same_shape(values[0], weights)
    return tf.reduce_mean(weights * values, axis=-1)


class _FromPolicy(NamedTuple):
    """All that the critics' step takes from the policy."""

    next_value: Tensor
    next_q: Tensor
    actions: Tensor
    """[3n, P, A] at the P penalised states: uniform, from π(·|s), and from π(·|s′)."""
    log_densities: Tensor


class CQL:
    compiled = takes_choices = True

    def __init__(self, setup: AgentSetup, cql: CqlConfig, explore: ExploreConfig) -> None:
        self.setup = setup
        self.config = config = cql
        agent = setup.config
        self.policy = GaussianPolicy(setup)
        self.critics = Critics(setup)
        self.soft = SoftActor(setup, explore, self.policy, self.critics)
        self.bonus = self.soft.bonus()
        returns = np.zeros(1) if setup.returns is None else setup.returns
        self.weight = PenaltyWeight(config, agent.reward_scale * returns)
        rate = None if config.lagrange_threshold is None else agent.critic_lr
        self.lagrange = Multiplier(1, rate, (-math.inf, math.log(_MAX_LAGRANGE)))
        self._real = slice(setup.real_per_batch)
        self._penalised = slice(setup.real_per_batch if config.penalty_states == "model" else 0, None)

    def update(self, batch: Minibatch, due: Due) -> Metrics:
        """Both are always due, since a config with another actor UTD is refused."""
        soft, noise = self.soft, self.setup.noise(self.critics.optimizer)

        if self.config.order == "simultaneous":
            draw = soft.draw(batch.obs, noise, "action")
            alpha_loss = soft.update_alpha(self.policy.sample(batch.obs, draw)[1])
            # Asking the policy first and moving the critics last leaves each with the other's old weights.
            from_policy = self._ask_policy(batch, noise)
            actor, _ = self._update_actor(batch, draw, noise)
            critics = self._update_critics(batch, from_policy, noise)
        elif self.config.order == "critics_first":
            critics = self._update_critics(batch, self._ask_policy(batch, noise), noise)
            actor, log_prob = self._update_actor(batch, soft.draw(batch.obs, noise, "action"), noise)
            alpha_loss = soft.update_alpha(log_prob)
        else:
            actor, log_prob = self._update_actor(batch, soft.draw(batch.obs, noise, "action"), noise)
            alpha_loss = soft.update_alpha(log_prob)
            critics = self._update_critics(batch, self._ask_policy(batch, noise), noise)

        self.critics.update_targets()
        norms = {"actor_norm": _kernel_norm(self.policy.network), "critic_norm": _kernel_norm(self.critics.live)}
        return critics | actor | {"alpha_loss": alpha_loss} | norms | stats(action=batch.action, reward=batch.reward)

    def _update_actor(self, batch: Minibatch, draw: Tensor, noise: Noise) -> tuple[Metrics, Tensor]:
        soft, alpha, rate = self.soft, self.soft.alpha.value, self.soft.optimizer.learning_rate
        choices = self.policy.choices
        with soft.optimizer.tape() as tape:
            mean, log_std = self.policy.gaussian(batch.obs)
            action, log_prob = tanh_gaussian(mean, log_std, draw, choices)
            gain, is_cloning = soft.q(batch.obs, action, noise), soft.optimizer.steps < self.config.cloning_updates
            if self.config.cloning_updates:
                gain = tf.where(is_cloning, action_log_prob(batch.action, mean, log_std, choices), gain)
            loss = tf.reduce_mean(alpha * log_prob - gain)
            if choices:
                each_q = tf.transpose(soft.q(batch.obs, self.policy.options(action), noise))
                loss += choice_loss(self.policy.log_chances(batch.obs), tf.where(is_cloning, 0.0, each_q), alpha)
        metrics = {
            "actor_loss": loss,
            "alpha": alpha,
            "actor_lr": rate,
            "actor_grad_norm": soft.optimizer.step(tape, loss),
        }
        return metrics | stats(log_prob=log_prob, mu=mean, log_std=log_std), log_prob

    def _ask_policy(self, batch: Minibatch, noise: Noise) -> _FromPolicy:
        obs, next_obs = batch.obs[self._penalised], batch.next_obs[self._penalised]
        shape = (self.config.samples, obs.shape[0], self.setup.act_dim)
        proposals = [
            self._uniform(noise.uniform("uniform", shape)),
            self._proposed(obs, noise.normal("current", shape)),
            self._proposed(next_obs, noise.normal("following", shape)),
        ]
        actions, log_densities = (tf.concat(parts, axis=0) for parts in zip(*proposals, strict=True))
        return _FromPolicy(*self.soft.next_value(batch.next_obs, noise), actions, log_densities)

    def _uniform(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [n, P, A] and their log-densities, from draws in [−1, 1]."""
        choices = self.policy.choices
        log_volume = self.soft.continuous_dim * math.log(2) + sum(math.log(stop - start) for start, stop in choices)
        return one_hot_at_highest(draws, draws, choices), tf.fill(draws.shape[:2], -log_volume)

    def _proposed(self, obs: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Likewise from the policy, whose own `sample` gives only the mean log-chance of a choice."""
        action, log_prob = self.policy.sample(obs, draws)
        if choices := self.policy.choices:
            logs = log_chances(self.policy.gaussian(obs)[0], choices)
            log_prob += tf.reduce_sum((action - tf.exp(logs)) * logs, axis=-1)
        return action, log_prob

    def _update_critics(self, batch: Minibatch, from_policy: _FromPolicy, noise: Noise) -> Metrics:
        critics, rate = self.critics, self.critics.optimizer.learning_rate
        target = critics.td_target(batch, from_policy.next_value)
        metrics: Metrics = {}
        with critics.optimizer.tape() as tape:
            q = critics.q(batch.obs, batch.action, noise.seed("dropout"))
            td_losses = critics.td_losses(batch, q, target)
            error = tf.stop_gradient(tf.reduce_mean(tf.square(q - target)))
            penalties = 0.0
            if not self.config.online:
                q_target = self._extra(batch, "q_target") if "q_target" in self.config.needs().facts else None
                seen = Weighing(critics.optimizer.steps, error, tf.stop_gradient(q[0]), q_target)
                penalties, metrics = self._penalties(batch, q, from_policy, seen, noise)
                metrics["penalty_balance"] = balance = self.weight.balance(seen, td_losses[0], penalties[0])
                penalties *= balance
            each_loss = td_losses + penalties
            loss = tf.reduce_sum(each_loss)
        gradient_norm = critics.optimizer.step(tape, loss)

        for index, (own_q, own_loss) in enumerate(zip(tf.unstack(q), tf.unstack(each_loss), strict=True), start=1):
            metrics |= {f"q{index}_loss": own_loss, **stats(**{f"q{index}_data": own_q})}
        return {
            "critic_loss": loss,
            "td_error": error,
            "q_mean": tf.reduce_mean(q),
            **metrics,
            **stats(target=target, next_value=from_policy.next_value, next_q=from_policy.next_q[0]),
            "critic_lr": rate,
            "critic_grad_norm": gradient_norm,
            **critics.td_errors(batch, q, target),
        }

    def _penalties(
        self, batch: Minibatch, q: Tensor, from_policy: _FromPolicy, seen: Weighing, noise: Noise
    ) -> tuple[Tensor, Metrics]:
        """Each critic's P [N]: push Q down on sampled actions and up on the data's (equation 4)."""
        config, real, penalised = self.config, self._real, self._penalised
        sampled_q = self.critics.q(batch.obs[penalised], from_policy.actions, noise.seed("penalty_dropout"))
        if config.version == 3:
            logits = sampled_q - from_policy.log_densities
        else:
            logits = tf.concat([sampled_q, q[:, None, penalised]], axis=1)

        weight, metrics = self.weight.weight(seen)
        down = weight * tf.ones_like(batch.reward)
        up = config.data_ratio * (down if config.data_weight is None else config.data_weight * tf.ones_like(down))
        if config.data_by_return:
            up *= self.weight.return_factors(self._extra(batch, "return_to_go"))
        penalties = weighted_means(soft_maximum(logits, config.temperature), down[penalised])
        penalties -= weighted_means(q[:, real], up[real])

        metrics["penalty_weight"] = tf.reduce_mean(weight)
        for index, (own_q, penalty) in enumerate(zip(tf.unstack(sampled_q), tf.unstack(penalties), strict=True), 1):
            names = (f"q{index}_{source}" for source in ("uniform", "current", "following"))
            metrics |= stats(**dict(zip(names, tf.split(own_q, 3), strict=True)))
            metrics[f"q{index}_sampled_std"] = tf.reduce_mean(tf.math.reduce_std(own_q, axis=0))
            metrics[f"q{index}_penalty"] = penalty

        if config.lagrange_threshold is not None:
            excess = penalties - config.lagrange_threshold
            metrics["lagrange"] = self.lagrange.value
            penalties = metrics["lagrange"] * excess
            metrics["lagrange_loss"] = self.lagrange.enforce(tf.reduce_mean(excess))
        return penalties, metrics

    def _extra(self, batch: Minibatch, name: str) -> Tensor:
        """A value that the dataset gives each transition, in the critics' units."""
        return self.setup.config.reward_scale * getattr(batch.extras, name)

    def actor(self) -> TanhGaussianActor:
        return self.policy.actor()

    def explorer(self, actor: TanhGaussianActor) -> Actor:
        return self.soft.explorer(actor)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.gaussian(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return self.soft.saved() | self.critics.saved() | {"penalty_weight": self.weight, "lagrange": self.lagrange}


def _kernel_norm(network: MLP) -> Tensor:
    return tf.linalg.global_norm([kernel.value for kernel in network.kernels])
