"""Fitting a model once, to the real rows of a run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mbpo_tf.config.loading import load_config
from mbpo_tf.config.schema import ModelConfig
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.errors import InputError, NonFiniteError, TrainingError
from mbpo_tf.experiment.model_sources import check_fit, read_any_model
from mbpo_tf.experiment.resources import check_memory, default_threads, memory_need
from mbpo_tf.training.checkpoints import read_checkpoint, read_real_pool
from mbpo_tf.training.run_folder import RunFolder

# A run's limits suit one refit among hundreds; a single fit goes on until early stopping ends it.
_ONE_WHOLE_FIT = [
    f"model.{key}={ModelConfig.model_fields[key].default or 'null'}"
    for key in ("max_steps", "max_seconds", "patience", "load")
] + ["model.freeze=false"]


def fit_to_run(run: str, out: Path, overrides: Sequence[str], on_pass: Callable[[int, float], None]) -> dict[str, Any]:
    """Write the model to `out` and return the fit's metrics. The sizes are the run's own unless overridden."""
    folder = RunFolder.existing(run)
    config = load_config(folder.config, [*_ONE_WHOLE_FIT, "threads=null", *overrides])
    state = read_checkpoint(folder.checkpoint)
    if state is None or state["collector"]["env_steps"] < 2:
        raise InputError(f"The run in {folder.path} has saved no data yet. Let it finish its first epoch.")
    spaces = Spaces.from_state(state["task"]["spaces"])
    layout = RowLayout(spaces.obs_dim, spaces.act_dim)
    check_memory(memory_need(config, layout, fits_model=True)._replace(model_pool=0))
    pool = read_real_pool(folder.checkpoint, state, layout)
    pretrained = read_any_model(config.model.load, spaces) if config.model.load else None
    if pretrained:
        check_fit(pretrained, state["task"]["name"], spaces)

    from mbpo_tf.dynamics.files import SavedModel
    from mbpo_tf.experiment.building import build_fitter
    from mbpo_tf.networks.backend import use_threads

    use_threads(config.threads or default_threads())
    fitter = build_fitter(config, layout, pretrained)
    try:
        while not (metrics := fitter.advance(pool)):
            if fitter.progress and fitter.progress.steps_in_pass == 0:
                on_pass(fitter.progress.passes, float(fitter.progress.best_errors.mean()))
    except NonFiniteError as error:
        raise TrainingError(
            f"{error} became non-finite. Lower model.lr, or set model.normalize_targets=true."
        ) from None
    termination = (state.get("imagination") or {}).get("terminal_model")
    SavedModel(fitter.ensemble.state(), state["task"], len(pool), termination).write(out)
    return {"rows": len(pool), **metrics}
