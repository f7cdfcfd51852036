"""The keys of logged data."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from mbpo_tf.config.values import Listed, Numeric, Real, Section

Ending = Literal["terminal", "timeout"]
ActionUnits = Literal["auto", "environment", "normalized"]
RowMeaning = Literal["auto", "steps", "rlds", "dreamer", "dreamer3"]
Titles = Annotated[tuple[str, ...], Field(min_length=1), Listed]


class Columns(Section):
    """The titles of a log's columns."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    observations: Titles | None = None
    actions: Titles | None = None
    time: str | None = None
    reward: str | None = None
    cost: str | None = None
    episode: str | None = None

    @property
    def given(self) -> dict[str, tuple[str, ...]]:
        return {key: (titles,) if isinstance(titles, str) else titles for key, titles in self if titles}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        titles = [*(self.observations or ()), *(self.actions or ())]
        if twice := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f"{twice[0]} should be among the observations and actions only once")
        return self


class DatasetConfig(Section):
    """Logged transitions, which the replay buffer starts with."""

    path: str | None = None
    """A file, a run folder, or a Minari dataset's folder or id. The run keeps a copy of its transitions."""
    columns: Columns = Columns()
    """[The titles of a log's columns](datasets.md#a-plants-log): a list each for `columns.observations` and
    `columns.actions`, and one each for `columns.time`, `columns.reward`, `columns.cost` and `columns.episode`."""
    ends: Ending | None = None
    """How all its episodes end, if neither the file nor the task tells."""
    actions: ActionUnits = "auto"
    """The stored actions' units: `normalized` is ±1. `auto`: that for Stable-Baselines3 and Dreamer."""
    rows: RowMeaning = "auto"
    """[What a row holds](datasets.md#what-a-row-holds), if the file does not tell. `steps` trusts the rows' order."""
    holdout_ratio: Annotated[float, Field(ge=0, lt=1), Numeric] | Literal["auto"] = "auto"
    """The share kept out of training for the `holdout/` metrics. `auto`: without a task 5%, up to 5000."""
    action_low: Annotated[tuple[Real, ...], Listed] | None = None
    """Without a task: the lower action bounds, one for all or one each. `null`: from the data."""
    action_high: Annotated[tuple[Real, ...], Listed] | None = None
    """The upper ones."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("Only one of dataset.action_low and dataset.action_high is set. Give both.")
        return self
