"""The work of a refit point: score the model, refit it, and branch rollouts into the model pool."""

from collections import Counter

from mbpo_tf.agents.interface import Agent
from mbpo_tf.config.schema import Config
from mbpo_tf.data.pool import Pool
from mbpo_tf.dynamics.fitting import Fitter
from mbpo_tf.dynamics.model_env import ModelEnv
from mbpo_tf.errors import NonFiniteError
from mbpo_tf.seeding import Stream, generator
from mbpo_tf.storage import State
from mbpo_tf.training.rollouts import roll_out, start_positions
from mbpo_tf.training.schedule import model_pool_capacity, rollout_length

# Long rollouts go in slices of start states, each about a second's work, so that a run can stop between them.
ROWS_PER_SLICE = 250_000


class Imagination:
    """While `is_due(t)`, call `advance(t)`. Its state can be saved between any two calls."""

    def __init__(self, config: Config, model: ModelEnv, fitter: Fitter, agent: Agent, real: Pool, pool: Pool) -> None:
        self.model = model
        self.fitter = fitter
        self.pool = pool
        self.metrics: dict[str, float] = {}  # of the latest refit point
        self._config = config
        self._agent = agent
        self._real = real
        self._points_done = 0
        self._phase = "score"
        self._fitted_rows = 0  # the real pool's end at the last fit
        self._rollouts: Counter[str] = Counter()

    def is_due(self, t: int) -> bool:
        return t == self._points_done * self._config.model.train_freq

    def advance(self, t: int) -> str:
        """Do the next slice of work. Returns the timed phase that it belongs to."""
        if self._phase == "roll_out":
            self._roll_out(t // self._config.epoch_length)
            return "rollouts"
        if self._phase == "score":
            self._score_fresh_rows()
            self._phase = "roll_out" if self._points_done % self._config.model.fit_every else "fit"
        elif fit_metrics := self.fitter.advance(self._real):
            self.metrics |= fit_metrics
            self._fitted_rows = self._real.end
            self._phase = "roll_out"
        return "model_fit"

    def _score_fresh_rows(self) -> None:
        """The holdout is redrawn from rows that earlier refits trained on. These rows are really new."""
        if not self.fitter.fits:
            return
        ensemble = self.model.ensemble
        fresh = self._real.layout.split(self._real.rows(start=self._fitted_rows))
        self.metrics["fresh_mse"] = float(ensemble.squared_errors(ensemble.elites, fresh).mean())

    def _roll_out(self, epoch: int) -> None:
        config, point, done = self._config, self._points_done, self._rollouts["started"]
        length = rollout_length(config.rollout.schedule, epoch)
        self.pool.set_capacity(model_pool_capacity(config, length))

        starts = start_positions(config.rollout, len(self._real), generator(config.seed, Stream.ROLLOUT_STARTS, point))
        obs = self._real.layout.split(self._real.take(starts[done:][: max(ROWS_PER_SLICE // length, 1)])).obs
        rng = generator(config.seed, Stream.ROLLOUT_NOISE, point, done)
        counts = roll_out(self.model, self._agent, obs, length, config.rollout, rng, into=self.pool)
        self._rollouts.update(counts, started=len(obs))
        if self._rollouts["started"] == len(starts):
            self._finish_point(length)

    def _finish_point(self, length: int) -> None:
        counts = self._rollouts
        if not counts["stored"]:
            raise NonFiniteError("every imagined row")
        self.metrics |= {
            "rollout_length": length,
            "mean_rollout_length": counts["stored"] / counts["started"],
            "non_finite_rows": self.metrics.get("non_finite_rows", 0) + counts["non_finite"],
        }
        self._points_done += 1
        self._phase = "score"
        self._rollouts = Counter()

    def state(self) -> State:
        return {
            "ensemble": self.model.ensemble.state(),
            "fitter": self.fitter.state(),
            "metrics": dict(self.metrics),
            "points_done": self._points_done,
            "phase": self._phase,
            "fitted_rows": self._fitted_rows,
            "rollouts": dict(self._rollouts),
        }

    def restore(self, state: State) -> None:
        self.model.ensemble.restore(state["ensemble"])
        self.fitter.restore(state["fitter"])
        self.metrics = state["metrics"]
        self._points_done, self._phase, self._fitted_rows = state["points_done"], state["phase"], state["fitted_rows"]
        self._rollouts = Counter(state["rollouts"])
