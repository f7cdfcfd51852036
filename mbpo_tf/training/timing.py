"""Time per phase. gtimer's state is global, so only this module touches it."""

import time

import gtimer

from mbpo_tf.storage import State

PHASES = ("collect", "model_fit", "rollouts", "updates", "evaluation", "checkpoint")


class PhaseTimer:
    def __init__(self) -> None:
        self.restore({"epoch": {}, "total": 0.0, "cpu_total": 0.0})

    def stamp(self, phase: str) -> None:
        """Count the time since the last stamp towards `phase`."""
        gtimer.stamp(phase, unique=False)

    def metrics(self) -> dict[str, float]:
        state = self.state()
        epoch = sum(state["epoch"].values())
        return {**state["epoch"], "epoch": epoch, "total": state["total"] + epoch, "cpu_total": state["cpu_total"]}

    def end_epoch(self) -> None:
        self.restore(self.metrics() | {"epoch": {}})

    def state(self) -> State:
        stamped = gtimer.get_times().stamps.cum
        return {
            "epoch": {phase: self._earlier.get(phase, 0.0) + stamped.get(phase, 0.0) for phase in PHASES},
            "total": self._total,
            "cpu_total": time.process_time() - self._cpu_origin,
        }

    def restore(self, state: State) -> None:
        self._earlier: dict[str, float] = state["epoch"]  # this epoch's seconds from before a resume
        self._total: float = state["total"]  # of the epochs that are over
        self._cpu_origin: float = time.process_time() - state["cpu_total"]
        gtimer.reset_root()  # also drops the iterations that gtimer keeps
