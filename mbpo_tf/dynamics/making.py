"""A model from its config or from its file, and its file from a model."""

from typing import Any

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.core.parts import make_part, reference_to
from mbpo_tf.core.storage import State
from mbpo_tf.core.transitions import Layout
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.io.files import SavedModel
from mbpo_tf.dynamics.model import Model
from mbpo_tf.envs.spaces import Spaces


def make_model(
    spaces: Spaces,
    config: ModelConfig,
    seed: int = 0,
    source: Any = None,
    pretrained: SavedModel | None = None,
    **offered: Any,
) -> Model:
    """`source` is a user's model, its class or its name. By default it is the file's, or the built-in ensemble."""
    source, kwargs = source or config.cls, config.kwargs
    if pretrained and pretrained.own:
        source, kwargs = source or pretrained.maker, kwargs or pretrained.own["kwargs"]
    offered |= {"config": config, "seed": seed, "spaces": spaces, **spaces.as_gymnasium()}
    model = Model(make_part(source or Ensemble, kwargs, "model", **offered), spaces, seed, config.noise == "calibrated")
    if source:
        model.origin = {"cls": source if isinstance(source, str) else reference_to(source), "kwargs": dict(kwargs)}
        model.maker = source
    if pretrained:
        sample = None
        if pretrained.weights is None and pretrained.sample is not None:
            sample = ReplayBuffer(Layout(spaces.obs_dim, spaces.act_dim), len(pretrained.sample), spaces)
            sample.add(pretrained.sample)
        model.load(pretrained.weights, pretrained.calibration, sample)
        model.masks = lambda: pretrained.masks
    return model


def as_saved(model: Model, task: State, env_steps: int, termination: State | None, sample: Any) -> SavedModel:
    origin = {"own": model.origin, "maker": model.maker, "masks": model.masks()}
    return SavedModel(
        task=task, env_steps=env_steps, termination=termination, sample=sample, **model.fitted(), **origin
    )
