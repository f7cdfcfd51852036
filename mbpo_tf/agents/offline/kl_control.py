"""KL-Control (Jaques et al. 2019): every step costs the actor its divergence from a clone of the data."""

from typing import Any

from mbpo_tf.agents.blocks import Critics, GaussianPolicy, stats
from mbpo_tf.agents.interface import Bonus, Metrics, Minibatch
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import KlControlConfig
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import gaussian_log_prob, standard_normal_log_prob
from mbpo_tf.nn.optimizer import Multiplier, Optimizer
from mbpo_tf.policies.actors import TanhGaussianActor

_TEMPERATURE_RATE = 1e-3


class KLControl:
    compiled = True

    def __init__(self, setup: AgentSetup, kl_control: KlControlConfig) -> None:
        self.setup = setup
        self.config = config = kl_control
        self.critics = Critics(setup)
        self.policy, self.prior = GaussianPolicy(setup, "actor"), GaussianPolicy(setup, "prior")
        self.optimizer = setup.optimizer(self.policy.network, "actor")
        self.prior_optimizer = Optimizer(self.prior.network.variables, setup.config.actor_lr)
        if config.temperature == "auto":
            self.temperature = Multiplier(1, _TEMPERATURE_RATE)
        else:
            self.temperature = Multiplier(config.temperature, rate=None)
        self.bonus = Bonus(
            lambda obs, draw: -self.temperature.value * self._action_and_divergence(obs, draw)[1],
            lambda: float(self.temperature.value) * max(config.budget, setup.act_dim),
        )

    def _action_and_divergence(self, obs: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
        """An action of π [B, A], and K = log π − log β there [B], in which the two tanh corrections cancel."""
        mean, log_std = self.policy.gaussian(obs)
        unsquashed = mean + tf.exp(log_std) * draw
        log_prob = standard_normal_log_prob(draw) - tf.reduce_sum(log_std, axis=-1)
        return tf.tanh(unsquashed), log_prob - gaussian_log_prob(unsquashed, *self.prior.gaussian(obs))

    def update_critics(self, batch: Minibatch) -> Metrics:
        critics, noise = self.critics, self.setup.noise(self.critics.optimizer)
        with self.prior_optimizer.tape() as tape:
            prior_loss = -tf.reduce_mean(self.prior.log_prob(batch.obs, batch.action))
        prior_metrics = {"prior_loss": prior_loss, "prior_grad_norm": self.prior_optimizer.step(tape, prior_loss)}

        # V(s′) = min Q̄(s′, a′) − T·K(s′, a′)
        draw = noise.normal("next_action", batch.action.shape)
        action, divergence = self._action_and_divergence(batch.next_obs, draw)
        next_q = tf.reduce_min(critics.target_q(batch.next_obs, action, noise.seed("target_dropout")), axis=0)
        target = critics.td_target(batch, next_q - self.temperature.value * divergence)
        q, metrics = critics.fit(batch, target, noise.seed("dropout"))
        return prior_metrics | metrics | stats(target=target, q=q[0])

    def update_actor(self, batch: Minibatch) -> Metrics:
        noise, temperature = self.setup.noise(self.optimizer), self.temperature.value
        with self.optimizer.tape() as tape:
            action, divergence = self._action_and_divergence(batch.obs, noise.normal("action", batch.action.shape))
            q = self.critics.first_q(batch.obs, action, noise.seed("actor_dropout"))
            loss = tf.reduce_mean(temperature * divergence - q)
        gradient_norm = self.optimizer.step(tape, loss)

        temperature_loss = self.temperature.enforce(tf.reduce_mean(divergence) - self.config.budget)
        self.critics.update_targets(self.optimizer.steps)
        return {
            "actor_loss": loss,
            "temperature": temperature,
            "temperature_loss": temperature_loss,
            "actor_grad_norm": gradient_norm,
            **stats(divergence=divergence),
        }

    def actor(self) -> TanhGaussianActor:
        return self.policy.actor()

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.gaussian(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        return self.critics.saved() | {
            "actor": self.policy.network,
            "actor_optimizer": self.optimizer,
            "prior": self.prior.network,
            "prior_optimizer": self.prior_optimizer,
            "temperature": self.temperature,
        }
