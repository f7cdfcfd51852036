"""The name of each run's task. Runs are pooled and compared only under one name, so it holds all that sets a return."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from mbpo_tf.core.errors import readable
from mbpo_tf.study.report.settings import printable, recipe, value_text

if TYPE_CHECKING:
    from mbpo_tf.study.report.scores import ScoredRun

# Nothing tells whether a wrapper leaves the rewards alone. A repeated action changes what a step is worth.
_TASK_KEYS = ("env.kwargs", "env.wrappers", "env.objective", "env.action_repeat", "eval.max_steps")


def task_names(runs: Sequence["ScoredRun"]) -> Iterator[str]:
    made = [run for run in runs if run.record.get("env_factory")]
    datasets: dict[PurePath, set[str]] = {}
    for run in runs:
        if run.config.dataset.path:
            datasets.setdefault(PurePath(run.config.dataset.path), set()).add(_mean_return(run))

    for run in runs:
        task, details = run.config.env.id, list(_changes(run))
        if task is None or run.record.get("env_factory"):
            task, details = run.record.get("task") or task or "unnamed", [*_factory(run, made), *details]
        name = f"{task} ({', '.join(details)})" if details else task
        if run.config.dataset.path:
            path = PurePath(run.config.dataset.path)
            dataset = _short_name(path, set(datasets))
            # One path may have held other data for other runs.
            dataset += f" of mean return {_mean_return(run)}" if len(datasets[path]) > 1 else ""
            name = f"{name} on {dataset}" if run.has_task else f"{dataset} (no task)"
        yield printable(name)


def _changes(run: "ScoredRun") -> Iterator[str]:
    ours, stock = run.settings, recipe(run.config.env.id, "mbpo", "paper", online=False)
    for key in sorted(key for key in ours if key.startswith(_TASK_KEYS)):
        if key == "env.wrappers" and ours[key] != stock[key]:
            for part in ours[key]:
                arguments = (f"{name}={value_text(part['kwargs'], name)}" for name in sorted(part["kwargs"]))
                yield " ".join([part["cls"], *arguments])
        elif value_text(ours, key) != value_text(stock, key):
            yield f"{key.removeprefix('env.').removeprefix('kwargs.')}={value_text(ours, key)}"


def _factory(run: "ScoredRun", made: Sequence["ScoredRun"]) -> list[str]:
    """A factory may change a known task in any way. It is named as far as that tells it from the others."""
    factory, traits = run.record.get("factory"), run.record.get("traits") or {}
    rivals = [other.record for other in made if other.record.get("task") == run.record.get("task")]
    is_named = factory and any(other.get("factory") != factory for other in rivals)
    twins = [other["traits"] for other in rivals if other.get("factory") == factory and other.get("traits")]
    telling = [key for key in sorted(traits) if any(twin.get(key, traits[key]) != traits[key] for twin in twins)]
    return [f"factory {factory}" if is_named else "factory", *(f"{key}={traits[key]}" for key in telling)]


def _mean_return(run: "ScoredRun") -> str:
    return "unknown" if run.dataset_return is None else readable(run.dataset_return)


def _short_name(path: PurePath, paths: set[PurePath]) -> str:
    """As little of the path's end as tells it from the others."""
    for count in range(1, len(path.parts)):
        if all(other.parts[-count:] != path.parts[-count:] for other in paths - {path}):
            return str(PurePath(*path.parts[-count:]))
    return str(path)
