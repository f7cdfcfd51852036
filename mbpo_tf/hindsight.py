"""Giving stored steps other goals, with the rewards and endings that those imply (Andrychowicz et al. 2017)."""

import logging
import math

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Batch
from mbpo_tf.envs.rules import AUDITED_STEPS, FlagCounts, Rules, audit
from mbpo_tf.envs.spaces import Spaces

logger = logging.getLogger(__name__)

# The shares of the steps that get a goal that was reached, and another step's desired goal. The rest keep their own.
REACHED_SHARE, SWAPPED_SHARE = 0.6, 0.2
# A reached goal lies up to so many steps away, evenly in the logarithm.
FARTHEST = 300
# So many are drawn in search of one from the same episode, whose steps a vector environment spreads out.
TRIES = 4


class Hindsight:
    def __init__(self, spaces: Spaces, rules: Rules, audits: bool = True) -> None:
        assert rules.reward
        self._spaces, self._reward, self._audits = spaces, rules.reward, audits
        self._termination = rules.termination
        self.holds = True
        """Whether the reward rule agrees with the real steps. If not, every step keeps its goal."""
        self.largest_reward = 0.0
        self._reviewed, self._trusts_termination, self._ending_shortfall = 0, False, -math.inf

    def review(self, real: ReplayBuffer) -> None:
        """Judge the rules by the real steps."""
        rows = real.complete_rows(real.end - AUDITED_STEPS if self._reviewed else 0)
        if not (self.holds and self._reviewed < real.end and len(rows)):
            return
        steps, self._reviewed = real.layout.split(rows), real.end
        if self._audits and (finding := audit(Rules(None, self._reward), steps)["reward"]).is_wrong:
            logger.warning(
                f"The goal's reward rule disagrees with the real steps: it {finding.text}. The run goes on "
                "as on a task without goals. If a wrapper changes the reward, give it as env.reward=my_module:fn."
            )
            self.holds = False
        transitions = steps.obs, steps.action, steps.next_obs
        if self._termination:
            counts = FlagCounts.of(self._termination(*transitions), steps.terminal)
            self._trusts_termination = counts.invented <= counts.real - counts.missed
        shortfalls = self._shortfalls(*transitions)
        always_ended = shortfalls < shortfalls[steps.terminal == 0].min(initial=math.inf)
        self._ending_shortfall = float(shortfalls[always_ended].max(initial=-math.inf))
        self.largest_reward = float(abs(self._reward(steps.obs, steps.action, self._reached(steps.next_obs))).max())

    def take(
        self, real: ReplayBuffer, positions: np.ndarray, rng: np.random.Generator, later: bool = True
    ) -> np.ndarray:
        """Like `real.take`, with new goals. One that was reached `later` says that the step was lucky; an earlier one
        says nothing of it."""
        rows = real.take(positions.ravel())
        if self.holds and len(rows):
            steps = real.layout.split(rows)
            rows = real.layout.pack(self._with_goals(steps, self._goals(real, positions.ravel(), steps, rng, later)))
        return rows.reshape(*positions.shape, real.layout.width)

    def copy_of(self, real: ReplayBuffer, rng: np.random.Generator) -> ReplayBuffer:
        return real.copy(change=lambda _: real.layout.split(self.take(real, np.arange(len(real)), rng)))

    def _goals(
        self, real: ReplayBuffer, positions: np.ndarray, steps: Batch, rng: np.random.Generator, later: bool
    ) -> np.ndarray:
        desired, count = self._spaces.goal, len(positions)
        distances = (FARTHEST ** rng.random((TRIES, count))).astype(int) - 1
        others = real.layout.split(real.take((positions + (distances if later else -distances)) % len(real)))
        is_same_episode = (others.obs[..., desired] == steps.obs[:, desired]).all(axis=-1)
        reached = (others.next_obs if later else others.obs)[is_same_episode.argmax(axis=0), np.arange(count)]
        swapped, lot = real.layout.split(real.sample(rng, (count,))).obs[:, desired], rng.random((count, 1))
        kinds = lot < REACHED_SHARE, lot < REACHED_SHARE + SWAPPED_SHARE
        return np.select(kinds, [reached[:, self._spaces.achieved_goal], swapped], np.nan)

    def _with_goals(self, steps: Batch, goals: np.ndarray) -> Batch:
        """A goal of NaN leaves the step as it is."""
        is_new = ~np.isnan(goals[:, 0])
        obs, next_obs = (
            np.where(is_new[:, None], self._aimed_at(each, goals), each) for each in (steps.obs, steps.next_obs)
        )
        reward = np.where(is_new, self._reward(obs, steps.action, next_obs), steps.reward)
        # An ending that the old goal does not explain, such as a fall, stays.
        stays = (steps.terminal > 0) & ~self._ends(steps.obs, steps.action, steps.next_obs)
        terminal = np.where(is_new, stays | self._ends(obs, steps.action, next_obs), steps.terminal)
        return steps._replace(obs=obs, reward=reward, next_obs=next_obs, terminal=terminal)

    def _aimed_at(self, obs: np.ndarray, goals: np.ndarray) -> np.ndarray:
        obs = np.where(self._spaces.is_goal, 0, obs)  # in a history, the goal has then never moved
        obs[:, self._spaces.goal] = goals
        return obs

    def _reached(self, obs: np.ndarray) -> np.ndarray:
        return self._aimed_at(obs, obs[:, self._spaces.achieved_goal])

    def _shortfalls(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """Of the reward, from that at the goal itself."""
        return self._reward(obs, action, self._reached(next_obs)) - self._reward(obs, action, next_obs)

    def _ends(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """By the rule, or else as near to the goal as real steps have always ended."""
        if self._termination and self._trusts_termination:
            return self._termination(obs, action, next_obs)
        if self._ending_shortfall == -math.inf:
            return np.zeros(len(obs), bool)
        return self._shortfalls(obs, action, next_obs) <= self._ending_shortfall

    def state(self) -> State:
        return {"holds": self.holds, "review": [self._reviewed, self._trusts_termination, self._ending_shortfall]}

    def restore(self, state: State) -> None:
        self.holds = state["holds"]
        self._reviewed, self._trusts_termination, self._ending_shortfall = state["review"]
