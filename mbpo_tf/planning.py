"""Model-predictive control by the cross-entropy method, as in PETS (Chua et al. 2018)."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mbpo_tf.core.choices import chosen, is_choice
from mbpo_tf.core.errors import InputError, check_count
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.trajectories import follow, survival
from mbpo_tf.envs.history import History
from mbpo_tf.envs.rules import Rule, function_rule
from mbpo_tf.learner import Learner
from mbpo_tf.policies.actors import obeying
from mbpo_tf.policies.policy import Policy

HORIZON, HORIZON_WITH_VALUE = 20, 5
# The next round is drawn round this share of the candidates, the best.
KEPT_SHARE = 0.1
# Of the first round's noise, in actions of [−1, 1]. An agent's own plan needs only correcting.
FIRST_STD, FIRST_STD_WITH_AGENT = 0.7, 0.3
# Between the noise of consecutive steps. Independent noise cancels before a body can move.
CORRELATION = 0.8


class Planner:
    """A policy that searches the model, at each step, for the best sequence of actions, and takes the first of them.

    Args:
        model: From `fit_dynamics`, `load_dynamics` or `learner.dynamics`, whose later refits it follows.
        objective: A NumPy function `fn(obs, act, next_obs) -> [B]` in the environment's units, to maximise in place
            of the model's reward.
        agent: A `Learner` or a run, whose policy proposes a plan and whose critics value each plan's last state,
            under its discount. A policy from `load_policy` only proposes, which suits an agent of another goal.
        horizon: The steps in a plan: by default 20, or 5 with critics.
        samples: The plans tried in each round.
        iterations: The rounds for each action.
        seed: Of the search. `reset` starts it again.
        trust: The modules that `agent` may import, if it is a run.

    Attributes:
        action_repeat: For how many steps of the environment to hold each action, as in the model's data.
    """

    def __init__(
        self,
        model: Dynamics,
        objective: Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike] | None = None,
        *,
        agent: Learner | Policy | str | os.PathLike[str] | None = None,
        horizon: int | None = None,
        samples: int = 100,
        iterations: int = 3,
        seed: int = 0,
        trust: Iterable[str] = (),
    ) -> None:
        if not isinstance(model, Dynamics):
            raise InputError(
                f"The model is a {type(model).__name__}. Give one from fit_dynamics, load_dynamics or a Learner."
            )
        self._spaces, self._rules = model.spaces, model.with_rules()
        self._samples, self._iterations = check_count("samples", samples, 4), check_count("iterations", iterations)
        self._reward: Rule | None = self._rules.reward
        if objective is not None:
            self._reward = function_rule("The objective", objective, self._spaces, np.float32)
        if isinstance(agent, str | os.PathLike):
            agent = Learner.load(agent, trust=trust)
        self._agent = self._checked(agent)
        self._valuer = self._agent if isinstance(self._agent, Learner) and self._agent.agent.has_critics else None
        usual = HORIZON_WITH_VALUE if self._valuer else HORIZON
        self.horizon = check_count("horizon", usual if horizon is None else horizon)
        self._is_choice = is_choice(self._spaces.choices, self._spaces.act_dim)
        self.action_repeat = self._spaces.action_repeat
        steps = np.arange(self.horizon)
        self._correlate = np.linalg.cholesky(CORRELATION ** abs(steps - steps[:, None])).astype(np.float32)
        self._history, self._seed = History(self._spaces), check_count("seed", seed, 0)
        self.reset()

    def reset(self) -> None:
        """Call this before each episode. Each search begins with the rest of the last plan."""
        self._history.reset()
        self._plans: np.ndarray | None = None
        self._rng = np.random.default_rng(self._seed)

    def act(
        self, obs: Any, deterministic: bool = True, rng: np.random.Generator | None = None, *, action_mask: Any = None
    ) -> Any:
        """The action for one observation, or for each of a batch, one after another.

        Without `deterministic` it follows any of the best plans, and not the very best. `rng` replaces its own.
        The first step of a plan obeys `action_mask`, and the others what the model has learned of the task's masks.
        """
        obs = self._history.stack(obs)
        if not np.isfinite(obs).all():
            raise InputError("The observation is not finite, so there is nothing to plan from. Check the environment.")
        states, rng = np.atleast_2d(obs), rng or self._rng
        if self._plans is None or len(self._plans) != len(states):
            self._plans = np.zeros((len(states), self.horizon, self._spaces.act_dim), np.float32)
        action = np.empty((len(states), self._spaces.act_dim), np.float32)
        allowed = self._spaces.allowed(action_mask)
        for row, state in enumerate(states):
            own = None if allowed is None else np.broadcast_to(allowed, action.shape)[row]
            best = self._search(state, own, self._plans[row], rng)
            plan = best[0] if deterministic else rng.choice(best)
            action[row], self._plans[row] = self._action(state, plan[0], own), np.concatenate([plan[1:], plan[-1:]])
        action = action.reshape(*obs.shape[:-1], self._spaces.act_dim)
        self._history.advance(obs, action)
        return self._spaces.to_env_action(action)

    def _action(self, obs: np.ndarray, planned: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """A plan holds a score for each option of a discrete choice, and takes the highest that is allowed."""
        scores = obeying(self._rules.model.masks(), obs, planned) if allowed is None else planned
        return chosen(np.where(self._is_choice, scores, planned), self._spaces.choices, allowed)

    def _search(self, obs: np.ndarray, allowed: Any, last_plan: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The last round's best plans [K, H, A], in order."""
        best = last_plan[None]
        mean, first = (self._proposal(obs), FIRST_STD_WITH_AGENT) if self._agent else (last_plan.clip(-1, 1), FIRST_STD)
        std = np.where(self._is_choice, FIRST_STD, first).astype(np.float32)  # less would never change a choice
        for _ in range(self._iterations):
            noise = self._correlate @ rng.standard_normal((self._samples, *last_plan.shape), np.float32)
            plans = mean + std * noise
            plans = np.where(self._is_choice, plans, plans.clip(-1, 1))  # clipped scores would tie
            plans[:2] = mean, best[0]
            order = np.argsort(-self._returns(obs, allowed, plans, rng), kind="stable")
            best = plans[order[: max(int(KEPT_SHARE * self._samples), 2)]]
            mean, std = best.mean(axis=0), best.std(axis=0)
        return best

    def _returns(self, obs: np.ndarray, allowed: Any, plans: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[N, H, A] -> [N]. The rules are NumPy code, so they are applied to the finished trajectories."""
        model, starts = self._rules.model, np.broadcast_to(obs, (len(plans), len(obs)))
        plans, outcomes = plans.copy(), np.empty((*plans.shape[:2], 1 + len(obs)), np.float32)
        # At each step all plans meet one elite's mean, so that luck favours none of them.
        with np.errstate(invalid="ignore", over="ignore"):
            for step, member in enumerate(rng.choice(model.elites, (self.horizon, 1))):
                now = outcomes[:, step - 1, 1:] if step else starts
                plans[:, step] = self._action(now, plans[:, step], None if step else allowed)
                outcomes[:, step] = model.mean(now, plans[:, step], member).outcome
        rewards, after = outcomes[..., 0], outcomes[..., 1:]
        before = np.concatenate([starts[:, None], after[:, :-1]], axis=1)
        transitions = [each.reshape(rewards.size, -1) for each in (before, plans, after)]
        with np.errstate(invalid="ignore", over="ignore"):
            if self._reward:
                rewards = self._reward(*transitions).reshape(rewards.shape)
            alive = survival(self._rules.termination(*transitions).reshape(rewards.shape))
            discount = self._valuer.config.agent.discount if self._valuer else 1.0
            last_value = _value(self._valuer, after[:, -1]) if self._valuer else np.zeros(len(plans))
            worth = np.column_stack([rewards, last_value]) * alive * discount ** np.arange(self.horizon + 1)
            returns = np.where(alive == 0, 0, worth).sum(axis=1)
        if np.isnan(returns).all():
            raise InputError("The return of every plan is NaN. Check the objective, and the model with eval-model.")
        return returns  # a NaN is sorted last

    def _proposal(self, obs: np.ndarray) -> np.ndarray:
        """What the agent would do in the model [H, A]."""
        assert self._agent
        own = self._agent.spaces
        actor = self._agent.actor() if isinstance(self._agent, Learner) else self._agent.actor

        def choose(step: int, now: np.ndarray) -> np.ndarray:
            return self._spaces.from_env_action(own.to_env_action(actor.act(now))).clip(-1, 1)

        return np.nan_to_num(follow(self._rules, obs[None], choose, self.horizon, None).actions[0])

    def _checked(self, agent: Any) -> Learner | Policy | None:
        if agent is None:
            return None
        if not isinstance(agent, Learner | Policy):
            raise InputError(f"The agent is a {type(agent).__name__}. Give a run, a Learner or a loaded policy.")
        own, given = (
            f"{each.obs_dim} observations, {each.act_dim} actions, env.history={each.history} and "
            f"env.action_repeat={each.action_repeat}"
            for each in (self._spaces, agent.spaces)
        )
        if own != given:
            raise InputError(f"The model has {own}, but the agent {given}. Give an agent of the model's task.")
        return agent


def _value(learner: Learner, obs: np.ndarray) -> np.ndarray:
    """The critics' mean [N] at the policy's action, in the units of the rewards."""
    agent = learner.agent
    return agent.q_values(obs, agent.actor().act(obs)).mean(axis=0) / learner.config.agent.reward_scale
