"""Which of the shipped YAML files make up a preset."""

import re
from pathlib import Path
from typing import Any

from mbpo_tf.config.yaml_text import read_yaml

PRESETS = ("paper", "debug")

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def algorithm_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "algos").glob("*.yaml"))


def preset_layers(preset: str, algo: str, env_id: str | None) -> list[dict[str, Any]]:
    """The layers of a preset, earliest first. A task with no file of its own keeps the schema's defaults."""
    task = re.sub(r"-v\d+$", "", env_id or "")
    files = [path for path in (CONFIGS / "paper").glob("*.yaml") if path.stem == task]
    if preset == "debug":
        files.append(CONFIGS / "debug.yaml")
    return [read_yaml(path) for path in (*files, CONFIGS / "algos" / f"{algo}.yaml")]
