"""A `Log` is what a file stores; a `Dataset` is the transitions that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from mbpo_tf.config.dataset_section import ActionUnits
from mbpo_tf.core.transitions import Batch, Layout
from mbpo_tf.datasets.choices import to_one_hot
from mbpo_tf.datasets.linear import fitted
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import Structure

ENDINGS = ("terminals", "timeouts", "dones", "ends")
# Names a row's place in its file, such as "line 7".
Where = Callable[[int], str]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """N transitions in the order played, as float32 and bool arrays. Made by `load_dataset`."""

    observations: np.ndarray
    """[N, S]. A discrete observation is one-hot."""
    actions: np.ndarray
    """[N, A], in the environment's units and not clipped. A choice is its number; int64 if all are choices."""
    rewards: np.ndarray
    """[N]. For a log without rewards they are NaN, as are the returns, and `has_rewards` is false."""
    next_observations: np.ndarray
    """[N, S]. Where `next_is_real` is false, a copy of the transition's own observation."""
    terminals: np.ndarray
    """[N]: the episode ended here, and nothing follows to bootstrap from."""
    timeouts: np.ndarray
    """[N]: the last transition of an episode that ended in another way."""
    next_is_real: np.ndarray
    """[N]: false for the terminal transitions of a file that stores no next observations."""
    episode_returns: np.ndarray
    """[E], float64. Dropped steps count, and so does an unfinished last episode."""
    episode_lengths: np.ndarray
    """[E]: the steps behind each return."""
    costs: np.ndarray | None = None
    """[N]"""
    episode_costs: np.ndarray | None = None
    """[E], summed as the returns are."""
    action_log_probs: np.ndarray | None = None
    """[N]: the log-density of each action, in the environment's units."""
    data_policy_mean: np.ndarray | None = None
    """[N, A]: of the acting policy's Gaussian, before tanh."""
    data_policy_logvar: np.ndarray | None = None
    """[N, A]"""
    q_target: np.ndarray | None = None
    """[N]"""
    last_steps: np.ndarray | None = None
    """A record for each step that timed out with no stored next observation, and so is no transition. It has the step's
    `observations`, `actions`, `rewards` and optional fields, and the transition that it came `after`."""

    @property
    def has_rewards(self) -> bool:
        return not np.isnan(self.rewards).all()

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} transitions in {len(self.episode_returns):,} episodes>"


@dataclass
class Origin:
    """What is known about a dataset beside its transitions."""

    layout: str
    task_name: str | None = None
    action_bounds: tuple[np.ndarray, np.ndarray] | None = None
    action_units: ActionUnits = "auto"
    was_rescaled: bool = False
    """Its actions were stored in [-1, 1], and have been scaled to the bounds."""
    reference_scores: tuple[float, float] | None = None
    unfinished: list[int] = field(default_factory=list)
    """The episodes whose recording stops before they end."""
    partial: list[int] = field(default_factory=list)
    """The episodes whose first steps are missing."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The names of the `observations` and of the `actions`, if they have keys or titles."""
    structures: dict[str, Structure | None] = field(default_factory=dict)
    """Their spaces, as in `Spaces`, if those are known."""
    integer_actions: list[bool] = field(default_factory=list)
    is_text: bool = False
    is_mapped: bool = False
    """The user named its columns."""
    is_continuous: bool = False
    """It is of a process that runs on, and flags no ends."""
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was assumed, left out or found suspicious, as sentences."""

    def take_spaces(self, spaces: Spaces) -> None:
        self.action_bounds = spaces.action_low.ravel().astype(np.float32), spaces.action_high.ravel().astype(np.float32)
        self.structures = {"observations": spaces.structure, "actions": spaces.action_structure}


@dataclass
class Log:
    """`fields` has the names of a `Dataset`, and only those that the file holds. It may have more flags.

    `dones`: the environment ended the episode, on a terminal or a time-out. `ends`: the next row is of another
    episode. `cuts`: the recording stops here, whether or not the episode does. Step arrays have `firsts`, `lasts`
    and `discounts`, and Stable-Baselines has `starts`. `spoilt`: the step has a bad reading.
    """

    fields: dict[str, np.ndarray]
    origin: Origin
    keys: dict[str, str] = field(default_factory=dict)
    """The file's own name for a field, for messages."""

    clocks: dict[str, np.ndarray] = field(default_factory=dict)
    """Step and time columns by title, as float64."""
    counters: set[str] = field(default_factory=set)
    """The clocks that count steps."""
    marks: dict[str, np.ndarray] = field(default_factory=dict)
    """What else is known of each row. Readers give the labels `episode` and `stream` (its environment or file), the
    count of blank rows and headers above it as `recording`, `bare` if it has no action and no reward, and `blind` if
    its observation is a bad reading. Later come its `row` in the file, the `piece` that it was moved with, its `step`,
    and the number of rows `lost` after it."""
    episode_labels: np.ndarray | None = None
    """As stored, for messages."""
    splits: dict[str, np.ndarray] = field(default_factory=dict)
    """The rows after which it was cut, by cause."""
    is_trusted: bool = False
    """The user says that each row is a step that follows the one above."""
    where: Where = "row {}".format
    bad_readings: str = ""
    """How many rows have one, and the first, in words."""

    def __len__(self) -> int:
        return len(self.fields["actions"])

    @property
    def unpaid(self) -> np.ndarray:
        return self.fields["rewards"] == 0 if "rewards" in self.fields else np.zeros(len(self), bool)

    def key(self, name: str) -> str:
        return self.keys.get(name, name)

    def place(self, row: int | np.integer) -> str:
        """Where a row is in the file, such as "line 7"."""
        return self.where(int(self.marks["row"][row] if "row" in self.marks else row))

    def flagged(self, names: tuple[str, ...] = (*ENDINGS, "lasts")) -> np.ndarray:
        return np.any(
            [np.zeros(len(self), bool), *(self.fields[name] for name in names if name in self.fields)], axis=0
        )

    def changes(self, mark: str) -> np.ndarray:
        """bool [N]: the next row has another value of this mark."""
        return np.append(np.diff(self.marks[mark]) != 0, False) if mark in self.marks else np.zeros(len(self), bool)

    def groups(self) -> np.ndarray:
        """A number for each episode label of each stream."""
        return self.marks.get("stream", np.zeros(len(self), int)) * (len(self) + 1) + self.marks.get("episode", 0)

    def take(self, rows: np.ndarray) -> None:
        self.marks.setdefault("row", np.arange(len(self)))
        for arrays in (self.fields, self.clocks, self.marks):
            for name in arrays:
                arrays[name] = arrays[name][rows]

    def take_columns(self, name: str, columns: list[int]) -> None:
        for each in self.fields.keys() & {name, f"next_{name}"}:
            self.fields[each] = self.fields[each].take(columns, axis=1)
        if titles := self.origin.columns.get(name):
            self.origin.columns[name] = [titles[column] for column in columns]

    def note(self, rows: np.ndarray, fault: str, outcome: str) -> None:
        """Tells the user what was done at these rows. `fault` is in the plural."""
        self.origin.notes.append(f"{len(rows):,} {fault} (first: {self.place(rows[0])}), {outcome}.")

    def drop(self, rows: np.ndarray, why: str) -> None:
        if len(rows):
            self.note(rows, f"rows {why}", "and were dropped")
            self.take(np.delete(np.arange(len(self)), rows))


def as_records(parts: dict[str, np.ndarray]) -> np.ndarray:
    kinds = [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
    return np.array(list(zip(*parts.values(), strict=True)), kinds)


def with_last_steps(dataset: Dataset) -> Dataset:
    """For learning: every reward has a row, and `next_is_real` is false wherever the next observation is an estimate.

    A time-out bootstraps, so the critics need some next observation. The step's own would pay its reward for ever, and
    a terminal would end the value there. A linear model of the real transitions gives one that is near the truth.
    """
    if (steps := dataset.last_steps) is None:
        return dataset
    steps = steps[steps["after"] < len(dataset)]  # a user may have cut or changed the arrays
    steps = steps[(dataset.next_observations[steps["after"]] == steps["observations"]).all(axis=1)]
    real = np.flatnonzero(dataset.next_is_real)[:: 1 + len(dataset) // 20_000]
    obs = dataset.observations[real]
    changes = dataset.next_observations[real].astype(np.float64) - obs
    model = fitted(np.hstack([obs, dataset.actions[real]]), changes)
    expected = model(np.hstack([steps["observations"], steps["actions"]])).clip(changes.min(0), changes.max(0))

    added = {name: steps[name] for name in steps.dtype.names or () if getattr(dataset, name, None) is not None}
    is_switch = np.isin(obs, (0, 1)).all(axis=0)  # as in a one-hot state, which must stay one
    added["next_observations"] = steps["observations"] + expected * ~is_switch
    added |= {"terminals": np.False_, "timeouts": np.True_, "next_is_real": np.False_}
    arrays = {name: np.insert(getattr(dataset, name), steps["after"] + 1, added[name], axis=0) for name in added}
    arrays["timeouts"][steps["after"] + np.arange(len(steps))] = False
    return replace(dataset, **arrays, last_steps=None)


def pool_rows(dataset: Dataset, spaces: Spaces) -> np.ndarray:
    """Transitions as a replay buffer holds them: the kept observations, and actions scaled and clipped to [-1, 1]."""
    actions = to_one_hot(dataset.actions, spaces.action_structure).reshape(-1, *spaces.action_low.shape)
    actions, costs = spaces.from_env_action(actions).clip(-1, 1), 0.0 if dataset.costs is None else dataset.costs
    obs, next_obs = dataset.observations[:, : spaces.obs_dim], dataset.next_observations[:, : spaces.obs_dim]
    batch = Batch(obs, actions, dataset.rewards, next_obs, dataset.terminals, dataset.timeouts, costs)
    return Layout(spaces.obs_dim, spaces.act_dim).pack(batch)
