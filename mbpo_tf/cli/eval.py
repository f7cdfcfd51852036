"""`mbpo eval`."""

import json
from itertools import pairwise
from pathlib import Path

from typer import Argument

from mbpo_tf.cli.arguments import TRUST, given, switch, text, whole
from mbpo_tf.core.errors import InputError, readable


def spelled_out(words: list[str]) -> list[str]:
    """`--video` need not name a file, and may come right before the run."""
    return [
        "--video=episode.gif" if word == "--video" and not _is_video(following) else word
        for word, following in pairwise([*words, ""])
    ]


def _is_video(word: str) -> bool:
    return word.lower().endswith((".gif", ".mp4")) and not Path(word).is_dir()


def main(
    policy: str = Argument(metavar="RUN_OR_FILE", help="a run folder or a policy.npz; with --plan, a run or a model"),
    episodes: int = whole("episodes to play", 10),
    seed: int = whole("seeds the episodes", 0, least=0),
    env: str | None = text("ID", "another task of the same sizes (default: the policy's own)"),
    max_steps: int | None = whole("cut episodes here (default: the time limit, or 1000)"),
    video: Path | None = text("[FILE]", "record a .gif or .mp4 (default: episode.gif)"),
    as_json: bool = switch("--json", "print one JSON object"),
    trust: list[str] = TRUST,
    plan: bool = switch("--plan", "search the model for each action; a run's agent guides the search"),
    horizon: int | None = whole("steps in a plan (default: 20, or 5 with critics)", most=1000),
    samples: int | None = whole("plans in each round (default: 100)", least=4, most=100_000),
    iterations: int | None = whole("rounds for each action (default: 3)"),
) -> None:
    """Run a saved policy or a planner, and report its return."""
    search = given(horizon=horizon, samples=samples, iterations=iterations)
    if search and not plan:
        raise InputError(f"--{next(iter(search))} needs --plan. Add that, or leave it out.")
    playing = (policy, env, episodes, seed, max_steps, video)
    if plan:
        from mbpo_tf.cli.planner_scoring import score_planner

        score = score_planner(*playing, trust, **search)
        who = f"planning {score['horizon']} steps ahead with the model{' and agent' * score['with_agent']}"
    else:
        from mbpo_tf.policies.scoring import score_policy

        score, who = score_policy(*playing, trust=trust), "policy"
    is_offline = score["offline_updates"] and not score["env_steps"]
    when = f"update {score['offline_updates']}" if is_offline else f"step {score['env_steps']}"
    when += ", the best of its run's evaluations" if "best_return" in score else ""
    summary = (
        "{env}, {who} of {when}: return {return_mean} ± {return_std} over {episodes} episodes "
        "(min {return_min}, max {return_max}, mean length {length_mean:.0f})"
    )
    if "task_return_mean" in score:
        summary += " under its objective, and {task_return_mean} of the task's own reward"
    if "cost_mean" in score:
        summary += ", at a cost of {cost_mean:.3g}"
    if "success_rate" in score:
        summary += ", with success in {success_rate:.0%}"
    shown = score | {key: readable(value) for key, value in score.items() if "return" in key}
    print(json.dumps(score) if as_json else summary.format(who=who, when=when, **shown))
    if video and not as_json:
        print(f"Recorded the first episode in {video}")
