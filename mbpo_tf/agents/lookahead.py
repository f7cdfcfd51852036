"""SAC with H model steps inside each update: for the critics' target, and for the actor's gradient.

It joins value expansion (Feinberg et al. 2018) and stochastic value gradients (Heess et al. 2015) on start states
from MBPO's rollouts, as in DHMBPO (Kubo, Parmas and Ishii 2025). With m the chance of being still alive,

    G(V) = r₀ + Σ_{t=1..H−1} γᵗ mₜ (rₜ − α log πₜ) + γᴴ m_H V(s_H)

Each log π there is taken less its mean over the batch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mbpo_tf.agents.blocks import Critics, GaussianPolicy
from mbpo_tf.agents.interface import Due, Metrics, Minibatch
from mbpo_tf.agents.limits import Limit
from mbpo_tf.agents.sac import SoftActor, actor_loss, choice_loss
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.config.algorithm_sections import ExploreConfig
from mbpo_tf.core.choices import is_choice
from mbpo_tf.nn import weights
from mbpo_tf.nn.backend import Tensor, tf
from mbpo_tf.nn.distributions import Noise, action_log_prob, standard_normal_log_prob
from mbpo_tf.nn.layers import swish
from mbpo_tf.nn.optimizer import polyak
from mbpo_tf.policies.actors import Actor, TanhGaussianActor

# The scales of observations and values, and the averaged policy, all follow about the last 500 real steps.
SLOW_RATE = 0.002
# One unit of a critic's output is the targets' std, but within these shares of their RMS.
VALUE_UNITS = (0.02, 0.25)
# This share of the critics' mean error goes straight into their level. Left to the gradient, a rising level would reach
# the most visited states first, and the policy would stay wherever it was.
LEVEL_RATE = 0.2
# Before there are any targets, it is so many rewards.
FIRST_VALUE_UNIT = 4.0
# `agent.discount_ramp` starts from a horizon this many times shorter.
FIRST_POWER = 5.0
# At SAC's −1 for a single action, a policy whose best action is a bound stays 4% of the range away from it.
HIGHEST_TARGET_ENTROPY = -2
# Away from its data, a clone can claim any certainty.
LEAST_TEACHER_LOG_STD = -2.5
# Among actions that tie, the target entropy would have α fall until the critics' noise chose. A wary agent's α is
# at least this many times its wariness.
WARY_ALPHA = 2.0
# Model steps for each state, shared among the options of its discrete choices. They cost what a gradient would.
TRIED_STEPS = 12


def _running_rate(steps: Tensor, slowest: float) -> Tensor:
    """For an average over the last tenth of the steps so far."""
    return tf.maximum(10 / (9 + tf.cast(steps, tf.float32)), slowest)


class Trajectory(NamedTuple):
    """H imagined steps from each of B states."""

    rewards: Tensor
    """G without its last term."""
    discount: Tensor
    """γᴴ m_H"""
    last_obs: Tensor
    steps: list[tuple[Tensor, Tensor, Tensor, Tensor]]
    """Each as raw s, a, raw s′ and the chance of an ending."""

    def value(self, last_value: Tensor) -> Tensor:
        return self.rewards + self.discount * last_value


class Lookahead:
    """Its networks are smooth, since the gradient passes through the policy and the critics at imagined states."""

    compiled = takes_choices = True

    def __init__(self, setup: AgentSetup, explore: ExploreConfig) -> None:
        self.setup, self.config = setup, setup.config
        self.policy, self.average = (GaussianPolicy(setup, name, swish) for name in ("actor", "average"))
        weights.copy(self.policy.network, into=self.average.network)
        self.value_scale = tf.Variable(1.0)
        # Choices alone need no gradient from the critics, which can then follow a value's sharp edges.
        has_gradient = not is_choice(setup.choices, setup.act_dim).all()
        self.critics = Critics(setup, swish if has_gradient else tf.nn.relu, self.value_scale)
        self.soft = SoftActor(setup, explore, self.policy, self.critics, centred=True)
        if self.config.target_entropy == "auto" and self.soft.continuous_dim:
            self.soft.target_entropy += min(HIGHEST_TARGET_ENTROPY + self.soft.continuous_dim, 0)
        self.teacher = GaussianPolicy(setup, "teacher", swish) if setup.starts_as_copy and setup.dynamics else None
        self.limit = Limit(setup) if setup.dynamics and setup.dynamics.has_limit else None
        self._slow_rate, self._slow_actor_rate = (SLOW_RATE / float(utd) for utd in self.config.utds)
        self._normals = tf.constant(setup.noise_table(2**20))

    def update(self, batch: Minibatch, due: Due) -> Metrics:
        """One pass through the model serves both losses. Real transitions get SAC's one-step update instead."""
        self._take_units(batch)
        soft, critics, alpha, gamma = self.soft, self.critics, self.soft.alpha.value, self.discount()
        noise = Noise(self.setup.seed, soft.optimizer.steps + critics.optimizer.steps, self._normals)
        metrics: Metrics = {}
        typical_reward = self.config.reward_scale * tf.sqrt(tf.reduce_mean(tf.square(batch.reward)))
        # While every reward is 0, the cost is weighed against curiosity.
        price = self.limit.price * tf.maximum(typical_reward, self.setup.dynamics.curiosity) if self.limit else 0.0

        def by_source(real: Callable[[], Tensor], imagined: Callable[[], Tensor]) -> Tensor:
            if self.setup.dynamics is None:
                return real()
            if self.setup.real_per_batch == 0 and self.config.critic_rows != "real":
                return imagined()
            assert batch.extras
            return tf.transpose(tf.where(batch.extras.is_real > 0, tf.transpose(real()), tf.transpose(imagined())))

        # The actor's loss is α log π₀ − G(Q), differentiated through the model.
        with soft.optimizer.tape() as tape:
            action, log_prob = self._sample(batch.obs, noise, "action")
            ahead = self.setup.dynamics and self.imagine(batch.raw_obs, action, noise)
            cost, cost_rate = self.limit.cost_ahead(ahead.steps) if self.limit else (0.0, 0.0)
            loss = tf.constant(0.0)
            if soft.continuous_dim:
                value = by_source(
                    lambda: soft.q(batch.obs, action, noise), lambda: ahead.value(self._value(ahead.last_obs, noise))
                )
                loss += actor_loss(log_prob, value - price * cost, self._log_prior(batch.obs, action), alpha)
            if self.policy.choices:  # these have no gradient, so each option is tried
                options = tf.stop_gradient(self.policy.options(action))
                values = by_source(
                    lambda: tf.transpose(soft.q(batch.obs, options, noise)),
                    lambda: self._tried(batch.raw_obs, options, noise, price),
                )
                values += tf.transpose(self._log_prior(batch.obs, options))
                loss += choice_loss(self.policy.log_chances(batch.obs), values, alpha)
            in_value_units = loss / self.value_scale

        # The critics' target for Q(s₀, a₀) is G(the lowest of a random subset of the target critics).
        target = by_source(
            lambda: self._one_step(batch.reward, batch.terminal, soft.next_value(batch.next_obs, noise)[0]),
            lambda: ahead.value(soft.next_value(ahead.last_obs, noise)[0]),
        )
        taken = by_source(lambda: batch.action, lambda: action)

        if due.actor:
            metrics |= {
                "actor_loss": loss,
                "alpha": alpha,
                "entropy": -tf.reduce_mean(log_prob),
                "policy_std": tf.reduce_mean(tf.exp(self.policy.gaussian(batch.obs)[1])),
                "actor_lr": soft.optimizer.learning_rate,
                "actor_grad_norm": soft.optimizer.step(tape, in_value_units),
            }
            soft.update_alpha(log_prob)
            if self.setup.dynamics and self.setup.dynamics.is_wary:
                least = -WARY_ALPHA * self.config.reward_scale * self.setup.dynamics.curiosity
                soft.alpha.restart_at(least, soft.alpha.value < least)
            polyak(
                self.average.network, self.policy.network, _running_rate(soft.optimizer.steps, self._slow_actor_rate)
            )
            metrics |= self.limit.update(batch.obs, cost, cost_rate) if self.limit else {}
        if due.critics:
            metrics |= {"discount": gamma, "critic_lr": critics.optimizer.learning_rate}
            if batch.real:
                metrics["correction"] = self.setup.dynamics.correct(batch.real, partial(self._worth, noise), noise)
            self._follow_value_scale(target)
            metrics |= critics.regress(batch._replace(action=taken), target, noise.seed("dropout"))
            critics.shift(LEVEL_RATE * (tf.reduce_mean(target) - metrics["q_mean"]))
            if self.config.normalize_observations:
                self.setup.standardise.follow(batch.raw_obs, self._slow_rate)
        return metrics

    def imagine(self, raw_obs: Tensor, action: Tensor, noise: Noise, depth: int | None = None) -> Trajectory:
        """Take `action`, and then follow the policy inside the model."""
        config, model = self.config, self.setup.dynamics
        rewards, discount, bonus, gamma, steps = 0.0, 1.0, 0.0, self.discount(), []
        for step in range(depth or config.lookahead):
            if step:
                action, log_prob = self._sample(self.setup.standardise(raw_obs), noise, f"action {step}")
                bonus = self._bonus(log_prob)
            next_obs, reward, terminal = model.step(raw_obs, action, noise, step)
            steps.append((raw_obs, action, next_obs, terminal))
            rewards += discount * (config.reward_scale * reward + bonus)
            raw_obs, discount = next_obs, discount * (gamma * (1 if config.ignore_terminals else 1 - terminal))
        return Trajectory(rewards, discount, self.setup.standardise(raw_obs), steps)

    def _tried(self, raw_obs: Tensor, options: Tensor, noise: Noise, price: Tensor) -> Tensor:
        """The value [B, K] of looking ahead with each of the `options` [K, B, A], all under the same luck."""
        count, noise = options.shape[0], noise.shared(options.shape[0])
        action = tf.reshape(tf.transpose(options, (1, 0, 2)), (-1, options.shape[-1]))
        depth = min(max(TRIED_STEPS // count, 1), self.config.lookahead)
        ahead = self.imagine(tf.repeat(raw_obs, count, axis=0), action, noise, depth)
        cost = self.limit.cost_ahead(ahead.steps)[0] if self.limit else 0.0
        return tf.reshape(ahead.value(self._value(ahead.last_obs, noise)) - price * cost, (-1, count))

    def _log_prior(self, obs: Tensor, action: Tensor) -> Tensor:
        """With a teacher's log π₀, the entropy term becomes α KL(π ‖ π₀), which holds the policy near to it."""
        is_normal = self.config.action_prior == "normal"
        log_prior = standard_normal_log_prob(action) if is_normal else tf.zeros(action.shape[:-1])
        if self.teacher:
            mean, log_std = (tf.broadcast_to(each, action.shape) for each in self.teacher.gaussian(obs))
            log_std = tf.maximum(log_std, LEAST_TEACHER_LOG_STD)
            own = action_log_prob(tf.clip_by_value(action, -0.99, 0.99), mean, log_std, self.teacher.choices)
            log_prior += self.setup.dynamics.caution * self.soft.alpha.value * own
        return log_prior

    def imitate(self, batch: Minibatch) -> None:
        self.soft.imitate(batch)
        for copy in filter(None, (self.average, self.teacher)):
            polyak(copy.network, self.policy.network, 1.0)

    def discount(self) -> Tensor:
        """To a far-sighted beginner, standing still looks better than learning to walk."""
        config, model = self.config, self.setup.dynamics
        if not config.discount_ramp:
            return tf.constant(config.discount, tf.float32)
        done = tf.cast(self.critics.optimizer.steps, tf.float32) / max(
            self.setup.updates_in(config.discount_ramp, "critic"), 1
        )
        power = FIRST_POWER ** tf.maximum(1 - done, 0)
        return config.discount ** (tf.where(model.is_mature, 1.0, power) if model else power)

    def _value(self, obs: Tensor, noise: Noise) -> Tensor:
        action, log_prob = self._sample(obs, noise, "next_action")
        return self.soft.q(obs, action, noise) + self._bonus(log_prob)

    def _one_step(self, reward: Tensor, ends: Tensor, next_value: Tensor) -> Tensor:
        goes_on = 1 if self.config.ignore_terminals else 1 - ends
        return self.config.reward_scale * reward + self.discount() * goes_on * next_value

    def _worth(self, noise: Noise, raw_next_obs: Tensor, reward: Tensor, ends: Tensor) -> Tensor:
        next_value = self._value(self.setup.standardise(raw_next_obs), noise)
        return self._one_step(reward, ends, next_value) / self.config.reward_scale

    def _sample(self, obs: Tensor, noise: Noise, purpose: str) -> tuple[Tensor, Tensor]:
        return self.policy.sample(obs, self.soft.draw(obs, noise, purpose))

    def _bonus(self, log_prob: Tensor) -> Tensor:
        return -self.soft.alpha.value * self.soft.charged(log_prob)

    def _take_units(self, batch: Minibatch) -> None:
        """The first rewards that are not 0 give α its units, and the critics theirs."""
        reward = self.config.reward_scale * tf.reduce_mean(tf.abs(batch.reward))
        is_first = (reward > 0) & (self.value_scale == 1)
        self.soft.alpha.restart_at(self.config.alpha * reward, is_first)
        unit = FIRST_VALUE_UNIT * reward
        unit = tf.where(unit == 1, 1.001, unit)  # exactly 1 stands for none yet
        self.value_scale.assign(tf.where(is_first, unit, self.value_scale))

    def _follow_value_scale(self, target: Tensor) -> None:
        """Values grow manyfold as the policy improves. The critics' unit follows, and their values stay (PopArt)."""
        old, size = self.value_scale.read_value(), tf.sqrt(tf.reduce_mean(tf.square(target)))
        scale = tf.clip_by_value(tf.math.reduce_std(target), *(share * size for share in VALUE_UNITS))
        rate = tf.where((scale > 0) & (old != 1), _running_rate(self.critics.optimizer.steps + 1, self._slow_rate), 0.0)
        self.value_scale.assign(old + rate * (scale - old))
        self.critics.scale_heads(old / self.value_scale)

    def actor(self) -> TanhGaussianActor:
        """The policy that is evaluated and saved is a running average of the weights, free of the last steps' noise."""
        return self.average.actor()

    def explorer(self, actor: TanhGaussianActor) -> Actor:
        """The latest weights explore best. A plant that has a controller gets the steadier average."""
        latest = actor if self.teacher else replace(actor, network=weights.arrays_of(self.policy.network))
        return self.soft.explorer(latest)

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.gaussian(obs)

    def q_values(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.q(obs, action)

    def saved(self) -> dict[str, Any]:
        own = {"average_actor": self.average.network, "value_scale": self.value_scale}
        own |= {"teacher": self.teacher.network} if self.teacher else {}
        return self.soft.saved() | self.critics.saved() | own | (self.limit.saved() if self.limit else {})
