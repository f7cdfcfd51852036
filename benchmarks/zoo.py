"""The default beside Stable-Baselines3's DQN on CartPole and Acrobot: steps and core-minutes to solve each.

python benchmarks/zoo.py --peers PYTHON [--seeds N ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The return that counts as solved, our steps, and those of RL Baselines3 Zoo.
TASKS = {"CartPole-v1": (475, 5000, 50_000), "Acrobot-v1": (-100, 10_000, 100_000)}
# From the Zoo's hyperparams/dqn.yml (Raffin 2020).
ZOO = {
    "learning_rate": (2.3e-3, 6.3e-4),
    "batch_size": (64, 128),
    "buffer_size": (100_000, 50_000),
    "learning_starts": (1000, 0),
    "target_update_interval": (10, 250),
    "train_freq": (256, 4),
    "gradient_steps": (128, -1),
    "exploration_fraction": (0.16, 0.12),
    "exploration_final_eps": (0.04, 0.1),
}
EVAL_EVERY, EVAL_EPISODES = 1000, 5


def tell(steps: int, score: float) -> None:
    print(json.dumps([steps, round(float(score), 1), round(time.process_time() / 60, 2)]), flush=True)


def ours(task: str, seed: int) -> None:
    import mbpo_tf

    config = mbpo_tf.load_config(env=task, seed=seed, steps=TASKS[task][1], threads=1, out="run")
    mbpo_tf.train(config, [lambda row: tell(row["env_steps"], row["eval/return_mean"])])


def dqn(task: str, seed: int) -> None:
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    settings = {key: values[list(TASKS).index(task)] for key, values in ZOO.items()}
    model = DQN("MlpPolicy", task, policy_kwargs={"net_arch": [256, 256]}, seed=seed, device="cpu", **settings)

    def evaluate(*_: dict) -> bool:
        if model.num_timesteps % EVAL_EVERY == 0:
            tell(model.num_timesteps, evaluate_policy(model, make_vec_env(task, seed=seed), EVAL_EPISODES)[0])
        return model.num_timesteps < TASKS[task][2]

    model.learn(TASKS[task][2], evaluate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="the python of an environment with peers.txt installed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return {"ours": ours, "dqn": dqn}[options.worker[0]](options.worker[1], *options.seeds)

    pythons = {"ours": sys.executable} | ({"dqn": Path(options.peers).absolute()} if options.peers else {})
    print("Each evaluation is [steps, return, core-minutes since the process began].")
    for task, (solved, *_) in TASKS.items():
        for worker, python in pythons.items():
            for seed in options.seeds:
                command = [python, Path(__file__).absolute(), "--worker", worker, task, "--seeds", str(seed)]
                with tempfile.TemporaryDirectory() as folder:
                    rows = list(map(json.loads, subprocess.check_output(command, cwd=folder).splitlines()))
                first = next((row for row in rows if row[1] >= solved), "never")
                print(f"{task}, {worker}, seed {seed}: first solved {first}, last {rows[-1]}", flush=True)


if __name__ == "__main__":
    main()
