"""Judging a saved model on real steps that it has never seen, in numbers and plots."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.seeding import Stream, generator, integer_seed
from mbpo_tf.core.storage import make_folder, save_figure, write_text
from mbpo_tf.dynamics.io.importing import check_against
from mbpo_tf.dynamics.io.loading import Pretrained
from mbpo_tf.envs.collector import collect
from mbpo_tf.envs.rules import Rules, never
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor
from mbpo_tf.policies.policy import read_policy

logger = logging.getLogger(__name__)


def score_model(
    source: str, env: str | None, policy: str | None, steps: int, horizon: int, seed: int, out: Path, **opening: Any
) -> dict[str, Any]:
    """Without `policy`, the actions come from the policy beside the model, or failing that are uniform."""
    pretrained = Pretrained(source, env, **opening)
    with closing(pretrained.task):
        return _score(pretrained, policy, steps, horizon, seed, out)


def _score(
    pretrained: Pretrained, policy: str | None, steps: int, horizon: int, seed: int, out: Path
) -> dict[str, Any]:
    task, beside = pretrained.task, pretrained.path.with_name("policy.npz")
    policy = policy or (str(beside) if beside.exists() else "random")
    actor: Actor | None = None
    if policy != "random":
        actor, trained_on, _ = read_policy(policy)
        spaces = Spaces.from_state(trained_on["spaces"])
        if (spaces.obs_dim, spaces.act_dim) != (task.spaces.obs_dim, task.spaces.act_dim):
            raise InputError(f"The policy is of {trained_on['name']}, whose sizes are not the model's. Give another.")
    if objective := pretrained.saved.objective:
        logger.warning(f"The model predicts the rewards of {objective}, not the task's, so ignore its reward's error.")
    make_folder(out)
    # Not the seed itself, whose episodes a training run under that seed has seen.
    real = collect(task, actor, steps, integer_seed(seed, Stream.ASSESSMENT))
    task.rest()
    if pretrained.saved.task is None:
        check_against(pretrained.saved.weights, real)

    from mbpo_tf.dynamics.assessment import assess, compare_trajectories, plot_trajectories
    from mbpo_tf.dynamics.ruled_model import RuledModel

    title = f"{task.name}, {steps:,} new steps with {'random actions' if policy == 'random' else 'the policy'}"
    scores = {
        "task": task.name,
        "policy": policy,
        "steps": steps,
        **assess(pretrained.model, real, horizon, task.spaces.names),
    }
    write_text(out / "summary.json", json.dumps(scores, indent=2) + "\n")
    _plot(out / "errors.png", scores, title, task.spaces.has_names)
    ruled = RuledModel(pretrained.model, Rules(never, None))
    for number in range(3):
        arrays = compare_trajectories(task, actor, ruled, horizon, generator(seed, Stream.TRAJECTORY, number))
        task.rest()
        plot_trajectories(
            out / f"trajectory_{number}.png", arrays, f"{task.name}: the same actions from one state", task.spaces
        )
    return scores


def _plot(path: Path, scores: dict[str, Any], title: str, has_names: bool) -> None:
    from matplotlib.figure import Figure

    def column(table: str, name: str) -> list[float]:
        return [entry[name] or 0 for entry in scores[table]]

    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    targets, horizon, calibration = figure.subplots(1, 3)

    count = len(scores["targets"])
    targets.bar(range(count), column("targets", "relative_rmse"))
    ticks = range(0, count, -(-count // 20))
    labels = [scores["targets"][tick]["name"] if has_names else str(tick - 1) if tick else "r" for tick in ticks]
    targets.set_xticks(ticks, labels, rotation=90 * has_names, parse_math=False)
    targets.set(title="One-step error", xlabel="reward and observations", ylabel="RMSE / std of the target")

    steps = column("horizon", "steps")
    horizon.fill_between(steps, column("horizon", "low"), column("horizon", "high"), alpha=0.25, label="10% to 90%")
    horizon.plot(steps, column("horizon", "median"), label="median")
    horizon.plot(steps, column("horizon", "standing_still"), "k:", label="predicting no change")
    horizon.set(title="Error against horizon", xlabel="imagined steps", ylabel="RMS error / std", yscale="log")
    horizon.legend(frameon=False)

    calibration.plot([0, 1], [0, 1], "k:", label="calibrated; above is too wide")
    calibration.plot(column("calibration", "expected"), column("calibration", "observed"), "o-", label="model")
    calibration.set(title="Calibration", xlabel="predicted interval", ylabel="share of real values inside")
    calibration.legend(frameon=False)
    save_figure(path, figure)
