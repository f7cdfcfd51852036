"""The rounds of a refit and its rollouts, and when their results reach the agent."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from mbpo_tf.agents.agent import Agent
from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.schema import Config
from mbpo_tf.core.storage import State
from mbpo_tf.dynamics.refits import LearnedModel, real_ratio
from mbpo_tf.exploration import Exploration, usual_reward
from mbpo_tf.head_start import HeadStart
from mbpo_tf.rollouts import Rollouts
from mbpo_tf.runs.metrics import Metrics
from mbpo_tf.trial import hold_trial


class Imagination:
    """Under `model.overlap`, the agent has copies of the model and of its pool, which get each round's results when the
    next round begins. A second thread can then do the round, and the numbers are the same with it or without."""

    def __init__(
        self,
        config: Config,
        model: LearnedModel,
        rollouts: Rollouts,
        agent: Agent,
        real: ReplayBuffer,
        exploration: Exploration,
    ) -> None:
        self._model, self._rollouts, self._agent, self._real, self._config = model, rollouts, agent, real, config
        self._exploration = exploration
        self.head_start = HeadStart(config, agent, rollouts, model, real)
        self.pool = rollouts.pool.copy(room=rollouts.pool.capacity) if model.is_copied else rollouts.pool
        self.metrics: Metrics = {}
        """Of the latest round that has reached the agent."""
        self._rounds, self._is_behind = 0, False
        # A user's code need not be safe on two threads.
        has_own_functions = config.env.objective or config.env.cost or ":" in config.env.reward + config.env.termination
        has_own_functions = has_own_functions or bool(model.env.model.spaces.goal)
        is_ours = model.is_copied and rollouts.own_rule is None and agent.has_policy_file and not has_own_functions
        self._has_thread, self._is_compiled = config.fits_on_a_thread and is_ours, False
        self._running: Future[object] | None = None

    def catch_up(self, clock: int, has_new_data: bool, step_limit: float | None = None) -> Iterator[str]:
        """Do the round that is due, or the rest of it. `clock` counts offline updates and steps since the warm-up,
        and `step_limit` is the share of `cost_limit` that falls to one step."""
        if clock != self._rounds * self._config.model.train_freq:
            return
        if self._is_behind:
            self._deliver(step_limit)
            yield "rollouts"
        if self._model.is_due(clock) and not self._model.newest.model.is_fitting:
            self._model.review(self._real)
            self.head_start.before_refit()
        is_on_thread = self._has_thread and self._is_compiled
        work = self._round(self._real.copy() if is_on_thread else self._real, clock, has_new_data)
        if is_on_thread:
            threads = ThreadPoolExecutor(1, "mbpo-fitting")
            self._running = threads.submit(lambda: list(work))
            threads.shutdown(wait=False)
        else:
            yield from work
            self._is_compiled = self.fits < self._model.newest.model.fits
        self._rounds, self._is_behind = self._rounds + 1, True
        # Until its first fit has come, the agent has no model worth learning in meanwhile.
        if not (self._model.is_copied and self.fits):
            self._deliver(step_limit)
            yield "rollouts"

    def _round(self, real: ReplayBuffer, clock: int, has_new_data: bool) -> Iterator[str]:
        model, rollouts, epoch = self._model, self._rollouts, clock // self._config.epoch_length
        policy = self._agent.explorer().act if model.is_copied else self._agent.sample_actions

        def work() -> Iterator[str]:
            if model.is_due(clock):
                yield from model.refit(real, has_new_data)
            if rollouts.is_due(clock):
                yield from rollouts.branch(policy, real, epoch)

        return work()

    def wait(self) -> None:
        """For the other thread, after which the model and the rollouts may be read."""
        if running := self._running:
            running.result()
            self._running = None

    def _deliver(self, step_limit: float | None) -> None:
        self.wait()
        self._model.deliver(len(self._real))
        if self._model.is_copied:
            self.pool.copy_from(self._rollouts.pool)
        self.metrics = self._model.metrics | self._rollouts.metrics
        self.metrics["real_ratio"] = self.real_ratio
        if inside := self._model.differentiable:
            inside.step_limit.assign(step_limit or 0)
            self._exploration.review(self._real)
            if curiosity := self._exploration.curiosity(self._real):
                self.metrics["curiosity"] = curiosity
                curiosity *= usual_reward(self._real.layout.split(self._real.rows()).reward)
            inside.set_curiosity(curiosity)
        if controller := self._exploration.controller:
            change_cost = self._config.env.action_change_cost
            hold_trial(controller, self._agent.explorer(), self._model, self._real, step_limit, change_cost)
        self._is_behind = False

    @property
    def fits(self) -> int:
        """Those that have reached the agent."""
        return self._model.delivered_fits

    @property
    def real_ratio(self) -> float:
        return real_ratio(self._config.rollout, self.metrics.get("smoothed_error"))

    def state(self) -> State:
        self.wait()
        newest = self._rollouts.pool
        return {
            "model": self._model.state(),
            "rollouts": self._rollouts.state(),
            "rounds": self._rounds,
            "is_behind": self._is_behind,
            "metrics": dict(self.metrics),
            "undelivered": {"first": newest.first, "rows": newest.rows(self.pool.end), "capacity": newest.capacity},
        }

    def restore(self, state: State) -> None:
        """The agent's pool must be refilled first."""
        self._model.restore(state["model"], self._real)
        self._rollouts.restore(state["rollouts"])
        self._rounds, self._is_behind = state["rounds"], state["is_behind"]
        self.metrics = dict(state["metrics"])
        if self._model.is_copied:
            newest, undelivered = self._rollouts.pool, state["undelivered"]
            newest.copy_from(self.pool)
            if undelivered:
                newest.set_capacity(undelivered["capacity"])
                if undelivered["first"] > newest.end:
                    newest.restart_at(undelivered["first"])
                newest.add(undelivered["rows"])
                newest.forget_before(undelivered["first"])
