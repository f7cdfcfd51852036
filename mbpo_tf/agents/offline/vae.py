"""A conditional VAE of the data's actions (Fujimoto et al. 2019)."""

from typing import Any

from mbpo_tf.agents.blocks import side_by_side
from mbpo_tf.agents.interface import Metrics, Minibatch
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import VaeConfig
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise
from mbpo_tf.nn.layers import MLP
from mbpo_tf.nn.losses import same_shape
from mbpo_tf.nn.optimizer import Optimizer
from mbpo_tf.policies.actors import DecoderActor

LATENT_LIMIT = 0.5
_LOG_STD_RANGE = (-4.0, 15.0)


def vae_loss(reconstruction: Tensor, action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Squared error plus half the KL term, each a mean over transitions and dimensions."""
    same_shape(reconstruction, action)
    divergence = 0.5 * (tf.square(mean) + tf.exp(2 * log_std) - 1 - 2 * log_std)
    return tf.reduce_mean(tf.square(reconstruction - action)) + 0.5 * tf.reduce_mean(divergence)


class VAE:
    def __init__(self, setup: AgentSetup, config: VaeConfig) -> None:
        self._setup = setup
        self._hidden = config.hidden
        self.latent_dim = config.latent_dim or 2 * setup.act_dim
        self.encoder = setup.network("encoder", (setup.obs_dim + setup.act_dim, *config.hidden, 2 * self.latent_dim))
        self.decoder = self.new_decoder("decoder")
        self.optimizer = Optimizer([*self.encoder.variables, *self.decoder.variables], config.lr)

    def new_decoder(self, name: str) -> MLP:
        return self._setup.network(name, (self._setup.obs_dim + self.latent_dim, *self._hidden, self._setup.act_dim))

    def loss(self, batch: Minibatch, noise: Noise) -> Tensor:
        mean, log_std = tf.split(self.encoder(side_by_side(batch.obs, batch.action)), 2, axis=-1)
        log_std = tf.clip_by_value(log_std, *_LOG_STD_RANGE)
        latent = mean + tf.exp(log_std) * noise.normal("encoding", mean.shape)
        return vae_loss(tf.tanh(self.decoder(side_by_side(batch.obs, latent))), batch.action, mean, log_std)

    def update(self, batch: Minibatch) -> Metrics:
        with self.optimizer.tape() as tape:
            loss = self.loss(batch, self._setup.noise(self.optimizer))
        return {"vae_loss": loss, "vae_grad_norm": self.optimizer.step(tape, loss)}

    def unsquashed(self, obs: Tensor, noise: Noise, purpose: str, *count: int, decoder: MLP | None = None) -> Tensor:
        """Samples [*count, B, A], before tanh."""
        shape = (*count, obs.shape[0])
        latent = tf.clip_by_value(noise.normal(purpose, (*shape, self.latent_dim)), -LATENT_LIMIT, LATENT_LIMIT)
        network = self.decoder if decoder is None else decoder
        return tf.reshape(network(side_by_side(obs, latent)), (*shape, -1))

    def sample(self, obs: Tensor, noise: Noise, purpose: str, *count: int, decoder: MLP | None = None) -> Tensor:
        return tf.tanh(self.unsquashed(obs, noise, purpose, *count, decoder=decoder))

    def actor(self, latent_limit: float) -> DecoderActor:
        table = self._setup.noise_table(self.latent_dim)
        return DecoderActor(weights.arrays_of(self.decoder), {}, None, table, latent_limit)

    def saved(self) -> dict[str, Any]:
        return {"encoder": self.encoder, "decoder": self.decoder, "vae_optimizer": self.optimizer}
