"""Batch-Constrained Q-learning (Fujimoto et al. 2019): choose among small changes to likely actions."""

from collections.abc import Callable
from typing import Any

from mbpo_tf.agents.blocks import Critics, DeterministicPolicy, side_by_side, squared_distance, stats
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.vae import LATENT_LIMIT, VAE
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import BcqConfig, VaeConfig
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.policies.actors import CANDIDATES, BestPerturbedActor


def mixed_value(q: Tensor) -> Tensor:
    """V(s′), the best of n candidates under 0.75·min + 0.25·max of the critics: [N, n, B] -> [B]."""
    return tf.reduce_max(0.75 * tf.reduce_min(q, axis=0) + 0.25 * tf.reduce_max(q, axis=0), axis=0)


class BCQ:
    compiled = True

    def __init__(self, setup: AgentSetup, bcq: BcqConfig, vae: VaeConfig) -> None:
        self.setup = setup
        self.config = bcq
        self.vae = VAE(setup, vae)
        self.critics = Critics(setup)
        self.perturbation = DeterministicPolicy(setup, input_dim=setup.obs_dim + setup.act_dim)

    def _perturbed(self, change_of: Callable[[Tensor], Tensor], obs: Tensor, action: Tensor) -> Tensor:
        """a + ξ(s, a), with ξ in ±Φ."""
        change = tf.reshape(change_of(side_by_side(obs, action)), action.shape)
        return tf.clip_by_value(action + self.config.max_perturbation * change, -1, 1)

    def update_critics(self, batch: Minibatch) -> Metrics:
        critics, noise = self.critics, self.setup.noise(self.critics.optimizer)
        vae_metrics = self.vae.update(batch)

        sampled = self.vae.sample(batch.next_obs, noise, "next_action", CANDIDATES)
        candidates = self._perturbed(self.perturbation.target_action, batch.next_obs, sampled)
        next_value = mixed_value(critics.target_q(batch.next_obs, candidates, noise.seed("target_dropout")))
        target = critics.td_target(batch, next_value)
        q, metrics = critics.fit(batch, target, noise.seed("dropout"))
        critics.update_targets()
        return vae_metrics | metrics | stats(target=target, q=q[0])

    def update_actor(self, batch: Minibatch) -> Metrics:
        """The perturbation maximises the first critic."""
        optimizer = self.perturbation.optimizer
        obs, noise = batch.obs, self.setup.noise(optimizer)
        sampled = self.vae.sample(obs, noise, "vae_action")
        with optimizer.tape() as tape:
            action = self._perturbed(self.perturbation.action, obs, sampled)
            loss = -tf.reduce_mean(self.critics.first_q(obs, action, noise.seed("actor_dropout")))
        metrics = {"actor_loss": loss, "actor_grad_norm": optimizer.step(tape, loss)}
        self.perturbation.update_target()
        return metrics | stats(vae_action=sampled, action=action, distance=squared_distance(sampled, action))

    def actor(self) -> BestPerturbedActor:
        return BestPerturbedActor(
            weights.arrays_of(self.vae.decoder),
            {},
            None,
            weights.arrays_of(self.perturbation.network),
            self.config.max_perturbation,
            self.critics.first_arrays(),
            self.setup.noise_table(CANDIDATES, self.vae.latent_dim),
            LATENT_LIMIT,
        )

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return self.perturbation.saved() | self.vae.saved() | self.critics.saved()
