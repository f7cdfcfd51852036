"""The evaluation curves of our own runs, in `shipped_seeds.json`, and how a user's run compares with them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mbpo_tf.config.readers import is_read
from mbpo_tf.config.schema import Config
from mbpo_tf.storage import write_text
from mbpo_tf.study.report.entries import Entry
from mbpo_tf.study.report.settings import MAX_LABEL_KEYS, identity, printable, settings_of, value_text
from mbpo_tf.study.report.statistics import MIN_SEEDS

SHIPPED_FILE = Path(__file__).with_name("shipped_seeds.json")
DECIMALS = 1
_DEFAULTS = settings_of(Config())


@dataclass(frozen=True)
class ShippedSeeds:
    """The seeds of one task, algorithm and preset."""

    task: str
    settings: dict[str, Any]
    """Without `steps`: a longer run passes through a shorter one."""
    returns: dict[str, dict[str, float]]
    """By seed and real step."""

    def is_for(self, entry: Entry) -> bool:
        return self.task == entry.task and all(self.settings[key] == entry.settings[key] for key in ("algo", "preset"))

    def differences(self, entry: Entry) -> list[str]:
        # A key that is newer than these runs had its default in them.
        ours = _DEFAULTS | self.settings
        return [
            f"{printable(key)}={value_text(entry.settings, key)} against {value_text(ours, key)}"
            for key in {**ours, **entry.settings}
            if key != "steps"
            and is_read(key, entry.config.algo)
            and identity(ours, [key]) != identity(entry.settings, [key])
        ]

    def at(self, step: int) -> list[float]:
        return [curve[str(step)] for curve in self.returns.values() if str(step) in curve]


def read_shipped(path: Path = SHIPPED_FILE) -> list[ShippedSeeds]:
    return [ShippedSeeds(**seeds) for seeds in json.loads(path.read_bytes())]


def write_shipped(shipped: Sequence[ShippedSeeds], path: Path = SHIPPED_FILE) -> None:
    lines = sorted(json.dumps(asdict(seeds), separators=(",", ":")) for seeds in shipped)
    write_text(path, "[\n" + ",\n".join(lines) + "\n]\n")


def verdict(entry: Entry, shipped: Sequence[ShippedSeeds]) -> str:
    """Where the run lies at the last of its evaluations that enough of our seeds have too."""
    if entry.config.dataset.path:
        return "None are shipped for runs on a dataset."
    seeds = next((seeds for seeds in shipped if seeds.is_for(entry)), None)
    if seeds is None:
        return "None are shipped for this task, algorithm and preset."
    if len(seeds.returns) < MIN_SEEDS:
        return f"Too few are shipped for a range: {len(seeds.returns)}."
    if not entry.returns:
        return "The run has no evaluation to compare."
    step = max((step for step in entry.returns if len(seeds.at(step)) >= MIN_SEEDS), default=None)
    if step is None:
        return f"Fewer than {MIN_SEEDS} were evaluated at any of this run's steps."

    value, theirs = round(entry.returns[step], DECIMALS), seeds.at(step)
    place = "Below" if value < min(theirs) else "Above" if value > max(theirs) else "Within"
    when = f"step {step:,}" + ("" if step == max(entry.returns) else ", the last in common")
    text = f"{place} the range of {len(theirs)} seeds at {when}: {value:,} against {min(theirs):,} to {max(theirs):,}."
    if differences := seeds.differences(entry):
        rest = [f"{len(differences) - MAX_LABEL_KEYS} more"] if len(differences) > MAX_LABEL_KEYS else []
        return f"Its settings differ from theirs ({'; '.join(differences[:MAX_LABEL_KEYS] + rest)}). {text}"
    return text
