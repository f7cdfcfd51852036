"""`mbpo dataset-info`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from typer import Argument, Option

from mbpo_tf.cli.arguments import text
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError, readable

if TYPE_CHECKING:
    from mbpo_tf.datasets.loading import LoadedDataset

# The random and the expert return, from d4rl/infos.py.
D4RL_REFERENCES = {
    "hopper": (-20.272305, 3234.3),
    "halfcheetah": (-280.178953, 12135.0),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
}


def main(
    dataset: str = Argument(metavar="DATASET", help="HDF5, NPZ, CSV or Parquet, a folder of them, a run, or Minari's"),
    overrides: list[str] = Argument([], metavar="dataset.key=value", help="such as its columns", show_default=False),
    env: str | None = text("ID", "a task to check the data against"),
    ends: Literal["terminal", "timeout"] | None = Option(None, help="how all episodes end, if the file does not tell"),
    actions: Literal["auto", "environment", "normalized"] = Option("auto", help="their units; normalized is ±1"),
    rows: Literal["auto", "steps", "rlds", "dreamer", "dreamer3"] = Option("auto", help="what a row holds"),
    d4rl: Literal["hopper", "halfcheetah", "walker2d", "ant"] | None = Option(
        None, case_sensitive=False, help="normalise the return by D4RL's scores for this task"
    ),
) -> None:
    """Show what a dataset holds, and anything suspicious.

    \b
    mbpo dataset-info logged.h5 --env Hopper-v4
    mbpo dataset-info plant.csv dataset.columns.observations=Level,Flow dataset.columns.actions=Valve
    """
    from mbpo_tf.config.loading import dotted_overrides, load_config
    from mbpo_tf.datasets.loading import optional_task, read_transitions

    keys = {"dataset.ends": ends, "dataset.actions": actions, "dataset.rows": rows} | dotted_overrides(overrides)
    if others := [key for key in keys if not key.startswith("dataset.")]:
        raise InputError(f"dataset-info reads only the dataset keys. Drop {others[0]}.")
    config = load_config(None, keys).dataset
    with optional_task(env) as task:
        loaded = read_transitions(dataset, task, config)
    for label, value in _summary(loaded, d4rl):
        say(f"{label:14}{value}")
    say("")
    say("Worth a look:" if loaded.origin.notes else "Nothing looks suspicious.")
    for note in loaded.origin.notes:
        say(f"- {note}")
    if env is None:
        say("Name the task with --env to check its sizes, bounds and rules too.")


def _summary(loaded: "LoadedDataset", d4rl: str | None) -> Iterator[tuple[str, str]]:
    from mbpo_tf.datasets.fields import OPTIONAL, listed
    from mbpo_tf.envs.structures import columns_of

    dataset, origin = loaded
    yield "layout", origin.layout
    if origin.task_name:
        yield "recorded on", origin.task_name

    dropped, unreal = dataset.episode_lengths.sum() - len(dataset), (~dataset.next_is_real).sum()
    timed_out = 0 if dataset.last_steps is None else len(dataset.last_steps)
    lacking = f" (steps without a good next observation: {dropped:,} dropped, {unreal:,} kept as terminal)"
    yield "transitions", f"{len(dataset):,}{lacking if dropped or unreal else ''}"
    if timed_out:
        yield "last steps", f"{timed_out:,} of the dropped ones timed out, and their rewards are still learned"
    episodes, terminal, cut = len(dataset.episode_returns), dataset.terminals.sum(), len(origin.unfinished)
    yield "episodes", f"{episodes:,}: {terminal:,} terminal, {episodes - terminal - cut:,} timed out, {cut} unfinished"

    returns, lengths = dataset.episode_returns[loaded.whole_episodes], dataset.episode_lengths[loaded.whole_episodes]
    if dataset.has_rewards:
        yield "return", f"mean {readable(returns.mean())}, std {readable(returns.std())}, {_span(returns)}"
    if dataset.has_rewards and (references := D4RL_REFERENCES[d4rl] if d4rl else origin.reference_scores):
        (low, high), whose = references, f"D4RL's {d4rl}" if d4rl else "the dataset's own"
        yield "normalised", f"{100 * (returns.mean() - low) / (high - low):.1f}, by {whose} reference scores"
    if dataset.episode_costs is not None:
        costs = dataset.episode_costs[loaded.whole_episodes]
        yield "episode cost", f"mean {readable(costs.mean())}, std {readable(costs.std())}, {_span(costs)}"
    yield "length", f"mean {lengths.mean():.1f}, from {lengths.min():,} to {lengths.max():,}"
    for name, values in (("observations", dataset.observations), ("actions", dataset.actions)):
        titles = f" ({listed(origin.columns[name])})" if name in origin.columns else ""
        yield name, f"{values.shape[1]} per row{titles}, {_span(values)}"
    leaves = [leaf for _, leaf, *_ in columns_of(origin.structures.get("actions")) if "sizes" in leaf]
    if choices := [each for leaf in leaves for each in zip(leaf["starts"], leaf["sizes"], strict=True)]:
        yield "choices", listed([f"{start} to {start + size - 1}" for start, size in choices])
    yield "rewards", _span(dataset.rewards) if dataset.has_rewards else "none, so training needs env.objective"
    yield "optional", ", ".join(name for name in OPTIONAL if getattr(dataset, name) is not None) or "none"


def _span(values: Any) -> str:
    return f"from {values.min():.5g} to {values.max():.5g}"
