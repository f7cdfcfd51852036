"""A run's model under the task's rules, each of which holds only while the real steps agree with it."""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.costs import CostModel
from mbpo_tf.dynamics.distilled_rules import DistilledRule
from mbpo_tf.dynamics.ending_rewards import EndingRewards, has_large_endings
from mbpo_tf.dynamics.model import Model, Sample
from mbpo_tf.dynamics.termination import TerminalModel
from mbpo_tf.envs.rules import Rule, Rules, audit, never
from mbpo_tf.runs.metrics import Metrics

logger = logging.getLogger(__name__)

LEAST_REWARD_AGREEMENT = 0.9


class ModelStep(NamedTuple):
    next_obs: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    sample: Sample


class RuledModel:
    """With `distils`, small networks copy the rules that are NumPy code, for use inside compiled updates."""

    def __init__(
        self, model: Model, rules: Rules, seed: int = 0, distils: bool = False, has_costs: bool = False
    ) -> None:
        layout = model.spaces.layout
        self.model, self.terminal_model = model, TerminalModel(layout, seed)
        self.termination: Rule = rules.termination or self.terminal_model
        """It gives flags, or their chances."""
        self.reward = rules.reward
        self.costs = CostModel(rules.cost, layout, seed, distils) if has_costs else None
        self.overruled: list[str] = []
        self.ending_rewards: EndingRewards | None = None
        self._distils, self._new_ending_rewards = distils, partial(EndingRewards, layout, seed)
        is_compilable = rules.termination is never or hasattr(rules.termination, "healthy")
        copied = {"termination": None if is_compilable else rules.termination, "reward": rules.reward}
        self.distilled = {
            name: DistilledRule(rule, layout, seed, is_flag=name == "termination")
            for name, rule in copied.items()
            if rule and distils
        }

    def step(
        self,
        obs: np.ndarray,
        action: np.ndarray,
        rng: np.random.Generator,
        *,
        deterministic: bool = False,
        disagreement: bool = False,
    ) -> ModelStep:
        sample = self.model.sample(obs, action, rng, deterministic, disagreement)
        next_obs, reward, ends = self.judged(obs, action, sample.outcome)
        return ModelStep(next_obs, reward, ends if ends.dtype == bool else ends > rng.random(len(obs)), sample)

    def judged(self, obs: np.ndarray, action: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, ...]:
        """The next observations, the rewards, and the endings or their chances."""
        next_obs = outcome[:, 1:]
        reward = self.reward(obs, action, next_obs) if self.reward else outcome[:, 0]
        return next_obs, reward, self.termination(obs, action, next_obs)

    def cost(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        return self.costs(obs, action, next_obs) if self.costs else np.zeros(len(obs))

    @property
    def learns_termination(self) -> bool:
        return self.termination is self.terminal_model

    def audit(self, real: Batch) -> None:
        """Give up each rule that clearly disagrees with these real transitions."""
        rules = Rules(None if self.learns_termination else self.termination, self.reward)
        for name, finding in audit(rules, real).items():
            if finding.is_wrong:
                logger.warning(
                    f"The {name} rule disagrees with the real steps: it {finding.text}. "
                    f"The run learns the {name} from them instead."
                )
                self.overrule(name)

    def overrule(self, name: str) -> None:
        self.overruled.append(name)
        self.distilled.pop(name, None)
        if name == "reward":  # which the model must now predict
            self.model.predictor.hide(())
        setattr(self, name, self.terminal_model if name == "termination" else None)

    def fit_rules(self, buffer: ReplayBuffer, refit: int, fresh: int = 0) -> Metrics:
        """Returns how well each learned rule does, and how well each copy agrees with its rule."""
        metrics: Metrics = self.terminal_model.fit(buffer, fresh) if self.learns_termination else {}
        for name, rule in self.distilled.items():
            metrics[f"{name}_agreement"] = rule.fit(buffer.layout.split(buffer.complete_rows()), refit)
        if self.costs:
            self.costs.fit(buffer, refit, fresh)
        had_them = self.ending_rewards is not None
        if kept := self._keep_ending_rewards(self._distils and has_large_endings(buffer, had_them)):
            kept.fit(buffer)
        if (
            refit == 0
            and not self.model.spaces.goal
            and (agreement := metrics.get("reward_agreement", 1)) < LEAST_REWARD_AGREEMENT
        ):
            logger.warning(
                f"The agent learns from a network that copies your reward function, and that explains only "
                f"{max(agreement, 0):.0%} of its variance. Make the function smoother, without steps or spikes."
            )
        return metrics

    def _keep_ending_rewards(self, are_wanted: bool) -> EndingRewards | None:
        self.ending_rewards = (self.ending_rewards or self._new_ending_rewards()) if are_wanted else None
        return self.ending_rewards

    def state(self) -> State:
        """Of the rules alone."""
        overrules = {"overrules": "termination" in self.overruled}
        return {
            "overruled": list(self.overruled),
            "terminal_model": self.terminal_model.state() | overrules if self.learns_termination else None,
            "ending_rewards": self.ending_rewards and self.ending_rewards.state(),
            "costs": self.costs and self.costs.state(),
            "distilled_rules": {name: rule.state() for name, rule in self.distilled.items()},
        }

    def restore(self, state: State) -> None:
        for name in state["overruled"][len(self.overruled) :]:
            self.overrule(name)
        if state["terminal_model"]:
            self.terminal_model.restore(state["terminal_model"])
        if kept := self._keep_ending_rewards(bool(state["ending_rewards"])):
            kept.restore(state["ending_rewards"])
        if self.costs:
            self.costs.restore(state["costs"])
        for name, rule in self.distilled.items():
            rule.restore(state["distilled_rules"][name])
