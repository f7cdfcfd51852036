"""Fitting a model once, to the real transitions of a run or a dataset."""

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from rich.console import Console
from rich.progress import Progress

from mbpo_tf.buffers import ReplayBuffer
from mbpo_tf.config.loading import dotted_overrides, load_config, revise
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schedule import refits_worth
from mbpo_tf.config.schema import Config, EnvConfig
from mbpo_tf.core.errors import InputError, NonFiniteError, TrainingError
from mbpo_tf.core.storage import State
from mbpo_tf.core.trust import check_trusted, with_named
from mbpo_tf.datasets.loading import Source, read_dataset, source_name, spaces_of
from mbpo_tf.datasets.preparation import labelled_rows
from mbpo_tf.datasets.readers.own import check_has_rows
from mbpo_tf.dynamics.dynamics import Dynamics
from mbpo_tf.dynamics.io.files import SavedModel, sample_of
from mbpo_tf.dynamics.io.importing import check_against
from mbpo_tf.dynamics.io.loading import Pretrained
from mbpo_tf.dynamics.io.sources import check_fit, read_any_model, with_maker
from mbpo_tf.dynamics.splits import seen_first
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.rules import Rule, Rules, choose_objective, choose_rules, explains_rewards, relabelled
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.runs.checkpoints import read_checkpoint, read_real_pool
from mbpo_tf.runs.folder import RunFolder
from mbpo_tf.runs.resources import check_memory, default_threads, memory_need

if TYPE_CHECKING:
    from mbpo_tf.dynamics.model import Model

logger = logging.getLogger(__name__)

# A run's limits suit one refit among hundreds; a single fit goes on until early stopping ends it.
_ONE_WHOLE_FIT = {key: ModelConfig.model_fields[key].default for key in ("max_steps", "max_seconds", "patience")}
_FRESH = {"model.load": None, "model.freeze": False, "threads": None}


class _Material(NamedTuple):
    """What a fit starts from."""

    config: Config
    data: ReplayBuffer
    task: State
    termination: Rule | None = None
    """The task's own rule, if one is known."""
    learned_termination: State | None = None
    masks: State | None = None


class Fit(NamedTuple):
    saved: SavedModel
    metrics: dict[str, Any]
    model: "Model"


def fit_dynamics(
    data: Source,
    env: str | gym.Env | None = None,
    *,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    trust: Iterable[str] = (),
    model: Any = None,
) -> Dynamics:
    """Fit a model to logged transitions, by the `lookahead` preset's recipe.

    Args:
        data: A dataset's path, a loaded dataset, a dict of arrays under D4RL's keys, or a run, whose own recipe is
            then used.
        env: An id or a live environment, which gives the action bounds. Without one, they come from the data.
        overrides: Config keys as for `load_config`, such as `{"model.hidden_dim": 64, "seed": 1}`.
        trust: The modules that a run may import to make its task, as for `load_dynamics`.
        model: Your own `DynamicsModel` or its class, in place of `model.cls` or the ensemble.

    Returns:
        The model. `.save(path)` keeps it, and `load_config(load_model=path)` then gives a run a head start from it.
    """
    saved, _, fitted = fit_model(data, env, overrides, model, trust)
    with tempfile.TemporaryDirectory() as folder:
        saved.write(path := Path(folder, "model.npz"))
        opened = Pretrained(
            path, None if isinstance(env, str) else env, with_named(trust, {"env.id": env}), saved.maker
        )
    opened.model, opened.saved = fitted, opened.saved._replace(own=saved.own)
    return opened.dynamics()


def fit_model(
    source: Source,
    env: str | gym.Env | None,
    overrides: Mapping[str, Any] | Iterable[str],
    own: Any = None,
    trust: Iterable[str] = (),
) -> Fit:
    asked = dotted_overrides(overrides)
    if isinstance(source, str | os.PathLike) and RunFolder(source).holds_run():
        material = _from_run(source, _FRESH | asked)
        if isinstance(env, str) and env != material.config.env.id:
            raise InputError(f"The run in {source} is of {material.task['name']}, not {env}. Leave out --env.")
    else:
        material = _from_dataset(source, env, asked)
    model = material.config.model
    limits = dict(_ONE_WHOLE_FIT)
    if model.anneal_lr and model.max_steps:
        steps = model.max_steps * refits_worth(model, len(material.data))
        limits = {"max_steps": steps, "max_seconds": None, "recent_share": 0}
    config = revise(material.config, {f"model.{key}": value for key, value in limits.items()} | asked)
    material = material._replace(config=config)
    # A run's transitions have its own objective's rewards already, so that one's module is not imported.
    trust = with_named(trust, asked)
    check_trusted({"model": config.model.model_dump() if own is None else {}}, source_name(source), trust)
    return _fit(_for_objective(material) if "env.objective" in asked else material, own, trust)


def _for_objective(material: _Material) -> _Material:
    config, data, task, *_ = material
    if not (objective := choose_objective(config.env.objective, Spaces.from_state(task["spaces"]))):
        return material
    rows = relabelled(data.complete_rows(), data.layout, objective)
    data = ReplayBuffer(data.layout, len(rows))
    data.add(rows)
    env = task["env"] and task["env"] | {"objective": config.env.objective}
    return material._replace(data=data, task=task | {"env": env})


def _from_run(run: str | os.PathLike[str], overrides: Mapping[str, Any]) -> _Material:
    folder = RunFolder.existing(run)
    config = folder.read_config(overrides)
    state = check_has_rows(folder, read_checkpoint(folder.checkpoint))
    if state["env_steps"] < 2:
        raise InputError(f"The run in {folder.path} has saved only one transition. Let it finish its first epoch.")
    spaces = Spaces.from_state(state["task"]["spaces"]).with_exogenous(config.env.exogenous)
    task = state["task"] | {"spaces": spaces.state()}
    layout = spaces.layout
    check_memory(memory_need(config, layout, fits_model=True)._replace(model_pool=0))
    data = read_real_pool(folder.checkpoint, state, layout)
    rules = state["imagination"]["model"]["rules"] if "imagination" in state else {}
    if "reward" in rules.get("overruled", ()) or not state.get("hindsight", {}).get("holds"):
        task = task | {"spaces": task["spaces"] | {"goal": []}}
    return _Material(config, data, task, None, rules.get("terminal_model"), state.get("masks", {}).get("arrays"))


def _from_dataset(source: Source, env: str | gym.Env | None, overrides: Mapping[str, Any]) -> _Material:
    config = load_config(None, overrides, env=env if isinstance(env, str) else None)
    with ExitStack() as stack:
        task = None if isinstance(env, str | None) else Task(env, config.env.observations)
        if config.env.id is not None:
            task = make_task(config.env)
            stack.callback(task.close)
        # The ensemble sees the same rows whichever way an episode ended, so a file is not refused for not telling.
        can_tell = config.dataset.ends or (task and task.time_limit)
        loaded = read_dataset(source, task, config.dataset.model_copy(update={} if can_tell else {"ends": "timeout"}))
        single, real = spaces_of(loaded, task), loaded.dataset.next_is_real
        spaces = single.with_history(config.env.history).with_exogenous(config.env.exogenous)
        rules = choose_rules(EnvConfig(), spaces, task)
    layout, count = spaces.layout, len(real)
    if real.sum() < 2:
        raise InputError(
            f"{source_name(source)} has fewer than 2 transitions with a real next observation. Give more data."
        )
    sized = config.model_copy(update={"steps": count, "real_pool_size": count})
    check_memory(memory_need(sized, layout, fits_model=True)._replace(model_pool=0))
    data = ReplayBuffer(layout, count)
    data.preload(labelled_rows(loaded.dataset, single, config.env, source_name(source)), np.flatnonzero(~real))
    if spaces.goal and not explains_rewards(rules, layout.split(data.complete_rows())):
        spaces = replace(spaces, goal=())
    name = task.name if task else loaded.origin.task_name or Path(source_name(source)).name
    return _Material(
        config,
        data,
        {"name": name, "env": config.env.model_dump() if config.env.id else None, "spaces": spaces.state()},
        rules.termination,
    )


def _fit(material: _Material, own: Any, trust: Iterable[str]) -> Fit:
    config, data, task, rule, termination, masks = material
    spaces = Spaces.from_state(task["spaces"])
    pretrained, new = None, len(data)
    if config.model.load:
        pretrained = read_any_model(config.model.load, spaces, **config.model.imported.model_dump())
        pretrained = with_maker(pretrained, config.model.load, trust, config.model.cls if own is None else own)
        check_fit(pretrained, task["name"], spaces)
        if pretrained.task is None:
            check_against(pretrained.weights, data.layout.split(data.complete_rows()))
        data, new = seen_first(data, pretrained)

    from mbpo_tf.dynamics.making import as_saved, make_model
    from mbpo_tf.dynamics.ruled_model import RuledModel
    from mbpo_tf.nn.backend import compiling, use_device, use_threads

    use_threads(config.threads or default_threads())
    use_device(config.device)
    data.spaces = spaces
    with compiling(config.jit):
        options = {"gradient_norms": config.log.gradient_norms, "is_fitted_once": True}
        model = make_model(spaces, config.model, config.seed, own, pretrained, **options)
        ruled = RuledModel(model, Rules(rule, None), config.seed)
    if masks:
        model.masks = lambda: masks
    earlier_steps = (pretrained.env_steps or 0) if pretrained else 0
    if new < min(len(data), max(config.model.train_freq, 2)):
        logger.warning(
            f"{config.model.load} has trained on all but {new} of these transitions, which leaves too few to hold out, "
            "so the fit starts afresh."
        )
        model.start_afresh(keeps_weights=False)
        earlier_steps, new = 0, len(data)
    try:
        with Progress(console=Console(stderr=True)) as bar:
            fitting = bar.add_task(f"Fitting to {len(data):,} transitions", total=None)
            while (
                metrics := model.advance(data, lambda done: bar.update(fitting, total=done and 1, completed=done))
            ) is None:
                pass
            bar.update(fitting, total=1, completed=1)
    except NonFiniteError as error:
        raise TrainingError(
            f"{error} became non-finite. Lower model.lr, or set model.normalize_targets=true."
        ) from None
    if termination is None:
        ruled.audit(data.layout.split(data.complete_rows()))
        ruled.fit_rules(data, 0)
        termination = ruled.state()["terminal_model"]
    saved = as_saved(model, task, earlier_steps + new, termination, sample_of(data))
    return Fit(saved, {"transitions": len(data), **metrics}, model)
