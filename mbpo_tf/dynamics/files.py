"""The dynamics model file, which rebuilds the ensemble alone."""

from pathlib import Path

from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.storage import ArchiveFormat, State

MODEL_FILE = ArchiveFormat("dynamics model", version=1)


def save_model(path: Path, ensemble: Ensemble, task: State, env_steps: int) -> None:
    MODEL_FILE.write(path, {"ensemble": ensemble.state(), "task": task, "env_steps": env_steps})
