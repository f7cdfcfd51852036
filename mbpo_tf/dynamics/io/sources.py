"""Finding and reading the model that someone names, and checking it against a task. No TensorFlow."""

import logging
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import resolve
from mbpo_tf.core.trust import check_trusted
from mbpo_tf.dynamics.io.files import SavedModel, read_model
from mbpo_tf.dynamics.io.importing import USUAL, activation_name, import_original, in_units_of, spelled
from mbpo_tf.dynamics.io.mbrl_lib import import_mbrl_lib
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.runs.folder import RunFolder

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("shipped")
_NUMBERED = re.compile(r"(?:model_(\d+)\.npz|BNN_(\d+)\.mat)")


def find_model(source: str | os.PathLike[str]) -> Path:
    """A file; a folder, for its latest model; `FOLDER:N`, for its model number N; or the name of a shipped one."""
    folder = RunFolder(source)
    if not folder.path.exists() and re.fullmatch(r"[\w-]+", str(source)):
        shipped = sorted(path.stem for path in SHIPPED.glob("*.npz"))
        if str(source) not in shipped:
            raise InputError(
                f"There is no run or dynamics model file at {source}. Check the path, or name a shipped model: "
                f"{', '.join(shipped)}."
            )
        return SHIPPED / f"{source}.npz"
    if not folder.path.exists() and (match := re.fullmatch(r"(.+):(\d+)", str(folder.path))):
        numbered = _numbered(RunFolder(match[1]))
        if int(match[2]) not in numbered:
            remedy = (
                f"It has {', '.join(map(str, sorted(numbered)))}." if numbered else "Train with model.save_every=1."
            )
            raise InputError(f"{match[1]} has no model number {match[2]}. {remedy}")
        return numbered[int(match[2])]
    if folder.path.is_dir() and not folder.model.exists():
        numbered = _numbered(folder)
        latest = [folder.path / "model.pth", *([numbered[max(numbered)]] if numbered else []), folder.path / "BNN.mat"]
        if found := next(filter(Path.is_file, latest), None):
            return found
    return folder.file_of(folder.model, "dynamics model", "model", "dynamics")


def _numbered(folder: RunFolder) -> dict[int, Path]:
    paths = [*folder.path.glob("*"), *folder.numbered_models.glob("*")]
    return {int(match[1] or match[2]): path for path in paths if (match := _NUMBERED.fullmatch(path.name))}


def is_imported(path: Path) -> bool:
    return path.suffix.lower() in (".mat", ".pth", ".pt")


def read_any_model(
    source: str | os.PathLike[str],
    spaces: Spaces | None = None,
    activation: str | None = None,
    predict_delta: bool | None = None,
    normalize: bool | None = None,
) -> SavedModel:
    """The last three are what another project's files may not record. None leaves one to the importer."""
    path = find_model(source)
    switches = {"predict_delta": predict_delta, "normalize": normalize}
    given: dict[str, object] = {name: value for name, value in switches.items() if value is not None}
    if wrong := [name for name, value in given.items() if value not in (True, False)]:
        raise InputError(f"{wrong[0]} is {given[wrong[0]]!r}. Give True or False.")
    if activation is not None:
        given["activation"] = activation_name(activation)
    if is_imported(path):
        is_original = path.suffix.lower() == ".mat"
        return in_units_of(
            import_original(path, given) if is_original else import_mbrl_lib(path, spaces, given), spaces
        )
    model = read_model(path)
    stored = {name: getattr(model.shape, name) for name in USUAL}
    if any(given.get(name, value) != value for name, value in stored.items()):
        raise InputError(f"{path} records its own {spelled(stored)}. Leave out the options for imported models.")
    return in_units_of(model, spaces)


def with_maker(model: SavedModel, source: object, trust: Iterable[str], given: Any = None) -> SavedModel:
    """A user's model with its class: the one that is given, or else the one that the file names, if that is trusted."""
    if given is not None and not model.own:
        raise InputError(f"{source} holds the built-in ensemble, and not a model of your own. Drop one of the two.")
    if not model.own or (given is None and model.maker is not None):
        return model
    if given is not None:  # the user answers for it, and may have changed it on purpose
        return model._replace(maker=given, own=model.own | {"probe": None})
    module, _, name = model.own["cls"].partition(":")
    if "." in name or "<" in name or (module == "__main__" and not hasattr(sys.modules[module], name)):
        raise InputError(
            f"{source} holds a {name}, which was defined in a script, a class or a function, and cannot be imported. "
            "Give it as model=, dynamics= or model.cls."
        )
    check_trusted({"model": {key: model.own[key] for key in ("cls", "kwargs")}}, source, trust)
    return model._replace(maker=resolve(model.own["cls"], str(source)))


def check_fit(model: SavedModel, task_name: str, spaces: Spaces) -> None:
    shape = model.shape
    if (shape.obs_dim, shape.act_dim, shape.history) != (spaces.obs_dim, spaces.act_dim, spaces.history):
        own_task = f"of {model.task['name']} " if model.task else ""
        same_task = model.task and model.task["spaces"]["full_obs_dim"] == spaces.full_obs_dim
        raise InputError(
            f"The model {own_task}has {shape.obs_dim} observations and {shape.act_dim} actions, but {task_name} has "
            f"{spaces.obs_dim} and {spaces.act_dim}. "
            + (
                "Set env.observations as it was for the model, and env.history too."
                if same_task
                else "Use a model of this task."
            )
        )
    if model.task:
        own = Spaces.from_state(model.task["spaces"])
        if own.action_repeat != spaces.action_repeat:
            raise InputError(f"The model is of other steps than this run's. Set env.action_repeat={own.action_repeat}.")
        if not own.has_bounds_of(spaces):
            raise InputError(
                f"The model's actions run from {own.action_low} to {own.action_high}, but those of {task_name} from "
                f"{spaces.action_low} to {spaces.action_high}. Fit it again with this task."
            )
    if model.task and model.task["name"] != task_name:
        logger.warning(
            f"The model is of {model.task['name']}, not {task_name}. "
            "Equal sizes do not mean equal dynamics or rewards; mbpo eval-model shows how well it fits."
        )
