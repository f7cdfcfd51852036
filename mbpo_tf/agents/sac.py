"""Soft Actor-Critic with N critics, whose target is the minimum over a random M of them (REDQ)."""

import math

import numpy as np

from mbpo_tf.agents.actors import LOG_STD_RANGE, TanhGaussianActor
from mbpo_tf.agents.interface import Updates
from mbpo_tf.agents.update_loop import Step, UpdateLoop
from mbpo_tf.config.schema import AgentConfig
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.data.scaling import STANDARDISED_LIMIT
from mbpo_tf.networks import losses, weights
from mbpo_tf.networks.backend import Tensor, compiled, tf
from mbpo_tf.networks.blocks import in_blocks
from mbpo_tf.networks.distributions import standard_normal_log_prob, tanh_gaussian
from mbpo_tf.networks.layers import MLP, Standardizer
from mbpo_tf.networks.noise import Noise, random_subset
from mbpo_tf.networks.optimizer import Optimizer, polyak
from mbpo_tf.networks.temperature import Temperature
from mbpo_tf.seeding import Stream, generator
from mbpo_tf.storage import State


class SAC:
    def __init__(self, config: AgentConfig, layout: RowLayout, seed: int, log_gradient_norms: bool = False) -> None:
        self.config = config
        self.layout = layout
        self.target_entropy = -layout.act_dim if config.target_entropy == "auto" else config.target_entropy
        self.noise = Noise(seed)
        rng = generator(seed, Stream.AGENT_WEIGHTS)

        limit = STANDARDISED_LIMIT if config.normalize_observations else None
        self.inputs = Standardizer("inputs", layout.obs_dim, limit)
        self.policy = MLP("actor", (layout.obs_dim, *config.hidden, 2 * layout.act_dim), rng)
        self.critics, self.targets = (
            MLP(
                name,
                (layout.obs_dim + layout.act_dim, *config.hidden, 1),
                rng,
                members=config.num_critics,
                layer_norm=config.critic_layer_norm,
                dropout=config.critic_dropout,
            )
            for name in ("critics", "targets")
        )
        weights.assign(self.targets, weights.arrays_of(self.critics))
        self.temperature = Temperature(config.alpha, config.learn_alpha)
        self.critic_optimizer = Optimizer(self.critics.variables, config.critic_lr)
        self.actor_optimizer = Optimizer(self.policy.variables, config.actor_lr)
        self.alpha_optimizer = Optimizer(self.temperature.variables, config.alpha_lr)

        critic_metrics = ["critic_loss", "q_mean", "q_std", *["critic_grad_norm"] * log_gradient_norms]
        actor_metrics = ["actor_loss", "alpha", "entropy", "policy_std", *["actor_grad_norm"] * log_gradient_norms]
        self._loop = UpdateLoop(Step(self.update_critics, critic_metrics), Step(self.update_actor, actor_metrics))
        self._sample_compiled, self._q_compiled = compiled(self._sample_block), compiled(self._q_block)

    def update_critics(self, rows: Tensor) -> dict[str, Tensor]:
        """One critic step and its Polyak step, on rows [G, B, width]: a batch for each group of critics."""
        config, step = self.config, self.critic_optimizer.steps
        batch = self.layout.split(tf.reshape(rows, (-1, self.layout.width)))
        obs, next_obs = self.inputs(batch.obs), self.inputs(batch.next_obs)

        def per_critic(values: Tensor) -> Tensor:
            by_group = tf.reshape(values, (*rows.shape[:2], *values.shape[1:]))
            return tf.repeat(by_group, config.num_critics // rows.shape[0], axis=0)

        noise = self.noise.normal("next_action", step, batch.action.shape)
        next_action, next_log_prob = tanh_gaussian(*self._gaussian(next_obs), noise)
        subset = random_subset(self.noise.seed("subset", step), config.num_critics, config.target_subset)
        next_q = self._q(self.targets, next_obs, next_action, self.noise.seed("target_dropout", step), subset)
        next_value = losses.soft_value(next_q, next_log_prob, self.temperature.alpha)
        target = losses.td_target(config.reward_scale * batch.reward, batch.terminal, next_value, config.discount)

        with self.critic_optimizer.tape() as tape:
            q = self._q(self.critics, per_critic(obs), per_critic(batch.action), self.noise.seed("dropout", step))
            loss = losses.critic_loss(q, per_critic(target))
        gradient_norm = self.critic_optimizer.step(tape, loss)

        polyak(self.targets, self.critics, tf.where((step + 1) % config.target_update_interval == 0, config.tau, 0.0))
        return {
            "critic_loss": loss / config.num_critics,
            "q_mean": tf.reduce_mean(q),
            "q_std": tf.math.reduce_std(q),
            "critic_grad_norm": gradient_norm,
        }

    def update_actor(self, rows: Tensor) -> dict[str, Tensor]:
        """One actor step and its temperature step, on rows [B, width]."""
        config, step, alpha = self.config, self.actor_optimizer.steps, self.temperature.alpha
        obs = self.inputs(self.layout.split(rows).obs)
        pessimistic = config.actor_q == "min" or (config.actor_q == "auto" and config.num_critics == 2)

        with self.actor_optimizer.tape() as tape:
            mean, log_std = self._gaussian(obs)
            action, log_prob = tanh_gaussian(mean, log_std, self.noise.normal("action", step, mean.shape))
            each_q = self._q(self.critics, obs, action, self.noise.seed("actor_dropout", step))
            q = tf.reduce_min(each_q, axis=0) if pessimistic else tf.reduce_mean(each_q, axis=0)
            log_prior = standard_normal_log_prob(action) if config.action_prior == "normal" else tf.zeros_like(q)
            loss = losses.actor_loss(log_prob, q, log_prior, alpha)
        gradient_norm = self.actor_optimizer.step(tape, loss)

        if config.learn_alpha:
            with self.alpha_optimizer.tape() as tape:
                alpha_loss = losses.temperature_loss(self.temperature.log_alpha.value, log_prob, self.target_entropy)
            self.alpha_optimizer.step(tape, alpha_loss)
        return {
            "actor_loss": loss,
            "alpha": alpha,
            "entropy": -tf.reduce_mean(log_prob),
            "policy_std": tf.reduce_mean(tf.exp(log_std)),
            "actor_grad_norm": gradient_norm,
        }

    def _gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = tf.split(self.policy(obs), 2, axis=-1)
        return mean, tf.clip_by_value(log_std, *LOG_STD_RANGE)

    @staticmethod
    def _q(critics: MLP, obs: Tensor, action: Tensor, dropout_seed: Tensor, subset: Tensor | None = None) -> Tensor:
        return tf.squeeze(critics(tf.concat([obs, action], axis=-1), members=subset, dropout_seed=dropout_seed), -1)

    def prepare(self, rows: np.ndarray) -> None:
        if self.config.normalize_observations:
            self.inputs.fit(self.layout.split(rows).obs)

    def update(self, updates: Updates) -> dict[str, np.ndarray]:
        return self._loop(updates)

    def sample_actions(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._sample(obs, rng)[0]

    def action_stds(self, obs: np.ndarray) -> np.ndarray:
        return self._sample(obs, np.random.default_rng(0))[1]

    def entropy_bonuses(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return -float(self.temperature.alpha) * self._sample(obs, rng)[2][:, 0]

    def q_values(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        return in_blocks(self._q_compiled, np.concatenate([obs, action], axis=-1))[..., 0]

    def _sample(self, obs: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Actions [N, A], stds [N, A] and log-densities [N, 1]."""
        act_dim = self.layout.act_dim
        noise = rng.standard_normal((len(obs), act_dim), np.float32)
        return np.split(in_blocks(self._sample_compiled, np.hstack([obs, noise])), [act_dim, 2 * act_dim], axis=-1)

    def _sample_block(self, obs_and_noise: Tensor) -> Tensor:
        obs, noise = tf.split(obs_and_noise, [self.layout.obs_dim, -1], axis=-1)
        mean, log_std = self._gaussian(self.inputs(obs))
        action, log_prob = tanh_gaussian(mean, log_std, noise)
        return tf.concat([action, tf.exp(log_std), log_prob[:, None]], axis=-1)

    def _q_block(self, obs_and_action: Tensor) -> Tensor:
        obs, action = tf.split(obs_and_action, [self.layout.obs_dim, -1], axis=-1)
        return self._q(self.critics, self.inputs(obs), action, dropout_seed=None)[..., None]

    def actor(self) -> TanhGaussianActor:
        return TanhGaussianActor(weights.arrays_of(self.policy), weights.arrays_of(self.inputs), self.inputs.limit)

    def value_bound(self, largest_reward: float) -> float:
        config = self.config
        # Q includes entropy bonuses, and may still remember those paid while α was at its first value.
        largest_entropy = max(self.layout.act_dim * math.log(2), abs(self.target_entropy))
        bonus = max(config.alpha, float(self.temperature.alpha)) * largest_entropy
        per_step = config.reward_scale * largest_reward + bonus
        return per_step / (1 - config.discount) if config.discount < 1 else math.inf

    def _parts(self) -> dict[str, object]:
        return {
            "inputs": self.inputs,
            "actor": self.policy,
            "critics": self.critics,
            "targets": self.targets,
            "temperature": self.temperature,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "alpha_optimizer": self.alpha_optimizer,
        }

    def state(self) -> State:
        return weights.state_of(self._parts())

    def restore(self, state: State) -> None:
        weights.restore(self._parts(), state)
