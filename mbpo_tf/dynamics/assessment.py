"""Whether to trust a model: its errors, the calibration of its spread, and its trajectories beside real ones."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from mbpo_tf.core.choices import masked_action
from mbpo_tf.core.storage import save_figure
from mbpo_tf.core.transitions import Batch
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.actors import Actor

if TYPE_CHECKING:
    from mbpo_tf.dynamics.model import Model
    from mbpo_tf.dynamics.ruled_model import RuledModel


COVERAGE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MOST_STARTS = 2000
DIVERGED = 1e30  # stands for an error that is not finite, which JSON cannot hold
MOST_PANELS = 48


def assess(model: "Model", real: Batch, horizon: int, names: Sequence[str] = ()) -> dict[str, Any]:
    """On consecutive real rows. The prediction is the mean of the elites, and the spread that of their mixture."""
    (means, stds), count = model.gaussians(model.elites, real.obs, real.action), model.target_count
    errors = means.mean(axis=0) - np.column_stack([real.reward, real.next_obs])[:, :count]
    spread = np.sqrt(np.square(stds).mean(axis=0) + means.var(axis=0))
    target_stds = np.sqrt(real.target_variances()[:count])
    moving = target_stds > 0
    names = ["reward", *(names or [f"observation {index}" for index in range(count)])][:count]
    targets = [
        {
            "name": name,
            "rmse": float(rmse),
            "relative_rmse": float(rmse / std) if moves else None,
            "spread": float(sigma),
        }
        for name, rmse, std, moves, sigma in zip(names, _rms(errors), target_stds, moving, _rms(spread), strict=True)
    ]
    scores = (abs(errors) / np.maximum(spread, 1e-30))[:, moving if moving.any() else slice(None)]
    calibration = [
        {"expected": level, "observed": float((scores <= NormalDist().inv_cdf((1 + level) / 2)).mean())}
        for level in COVERAGE_LEVELS
    ]
    return {"targets": targets, "horizon": _horizon_errors(model, real, horizon), "calibration": calibration}


def _rms(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return np.sqrt(np.square(values, dtype=np.float64).mean(axis=axis))


def _horizon_errors(model: "Model", real: Batch, horizon: int) -> list[dict[str, float]]:
    """The model follows the real actions uncorrected. Errors are RMS over observations, in units of their stds."""
    scale = real.next_obs.std(axis=0, dtype=np.float64)
    scale[scale < 1e-12] = 1
    is_last = (real.terminal + real.timeout > 0) | (np.arange(len(real.obs)) == len(real.obs) - 1)
    rows = np.arange(0, len(real.obs), -(-len(real.obs) // MOST_STARTS))
    start = imagined = real.obs[rows]
    results = []
    for steps in range(1, horizon + 1):
        imagined = model.extrapolated(imagined, real.action[rows]).outcome[:, 1:]
        error, drift = (_rms((each - real.next_obs[rows]) / scale, axis=1) for each in (imagined, start))
        error = np.nan_to_num(error, nan=DIVERGED, posinf=DIVERGED)
        low, median, high = np.quantile(error, [0.1, 0.5, 0.9]).tolist()
        results.append(
            {"steps": steps, "starts": len(rows), "low": low, "median": median, "high": high}
            | {"standing_still": float(np.median(drift))}
        )
        goes_on = ~is_last[rows]
        rows, start, imagined = rows[goes_on] + 1, start[goes_on], imagined[goes_on]
        if not len(rows):
            break
    return results


def compare_trajectories(
    task: Task, actor: Actor | None, model: "RuledModel", length: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """The actor (or chance) acts in the real task; the model follows those actions from the start, uncorrected."""
    start = task.reset(int(rng.integers(2**31 - 1)))
    real, imagined, actions, real_rewards, imagined_rewards = [start], [start], [], [], []
    for _ in range(length):
        allowed = task.allowed
        action = masked_action(actor, real[-1], None, allowed) if actor else task.spaces.random_action(rng, allowed)
        outcome = task.step(action)
        with np.errstate(invalid="ignore", over="ignore"):
            step = model.step(imagined[-1][None], action[None], rng, deterministic=True)
        actions.append(task.spaces.to_flat_env_action(action).reshape(task.spaces.action_low.shape))
        real.append(outcome.obs)
        real_rewards.append(outcome.reward)
        imagined.append(step.next_obs[0])
        imagined_rewards.append(step.reward[0])
        if outcome.terminated or outcome.truncated:
            break
    return {
        "actions": np.array(actions),
        "real_observations": np.array(real),
        "real_rewards": np.array(real_rewards),
        "imagined_observations": np.array(imagined),
        "imagined_rewards": np.array(imagined_rewards),
    }


def plot_trajectories(path: Path, arrays: dict[str, np.ndarray], title: str, spaces: Spaces) -> None:
    from matplotlib.figure import Figure  # takes half a second, and most runs plot nothing

    panels = [("reward", arrays["real_rewards"], arrays["imagined_rewards"])]
    for index, name in enumerate(spaces.names[: spaces.frame_dim]):
        panels.append((name, arrays["real_observations"][:, index], arrays["imagined_observations"][:, index]))
    panels = panels[:MOST_PANELS]
    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(3 * columns, 1.9 * rows + 0.8), layout="constrained")
    for number, (name, real, imagined) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number)
        lines = axes.plot(real, color="black") + axes.plot(imagined, color="tab:orange", linestyle="--")
        axes.set_title(name, fontsize=10, parse_math=False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("step", fontsize=10)
    figure.legend(lines, ["real", "imagined"], loc="outside lower right", ncols=2, frameon=False)
    save_figure(path, figure)
