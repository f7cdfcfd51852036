"""`mbpo eval`."""

import json
from collections.abc import Sequence
from pathlib import Path

from mbpo_tf.cli.arguments import Parser, whole_number
from mbpo_tf.core.errors import readable

_VIDEO = "episode.gif"


def main(arguments: Sequence[str]) -> None:
    parser = Parser("mbpo eval", "Run a saved policy deterministically, or a planner, and report its return.")
    add = parser.add_argument
    add("policy", nargs="?", metavar="RUN_OR_FILE", help="a run folder, or a policy.npz; with --plan, a run or a model")
    add("--episodes", metavar="N", type=whole_number(1), default=10, help="(default: 10)")
    add("--seed", metavar="N", type=whole_number(0), default=0, help="seeds the episodes (default: 0)")
    add("--env", metavar="ID", help="another task of the same sizes (default: the policy's own)")
    add("--max-steps", metavar="N", type=whole_number(1), help="cut episodes here (default: the time limit, or 1000)")
    add("--video", metavar="FILE", nargs="?", const=_VIDEO, help=f"record a .gif or .mp4 (default: {_VIDEO})")
    add("--json", action="store_true", help="print one JSON object")
    parser.add_trust()
    add = parser.add_argument_group("planning").add_argument
    add("--plan", action="store_true", help="search the model for each action; a run's agent guides the search")
    add("--horizon", metavar="N", type=whole_number(1, 1000), help="steps in a plan (default: 20, or 5 with critics)")
    add("--samples", metavar="N", type=whole_number(4, 100_000), help="plans in each round (default: 100)")
    add("--iterations", metavar="N", type=whole_number(1), help="rounds for each action (default: 3)")
    options = parser.parse(arguments)
    search = {name: value for name in ("horizon", "samples", "iterations") if (value := getattr(options, name))}
    if search and not options.plan:
        parser.error(f"--{next(iter(search))} needs --plan")
    if options.policy is None:  # as in `--video RUN`, where the flag has taken the run for its file
        if options.video is None or (
            options.video.lower().endswith((".gif", ".mp4")) and not Path(options.video).is_dir()
        ):
            parser.error("the following arguments are required: RUN_OR_FILE")
        options.policy, options.video = options.video, _VIDEO
    video = None if options.video is None else Path(options.video)

    episodes = (options.policy, options.env, options.episodes, options.seed, options.max_steps, video)
    if options.plan:
        from mbpo_tf.cli.planner_scoring import score_planner

        score = score_planner(*episodes, options.trust, **search)
        who = f"planning {score['horizon']} steps ahead with the model{' and agent' * score['with_agent']}"
    else:
        from mbpo_tf.policies.scoring import score_policy

        score, who = score_policy(*episodes, trust=options.trust), "policy"
    is_offline = score["offline_updates"] and not score["env_steps"]
    when = f"update {score['offline_updates']}" if is_offline else f"step {score['env_steps']}"
    when += ", the best of its run's evaluations" if "best_return" in score else ""
    summary = (
        "{env}, {who} of {when}: return {return_mean} ± {return_std} over {episodes} episodes "
        "(min {return_min}, max {return_max}, mean length {length_mean:.0f})"
    )
    if "task_return_mean" in score:
        summary += " under its objective, and {task_return_mean} of the task's own reward"
    shown = score | {key: readable(value) for key, value in score.items() if "return" in key}
    print(json.dumps(score) if options.json else summary.format(who=who, when=when, **shown))
    if options.video and not options.json:
        print(f"Recorded the first episode in {options.video}")
