"""`model.overlap`: the agent learns on in its own copy of the ensemble, while another thread refits the original."""

from concurrent.futures import Future, ThreadPoolExecutor

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.fitting import EnsembleTrainer
from mbpo_tf.storage import State

# Saving waits for the other thread, so only refits of a few seconds go there.
MOST_STEPS_ON_A_THREAD = 1000


class OverlappedTrainer:
    """A refit reaches the copy at `deliver`, whichever thread did it, so the thread count changes no result."""

    def __init__(self, trainer: EnsembleTrainer, has_thread: bool) -> None:
        self.ensemble = Ensemble.from_state(trainer.ensemble.state())
        self.fits = 0
        """Those delivered."""
        self._trainer, self._has_thread = trainer, has_thread
        self._is_compiled = False
        self._running: Future[dict[str, float]] | None = None
        self._undelivered: dict[str, float] | None = None

    @property
    def is_settled(self) -> bool:
        return self.fits > 0 or self._trainer.is_settled

    @property
    def is_behind(self) -> bool:
        return bool(self._running or self._undelivered)

    def advance(self, buffer: ReplayBuffer) -> dict[str, float] | None:
        """Like the trainer's, but the refit's metrics are kept for `deliver`."""
        if self._has_thread and self._is_compiled:
            threads = ThreadPoolExecutor(1, "mbpo-fitting")
            self._running = threads.submit(self._whole_refit, buffer.copy())
            threads.shutdown(wait=False)
            return {}
        self._undelivered = self._trainer.advance(buffer)
        self._is_compiled = self._undelivered is not None
        return {} if self._undelivered else None

    def _whole_refit(self, buffer: ReplayBuffer) -> dict[str, float]:
        while (metrics := self._trainer.advance(buffer)) is None:
            pass
        return metrics

    def deliver(self) -> dict[str, float]:
        """Bring the copy up to date. Returns the metrics of the refit that it lacked, if any."""
        self._wait()
        self.ensemble.restore(self._trainer.ensemble.state())
        metrics, self._undelivered, self.fits = self._undelivered, None, self._trainer.fits
        return metrics or {}

    def _wait(self) -> None:
        if self._running:
            self._undelivered, self._running = self._running.result(), None

    def state(self) -> State:
        self._wait()
        copy = {"ensemble": self.ensemble.state(), "fits": self.fits, "undelivered": self._undelivered}
        return self._trainer.state() | {"copy": copy}

    def restore(self, state: State) -> None:
        self._trainer.restore(state)
        self.ensemble.restore(state["copy"]["ensemble"])
        self.fits, self._undelivered = state["copy"]["fits"], state["copy"]["undelivered"]
