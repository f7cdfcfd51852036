"""A `Log` is the rows that a file stores, under the library's names. Its `Origin` is what else is known of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from mbpo_tf.config.dataset_section import ActionUnits
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import ENDINGS, OPTIONAL
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import Structure

# Names a row's place in its file, such as "line 7".
Where = Callable[[int], str]


@dataclass
class Origin:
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
    mapped: set[str] = field(default_factory=set)
    """The keys of `dataset.columns` that the user gave."""
    is_continuous: bool = False
    """It is of a process that runs on, and flags no ends."""
    has_episodes: bool = True
    """Or else only holes and bad readings break it."""
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was assumed, left out or found suspicious, as sentences."""
    told: int = 0
    """How many of them the user has been warned of."""

    def take_spaces(self, spaces: Spaces) -> None:
        self.action_bounds = spaces.action_low.ravel().astype(np.float32), spaces.action_high.ravel().astype(np.float32)
        self.structures = {"observations": spaces.structure, "actions": spaces.action_structure}

    @contextmanager
    def leaving_out(self, name: str) -> Iterator[None]:
        """A fault in an optional field costs that field, not the dataset."""
        try:
            yield
        except InputError as error:
            if name not in OPTIONAL:
                raise
            self.notes.append(f"{name} was left out. {error}")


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
    """What else is known of each row. Readers give these:

    - `episode` and `stream`: the number of its episode, and of its environment or file. `label`: the first as stored.
    - `recording`: the count of blank rows and headers above it. `count`: a number that mostly moves by one a row.
    - `bare`: it has no action and no reward. `blind`: its observation is a bad reading.

    And `steps/` adds these:

    - `row`: its place in the file. `piece`: the run of rows that it was moved with.
    - `step`: its count. `lost`: how many rows are missing after it.
    - `final`: it holds only the observation after a step.
    """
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
        return np.any([self.fields.get(name, np.zeros(len(self), bool)) for name in names], axis=0)

    def mark(self, name: str) -> np.ndarray:
        """One that the log lacks is false, or 0, on every row."""
        return self.marks.get(name, np.zeros(len(self), bool))

    def changes(self, mark: str) -> np.ndarray:
        """bool [N]: the next row has another value of this mark."""
        return np.append(np.diff(self.mark(mark)) != 0, False)

    def groups(self) -> np.ndarray:
        """A number for each episode of each stream."""
        return self.mark("stream") * (len(self) + 1) + self.mark("episode")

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


def among(parts: Sequence[tuple[str, Where]], starts: np.ndarray) -> Where:
    """For the rows of named files or episodes that were joined, and begin at `starts`."""

    def where(row: int) -> str:
        number = int(np.searchsorted(starts, row, "right")) - 1
        name, place = parts[number]
        return f"{place(row - starts[number])} of {name}"

    return where
