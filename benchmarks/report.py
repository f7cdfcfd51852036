"""The time of `mbpo report` on 200 made-up runs, each as long as the paper's: 120 to 395 log rows.

python benchmarks/report.py
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from fake_runs import write_run

STEPS = {"Hopper-v4": 125_000, "HalfCheetah-v4": 400_000, "Walker2d-v4": 300_000, "Ant-v4": 300_000}


def main() -> None:
    grid = list(itertools.product(STEPS, (1, 2, 5, 10, 20), (0.05, 1), range(5)))
    with tempfile.TemporaryDirectory() as scratch:
        runs = Path(scratch, "runs")
        for index, (env, utd, real_ratio, seed) in enumerate(grid):
            overrides = {"rollout.real_ratio": real_ratio}
            write_run(runs / str(index), overrides=overrides, env=env, steps=STEPS[env], utd=utd, seed=seed)
        command = [sys.executable, "-m", "mbpo_tf", "report", runs, "--out", Path(scratch, "report")]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        elapsed = time.perf_counter() - started
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{len(grid)} runs: {elapsed:.1f} s, of which {usage.ru_utime + usage.ru_stime:.1f} s of CPU")


if __name__ == "__main__":
    main()
