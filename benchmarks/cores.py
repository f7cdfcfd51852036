"""The default's real steps a second on one core and on two, once it has compiled, and whether the runs agree.

python benchmarks/cores.py [--env ID] [--steps N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mbpo_tf.runs.metrics import read_metrics


def run(env: str, steps: int, cores: int, out: Path, *settings: str) -> float:
    command = [sys.executable, "-m", "mbpo_tf", "train", "--env", env, "--steps", str(steps), "--out", str(out)]
    command += settings
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    subprocess.run(command, check=True, capture_output=True, preexec_fn=lambda: os.sched_setaffinity(0, allowed))
    first, *_, last = read_metrics(out / "metrics.jsonl")
    return (last["env_steps"] - first["env_steps"]) / (last["times/total"] - first["times/total"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Walker2d-v4")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        one, two = (run(options.env, options.steps, cores, Path(folder, str(cores))) for cores in (1, 2))
        policies = {Path(folder, cores, "policy.npz").read_bytes() for cores in "12"}
    print(f"{one:.0f} steps a second on one core, and {two:.0f} on two: {two / one:.2f} times as fast")
    print("The policies are", "identical" if len(policies) == 1 else "DIFFERENT")


if __name__ == "__main__":
    main()
