"""A `Dataset` is the transitions that follow from a log."""

from dataclasses import dataclass, replace

import numpy as np

from mbpo_tf.core.transitions import Batch
from mbpo_tf.datasets.linear import fitted
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.structures import to_one_hot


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
    return spaces.layout.pack(batch)
