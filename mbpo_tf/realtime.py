"""Keeping a control loop on time: learning on another thread, and no long pauses from Python itself."""

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.policies.actors import Actor

# How long the control thread waits for the interpreter's lock. Python's own 5 ms would be paid several times a step.
SWITCH_SECONDS = 1e-4
IDLE_SECONDS = 0.02


@contextmanager
def short_pauses() -> Iterator[None]:
    """A full garbage collection with TensorFlow loaded takes several control periods, so old objects sit it out."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


class Background:
    """The two threads share only a queue of transitions, and a NumPy copy of the policy that is replaced whole."""

    def __init__(self, slices: Callable[[], Iterator[str]], explorer: Callable[[], Actor], real: ReplayBuffer) -> None:
        self._slices, self._explorer, self._real = slices, explorer, real
        self.actor = explorer()
        self._arrived: deque[np.ndarray] = deque()
        self._leave = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaving waits for the slice of work in hand, and raises what the learning thread raised."""
        try:
            with short_pauses(), ThreadPoolExecutor(1, "mbpo-learning") as pool:
                self._learning = pool.submit(self._learn)
                try:
                    yield
                finally:
                    self._leave.set()
        finally:
            self._store_arrived()
        self._learning.result()

    def add(self, transition: np.ndarray) -> None:
        self._arrived.append(transition)

    def _learn(self) -> None:
        while not self._leave.is_set():
            self._store_arrived()
            for _ in self._slices():
                self.actor = self._explorer()
                if self._leave.is_set():
                    return
                self._store_arrived()
            self._leave.wait(IDLE_SECONDS)

    def _store_arrived(self) -> None:
        while self._arrived:
            self._real.add(self._arrived.popleft())
