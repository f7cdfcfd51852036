"""Behaviour cloning with BCQ's VAE."""

from typing import Any

from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.vae import VAE
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import VaeConfig
from mbpo_tf.policies.actors import DecoderActor

_LATENT_LIMIT = 0.25


class BC:
    compiled = True

    def __init__(self, setup: AgentSetup, vae: VaeConfig) -> None:
        self.vae = VAE(setup, vae)

    def update_actor(self, batch: Minibatch) -> Metrics:
        return self.vae.update(batch)

    def actor(self) -> DecoderActor:
        return self.vae.actor(_LATENT_LIMIT)

    def saved(self) -> dict[str, Any]:
        return self.vae.saved()
