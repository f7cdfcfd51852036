"""TD3 with DQfD's margin loss (Hester et al. 2018), in which a VAE's action stands for the demonstration."""

from typing import Any

from mbpo_tf.agents.blocks import Critics, DeterministicPolicy, squared_distance, stats
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.vae import VAE
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import DqfdConfig, VaeConfig
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.losses import same_shape
from mbpo_tf.policies.actors import TanhActor

_SMOOTHING_STD, _SMOOTHING_LIMIT = 0.2, 0.5


def margin_loss(own_q: Tensor, demonstrated_q: Tensor, margin: float) -> Tensor:
    """mean max(0, Q(s, π(s)) + margin − Q(s, ã)). Both [B]."""
    same_shape(own_q, demonstrated_q)
    return tf.reduce_mean(tf.nn.relu(own_q + margin - demonstrated_q))


class DQfD:
    compiled = True

    def __init__(self, setup: AgentSetup, dqfd: DqfdConfig, vae: VaeConfig) -> None:
        self.setup = setup
        self.config = dqfd
        self.vae = VAE(setup, vae)
        self.critics = Critics(setup)
        self.policy = DeterministicPolicy(setup)

    def update_critics(self, batch: Minibatch) -> Metrics:
        critics, config, noise = self.critics, self.config, self.setup.noise(self.critics.optimizer)
        vae_metrics = self.vae.update(batch)

        smoothing = _SMOOTHING_STD * noise.normal("next_action", batch.action.shape)
        smoothing = tf.clip_by_value(smoothing, -_SMOOTHING_LIMIT, _SMOOTHING_LIMIT)
        next_action = tf.clip_by_value(self.policy.target_action(batch.next_obs) + smoothing, -1, 1)
        next_q = critics.target_q(batch.next_obs, next_action, noise.seed("target_dropout"))
        target = critics.td_target(batch, tf.reduce_min(next_q, axis=0))
        own, demonstrated = self.policy.action(batch.obs), self.vae.sample(batch.obs, noise, "vae_action")

        with critics.optimizer.tape() as tape:
            q = critics.q(batch.obs, batch.action, noise.seed("dropout"))
            both_q = critics.first_q(batch.obs, tf.stack([own, demonstrated]), noise.seed("margin_dropout"))
            margin = margin_loss(both_q[0], both_q[1], config.margin)
            loss = tf.reduce_sum(critics.td_losses(batch, q, target)) + config.weight * margin
        return {
            **vae_metrics,
            "critic_loss": loss,
            "margin_loss": margin,
            "critic_grad_norm": critics.optimizer.step(tape, loss),
            **stats(target=target, q=q[0], vae_action=demonstrated, distance=squared_distance(demonstrated, own)),
            **critics.td_errors(batch, q, target),
        }

    def update_actor(self, batch: Minibatch) -> Metrics:
        optimizer = self.policy.optimizer
        obs, noise = batch.obs, self.setup.noise(optimizer)
        with optimizer.tape() as tape:
            loss = -tf.reduce_mean(self.critics.first_q(obs, self.policy.action(obs), noise.seed("actor_dropout")))
        gradient_norm = optimizer.step(tape, loss)
        self.policy.update_target()
        self.critics.update_targets(optimizer.steps)
        return {"actor_loss": loss, "actor_grad_norm": gradient_norm}

    def actor(self) -> TanhActor:
        return self.policy.actor()

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return self.policy.saved() | self.vae.saved() | self.critics.saved()
