"""What a real step of the default costs with discrete actions, beside the same task with continuous ones.

python benchmarks/choices.py
"""

import tempfile
from pathlib import Path

from cores import run

PAIRS = {"MountainCar-v0": "MountainCarContinuous-v0", "LunarLander-v3": "LunarLanderContinuous-v3"}
# The first epoch is not timed. It is long enough to hold the second compilation, at the end of curiosity.
STEPS, SETTINGS = 5000, ("epoch_length=2000", "eval.episodes=0")

if __name__ == "__main__":
    for pair in PAIRS.items():
        with tempfile.TemporaryDirectory() as folder:
            discrete, continuous = (1000 / run(env, STEPS, 1, Path(folder, env), *SETTINGS) for env in pair)
        print(f"{pair[0]}: {discrete:.1f} ms a step against {continuous:.1f}, or {discrete / continuous:.2f} times")
