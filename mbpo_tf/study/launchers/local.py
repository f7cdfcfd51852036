"""Runs as processes on this machine."""

from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.study.launchers.process import RunProcess


class LocalLauncher:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._waiting: list[Path] = []
        self._running: list[RunProcess] = []

    def start(self, runs: Sequence[Path]) -> None:
        self._waiting = list(runs)

    def poll(self) -> bool:
        for process in [process for process in self._running if not process.is_running()]:
            process.wait()
            self._running.remove(process)
        while self._waiting and len(self._running) < self._workers:
            self._running.append(RunProcess(self._waiting.pop(0), Path.cwd()))
        return bool(self._running)

    def stop(self) -> None:
        for process in self._running:
            process.ask_to_stop()
        for process in self._running:
            process.stop()
