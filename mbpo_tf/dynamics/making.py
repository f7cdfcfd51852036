"""A model from its config or from its file, and its file from a model."""

from typing import Any

import numpy as np

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import is_maker, make_part, reference_to
from mbpo_tf.core.storage import State
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.model import Model
from mbpo_tf.envs.spaces import Spaces

# The keys of the `model` section that a stored model's weights depend on.
SIZES = {"num_networks", "hidden_dim", "hidden_layers", "residual", "predict_delta"}
PROBED_ROWS = 16


def make_model(
    spaces: Spaces,
    config: ModelConfig,
    seed: int = 0,
    source: Any = None,
    pretrained: SavedModel | None = None,
    **offered: Any,
) -> Model:
    """`source` is a user's model, its class or its name. By default it is the file's, or the built-in ensemble."""
    source, kwargs, own_seed = config.cls if source is None else source, config.kwargs, seed
    if pretrained and (own := pretrained.own):  # it is made as it was, since its weights may rest on any of these
        source = pretrained.maker if source is None else source
        kwargs = own["kwargs"] | kwargs if isinstance(source, str) or is_maker(source) else kwargs
        config, own_seed = config.model_copy(update={key: own["sizes"][key] for key in SIZES}), own["seed"]
    offered |= {"config": config, "seed": own_seed, "spaces": spaces, **spaces.as_gymnasium()}
    made = make_part(Ensemble if source is None else source, kwargs, "model", **offered)
    model = Model(made, spaces, seed, config.noise == "calibrated")
    if source is not None:
        model.maker, name = source, reference_to(source)
        model.origin = {
            "cls": name,
            "kwargs": dict(kwargs),
            "seed": own_seed,
            "sizes": config.model_dump(include=SIZES),
        }
    if pretrained:
        model.predictor.hide(pretrained.hidden_goal)
        rows = pretrained.sample if pretrained.weights is None else None  # to fit it again on
        sample = None if rows is None else ReplayBuffer.holding(rows, spaces)
        model.load(pretrained.weights, pretrained.calibration, sample)
        model.masks = lambda: pretrained.masks
        if pretrained.own and pretrained.own["probe"] is not None:
            _check_probe(model, pretrained.sample, pretrained.own["probe"])
    return model


def as_saved(model: Model, task: State, env_steps: int, termination: State | None, sample: Any) -> SavedModel:
    task = task | {"spaces": task["spaces"] | {"goal": model.predictor.hidden_goal}}
    fitted, own = model.fitted(), model.origin
    if own:
        own = own | {"probe": None if fitted["weights"] is None or sample is None else _probe(model, sample)[0]}
    origin = {"own": own, "maker": model.maker, "masks": model.masks()}
    return SavedModel(task=task, env_steps=env_steps, termination=termination, sample=sample, **fitted, **origin)


def _probe(model: Model, sample: Any) -> tuple[np.ndarray, np.ndarray]:
    """A few predictions, and how far another machine's may be from them."""
    real = model.spaces.layout.split(sample[:PROBED_ROWS])
    (outcomes,), _ = model.predictor.predict([0], real.obs, real.action)
    changes = outcomes - np.pad(real.obs[:, : model.spaces.frame_dim], [(0, 0), (1, 0)])
    return outcomes, np.nan_to_num(1e-2 * abs(changes).max(axis=0) + 1e-5 * abs(outcomes).max(axis=0))


def _check_probe(model: Model, sample: Any, stored: np.ndarray) -> None:
    """A file cannot tell what an object from Python was made with, or what its state leaves out."""
    outcomes, tolerance = _probe(model, sample)
    if outcomes.shape != np.shape(stored) or not np.allclose(outcomes, stored, 0, tolerance, equal_nan=True):
        raise InputError(
            f"{model.predictor.name} does not predict as it did when it was saved. Its code has changed, it was made "
            "with other arguments, or its state leaves something out. "
            "Give the right one as model=, dynamics= or model.cls."
        )
