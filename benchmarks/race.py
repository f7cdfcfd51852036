"""Minutes to a Hopper-v4 evaluation of 3000: the default on one core and on two, then SBX's DroQ on two.

python benchmarks/race.py [--peers PYTHON] [--seed N] [--minutes N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

TASK, TARGET, MOST_STEPS = "Hopper-v4", 3000, 1_000_000
EVAL_EVERY, EVAL_EPISODES = 1000, 5


def ours(seed: int) -> None:
    import mbpo_tf

    def tell(row: dict) -> None:
        print(row["env_steps"], row["eval/return_mean"], flush=True)

    mbpo_tf.train(mbpo_tf.load_config(env=TASK, seed=seed, steps=MOST_STEPS, out="run"), [tell])


def droq(seed: int) -> None:
    """The setting that SBX's README gives for DroQ (Hiraoka et al. 2022)."""
    warnings.simplefilter("ignore")
    import gymnasium as gym
    from sbx import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    updates = {"gradient_steps": 20, "policy_delay": 20, "qf_learning_rate": 1e-3, "learning_starts": EVAL_EVERY}
    model = SAC("MlpPolicy", TASK, policy_kwargs={"dropout_rate": 0.01, "layer_norm": True}, seed=seed, **updates)
    env = gym.make(TASK)
    env.reset(seed=seed)
    while model.num_timesteps < MOST_STEPS:
        model.learn(EVAL_EVERY, reset_num_timesteps=False)
        print(model.num_timesteps, evaluate_policy(model, env, EVAL_EPISODES)[0], flush=True)


def race(python: str | Path, worker: str, cores: int, seed: int, limit: float) -> str:
    """From the start of the process to the first evaluation that reaches the target, or that ends past the limit."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = [python, Path(__file__).absolute(), "--worker", worker, "--seed", str(seed)]
    options = {"stdout": subprocess.PIPE, "text": True, "preexec_fn": lambda: os.sched_setaffinity(0, allowed)}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, **options) as process:
        for line in process.stdout:
            (steps, score), minutes = map(float, line.split()), (time.perf_counter() - started) / 60
            if score >= TARGET or minutes > limit:
                process.kill()
                outcome = "reached" if score >= TARGET else "gave up at"
                return f"{outcome} {score:.0f} after {steps:,.0f} steps and {minutes:.1f} minutes"
    sys.exit(f"The {worker} worker ended with status {process.returncode}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="the python of an environment with peers.txt installed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=15, help="give up after so long")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return {"lookahead": ours, "droq": droq}[options.worker](options.seed)

    entries = [(sys.executable, "lookahead", 1), (sys.executable, "lookahead", 2)]
    entries += [(Path(options.peers).absolute(), "droq", 2)] if options.peers else []
    for python, worker, cores in entries:
        print(f"{worker} on {cores} core(s): {race(python, worker, cores, options.seed, options.minutes)}", flush=True)


if __name__ == "__main__":
    main()
