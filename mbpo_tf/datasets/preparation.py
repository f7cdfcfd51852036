"""From a dataset to the transitions that a run trains on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mbpo_tf.buffers import FACTS
from mbpo_tf.config.schema import Config, EnvConfig
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.core.storage import ArchiveFormat
from mbpo_tf.core.transitions import Layout
from mbpo_tf.datasets.dataset import Dataset, pool_rows
from mbpo_tf.datasets.fields import first_non_finite
from mbpo_tf.datasets.loading import Source, read_dataset, source_name, spaces_of
from mbpo_tf.envs.history import stack_transitions
from mbpo_tf.envs.rules import Rule, choose_cost, choose_objective, choose_reward, relabelled
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.runs.migrations import upgrade_training_data

USUAL_HOLDOUT = 0.05
MAX_USUAL_HOLDOUT = 5000
TRAINING_DATA_FILE = ArchiveFormat("training data", version=2, upgrade=upgrade_training_data)


@dataclass(frozen=True, eq=False)
class TrainingData:
    """A run keeps a copy, so that it never depends on the original. The field names are the keys of that file."""

    rows: np.ndarray
    """[N, width]"""
    facts: np.ndarray
    """[N, len(FACTS)], with 0 for what the dataset does not tell."""
    lacking_next: np.ndarray
    """The numbers of the episodes' last steps whose next observation is only a stand-in. Their rewards are real."""
    holdout: np.ndarray
    """Other transitions, which are never trained on."""
    spaces: Spaces
    name: str
    """Of the task if it is known, and else of the file."""
    mean_return: float
    """Of the episodes, undiscounted."""
    has_episodes: bool = True

    @property
    def layout(self) -> Layout:
        return self.spaces.layout

    def discounted_returns(self, per_row: bool) -> np.ndarray:
        """Each transition's return-to-go, or each episode's first."""
        batch, to_go = self.layout.split(self.rows), self.facts[:, FACTS.index("return_to_go")]
        return to_go if per_row else to_go[np.append(True, (batch.terminal + batch.timeout)[:-1] > 0)]

    def write(self, path: Path) -> None:
        TRAINING_DATA_FILE.write(path, {**vars(self), "spaces": self.spaces.state()})

    @classmethod
    def read(cls, path: Path) -> Self:
        state = TRAINING_DATA_FILE.read(path)
        with TRAINING_DATA_FILE.reading(path):
            state["spaces"] = Spaces.from_state(state["spaces"])
            return cls(**state)


def prepare_data(config: Config, source: Source, task: Task | None) -> TrainingData:
    loaded = read_dataset(source, task, config.dataset)
    dataset = loaded.dataset
    name = task.name if task else loaded.origin.task_name or Path(source_name(source)).name
    source = source_name(source)
    spaces = spaces_of(loaded, task)
    if task and spaces.obs_dim != task.spaces.obs_dim:
        raise InputError(
            f"{source} shares only the {spaces.obs_dim} positions and velocities with {task.name}'s observations. "
            "Set env.observations=positions_velocities."
        )

    rows = labelled_rows(dataset, spaces, config.env, source)
    spaces = spaces.with_history(config.env.history)
    batch = spaces.layout.split(rows)
    mean_return = float(dataset.episode_returns[loaded.whole_episodes].mean())
    if config.env.objective or not dataset.has_rewards:
        dataset = replace(dataset, rewards=batch.reward)
        ends = np.flatnonzero(dataset.terminals | dataset.timeouts)
        mean_return = float(dataset.rewards[: ends[-1] + 1].sum() / len(ends) if len(ends) else dataset.rewards.sum())
    if loaded.origin.is_continuous and task and task.time_limit:  # so that it compares with the task's episodes
        mean_return = float(dataset.rewards.mean() * min(task.time_limit, dataset.episode_lengths.mean()))
    facts = _facts(config, source, dataset, batch.action)
    ratio = config.dataset.holdout_ratio
    usual = 0 if task else min(int(USUAL_HOLDOUT * len(rows)), MAX_USUAL_HOLDOUT)
    held = _held_out(dataset, usual if ratio == "auto" else int(ratio * len(rows)))
    kept = ~held if held.any() else slice(None)
    lacking_next = np.flatnonzero(~dataset.next_is_real[kept])
    data = TrainingData(
        rows[kept], facts[kept], lacking_next, rows[held], spaces, name, mean_return, loaded.origin.has_episodes
    )
    _check_enough(config, source, data)
    return data


def labelled_rows(
    dataset: Dataset, spaces: Spaces, env: EnvConfig, source: str, reward: Rule | None = None, cost: Rule | None = None
) -> np.ndarray:
    """Packed with `env.history`, and relabelled by the given rules, or else by `env.objective` and `env.cost`."""
    rows, spaces = pool_rows(dataset, spaces), spaces.with_history(env.history)
    rows, reward = stack_transitions(rows, spaces), reward or choose_objective(env.objective, spaces)
    if not (dataset.has_rewards or (reward := reward or choose_reward(env.reward, spaces))):
        raise InputError(
            f"{source} has no rewards. Give them by a function of yours, as env.objective=my_module:fn "
            "(in estimate, objective=), or name their column in dataset.columns.reward."
        )
    return relabelled(rows, spaces.layout, reward, cost or choose_cost(env.cost, spaces))


def _facts(config: Config, source: str, dataset: Dataset, actions: np.ndarray) -> np.ndarray:
    facts, is_last = dict.fromkeys(FACTS, np.zeros(len(dataset), np.float32)), dataset.terminals | dataset.timeouts
    needs = config.algorithm_section.needs()
    if "log_prob" in needs.facts:
        facts["log_prob"] = _log_probs(config.algo, source, dataset, actions, needs.remedy)
    if "return_to_go" in needs.facts:
        facts["return_to_go"] = returns_to_go(dataset.rewards, is_last, config.agent.discount)
    if "q_target" in needs.facts:
        if dataset.q_target is None:
            raise InputError(
                f"These settings need a q_target for each row, and {source} has no such key. Add it, or {needs.remedy}."
            )
        facts["q_target"] = _finite(source, "q_target", dataset.q_target, needs.remedy)
    return np.stack(list(facts.values()), axis=1, dtype=np.float32)


def _log_probs(algo: str, source: str, dataset: Dataset, actions: np.ndarray, remedy: str) -> np.ndarray:
    if dataset.action_log_probs is not None:
        return _finite(source, "action_log_probs", dataset.action_log_probs, remedy)
    if dataset.data_policy_mean is None or dataset.data_policy_logvar is None:
        raise InputError(
            f"{algo} weights transitions by their actions' log-probabilities, and {source} has neither "
            "infos/action_log_probs nor data_policy_mean and data_policy_logvar. "
            f"Give data from mbpo collect, or {remedy}."
        )
    mean = _finite(source, "data_policy_mean", dataset.data_policy_mean, remedy)
    log_std = _finite(source, "data_policy_logvar", dataset.data_policy_logvar, remedy) / 2
    squashed = actions.astype(np.float64).clip(-1 + 1e-6, 1 - 1e-6)
    noise = (np.arctanh(squashed) - mean) / np.exp(log_std)
    return (-0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) - np.log1p(-(squashed**2))).sum(axis=1)


def _finite(source: str, name: str, values: np.ndarray, remedy: str) -> np.ndarray:
    """An optional field may hold anything until an algorithm reads it."""
    if fault := first_non_finite(name, values):
        raise InputError(f"Cannot use {source}: {fault}, and this algorithm reads it. Correct it, or {remedy}.")
    return values


def returns_to_go(rewards: np.ndarray, is_last: np.ndarray, discount: float) -> np.ndarray:
    returns, ahead = [], 0.0
    for reward, ends in zip(rewards[::-1].tolist(), is_last[::-1].tolist(), strict=True):
        ahead = reward + (0 if ends else discount * ahead)
        returns.append(ahead)
    return np.array(returns[::-1], np.float32)


def _held_out(dataset: Dataset, wanted: int) -> np.ndarray:
    """Whole episodes, since neighbouring steps give each other away; or the tail, if too few episodes are short."""
    episode = np.cumsum(np.append(False, (dataset.terminals | dataset.timeouts)[:-1]))
    lengths = np.bincount(episode)
    # The same for every seed, so that runs can be compared.
    order = generator(0, Stream.HOLDOUT).permutation(np.flatnonzero(lengths <= wanted))
    held = np.isin(episode, order[np.cumsum(lengths[order]) <= wanted])
    return held if held.sum() > wanted // 2 else np.arange(len(dataset)) >= len(dataset) - wanted


def _check_enough(config: Config, source: str, data: TrainingData) -> None:
    if config.uses_model and len(data.rows) - len(data.lacking_next) < 2:
        raise InputError(f"{source} has fewer than 2 real next observations for the model. Give more data.")
    section = config.algorithm_section
    section.check_returns(data.discounted_returns(section.needs().returns_per_row), source)
