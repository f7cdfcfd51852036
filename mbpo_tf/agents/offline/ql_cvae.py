"""Q-learning with a conditional VAE as its policy (a baseline of Wang et al. 2023)."""

from typing import Any

from mbpo_tf.agents.blocks import Critics
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.offline.vae import LATENT_LIMIT, VAE
from mbpo_tf.agents.sac import max_backup_value
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import QlCvaeConfig, VaeConfig
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.layers import mish
from mbpo_tf.nn.optimizer import polyak
from mbpo_tf.policies.actors import CANDIDATES, DecoderActor


class QLCVAE:
    compiled = True

    def __init__(self, setup: AgentSetup, ql_cvae: QlCvaeConfig, vae: VaeConfig) -> None:
        self.setup = setup
        self.config = ql_cvae
        self.vae = VAE(setup, vae)
        self.critics = Critics(setup, activation=mish)
        self.averaged = self.vae.new_decoder("averaged_decoder")
        weights.copy(self.vae.decoder, into=self.averaged)

    def update_critics(self, batch: Minibatch) -> Metrics:
        critics, noise = self.critics, self.setup.noise(self.critics.optimizer)
        count = CANDIDATES if self.setup.config.backup == "max" else 1
        candidates = self.vae.sample(batch.next_obs, noise, "next_action", count, decoder=self.averaged)
        next_value = max_backup_value(critics.target_q(batch.next_obs, candidates, noise.seed("target_dropout")))
        q, metrics = critics.fit(batch, critics.td_target(batch, next_value), noise.seed("dropout"))
        critics.update_targets()
        return metrics | {"q_mean": tf.reduce_mean(q)}

    def update_actor(self, batch: Minibatch) -> Metrics:
        config, vae, step = self.config, self.vae, self.vae.optimizer.steps
        noise = self.setup.noise(vae.optimizer)
        shuffled = tf.argsort(noise.uniform("coin", (self.setup.config.num_critics,)))

        with vae.optimizer.tape() as tape:
            vae_loss = vae.loss(batch, noise)
            action, seed = vae.sample(batch.obs, noise, "action"), noise.seed("actor_dropout")
            scale = tf.reduce_mean(tf.abs(self.critics.q(batch.obs, action, seed, shuffled[-1:])))
            q = self.critics.q(batch.obs, action, seed, shuffled[:1])
            q_loss = -tf.reduce_mean(q) / tf.stop_gradient(tf.maximum(scale, 1e-6))
            loss = vae_loss + config.q_weight * q_loss
        gradient_norm = vae.optimizer.step(tape, loss)

        rate = tf.where(step < config.average_start, 1.0, 1.0 - config.average_decay)
        polyak(self.averaged, vae.decoder, tf.where(step % config.average_every == 0, rate, 0.0))
        return {"vae_loss": vae_loss, "q_loss": q_loss, "actor_loss": loss, "actor_grad_norm": gradient_norm}

    def actor(self) -> DecoderActor:
        return self.vae.actor(LATENT_LIMIT)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return {"averaged_decoder": self.averaged} | self.vae.saved() | self.critics.saved()
