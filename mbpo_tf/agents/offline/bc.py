"""Behaviour cloning: with BCQ's VAE, or by maximum likelihood where some actions are discrete."""

from typing import Any

from mbpo_tf.agents.blocks import GaussianPolicy
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.vae import VAE
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import VaeConfig
from mbpo_tf.nn.optimizer import Optimizer
from mbpo_tf.policies.actors import SavedActor

_LATENT_LIMIT = 0.25


class BC:
    compiled = takes_choices = True

    def __init__(self, setup: AgentSetup, vae: VaeConfig) -> None:
        self.policy = GaussianPolicy(setup, hidden=vae.hidden) if setup.choices else None
        if self.policy:
            self.optimizer = Optimizer(self.policy.network.variables, vae.lr)
        else:
            self.vae = VAE(setup, vae)

    def update_actor(self, batch: Minibatch) -> Metrics:
        if not self.policy:
            return self.vae.update(batch)
        with self.optimizer.tape() as tape:
            loss = self.policy.cloning_loss(batch)
        return {"actor_loss": loss, "actor_grad_norm": self.optimizer.step(tape, loss)}

    def actor(self) -> SavedActor:
        return self.policy.actor() if self.policy else self.vae.actor(_LATENT_LIMIT)

    def saved(self) -> dict[str, Any]:
        return {"actor": self.policy.network, "actor_optimizer": self.optimizer} if self.policy else self.vae.saved()
