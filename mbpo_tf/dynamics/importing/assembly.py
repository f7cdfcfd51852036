"""What the importers share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mbpo_tf.dynamics.files import EnsembleShape, SavedModel, check_ensemble
from mbpo_tf.errors import InputError, one_line

MAX_FILE_BYTES = 2**30


@contextmanager
def importing(path: Path, layout: str) -> Iterator[None]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for an imported model. Check the path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # other projects' readers raise all sorts on a cut file
        raise InputError(
            f"{path} is damaged, or is not {layout} ({one_line(error)}). Copy it again, or fit one with mbpo fit-model."
        ) from error


def assemble(
    mean: np.ndarray,
    std: np.ndarray,
    layers: Sequence[tuple[np.ndarray, np.ndarray]],
    log_variance_bounds: tuple[np.ndarray, np.ndarray],
    elites: Sequence[int] | None,
    activation: str = "swish",
) -> SavedModel:
    """From kernels and biases whose targets are [r, s′ − s], and whose actions are in [-1, 1]."""
    low, high = (np.ravel(bound) for bound in log_variance_bounds)
    members, inputs, width = layers[0][0].shape
    obs_dim = len(low) - 1
    shape = EnsembleShape(obs_dim, inputs - obs_dim, members, width, len(layers) - 1, True, activation, False)
    parts = {
        "inputs": {"mean": np.ravel(mean), "std": np.ravel(std)},
        "targets": {"mean": np.zeros(len(low)), "std": np.ones(len(low))},
        "bounds": {"min_log_variance": low, "max_log_variance": high},
        "network": {
            f"{name}_{index}": array
            for index, layer in enumerate(layers)
            for name, array in zip(("kernel", "bias"), layer, strict=True)
        },
    }
    ensemble = {
        "shape": asdict(shape),
        "elites": np.arange(members) if elites is None else np.array(elites, dtype=np.int64),
        **{part: {name: np.array(a, np.float32) for name, a in arrays.items()} for part, arrays in parts.items()},
    }
    check_ensemble(ensemble)
    return SavedModel(ensemble, task=None, env_steps=None)
