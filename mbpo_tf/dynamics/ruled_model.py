"""A run's model under the task's rules, each of which holds only while the real steps agree with it."""

import logging
from functools import partial
from typing import Any

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.dynamics.distilled_rules import DistilledRule
from mbpo_tf.dynamics.ending_rewards import EndingRewards, has_large_endings
from mbpo_tf.dynamics.model_env import ModelEnv
from mbpo_tf.dynamics.termination import TerminalModel
from mbpo_tf.envs.rules import Rules, audit, never
from mbpo_tf.runs.metrics import Metrics

logger = logging.getLogger(__name__)

LEAST_REWARD_AGREEMENT = 0.9


class RuledModel(ModelEnv):
    """With `distils`, small networks copy the rules that are NumPy code, for use inside compiled updates."""

    def __init__(self, ensemble: Any, rules: Rules, layout: Layout, seed: int, distils: bool) -> None:
        self.terminal_model = TerminalModel(layout, seed)
        super().__init__(ensemble, rules.termination or self.terminal_model, rules.reward)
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
        setattr(self, name, self.terminal_model if name == "termination" else None)

    def fit_rules(self, buffer: ReplayBuffer, refit: int, fresh: int = 0) -> Metrics:
        """Returns how well each learned rule does, and how well each copy agrees with its rule."""
        metrics: Metrics = self.terminal_model.fit(buffer, fresh) if self.learns_termination else {}
        for name, rule in self.distilled.items():
            metrics[f"{name}_agreement"] = rule.fit(buffer.layout.split(buffer.complete_rows()), refit)
        had_them = self.ending_rewards is not None
        if kept := self._keep_ending_rewards(self._distils and not self.reward and has_large_endings(buffer, had_them)):
            kept.fit(buffer)
        if refit == 0 and (agreement := metrics.get("reward_agreement", 1)) < LEAST_REWARD_AGREEMENT:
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
            "distilled_rules": {name: rule.state() for name, rule in self.distilled.items()},
        }

    def restore(self, state: State) -> None:
        for name in state["overruled"][len(self.overruled) :]:
            self.overrule(name)
        if state["terminal_model"]:
            self.terminal_model.restore(state["terminal_model"])
        if kept := self._keep_ending_rewards(bool(state["ending_rewards"])):
            kept.restore(state["ending_rewards"])
        for name, rule in self.distilled.items():
            rule.restore(state["distilled_rules"][name])
